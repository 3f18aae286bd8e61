"""The arguments and results of a call: where they lie, and whether two ranks have the same."""

import contextlib
import functools
import hashlib
from collections.abc import Iterator, Mapping, Set
from typing import Any

import torch

from shardfit import torch_private
from shardfit.inference.pipeline.serialization import Absent
from shardfit.models.adapter import find_cache

LINEAGE = "shardfit_lineage"  # on a cache: the fingerprint of the call that last filled it
_PLAIN = (bool, int, float, str, bytes, type(None), torch.dtype)


def leaves(value: object) -> Iterator[object]:
    """Unlike a pytree, this looks into every mapping, such as a tokenizer's output."""
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from leaves(item)
    else:
        yield value


def device_of(value: object) -> torch.device | None:
    return next((leaf.device for leaf in leaves(value) if isinstance(leaf, torch.Tensor)), None)


def moved(value: Any, device: torch.device | None) -> Any:
    """A cache stays where it is."""
    if device is None or all(leaf.device == device for leaf in leaves(value) if isinstance(leaf, torch.Tensor)):
        return value

    def move(leaf: Any) -> Any:
        if isinstance(leaf, Mapping):
            return type(leaf)(moved(dict(leaf), device))  # type: ignore[call-arg]
        return leaf.to(device)

    return torch_private.map_only((torch.Tensor, Mapping), move, value)


def fingerprint(value: object) -> bytes:
    """Callables, such as stopping criteria, count by their type. If they act differently, the stamps come to differ."""
    digest = hashlib.sha1()
    for part in _parts(value):
        digest.update(part.encode(errors="backslashreplace") if isinstance(part, str) else part)
    return digest.digest()


class Stamp:
    """A digest of a call's tokens and masks alone, which do not depend on a device's rounding.

    A GPU copies them to the host ahead of the call's kernels. They are read when a message needs them, and by then
    the host has queued the whole stage.
    """

    def __init__(self, arguments: object = ()) -> None:
        tensors = [each for each in leaves(arguments) if isinstance(each, torch.Tensor) and _is_tokens(each)]
        self._copies = [tensor.to_dense().to("cpu", non_blocking=True, copy=True) for tensor in tensors]
        devices = {tensor.device for tensor in tensors if not tensor.is_cpu}
        # Not a `torch.Event`, which opens a context on GPU 0 if another thread collects it.
        self._events = [torch.get_device_module(device).current_stream(device).record_event() for device in devices]

    @functools.cached_property
    def digest(self) -> bytes:
        for event in self._events:
            event.synchronize()
        return b"".join(sorted(map(fingerprint, self._copies)))


def has_only_tokens(arguments: object) -> bool:
    """And masks: no image, sound or embedding."""
    return not any(isinstance(leaf, torch.Tensor) and leaf.is_floating_point() for leaf in leaves(arguments))


def _is_tokens(tensor: torch.Tensor) -> bool:
    return not isinstance(tensor, Absent) and tensor.ndim <= 2 and not tensor.is_floating_point()


def _parts(value: object, within: tuple[int, ...] = ()) -> Iterator[Any]:
    parts = functools.partial(_parts, within=(*within, id(value)))
    if isinstance(value, _PLAIN):
        yield f"{value!r},"
    elif isinstance(value, torch.Tensor):
        yield f"{value.dtype}{list(value.shape)}"
        copy = torch.empty(value.shape, dtype=value.dtype, device="cpu").copy_(value.detach().to_dense())
        yield copy.view(-1).view(torch.uint8).numpy()
    elif find_cache([value]):
        yield f"cache {getattr(value, LINEAGE, None)}"
    elif id(value) in within or isinstance(value, torch.device):
        yield "..."
    elif isinstance(value, Mapping):
        yield from parts(sorted(value.items(), key=lambda item: str(item[0])))
    elif isinstance(value, list | tuple | Set):
        yield f"{len(value)} items"
        for item in sorted(value, key=repr) if isinstance(value, Set) else value:
            yield from parts(item)
    elif callable(value):
        yield type(value).__qualname__
    elif hasattr(value, "to_dict"):  # a generation config
        yield from parts(value.to_dict())
    elif hasattr(value, "__array__"):
        yield from parts(value.__array__().tolist())
    else:  # the script's own kind of batch
        yield type(value).__qualname__
        with contextlib.suppress(TypeError):  # it cannot be pickled
            yield from parts(value.__reduce_ex__(2))
