"""The tensors of a checkpoint's files, as sources. No weight is read."""

import math
import os
import re
import zipfile
from collections.abc import Sequence

import torch
from safetensors import SafetensorError, safe_open

from shardfit import torch_private
from shardfit.lazy.files import OpenFile
from shardfit.lazy.sources import Stored
from shardfit.spec.errors import CheckpointError
from shardfit.spec.notices import announce
from shardfit.weights.headers import REPLACE_IT, read_header, refuse_lfs_pointer

DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_LEGACY_MAGIC = b"\x80\x02\x8a\x0a"  # how torch.save began a file before version 1.6


class NotLazyError(Exception):
    """The checkpoint is sound, but has to be loaded whole. The message completes "because"."""


def announce_not_lazy(name: str, reason: str) -> None:
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        announce(f"note: {name} is loaded at once, because {reason}.")
    else:
        announce(
            f"note: every rank loads {name} whole, because {reason}. "
            "If the host is short of memory, load it inside `with shardfit.one_rank_at_a_time():`."
        )


def open_checkpoint(paths: Sequence[str]) -> dict[str, Stored]:
    """Every file is checked, even after one that cannot be read lazily."""
    tensors: dict[str, Stored] = {}
    reasons = []
    for path in paths:
        try:
            tensors |= _open_safetensors(path) if path.endswith(".safetensors") else _open_bin(path)
        except NotLazyError as reason:
            reasons.append(str(reason))
        except CheckpointError:
            raise
        except OSError as error:
            raise CheckpointError(f"{path} cannot be read: {error.strerror}.") from None
    if reasons:
        raise NotLazyError(reasons[0])
    return tensors


def _open_safetensors(path: str) -> dict[str, Stored]:
    file, tensors = OpenFile(path), {}
    for name, entry in read_header(path).items():
        if entry.dtype not in DTYPES:
            _require_known_to_safetensors(path)
            raise NotLazyError(f"it holds tensors of type {entry.dtype}")
        dtype = DTYPES[entry.dtype]
        if math.prod(entry.shape) * dtype.itemsize != entry.size:
            raise CheckpointError(f"{path} has a damaged header: the shape of {name} is not its size. {REPLACE_IT}")
        stride = torch.empty(entry.shape, device="meta").stride()
        tensors[name] = Stored(file, entry.offset, entry.shape, stride, dtype)
    return tensors


def _require_known_to_safetensors(path: str) -> None:
    try:
        safe_open(path, framework="pt")
    except SafetensorError as error:
        raise CheckpointError(f"{path} is damaged, or needs a newer safetensors: {error}") from None


def _open_bin(path: str) -> dict[str, Stored]:
    refuse_lfs_pointer(path)
    file = OpenFile(path)
    with open(path, "rb") as start:
        legacy = start.read(len(_LEGACY_MAGIC)) == _LEGACY_MAGIC
    try:
        compressed = not legacy and _is_compressed(path)
        content = torch.load(path, map_location="meta", weights_only=True)
    except Exception as error:  # a damaged pickle raises whatever the byte that it stops at leads to
        refuse_pickled_code(path, error, "load it yourself and save its tensors alone")
        raise CheckpointError(f"{path} is truncated, or is not a PyTorch checkpoint. {REPLACE_IT}") from None
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} holds a {type(content).__name__}, not a state dict. {REPLACE_IT}")
    if legacy:
        raise NotLazyError("its .bin files have the format of torch before 1.6")
    if compressed:
        raise NotLazyError("its .bin files are compressed")
    if any(type(value) not in _PLAIN or value.layout != torch.strided for value in content.values()):
        raise NotLazyError("its .bin files hold more than plain tensors")
    return {name: stored_in(file, tensor) for name, tensor in content.items()}


def refuse_pickled_code(path: str, error: Exception, fix: str) -> None:
    """Raises if the error is that of `weights_only` for a class or a function. `{name}` in `fix` becomes its name."""
    if found := re.search(r"GLOBAL (\S+)", str(error)):
        raise CheckpointError(
            f"{path} holds a pickled {found[1]}, and loading that could run code. "
            f"If you trust the file, {fix.format(name=found[1].rpartition('.')[2])}."
        ) from None


def _is_compressed(path: str) -> bool:
    with zipfile.ZipFile(path) as archive:
        return any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist())


def stored_in(file: OpenFile, tensor: torch.Tensor) -> Stored:
    offset = torch_private.checkpoint_offset(tensor) + int(tensor.storage_offset()) * tensor.element_size()
    return Stored(file, offset, tuple(tensor.shape), tensor.stride(), tensor.dtype)
