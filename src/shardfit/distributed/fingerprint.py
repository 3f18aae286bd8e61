"""Numbers by which ranks compare values without sending them, and notice a write that autograd does not count."""

import hashlib
import zlib
from collections.abc import Sequence

import torch

from shardfit.distributed.ranks import communicator

# Odd, so that a change of every sign in a row does not cancel, and prime, so that it is in step with no layer's width.
_ROW_WORDS = 1021


def fingerprint(tensor: torch.Tensor) -> int:
    """Of the type, the shape and the bits. Only the sums of the rows and columns of its words leave the device."""
    return fingerprints([tensor])[0]


@torch.no_grad()
def fingerprints(tensors: Sequence[torch.Tensor]) -> list[int]:
    """Of tensors on one device, for which the host waits once."""
    if not tensors or not communicator().compares_values:
        return [0] * len(tensors)
    kinds, sums = zip(*map(_summary, tensors), strict=True)
    on_host = (torch.cat(sums) if sums[1:] else sums[0]).cpu().split(list(map(len, sums)))
    summaries = (kind.encode() + own.numpy().tobytes() for kind, own in zip(kinds, on_host, strict=True))
    return [int.from_bytes(hashlib.blake2b(summary, digest_size=8).digest()) for summary in summaries]


def _summary(tensor: torch.Tensor) -> tuple[str, torch.Tensor]:
    values = tensor.as_plain_tensor() if hasattr(tensor, "as_plain_tensor") else tensor.detach()
    values = values.to_dense().resolve_conj().resolve_neg().contiguous()
    if values.storage_offset() * values.itemsize % 4:
        values = values.clone()
    flat = values.as_strided([values.numel()], [1]).view(torch.uint8)
    end = len(flat) - len(flat) % (4 * _ROW_WORDS)
    sums = [
        flat[:end].view(torch.int32).view(-1, _ROW_WORDS).sum(dimension, dtype=torch.int32).view(torch.uint8)
        for dimension in ((0, 1) if end else ())
    ]
    return f"{values.dtype}{values.shape}", torch.cat([*sums, flat[end:]])


def digest(*plain_data: object) -> int:
    """The same in every process, unlike `hash`."""
    return zlib.crc32(repr(plain_data).encode())
