"""The memory that one call of a block takes: measured where it has run on such inputs, and otherwise scaled."""

import math
import weakref
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn

from shardfit import torch_private
from shardfit.train.activation_checkpoint import cached_tensors
from shardfit.train.block_calls import BlockCall

_MOST_SAMPLES = 16  # of a kind of block
_FLOAT32 = 4
_SAVED_PER_WIDTH = 1.25  # before any measurement: a layer saves about its input and its output


class BlockInputs(NamedTuple):
    """What decides a call's memory. The *hidden states* are its first tensor of floats."""

    shapes: tuple[torch.Size, ...]  # of all tensors
    hidden: torch.Size
    elements: int  # of the hidden states, and of any other tensor that needs a gradient
    itemsize: int
    mode: tuple[bool, ...]  # training, autocast, and whether the hidden states need a gradient
    is_checkpointed: bool

    @classmethod
    def of(cls, call: BlockCall) -> "BlockInputs | None":
        tensors = [tensor for tensor in call.tensors if not tensor.is_nested]
        if not (floats := [tensor for tensor in tensors if tensor.is_floating_point() and tensor.ndim > 1]):
            return None
        hidden = floats[0]
        elements = sum(each.numel() for each in floats if each is hidden or each.requires_grad)
        mode = call.block.training, torch_private.is_any_autocast_enabled(), hidden.requires_grad
        shapes = tuple(tensor.shape for tensor in tensors)
        return cls(shapes, hidden.shape, max(1, elements), hidden.element_size(), mode, call.is_checkpointed)

    @property
    def features(self) -> int:
        """An image has its channels first."""
        return max(1, self.hidden[1 if len(self.hidden) > 3 else -1])

    @property
    def tokens(self) -> int:
        return self.elements // self.features

    @property
    def length(self) -> int:
        """Of a sequence, whose square attention may take."""
        return max(1, math.prod(self.hidden[2:]) if len(self.hidden) > 3 else self.hidden[-2])

    @property
    def nbytes(self) -> int:
        return self.elements * self.itemsize


class BlockCost(NamedTuple):
    input: int
    saved: int  # besides the input. Recomputing frees it
    lasting: int  # which recomputing does not free: a cache, and autocast's copies of weights
    largest: int  # of the saved tensors
    is_measured: bool = False  # on these very inputs

    @property
    def scratch(self) -> int:
        """An operator's backward pass has the gradients of its output and of an input, beside the residual's."""
        return 2 * (self.largest + self.input)

    def times(self, factor: float) -> "BlockCost":
        input, saved, lasting, largest = (int(size * factor) for size in self[:-1])
        return BlockCost(input, saved, lasting, largest)


@dataclass
class _SavedBytes:
    """Bytes, by how they grow."""

    linear: int = 0
    square: int = 0
    largest_linear: int = 0
    largest_square: int = 0
    cache: int = 0
    constant: int = 0


class BlockKind:
    """The blocks that have one class and the same weights, and so take the same memory."""

    def __init__(self, block: nn.Module) -> None:
        self._matrices = [shape for part in block.modules() for shape in _matrices(part)]
        self._samples: dict[tuple[BlockInputs, bool], _SavedBytes] = {}
        self.writes_to_inputs = False  # so it cannot be run again on them

    @staticmethod
    def key_of(block: nn.Module) -> object:
        return type(block), tuple((weight.shape, weight.requires_grad) for weight in block.parameters())

    @property
    def is_unknown(self) -> bool:
        return not self._samples

    def has_measured(self, inputs: BlockInputs, tiled: bool) -> bool:
        return (inputs, tiled) in self._samples

    def cost(self, inputs: BlockInputs, tiled: bool) -> BlockCost:
        alike = [then for (then, was_tiled), sample in self._samples.items() if was_tiled == tiled and sample.linear]
        if alike:
            then = min(alike, key=lambda then: _distance(then, inputs))
            return _scaled(self._samples[then, tiled], then, inputs)._replace(is_measured=then == inputs)
        if not tiled:
            return self._guess(inputs)
        whole = self.cost(inputs, tiled=False)
        return whole._replace(saved=whole.saved // 2, largest=whole.input, is_measured=False)

    def _guess(self, inputs: BlockInputs) -> BlockCost:
        row = inputs.tokens * inputs.itemsize
        saved = int(_SAVED_PER_WIDTH * row * sum(map(sum, self._matrices)))
        largest = max(row * max((long for _, long in self._matrices), default=0), inputs.elements * _FLOAT32)
        return BlockCost(inputs.nbytes, saved, 0, largest)

    def add(self, inputs: BlockInputs, tiled: bool, measurement: "Measurement") -> None:
        sample = _SavedBytes(cache=measurement.cached)
        for shape, size in measurement.saved:
            if len(shape) == 2 and tuple(sorted(shape)) in self._matrices and inputs.tokens not in shape:
                sample.constant += size
            elif len(shape) > 2 and shape[-1] == shape[-2] >= inputs.length:
                sample.square, sample.largest_square = sample.square + size, max(sample.largest_square, size)
            else:
                sample.linear, sample.largest_linear = sample.linear + size, max(sample.largest_linear, size)
        self._samples[inputs, tiled] = sample
        if len(self._samples) > _MOST_SAMPLES:
            del self._samples[next(iter(self._samples))]
        self.writes_to_inputs |= measurement.has_written


class Measurement:
    """What one call saves for the backward pass. It changes nothing about how that is saved."""

    def __init__(self, call: BlockCall) -> None:
        self.saved: list[tuple[torch.Size, int]] = []
        self.cached, self.has_written = 0, False
        self._call, self._first_node = call, torch_private.next_node_number()
        self._seen: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._writes = self._write_counts()
        self._was_cached = self._cached_bytes()
        for tensor in call.tensors:
            self._new_bytes(tensor)
        call.on_save = self._note

    def end(self, output: object) -> None:
        self._call.on_save = None
        outputs = [leaf for leaf in torch_private.leaves(output) if isinstance(leaf, torch.Tensor)]
        for tensor in torch_private.saved_in_graph(outputs, self._first_node):
            self._note(tensor)
        self.has_written = self._writes != self._write_counts()
        self.cached = max(0, self._cached_bytes() - self._was_cached)

    def _note(self, tensor: torch.Tensor) -> None:
        if size := self._new_bytes(tensor):
            self.saved.append((tensor.shape, size))

    def _new_bytes(self, tensor: torch.Tensor) -> int:
        """None for a weight, or for a storage that has been counted."""
        if type(tensor) is not torch.Tensor or isinstance(torch_private.view_base(tensor), nn.Parameter):
            return 0
        if tensor.is_nested or not torch_private.has_storage(tensor) or tensor.untyped_storage() in self._seen:
            return 0
        self._seen.add(tensor.untyped_storage())
        return tensor.untyped_storage().nbytes()

    def _cached_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in cached_tensors((self._call.args, self._call.kwargs)))

    def _write_counts(self) -> list[int]:
        return [torch_private.write_count(tensor) for tensor in self._call.tensors if not tensor.is_inference()]


def _matrices(module: nn.Module) -> list[tuple[int, ...]]:
    """The two widths of each of its own weights, in order. A quantized layer's weight does not have them."""
    widths = [getattr(module, name, None) for name in ("in_features", "out_features")]
    shapes = [tuple(weight.shape) for weight in module.parameters(recurse=False) if weight.ndim > 1]
    if shapes and all(type(width) is int for width in widths):
        return [tuple(sorted(widths))]  # type: ignore[arg-type]
    return [tuple(sorted(shape)[-2:]) for shape in shapes]


def _distance(then: BlockInputs, now: BlockInputs) -> tuple[bool, bool, float]:
    return then != now, then.mode != now.mode, abs(math.log(now.elements / then.elements))


def _scaled(sample: _SavedBytes, then: BlockInputs, now: BlockInputs) -> BlockCost:
    linear = now.nbytes / then.nbytes
    square = linear * now.length / then.length
    return BlockCost(
        input=now.nbytes,
        saved=int(sample.linear * linear + sample.square * square),
        lasting=int(sample.cache * linear) + sample.constant,
        largest=int(max(sample.largest_linear * linear, sample.largest_square * square)),
    )
