"""The outputs that Trainer keeps for `compute_metrics` and `predict`: on the device, on the host, or on disk.

Trainer gathers each batch onto every rank's device, and concatenates it to all earlier ones there. That stays so while
there is room to spare. The size of the whole evaluation is projected from its largest batch so far, so outputs that
will not fit leave the device with their first batch.
"""

import contextlib
import functools
import math
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from accelerate.utils import recursively_apply
from transformers.trainer_pt_utils import EvalLoopContainer, nested_numpify
from transformers.trainer_utils import has_length

from shardfit.distributed.context import context
from shardfit.distributed.devices import is_host
from shardfit.distributed.ranks import all_gather_object
from shardfit.lazy.file_tensors import FileTensors
from shardfit.memory import host_batches
from shardfit.memory.budgets import Budgets, request_from
from shardfit.memory.heap import Heap
from shardfit.memory.host_batches import HostBatches, numpy_dtype, to_host
from shardfit.patching.patcher import Function, Patcher
from shardfit.spec.capacity import DEVICE_FLAG, HOST_FLAG
from shardfit.spec.errors import ShardfitError
from shardfit.spec.notices import announce
from shardfit.spec.parallel_plan import ParallelRequest
from shardfit.spec.sizes import format_size

_HOST = torch.device("cpu")
_SMALL = 2**20  # outputs below this, such as losses, are not worth a look at the memory
# Outputs may take this part of the free memory. The rest is for forward passes, and for the copies that a metric makes.
_SHARE = 1 / 2
_GATHER_COPIES = 3  # gloo's buffer, the ranks' tensors, and their concatenation


@dataclass
class _EvaluationLoop:
    request: ParallelRequest
    device: torch.device
    batches: int | None  # None for a loader without a length
    batches_on_device: int | None  # `eval_accumulation_steps`
    gathers_to_host: bool = False

    def free(self, device: torch.device) -> int:
        return context().get(Budgets).free(self.request, device)

    def allocate(self, shape: Sequence[int], dtype: torch.dtype, total: int, held: int) -> torch.Tensor:
        """For a part of outputs of `total` bytes, of which `held` are in the host's memory."""
        size = math.prod(shape) * dtype.itemsize
        total, files = max(total, size), context().get(FileTensors)
        if total < _SMALL:
            return torch.empty(shape, dtype=dtype, device=_HOST)
        if is_host(self.device):
            context().get(Heap).when_short()
        if total > _SHARE * ((free := self.free(_HOST)) + held):
            try:
                tensor = files.empty(shape, dtype)
            except ShardfitError:  # no disk has room
                if total - held > free:
                    raise
            else:
                _note(total, f"in a file in {files.folder}", f"{HOST_FLAG}, --offload-dir")
                return tensor
        _note(total, "on the host, in one copy", HOST_FLAG if is_host(self.device) else DEVICE_FLAG)
        return torch.empty(shape, dtype=dtype, device=_HOST)


class Evaluations:
    """A component of the context."""

    def __init__(self) -> None:
        self.running: _EvaluationLoop | None = None
        self.notes: dict[str, str] = {}  # by where the outputs went


def patch_evaluation(patcher: Patcher, trainer: ModuleType) -> None:
    patcher.set(trainer, "EvalLoopContainer", KeptOutputs)
    patcher.wrap(trainer.Trainer, "evaluation_loop", _within_memory)


def _within_memory(original: Function, trainer: Any, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
    accelerator, evaluations = trainer.accelerator, context().get(Evaluations)
    evaluation = _EvaluationLoop(
        getattr(accelerator, "_request", None) or request_from(),
        accelerator.device,
        len(dataloader) if has_length(dataloader) else None,
        trainer.args.eval_accumulation_steps,
    )
    outer, evaluations.running = evaluations.running, evaluation  # a callback may evaluate too
    try:
        with _gathering_within_memory(trainer, evaluation):
            return original(trainer, dataloader, *args, **kwargs)
    finally:
        evaluations.running = outer


@contextlib.contextmanager
def _gathering_within_memory(trainer: Any, evaluation: _EvaluationLoop) -> Iterator[None]:
    """Only for Accelerate's gathering of tensors. With `batch_eval_metrics`, the metric gets them on the device."""
    gather, accelerator = trainer.gather_function, trainer.accelerator
    is_plain = getattr(getattr(gather, "func", gather), "__self__", None) is accelerator
    takes_objects = getattr(gather, "keywords", {}).get("use_gather_object")
    own = functools.partial(_gather, evaluation, gather, accelerator.num_processes)
    if is_plain and not takes_objects and not trainer.args.batch_eval_metrics and accelerator.num_processes > 1:
        trainer.gather_function = own
    try:
        yield
    finally:
        if trainer.gather_function is own:  # a loop that ends replaces it
            trainer.gather_function = gather


def _gather(evaluation: _EvaluationLoop, gather: Function, ranks: int, batch: Any, **options: Any) -> Any:
    """A gathered batch may exceed the device. The ranks' batches have one shape, so they all vote or none does."""
    leaves = _leaves(batch)
    size = ranks * sum(leaf.nbytes for leaf in leaves) if all(map(torch.is_tensor, leaves)) and not options else 0
    if size <= 2 * host_batches.PIECE_BYTES:
        return gather(batch, **options)
    if not any(all_gather_object(_GATHER_COPIES * size > evaluation.free(evaluation.device))):
        return gather(batch)
    evaluation.gathers_to_host = True

    def in_pieces(tensor: torch.Tensor) -> Any:
        """Of columns, so that `gather` still drops the rows that pad the last batch."""
        if tensor.ndim < 2 or not tensor.numel():
            return gather(tensor)
        width = max(1, host_batches.PIECE_BYTES // (ranks * len(tensor) * tensor.itemsize))
        columns = tensor.flatten(1)
        shape = len(gather(columns[:, :1])), *tensor.shape[1:]
        gathered = evaluation.allocate(shape, numpy_dtype(tensor), size * (evaluation.batches or 1), held=0)
        for into, piece in zip(gathered.flatten(1).split(width, 1), columns.split(width, 1), strict=True):
            into.copy_(gather(piece))
        return gathered

    return recursively_apply(in_pieces, batch)


class KeptOutputs(EvalLoopContainer):
    """Trainer's container, until its outputs must move. From then on it has `HostBatches` in place of its tensors."""

    tensors: Any
    arrays: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.device_bytes = self.host_bytes = 0  # the peaks that Trainer's own way is projected to reach
        self._evaluation = context().get(Evaluations).running
        self._seen = self._largest = self._as_arrays = 0
        self._in_memory: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
        self._moved: Any = None

    def add(self, tensors: Any) -> None:
        self._seen += 1
        if self._evaluation is None or not all(map(torch.is_tensor, leaves := _leaves(tensors))):
            super().add(tensors)
            return
        has_grown = self._project(self._evaluation, leaves)
        if self._moved is None and (self._evaluation.gathers_to_host or (has_grown and not self._has_room())):
            self._move_earlier_batches()
        if self._moved is None:
            super().add(tensors)
        else:
            self._append(tensors, 1)

    def get_arrays(self) -> Any:
        if self._moved is None:
            return super().get_arrays()
        if self.do_nested_concat and self._moved:
            self._moved = [_map(lambda batches: batches.join(self.padding_index), self._moved[0])]
        arrays, self._moved = nested_numpify(self._moved), None
        self.arrays = arrays[0] if self.do_nested_concat else arrays
        return self.arrays

    def _project(self, evaluation: _EvaluationLoop, leaves: list[torch.Tensor]) -> bool:
        """Returns whether the projection has grown. Without a length, it is to the next power of two."""
        batches = max(evaluation.batches or 0, self._seen) if evaluation.batches else 2 ** self._seen.bit_length()
        self._largest = max(self._largest, sum(leaf.nbytes for leaf in leaves))
        as_arrays = batches * sum(leaf.numel() * numpy_dtype(leaf).itemsize for leaf in leaves)
        if as_arrays <= self._as_arrays:
            return False
        copies, on_device = 1 + self.do_nested_concat, min(batches, evaluation.batches_on_device or batches)
        self._as_arrays, self.device_bytes = as_arrays, copies * on_device * self._largest
        self.host_bytes = as_arrays * (copies if on_device < batches else 1)
        return True

    def _has_room(self) -> bool:
        assert self._evaluation
        if self._as_arrays < _SMALL:
            return True
        device, free = self._evaluation.device, self._evaluation.free
        tensors, arrays = (sum(leaf.nbytes for leaf in _leaves(held)) for held in (self.tensors, self.arrays))
        if is_host(device):
            return max(self.device_bytes, self.host_bytes) <= _SHARE * (free(_HOST) + tensors + arrays)
        fits_device = self.device_bytes <= _SHARE * (free(device) + tensors)
        return fits_device and self.host_bytes <= _SHARE * (free(_HOST) + arrays)

    def _move_earlier_batches(self) -> None:
        earlier = [held for held in (self.arrays, self.tensors) if held is not None]
        self._moved, self.arrays, self.tensors = [], None, None
        # Where `eval_accumulation_steps` has split them, the count only sets how many rows are reserved.
        for held in earlier:
            for batch in [held] if self.do_nested_concat else held:
                self._append(_map(torch.as_tensor, batch), self._seen - 1)

    def _append(self, batch: Any, batches: int) -> None:
        if not self.do_nested_concat:
            self._moved.append(_map(lambda tensor: to_host(tensor, self._allocate), batch))
            return
        assert self._evaluation
        expected = self._evaluation.batches or 1
        self._moved = self._moved or [_map(lambda _: HostBatches(self._allocate, expected), batch)]
        _map(lambda kept, tensor: kept.append(tensor, batches), self._moved[0], batch)

    def _allocate(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        assert self._evaluation
        held = sum(tensor.nbytes for tensor in self._in_memory.values())
        tensor = self._evaluation.allocate(shape, dtype, self._as_arrays, held)
        if not context().get(FileTensors).holds(tensor):
            self._in_memory[id(tensor)] = tensor
        return tensor


def _note(size: int, place: str, flags: str) -> None:
    if place not in (notes := context().get(Evaluations).notes):
        notes[place] = (
            f"each rank keeps about {format_size(size)} of an evaluation's outputs {place}; same values ({flags})"
        )
        announce(f"note: {notes[place]}")


def _map(function: Callable[..., Any], first: Any, *others: Any) -> Any:
    """Over the structures that Trainer concatenates, and as it rebuilds them."""
    kind: Any = type(first)
    if isinstance(first, list | tuple):
        return kind(_map(function, *items) for items in zip(first, *others, strict=False))
    if isinstance(first, Mapping):
        return kind({key: _map(function, value, *(other[key] for other in others)) for key, value in first.items()})
    return function(first, *others)


def _leaves(value: Any) -> list[Any]:
    if isinstance(value, list | tuple | Mapping):
        return [leaf for item in (value.values() if isinstance(value, Mapping) else value) for leaf in _leaves(item)]
    return [] if value is None else [value]
