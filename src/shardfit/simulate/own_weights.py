"""The script's own weights in a simulation: what `torch.load` gives is counted, and nothing is written to a file."""

import os
import zipfile
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.serialization import config

from shardfit import torch_private
from shardfit.distributed.context import context
from shardfit.lazy.file_tensors import FileTensors
from shardfit.lazy.host_share import HostShare
from shardfit.machine.usage import held_by
from shardfit.offload.settings import OffloadSettings
from shardfit.patching.patcher import Function, Patcher
from shardfit.simulate.fake_storage import CPU, GPU, Tag, block_of, fake_like
from shardfit.simulate.memory_tracker import HOST, Block, tracker
from shardfit.spec import allowances
from shardfit.spec.hardware import MOST_MEMORY, Hardware

_UNLIMITED = 2**62  # the forecast reports what was used
_BEFORE_TORCHS_OWN = 1  # a priority among the functions that restore a storage to its device


class SimulatedFiles(FileTensors):
    """A storage stays where it is, and no longer counts."""

    def __init__(self) -> None:
        super().__init__()
        self._blocks: list[Block] = []
        self.peak = 0

    @property
    def nbytes(self) -> int:
        return sum(block.size for block in self._blocks)

    def holds(self, tensor: torch.Tensor) -> bool:
        return bool((block := block_of(tensor)) and block.is_in_file)

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return self.copy(fake_like(torch.empty(shape, dtype=dtype, device="meta"), CPU, pools=0))

    def open_for_offload(self, makes_folder: bool) -> int:
        return _UNLIMITED

    def for_offload(self, like: torch.Tensor) -> torch.Tensor:
        others, tensor = tracker().disk - self.peak, super().for_offload(like)
        tracker().disk = others + self.peak
        return tensor

    def fetch(self, tensors: Sequence[torch.Tensor], writes: bool = False) -> Callable[[], None]:
        """As if the host kept none of the files in its cache."""
        tracker().spend("disk_bytes", (1 + writes) * sum(tensor.nbytes for tensor in tensors if self.holds(tensor)))
        return lambda: None

    def read_ahead(self, tensors: Sequence[torch.Tensor]) -> None:
        return None

    def copy_storage(self, storage: Any) -> Any:
        if (tag := getattr(storage, "tag", None)) and not tag.block.is_in_file:
            tracker().move_to_file(tag.block)
            self._blocks.append(tag.block)
            growth = max(0, self.nbytes - self.peak)
            self.peak += growth
            tracker().disk += growth
        return storage


class SimulatedShare(HostShare):
    """Of the first node of the described hardware."""

    def __init__(self, hardware: Hardware) -> None:
        self._hardware = hardware

    def measure(self) -> tuple[int, int]:
        hardware = self._hardware
        budget = context().get(OffloadSettings).host_memory or hardware.nodes[0].memory or MOST_MEMORY
        tensors = sum(change for _, change, pools in tracker().events if pools & HOST)
        process = held_by(os.getpid()) + (allowances.CUDA_ON_HOST if hardware.architecture else 0)
        return (budget - allowances.LAUNCHER) // hardware.topology.ranks_per_node, process + tensors

    def is_own(self, storage: Any) -> bool:
        tag = getattr(storage, "tag", None)
        return bool(tag and tag.block.pools & HOST and (tag.is_fake or storage.resizable()))

    def is_pinned(self, storage: torch.UntypedStorage) -> bool:
        return False

    def untouched(self, storage: torch.UntypedStorage) -> int:
        return 0


def count_loaded_tensors(device: torch.device) -> None:
    """`torch.load` maps its file where it can, so the values are there, and counted as if they had been read."""
    is_mapped = False  # as the script has asked

    def load(original: Function, f: Any, *args: object, mmap: bool | None = None, **kwargs: object) -> object:
        nonlocal is_mapped
        is_mapped = config.load.mmap if mmap is None else mmap
        can_map = isinstance(f, str | os.PathLike) and zipfile.is_zipfile(f)
        return original(f, *args, mmap=can_map or mmap, **kwargs)

    def count(storage: Any) -> Any:
        if type(storage) is torch.UntypedStorage and storage.device == CPU and not hasattr(storage, "tag"):
            vars(storage)["tag"] = Tag(storage.nbytes(), CPU, False, False, pools=0 if is_mapped else None)
        return storage

    def to_gpu(storage: Any, location: str) -> Any:
        if not location.startswith(("cuda", str(GPU))):
            return None
        tracker().pass_through(0 if is_mapped else storage.nbytes(), HOST)
        moved = torch_private.storage_at(storage.data_ptr(), GPU, storage.nbytes())
        moved.tag = Tag(storage.nbytes(), GPU, is_fake=False, guessed=False)
        moved.tag.memory = storage
        return moved

    patcher = Patcher()
    patcher.wrap(torch.serialization, "load", load)
    patcher.set(torch, "load", torch.serialization.load)
    torch_private.replace_loaded_storages(patcher, count)
    if device == GPU:
        torch.serialization.register_package(_BEFORE_TORCHS_OWN, lambda _: None, to_gpu)


def folder_of_files() -> str | None:
    """Where the real run would keep tensors that the host has no room for, if it has any."""
    files = context().get(FileTensors)
    return files.folder if isinstance(files, SimulatedFiles) and files.peak else None
