"""Weights that the script makes or loads itself. When the host is short, they move to files until `prepare()`.

The script's own code makes and fills them, so values and random numbers are what they would be. A weight moves by an
assignment to its `.data`, and only while no other tensor shows its memory, so no alias is ever broken.

The host is *short* if this rank's share would not hold the process and all such weights with the usual reserve.
"""

import os
import threading
import weakref
from collections.abc import Iterable, Iterator

import torch
from torch import nn

from shardfit import torch_private
from shardfit.distributed.context import context
from shardfit.distributed.devices import is_host
from shardfit.lazy.file_tensors import FileTensors, on_storage
from shardfit.lazy.host_share import HostShare
from shardfit.machine.allocator import trim_heap
from shardfit.spec.capacity import ACTIVATION_RESERVE
from shardfit.spec.errors import ShardfitError
from shardfit.spec.notices import announce, say

SMALLEST = 64 * 2**10  # of the weights that move
STEP = 8 * 2**20  # of new weights between two measurements


class _Pending(threading.local):
    """A thread moves only the weights that it has made, which no other is likely to be computing with."""

    def __init__(self) -> None:
        self.modules = weakref.WeakValueDictionary[int, nn.Module]()  # that may have weights in memory, by id
        self.unmeasured = 0
        # The storages that have been counted, and whether that was since the last `prepare()` or optimizer step.
        self.counted = weakref.WeakKeyDictionary[torch.UntypedStorage, bool]()


class OwnWeights:
    """A component of the context. It is told of new weights by `memory/weight_watch.py`.

    It refers to modules, because `torch.utils.swap_tensors` refuses a weight that has a weak reference.
    """

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._pending = _Pending()
        self._owners = weakref.WeakValueDictionary[int, nn.Module]()  # by the ids of their weights
        self._placed = weakref.WeakValueDictionary[int, nn.Module]()
        self._untouched = 0  # at most. Initialisation may come long after construction, and tells nobody
        self._added = 0  # at most, since the last `prepare()` or optimizer step
        self._is_building = True  # so that a file which is loaded is likely to hold weights
        self._stepped = weakref.WeakKeyDictionary[torch.optim.Optimizer, int]()  # the id of its state at the time
        self._has_announced = self._has_warned = False
        self.is_near = False  # the host would be short if the weights had twice their size

    def watches(self, module: nn.Module) -> bool:
        return os.getpid() == self._pid and self._placed.get(id(module)) is not module

    def owner_of(self, weight: torch.Tensor) -> nn.Module | None:
        return self._owners.get(id(weight))

    def add(self, module: nn.Module, weights: Iterable[torch.Tensor | None]) -> None:
        """These weights are the module's, or are about to be, and may have new memory."""
        for weight in weights:
            if weight is not None and is_large_host_tensor(weight) and self.watches(module):
                self._pending.modules[id(module)] = self._owners[id(weight)] = module
                if (storage := weight.untyped_storage()) not in self._pending.counted:
                    self._pending.counted[storage] = self._is_building = True
                    self._pending.unmeasured += storage.nbytes()
                    self._untouched += storage.nbytes()
                    self._added += storage.nbytes()

    def check(self) -> None:
        """Move the weights if enough have come since the last time, and the host is short."""
        if self._pending.unmeasured >= STEP:
            self.make_room()

    def make_room(self, coming: int = 0) -> bool:
        """Move the weights if the host is short, or would be with so many bytes more. Returns whether it is."""
        self._pending.unmeasured = 0
        if os.getpid() != self._pid or not self._is_short(coming, ACTIVATION_RESERVE):
            return False
        for key, module in list(self._pending.modules.items()):
            left = [weight for weight in _in_memory(module) if not self._move(weight)]
            if not left:
                del self._pending.modules[key]
        trim_heap()
        return True

    def sends_to_files(self, size: int) -> bool:
        """For a file that is about to be loaded. In training it is data, and only goes there if it cannot stay."""
        is_needed = self._is_building or self._is_short(size - context().get(FileTensors).nbytes, reserve=0)
        return is_needed and self.make_room(size)

    def in_file(self, storage: torch.UntypedStorage) -> torch.UntypedStorage:
        """A copy in a file. If the disk cannot take one, the same storage, while the node's memory lasts."""
        files = context().get(FileTensors)
        try:
            moved = files.copy_storage(storage)
        except ShardfitError as error:
            host = context().get(HostShare)
            if host.free_on_node() < host.untouched(storage) + STEP:
                raise
            if not self._has_warned:
                self._has_warned = True
                say(f"warning: weights stay in the host's memory, which may run short, because {error}")
            return storage
        self._pending.counted.setdefault(moved, False)
        if not self._has_announced:
            self._has_announced = True
            announce(
                "note: the host has no room for each rank's copy of the weights that the script makes or loads, "
                f"so they lie in files in {files.folder} (--offload-dir, --host-memory)"
            )
        return moved

    def hand_over(self, models: Iterable[nn.Module]) -> None:
        """To `prepare()`, which places their weights from here on."""
        self.make_room()
        for module in (module for model in models for module in model.modules()):
            self._placed[id(module)] = module
            self._pending.modules.pop(id(module), None)
        self._end_building()

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        """State that was loaded into files returns to memory, or every step would write it to the disk."""
        if self._is_building or self.is_near:
            self._end_building()
        if self._has_announced and self._stepped.get(optimizer) != id(optimizer.state):
            self._stepped[optimizer] = id(optimizer.state)  # `load_state_dict` makes a new one
            _load(value for state in optimizer.state.values() for value in torch_private.leaves(state))

    def _end_building(self) -> None:
        self._added, self._is_building, self.is_near = 0, False, False
        self._pending.counted.update(dict.fromkeys(self._pending.counted, False))

    def _is_short(self, coming: int, reserve: float) -> bool:
        host = context().get(HostShare)
        share, held = host.measure()
        room = int(share * (1 - reserve)) - held - context().get(FileTensors).nbytes - coming
        if 0 <= room < self._untouched + self._added:  # some of what was counted may be gone
            alive = [(storage.nbytes(), is_recent) for storage, is_recent in self._pending.counted.items()]
            self._untouched = min(self._untouched, sum(size for size, _ in alive))
            self._added = sum(size for size, is_recent in alive if is_recent)
        self.is_near |= room < self._untouched + self._added
        if 0 <= room < self._untouched:
            self._untouched = sum(host.untouched(storage) for storage in self._storages())
        return room < self._untouched

    def _storages(self) -> Iterator[torch.UntypedStorage]:
        modules = list(self._pending.modules.values())
        yield from dict.fromkeys(weight.untyped_storage() for module in modules for weight in _in_memory(module))

    def _move(self, weight: torch.Tensor) -> bool:
        if torch_private.storage_users(weight) > 1:
            return False
        with torch.inference_mode(weight.is_inference()):
            storage = self.in_file(weight.untyped_storage())
            if storage is not weight.untyped_storage():
                torch_private.set_data(weight, on_storage(storage, weight))
        return context().get(FileTensors).holds(weight)


def is_large_host_tensor(tensor: torch.Tensor) -> bool:
    """And a plain one, whose values are just the bytes of its storage."""
    if type(tensor) not in (nn.Parameter, torch.Tensor) or not is_host(tensor.device):
        return False
    is_plain = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj())
    return is_plain and tensor.nbytes >= SMALLEST and torch_private.has_storage(tensor)


def in_files(weights: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    files = context().get(FileTensors)
    return [weight for weight in weights if is_large_host_tensor(weight) and files.holds(weight)]


def load_trained_weights(model: nn.Module) -> None:
    """For a replica on the host, or every step would write them to the disk."""
    _load(weight for weight in model.parameters() if weight.requires_grad)


def _load(tensors: Iterable[torch.Tensor]) -> None:
    for tensor in in_files(tensors):
        if torch_private.storage_users(tensor) == 1:
            torch_private.set_data(tensor, tensor.detach().clone())


def is_pinned(tensor: torch.Tensor) -> bool:
    """See `HostShare.is_pinned`. Only a plain tensor is asked."""
    is_plain = type(tensor) in (nn.Parameter, torch.Tensor) and tensor.layout == torch.strided
    has_memory = is_plain and is_host(tensor.device) and torch_private.has_storage(tensor)
    return has_memory and context().get(HostShare).is_pinned(tensor.untyped_storage())


def new_value(like: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Memory for the whole of a weight that is about to be written. On a host that is short it lies in a file."""
    own = context().find(OwnWeights)
    is_short = own and is_host(device) and like.nbytes >= SMALLEST and own.make_room(like.nbytes)
    value = torch.empty(like.shape, dtype=like.dtype, device=device)
    return on_storage(own.in_file(value.untyped_storage()), value) if own and is_short else value


def _in_memory(module: nn.Module) -> list[torch.Tensor]:
    """Its own large weights in torch's own memory. Others belong to numpy, to a file or to several processes."""
    host = context().get(HostShare)
    weights = filter(is_large_host_tensor, module.parameters(recurse=False))
    return [weight for weight in weights if host.is_own(weight.untyped_storage())]
