"""Which tensors keep their values, and what stands in for those that only a real run has."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from shardfit.patching.patcher import Patcher
from shardfit.simulate.fake_storage import Like, tag_of
from shardfit.simulate.memory_tracker import tracker
from shardfit.spec.errors import NO_FORECAST, UntraceableError
from shardfit.spec.frames import calling_line
from shardfit.spec.usage import Guess
from shardfit.torch_private import Operator

aten = torch.ops.aten
_MOST_INTEGERS = 2**22  # the tokens or the mask of any batch
_MOST_FLOATS = 2**16
_MOST_GUESSED_FLOATS = 64  # a loss, a norm, a few metrics
# These return positions along a dimension: its place among their arguments, and its default.
_RANKING = {aten.topk: (2, -1), aten.sort: (1, -1), aten.multinomial: (9, -1)}
_PICKING = (aten.argmax, aten.argmin, aten.max, aten.min)


def untraceable(op: object) -> UntraceableError:
    return UntraceableError(
        f"{op}, at {calling_line() or 'no line of the model'}, cannot be traced: the size of its result is only known "
        f"in a real run. {NO_FORECAST}"
    )


def keeps_values(like: Like, guessed: bool, on_gpu: bool = False) -> bool:
    count = like.nbytes // like.dtype.itemsize
    if like.dtype in (torch.uint8, torch.int8) and (guessed or on_gpu):  # a quantized weight, and no pickled object
        return count <= _MOST_FLOATS
    if like.dtype.is_floating_point or like.dtype.is_complex:
        return count <= (_MOST_GUESSED_FLOATS if guessed else _MOST_FLOATS)
    return count <= _MOST_INTEGERS


def stand_in(op: Operator, args: Any, kwargs: dict[str, Any], like: Like) -> torch.Tensor:
    """Values with which a run goes on as usual: finite, no overflow, no end of text, tokens spread over experts."""
    packet, values = op.overloadpacket, torch.empty_strided(like.shape, like.stride, dtype=like.dtype, device="cpu")
    if like.dtype is torch.bool:
        return values.fill_(packet is aten.all)
    if like.dtype is torch.int64 and packet in _RANKING and args[0].ndim:
        position, default = _RANKING[packet]
        size = args[0].shape[args[position] if len(args) > position else kwargs.get("dim", default)]
        first = size // 2 if packet is aten.multinomial else 0
        return values.copy_(((first + torch.arange(math.prod(like.shape), device="cpu")) % size).view(like.shape))
    if like.dtype is torch.int64 and packet in _PICKING and args[0].is_floating_point():
        return values.fill_(args[0].numel() // max(1, values.numel()) // 2)
    return values.fill_(1)


def note_guess(operation: str, sets_shape: bool) -> None:
    if line := calling_line():
        tracker().guesses[Guess(line, operation, sets_shape)] = None


@contextlib.contextmanager
def as_upper_bound() -> Iterator[None]:
    """The sizes that are guessed in this block are the largest possible, and so leave the verdict certain."""
    guesses = tracker().guesses
    earlier = set(guesses)
    yield
    for guess in [guess for guess in guesses if guess not in earlier]:
        del guesses[guess]
        guesses[Guess(guess.line, guess.operation, sets_shape=False)] = None


def watch_reading() -> None:
    """These go straight to a tensor's memory, past the operators."""

    def read(original: Callable[..., Any], tensor: Any, *args: Any, **kwargs: Any) -> Any:
        if type(tensor) in (torch.Tensor, torch.nn.Parameter) and (tag := tag_of(tensor)) and tag.guessed:
            note_guess(f".{original.__name__}()", sets_shape=False)
        return original(tensor, *args, **kwargs)

    for name in ("tolist", "numpy"):
        Patcher().wrap(torch.Tensor, name, read)
