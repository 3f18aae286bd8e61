"""Lazy logits beside ordinary ones, in one process: every use gives the same values and gradients, or is refused."""

import copy
import functools
import gc
import io
import operator
import weakref
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import shardfit
from shardfit.integrations.transformers import trl_kernel
from shardfit.patching.patcher import Patcher
from shardfit.train.chunked_logits.operations import project

BATCH, LENGTH, WIDTH, WORDS = 3, 23, 8, 101
CHECKPOINT = functools.partial(checkpoint, use_reentrant=False)


class Given:
    """What a loss may use besides the logits."""

    def __init__(self, linear, dtype=torch.float64):
        torch.manual_seed(0)
        shapes = (BATCH, LENGTH, WIDTH), (WORDS, WIDTH), (WORDS,), (WORDS, WIDTH), (1,)
        self.leaves = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]
        self.hidden, self.weight, self.bias, self.other_weight, self.scale = self.leaves
        self.words = torch.randint(WORDS, (BATCH, LENGTH))
        self.mask = torch.rand(BATCH, LENGTH) < 0.7
        self.labels = self.words.masked_fill(~self.mask, -100)
        self.class_weights = torch.rand(WORDS, dtype=dtype)
        self.dense = torch.randn(BATCH, LENGTH, WORDS, dtype=dtype)
        self.pairs = torch.randint(WORDS, (BATCH, LENGTH, 2))
        self._linear = linear

    def logits(self):
        return self._linear(self.hidden.tanh(), self.weight, self.bias)

    def head(self, hidden):
        return self._linear(hidden, self.weight.detach(), None)

    def teacher(self):
        return self._linear(self.hidden * 2, self.other_weight, None)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value):
        ctx.save_for_backward(value)
        return value * value

    @staticmethod
    def backward(ctx, gradient):
        return 2 * ctx.saved_tensors[0] * gradient


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value, clones):
        return value.clone() if clones else value

    @staticmethod
    def backward(ctx, gradient):
        return -gradient, None


def flat_loss(x, g, **options):
    return F.cross_entropy(x.reshape(-1, x.size(-1)), g.labels.view(-1), **options)


def smoothed_as_trainer(x, g):
    negated = -F.log_softmax(x[..., :-1, :].contiguous(), dim=-1)
    labels = g.labels[..., 1:].unsqueeze(-1)
    picked = negated.gather(dim=-1, index=labels.clamp(min=0)).masked_fill_(labels.eq(-100), 0.0)
    return 0.9 * picked.sum() + 0.1 * negated.sum(dim=-1, keepdim=True, dtype=torch.float64).mean()


def without_gradient(use):
    return lambda x, g: torch.no_grad()(use)(x, g)


def written(write):
    def use(x, g):
        before, part, detached = flat_loss(x * 2, g), x[:, 1:, 1::2], x.detach()
        write(x)
        return before, flat_loss(x, g), part.logsumexp(-1), detached.sum(-1)

    return use


def smoothed_by_scatter(x, g):
    x = x.view(-1, WORDS)
    targets = torch.zeros_like(x).fill_(0.001).scatter_(1, g.words.view(-1, 1), 0.9)
    targets[:, 0] = 0
    targets.index_fill_(0, (g.words.flatten() < 9).nonzero().squeeze(), 0.0)
    return F.kl_div(x.log_softmax(-1), targets.masked_fill_(~g.mask.view(-1, 1), 0), reduction="sum")


def smoothed_by_assignment(x, g):
    targets = torch.full_like(x := x.flatten(0, 1), 0.001)
    targets[torch.arange(len(x)), g.words.flatten()] = 0.9
    return F.cross_entropy(x, targets)


CHUNKED = {
    "mean": flat_loss,
    "sum": lambda x, g: flat_loss(x, g, reduction="sum") / 7,
    "per token": lambda x, g: flat_loss(x, g, reduction="none").mul_(2),
    "smoothed and weighted": lambda x, g: flat_loss(x, g, label_smoothing=0.1, weight=g.class_weights),
    "nothing counts": lambda x, g: F.cross_entropy(x.view(-1, WORDS), torch.full((BATCH * LENGTH,), -100)),
    "shifted": lambda x, g: F.cross_entropy(x[..., :-1, :].contiguous().view(-1, WORDS), g.labels[:, 1:].flatten()),
    "transposed": lambda x, g: F.cross_entropy(x.transpose(1, 2), g.labels, reduction="none"),
    "permuted": lambda x, g: F.nll_loss(x.permute(1, 2, 0).log_softmax(1), g.labels.T),
    "soft targets": lambda x, g: F.cross_entropy(x.flatten(0, 1), g.teacher().softmax(-1).flatten(0, 1)),
    "dense targets": lambda x, g: F.cross_entropy(x.view(-1, WORDS), g.dense.view(-1, WORDS)),
    "masked": lambda x, g: F.cross_entropy(x[g.mask], g.words[g.mask]),
    "masked away": lambda x, g: F.cross_entropy(x[g.mask & False, :], g.words[g.mask & False], reduction="sum"),
    "last tokens": lambda x, g: x[torch.arange(BATCH), g.mask.sum(1) - 1].logsumexp(-1),
    "repeated tokens": lambda x, g: x[torch.tensor([0, 0, 2]), 5:7].sum(-1),
    "entries": lambda x, g: x.log_softmax(-1).flatten(0, 1)[torch.arange(BATCH * LENGTH), g.words.view(-1) - 50],
    "its type": lambda x, g: x.sum(-1) * g.mask.type_as(x) + g.mask.to(x),
    "a teacher in inference mode": lambda x, g: F.kl_div(x, torch.inference_mode()(g.teacher)().exp(), reduction="sum"),
    "after a write to the input": lambda x, g: (y := g.head(h := g.hidden.detach() * 1), h.zero_(), y.sum(-1))[2],
    "one token": lambda x, g: F.cross_entropy(x[1, -1], g.words[0, 0]),
    "capped": lambda x, g: flat_loss(torch.tanh(x / 3.0) * 3.0, g),
    "learnt scale": lambda x, g: flat_loss(g.scale * x + g.bias, g),
    "scale per row": lambda x, g: flat_loss(1 - x * g.hidden[..., :1] + g.hidden[:, :1, 1:2], g),
    "fewer words": lambda x, g: x[:, 1:, 3:90:2][..., 1:].log_softmax(2).amax(-1),
    "log-probabilities": lambda x, g: torch.gather(x.log_softmax(-1), 2, g.words.unsqueeze(2)).squeeze(2),
    "row by row": lambda x, g: torch.stack([row.logsumexp(dim=-1) for row in x]),
    "halves": lambda x, g: [half.float().mean() for half in x.chunk(2, dim=1)],
    "entropy": lambda x, g: -((p := x.log_softmax(-1)).exp() * p).sum(-1),
    "z-loss": lambda x, g: flat_loss(x, g) + 1e-2 * x.logsumexp(-1).square().mean(),
    "centred": lambda x, g: (x - x.max(-1, keepdim=True).values).exp().sum(-1),
    "trainer's smoothing": smoothed_as_trainer,
    "divergence": lambda x, g: F.kl_div(x.log_softmax(-1), g.teacher().softmax(-1), reduction="batchmean"),
    "divergence from itself": lambda x, g: F.kl_div(x / 2, x.detach(), reduction="none", log_target=True).sum(-1),
    "divergence from dense": lambda x, g: F.kl_div(x.log_softmax(-1), g.dense.softmax(-1), reduction="sum"),
    "banned words": lambda x, g: x.masked_fill(g.class_weights < 0.1, -30.0).softmax(-1).topk(3),
    "where": lambda x, g: torch.where(x > 0, x, 0.1 * x).mean(-1),
    "accuracy": lambda x, g: x.data.argmax(dim=-1) == g.labels,
    "checks": without_gradient(lambda x, g: (x.isnan().any(), x.abs().max(), x[:, 1:].min(), x.new_zeros(2))),
    "about it": lambda x, g: torch.tensor([*x.shape, *x[:, 1:].stride(), x.numel(), len(x), x.requires_grad]),
    "a few words": lambda x, g: (x[:, -1, [3, 5]], x[..., torch.tensor([[7, -1]])], x[0, :, g.class_weights < 0.1]),
    "one word": lambda x, g: (x[:, :, 4] - x[..., 5].float(), x[g.mask, 5], x[..., 2:3][:, 1].flatten().exp()),
    "words of each token": lambda x, g: x[torch.arange(BATCH)[:, None, None], torch.arange(LENGTH)[:, None], g.pairs],
    "listed tokens": lambda x, g: (
        x[[0, 1]].sum(-1),
        x[:, range(2, 9), 4:].amax(-1),
        x[None, ..., g.mask[0], :].sum(3),
    ),
    "the last row": lambda x, g: (x[0, -3:] @ g.other_weight, torch.tensor(x[0, 0].tolist()), x[:, -1].cumsum(0)),
    "selected": lambda x, g: (x.index_select(1, g.pairs[0, 0] % 5).sum(-1), x.index_select(-1, g.words[0]).sum(1)),
    "rearranged": lambda x, g: (x.flip(0, 1).roll(1, 1).repeat_interleave(2, dim=0) * g.scale).logsumexp(-1),
    "gathered tokens": lambda x, g: x.gather(1, (g.words[:, :20, None] % LENGTH).expand(-1, -1, WORDS)).logsumexp(2),
    "a shorter index": lambda x, g: x.log_softmax(-1).gather(-1, g.words[:, 1:, None]),
    "entries of capped logits": lambda x, g: (x[:, 1:] / 3 + g.teacher()[:, 1:]).tanh().gather(-1, g.pairs[:, 1:]),
    "the target's rank": lambda x, g: (x > x.gather(-1, g.words[..., None])).sum(-1),
    "class 0 is ignored": lambda x, g: F.nll_loss(x.log_softmax(-1).transpose(1, 2), g.words % 3, ignore_index=0),
    "weighted": lambda x, g: flat_loss(x.tanh(), g, weight=g.class_weights),
    "distances": lambda x, g: [
        loss(x, g.teacher(), reduction=reduction).sum()
        for loss in (F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss)
        for reduction in ("none", "sum", "mean")
    ],
    "a mean divergence": lambda x, g: F.kl_div(x.log_softmax(-1), g.teacher().softmax(-1)),
    "binary": lambda x, g: F.binary_cross_entropy_with_logits(x, g.dense.sigmoid(), pos_weight=g.class_weights),
    "cosine": lambda x, g: (F.cosine_similarity(x, g.teacher(), dim=-1), F.normalize(x, dim=-1).amax(-1)),
    "standardized": lambda x, g: flat_loss(
        (x - x.mean(-1, True)) / x.std(-1, keepdim=True) + F.layer_norm(x, [WORDS]), g
    ),
    "smoothed by scatter": smoothed_by_scatter,
    "smoothed by assignment": smoothed_by_assignment,
    "smoothed by one_hot": lambda x, g: ((F.one_hot(g.words, WORDS) * 0.9 + 0.001) * x.log_softmax(-1)).sum(-1),
    "focal": lambda x, g: ((1 - x.softmax(-1)) ** 2 * x.log_softmax(-1)).gather(-1, g.words[..., None]),
    "focal, classes first": lambda x, g: (x.mT.log_softmax(1) * g.mask[:, None] * x.mT.softmax(1)).sum(1),
    "top-k distillation": lambda x, g: (
        (t := g.teacher().topk(5)).values.softmax(-1) * x.log_softmax(-1).gather(-1, t[1])
    ),
    "sorted": lambda x, g: (
        (x.sort(descending=True).values.softmax(-1).cumsum(-1) - g.teacher().sort()[0]).abs().sum(-1)
    ),
    "an expanded mask": lambda x, g: (x.softmax(-1) * g.mask[..., None].expand_as(x) * x).sum((1, 2)),
    "masked_select": lambda x, g: x.masked_select(g.mask[..., None].expand_as(x)).view(-1, WORDS).logsumexp(-1),
    "flat": lambda x, g: (x[g.mask[..., None].expand(x.shape)].mean(), x[:, 1:].reshape(-1).view(-1, WORDS).amax(1)),
    "a wider vocabulary": lambda x, g: F.pad(x, (0, 3)).logsumexp(-1),
    "joined words": lambda x, g: torch.cat([g.hidden, x[..., :60], g.teacher()], -1).logsumexp(-1),
    "dot products": lambda x, g: (
        torch.einsum("btv,btv->bt", g.dense, x.log_softmax(-1)),
        torch.einsum("...v, ...v -> ...", [x, g.teacher()]),
        torch.linalg.vecdot(x, g.teacher()) / torch.linalg.norm(x, dim=-1),
    ),
    "the larger of two": lambda x, g: (torch.max(g.dense, x) + x.min(other=g.teacher())).sum(-1),
    "older spellings": lambda x, g: (
        F.nll_loss(F.log_softmax(x.view(-1, WORDS)), g.labels.view(-1), reduce=False),
        F.kl_div(x, g.teacher().exp(), size_average=False),
        flat_loss(x, g, reduce=True),
    ),
    "a filled transpose": lambda x, g: x.transpose(0, 1).masked_fill(g.mask.T[..., None], 0).view(-1, WORDS).sum(1),
    "an ensemble": lambda x, g: torch.stack([x, g.teacher(), x * x]).mean(0).logsumexp(-1),
    "joined": lambda x, g: (torch.cat([x, g.teacher()[:, 3:]], 1).logsumexp(-1), torch.stack([x, -x], 1).amax(-1)),
    "a distribution": lambda x, g: ((d := torch.distributions.Categorical(logits=x)).entropy(), d.log_prob(g.words)),
    "statistics": lambda x, g: (x.max(), x.clamp(min=0).min(), x.std(), x.var(), x.norm(), x.logsumexp((0, 2))),
    "written": written(lambda x: x.div_(3)),
    "written by operators": written(
        lambda x: operator.isub(operator.itruediv(operator.iadd(x, 1), 2), x.mean(-1, True))
    ),
    "written through a view": written(lambda x: x[:, 2:].transpose(0, 1).mul_(3)),
    "written through a reshape": written(lambda x: x.view(-1, WORDS).clamp_(max=2).tanh_()),
    "some words written": written(lambda x: x.__setitem__(where := (0, ..., slice(1, 50, 3)), x[where].mul_(2))),
    "an item set": written(lambda x: x.__setitem__((..., 0), -9.0)),
    "words banned": written(lambda x: x.__setitem__((slice(1, None), slice(None), [3, 4]), -9.0)),
    "small ones banned": written(lambda x: x.__setitem__(x < 0, -9.0)),
    "tokens replaced": lambda x, g: (x.__setitem__(g.mask, 0), x.__setitem__(1, g.teacher()[0]), x.logsumexp(-1))[2],
    "a bias added in place": lambda x, g: flat_loss(x.detach().clone().add_(g.bias), g),
    "a teacher written": lambda x, g: (t := g.teacher().detach().clone(), v := t[1:], t.div_(2), v.logsumexp(-1))[3],
    "in a checkpoint": lambda x, g: checkpoint(lambda: flat_loss(g.teacher(), g), use_reentrant=False),
    "in a reentrant one": lambda x, g: checkpoint(lambda _: flat_loss(g.teacher(), g), g.scale, use_reentrant=True),
}


def hooked(x, g):
    x.register_hook(lambda gradient: gradient.clamp(max=1e-3))
    return flat_loss(x, g)


def saved_and_loaded(x, g):
    torch.save(x.detach(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True), copy.deepcopy(x.detach())


def assigned(x, g):
    other = torch.zeros(1, dtype=x.dtype)
    other.data = x
    return other


WHOLE = {
    "over tokens": lambda x, g: (x.sum(1), x.softmax(0).mean(-1), x.view(-1)[::7]),
    "a product": lambda x, g: x.softmax(-1) @ g.other_weight,
    "joined": lambda x, g: torch.cat([x, g.teacher()]).std(),
    "one word": lambda x, g: (x[:, :, 4], x[g.mask, 5], x[[0, 1]]),
    "a copy of a transpose": lambda x, g: (x.transpose(1, 2) * 2).view(BATCH, WORDS, LENGTH).cumsum(1),
    "written through data": written(lambda x: x.data[..., 1:].add_(1)),
    "written without gradient": written(torch.no_grad()(lambda x: x[1:].sub_(x[1:].amax(-1, keepdim=True) / 2).abs_())),
    "other norms": lambda x, g: (x.norm(p=0), x.norm(p=1), x.std(unbiased=False), torch.max(x, other=g.dense).sum(0)),
    "a copied column written": written(lambda x: (x[..., 3].contiguous().zero_(), x[:, 1:, 4].reshape(-1).zero_())),
    "one word written": written(lambda x: x[..., 3].sub_(1)),
    "a row written": written(lambda x: torch.nn.init.eye_(x[0].detach()[:2])),
    "each row written": written(lambda x: [x[:, token].mul_(token) for token in range(LENGTH)]),
    "written, then whole": written(lambda x: (x[1:].div_(2), x[0].add_(x[1]), x.cumsum(0), x.mul_(2))),
    "written, then a hook": lambda x, g: hooked(x.div_(2), g),
    "written, then copied": lambda x, g: torch.tensor(x.div_(2)[1:]),
    "extended without end": lambda x, g: functools.reduce(lambda y, _: y * 1.001, range(400), x).sum(-1),
    "in a transform": lambda x, g: (
        torch.func.grad(lambda scale: flat_loss(x * scale, g))(g.scale),
        torch.vmap(F.cross_entropy)(g.teacher(), g.words),
        torch.func.grad(flat_loss)(g.teacher()[:], g),
    ),
    "a custom function": lambda x, g: Square.apply(x[:, 1:]).sum(-1),
    "a function that returns it": lambda x, g: flat_loss(Reverse.apply(x, False), g),
    "a function that clones it": lambda x, g: flat_loss(Reverse.apply(x, True), g),
    "written, then a function": lambda x, g: (x.div_(2), Square.apply(x))[1],
    "a function, then a hook": lambda x, g: (Square.apply(x), hooked(x, g)),
    "a leaf": lambda x, g: torch.autograd.grad(
        Square.apply(d := x.detach().requires_grad_()).sum() + flat_loss(d, g), d
    ),
    "given to a checkpoint": lambda x, g: (checkpoint(flat_loss, x, g, use_reentrant=False), x.detach().std()),
    "written in a checkpoint": lambda x, g: checkpoint(
        lambda _: (y := g.teacher(), y.div_(2))[0], g.scale, use_reentrant=True
    ).sum(-1),
    "mixed strides": lambda x, g: (g.dense.transpose(0, 1).contiguous() + x.transpose(0, 1)).view(-1, WORDS),
    "a hook": hooked,
    "its gradient": lambda x, g: (x.retain_grad(), torch.autograd.grad(flat_loss(x, g), x)[0])[1],
    "numpy": lambda x, g: torch.from_numpy(x.detach()[0].numpy()),
    "a list": lambda x, g: torch.tensor(x[0, 0].tolist()),
    "pickled": saved_and_loaded,
    "assigned": assigned,
    "a subclass": lambda x, g: x.as_subclass(torch.Tensor).sum(0),
}


def outcome(use, linear, dtype=torch.float64, passes=1):
    """The results, and the gradients of a sum of them in which each element has a factor of its own."""
    given = Given(linear, dtype)
    results = tree_leaves(use(given.logits(), given))
    terms = [
        (each * torch.linspace(1, 2, each.numel()).view(each.shape)).sum() for each in results if each.requires_grad
    ]
    for left in reversed(range(passes)) if terms else ():
        sum(terms).backward(retain_graph=bool(left))
    return [each.detach() for each in results], [leaf.grad for leaf in given.leaves]


def assert_same(actual, expected, tolerance=1e-6):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance, equal_nan=True)


class Largest(TorchDispatchMode):
    """The most rows of logits that an operator has made, where they are not the test's own."""

    rows = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if types and any(kind is not torch.Tensor for kind in types):
            return NotImplemented
        result = op(*args, **kwargs or {})
        if op.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.new_empty):
            self.rows = max(
                self.rows, len(result) * (result.shape[1:] == (WORDS,) and not result.is_meta) if result.ndim else 0
            )
        return result


class Zeros(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.like_the_weight = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if op is torch.ops.aten.new_zeros.default and result.shape == (WORDS, WIDTH):
            self.like_the_weight.append(weakref.ref(result.untyped_storage()))
        return result


@pytest.mark.parametrize("name", CHUNKED)
@pytest.mark.filterwarnings("error:.*degrees of freedom")
@pytest.mark.filterwarnings("ignore:reduction. 'mean' divides", "ignore:size_average", "ignore:Implicit dimension")
def test_a_use_by_rows_needs_one_chunk_at_a_time(name, capsys):
    with Largest() as largest:
        actual = outcome(CHUNKED[name], project)
    assert_same(actual, outcome(CHUNKED[name], F.linear))
    assert largest.rows <= 16 < BATCH * LENGTH
    assert not capsys.readouterr().err


def trls(x, g):
    """GRPO's and ORPO's log-probabilities, row by row in 16 bits, SFT's entropy, and GKD's divergences."""
    utils, gkd = pytest.importorskip("trl.trainer.utils"), pytest.importorskip("trl.experimental.gkd")
    divergences = [
        gkd.GKDTrainer.generalized_jsd_loss(x[:, :-1], g.teacher().detach()[:, :-1], g.labels[:, 1:], beta, 2.0)
        for beta in (0, 0.3, 1)
    ]
    picked = utils.selective_log_softmax_and_entropy(x, g.words, temperature=0.7, row_mask=g.mask)
    return *divergences, *picked, utils.selective_log_softmax(x.detach().bfloat16(), g.words)


def transformers_(x, g):
    from transformers.loss import loss_utils
    from transformers.trainer_pt_utils import LabelSmoother

    losses = [loss(x, g.labels, WORDS) for loss in (loss_utils.ForCausalLMLoss, loss_utils.ForMaskedLMLoss)]
    return *losses, LabelSmoother()({"logits": x}, g.labels, shift_labels=True)


@pytest.mark.parametrize("use", [trls, transformers_])
def test_the_losses_of_libraries_are_chunked(use, capsys):
    assert_same(outcome(use, project), outcome(use, F.linear), 1e-5)
    assert "whole logits" not in capsys.readouterr().err


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_lazy_logits_give_what_trls_kernel_would(dtype, capsys):
    def kernel(logits, index, temperature=1.0, row_mask=None):
        """It computes in float32, and reads nothing of a masked row."""
        words = torch.distributions.Categorical(logits=Reverse.apply(logits, True).float() / temperature)
        return [Reverse.apply(each * row_mask, True) for each in (words.log_prob(index * row_mask), words.entropy())]

    def use(x, g):
        return tuple(utils._fused_logprob_entropy(x, g.labels, temperature=0.7, row_mask=g.mask.long()))

    trl_kernel.patch_kernel(Patcher(), utils := SimpleNamespace(_fused_logprob_entropy=kernel))
    (results, gradients), (expected, theirs) = (outcome(use, each, dtype) for each in (project, F.linear))
    assert_same(results, expected, 1e-4)
    for own, other in zip(gradients[:3], theirs, strict=False):
        assert (own - other).norm() < 10 * torch.finfo(dtype).eps * other.norm()
    assert not capsys.readouterr().err


def test_many_uses_add_to_one_float32_gradient():
    def use(x, g):
        return [F.cross_entropy(x[:, token].float(), g.words[:, token]) for token in range(LENGTH) for _ in range(9)]

    def error(linear):
        given = Given(linear, torch.bfloat16)
        sum(use(given.logits(), given)).backward()
        return (given.weight.grad - exact.weight.grad).norm()

    exact = Given(F.linear, torch.bfloat16)
    sum(use(F.linear(exact.hidden.tanh().double(), exact.weight.double(), exact.bias.double()), exact)).backward()
    assert error(project) < 1.2 * error(F.linear)


@pytest.mark.parametrize(("call", "expected"), [(operator.call, 1), (CHECKPOINT, 0)])
def test_a_loop_of_losses_holds_one_gradient_of_the_weight_and_checkpoints_hold_none(call, expected):
    def use(x, g):
        def loss(token):
            return F.cross_entropy((g.logits() if call is CHECKPOINT else x)[:, token], g.words[:, token])

        with Zeros() as zeros:
            losses = [call(loss, token) for token in range(5)]
        held.append(sum(storage() is not None for storage in zeros.like_the_weight))
        return losses

    held = []
    assert_same(outcome(use, project), outcome(use, F.linear))
    assert held == [expected, 0]


def test_a_gradient_that_was_not_asked_for_is_not_kept():
    def use(x, g):
        return torch.autograd.grad(loss := flat_loss(x, g), g.hidden, retain_graph=True), loss

    assert_same(outcome(use, project), outcome(use, F.linear))


@pytest.mark.parametrize("name", WHOLE)
@pytest.mark.filterwarnings("ignore:To copy construct")
def test_any_other_use_gets_the_whole_tensor(name):
    assert_same(outcome(WHOLE[name], project), outcome(WHOLE[name], F.linear))


def test_such_a_use_is_reported_once_with_its_line(capsys):
    for _ in range(2):
        Given(project).logits().cumsum(1)
    (note,) = capsys.readouterr().err.splitlines()
    assert f"test_lazy_logits.py:{test_such_a_use_is_reported_once_with_its_line.__code__.co_firstlineno + 2} " in note
    assert "(54.4 KiB), for cumsum" in note


@pytest.mark.parametrize("name", ["mean", "log-probabilities"])
def test_a_second_backward_pass_and_a_gradient_penalty(name):
    def penalty(x, g):
        return torch.autograd.grad(CHUNKED[name](x * g.hidden[..., :1], g).sum(), g.hidden, create_graph=True)[0]

    assert_same(outcome(CHUNKED[name], project, passes=2), outcome(CHUNKED[name], F.linear, passes=2))
    assert_same(outcome(penalty, project), outcome(penalty, F.linear))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["mean", "log-probabilities"])
def test_autocast_holds_after_its_block(name, dtype):
    def use(_, g):
        with torch.autocast("cpu", dtype):
            logits = g.logits()
            inside = CHUNKED[name](logits, g)
        return inside, CHUNKED[name](logits.float(), g)

    (results, gradients), (expected, theirs) = (outcome(use, each, torch.float32) for each in (project, F.linear))
    assert_same(results, expected, 1e-5)
    for own, other in zip(gradients[:3], theirs, strict=False):
        assert (own - other).norm() < 4 * torch.finfo(dtype).eps * other.norm()


def test_float16_gradients_get_the_loss_scale_before_they_can_underflow():
    def use(x, g):
        return flat_loss(x.float() * 1e-9, g) * 2.0**30

    (_, gradients), (_, expected) = (outcome(use, each, torch.float16) for each in (project, F.linear))
    assert (gradients[1] - expected[1]).norm() < 0.01 * expected[1].norm()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_logits_keep_their_values_when_the_weight_is_stepped(mode):
    given = Given(project)
    with mode():
        logits, expected = given.logits() * given.scale, Given(F.linear).logits() * given.scale
    given.weight.data.zero_(), given.scale.data.zero_()
    with mode():
        assert_same([logits.argmax(-1), logits.sum(0)], [expected.argmax(-1), expected.sum(0)])


def test_many_tokens_get_larger_chunks_and_not_more():
    logits = project(torch.ones(100_000, 2), torch.ones(5, 2), None)
    sizes = [len(rows) for _, rows in logits.matrix.chunks()]
    assert (len(sizes), sum(sizes)) == (511, 100_000)


def test_a_few_rows_that_are_kept_hold_no_weight():
    with torch.no_grad():
        kept, expected = (Given(linear).logits()[:, -1].softmax(-1) for linear in (project, F.linear))
    assert type(kept) is torch.Tensor
    assert_same(kept, expected)


def test_a_loss_that_is_kept_holds_no_weight_after_its_backward_pass():
    given = Given(project)
    logits = given.logits()
    held = [weakref.ref(value.untyped_storage()) for value, _ in logits.operands.values()]
    loss = flat_loss(logits, given) + logits.logsumexp(-1).sum()
    gc.disable()
    try:
        del logits
        loss.backward()
        assert [storage() for storage in held] == [None] * 3
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("use", "words"),
    [
        (lambda x, g: (flat_loss(x, g), x.retain_grad()), "asks for the gradient of logits"),
        (lambda x, g: torch.autograd.grad(flat_loss(x, g), x), "asks for the gradient of logits"),
        (lambda x, g: (v := x[:, 1:], v.transpose(1, 2), v.retain_grad()), "asks for the gradient of logits"),
        (lambda x, g: (x.cumsum_(0), torch.tensor(x)), "to code such as TorchScript"),
        (lambda x, g: (x[:, 1:], setattr(x, "data", g.dense)), "from which a view was taken"),
        (lambda x, g: (y := x + g.dense, g.dense.zero_(), y.sum(-1)), "changed in place"),
    ],
)
@pytest.mark.filterwarnings("ignore:To copy construct")
def test_what_would_differ_is_refused(use, words):
    given = Given(project)
    with pytest.raises(shardfit.ShardfitError, match=f"test_lazy_logits.py:.*{words}.*--logits whole"):
        use(given.logits(), given)
