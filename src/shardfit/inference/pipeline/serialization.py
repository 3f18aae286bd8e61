"""Any value, packed for other ranks: its structure as a pickle, and its tensors apart, on the device."""

import functools
import io
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from shardfit import torch_private
from shardfit.distributed.context import context
from shardfit.spec.errors import ShardfitError


class ValuesNeededError(ShardfitError):
    def __init__(self, *args: object) -> None:
        super().__init__(
            "the model uses the output of a layer that lies inside another rank's stage, and the call cannot be "
            "repeated because it has a cache or a streamer. Pass output_hidden_states=True, or use --layout zero3."
        )


class Absent(torch.Tensor):
    """The output of another rank's part, without its values. It can only be handed to a part of some other rank."""

    __torch_function__ = torch_private.NO_TORCH_FUNCTION

    @classmethod
    def __torch_dispatch__(cls, op: object, types: object, args: object = (), kwargs: object = None) -> None:  # type: ignore[override]
        raise ValuesNeededError


@dataclass
class Serialized:
    structure: bytes
    tensors: list[torch.Tensor]
    plain: Any = None  # needs no look inside, which is much quicker


def pack(value: object, device: torch.device, values: bool = True, known: Sequence[object] = ()) -> Serialized:
    """Without `values`, tensors arrive as `Absent`. Each of `known` arrives as the receiver's own counterpart."""
    file = io.BytesIO()
    packer = _Packer(file, device, values, known)
    packer.dump(value)
    return Serialized(file.getvalue(), packer.tensors)


def unpack(payload: Serialized, device: torch.device, known: Sequence[object] = ()) -> Any:
    return _Unpacker(payload, device, known).load()


def absent(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Absent:
    return context().get(_AbsentTensors).recent(shape, dtype, device)


def new_absent(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Absent:
    with torch.inference_mode(False):
        return torch_private.make_wrapper(Absent, torch.empty(shape, dtype=dtype, device="meta"), device)


class _AbsentTensors:
    """The same few are needed for every token."""

    def __init__(self) -> None:
        self.recent = functools.lru_cache(maxsize=16)(new_absent)


class _Packer(pickle.Pickler):
    def __init__(self, file: io.BytesIO, device: torch.device, values: bool, known: Sequence[object]) -> None:
        super().__init__(file)
        self.tensors: list[torch.Tensor] = []
        self._device, self._values = device, values
        self._known = {id(value): number for number, value in enumerate(known)}

    def persistent_id(self, value: object) -> object:
        if id(value) in self._known:
            return "known", self._known[id(value)]
        if not isinstance(value, torch.Tensor):
            return None
        if not self._values:
            return "absent", tuple(value.shape), value.dtype
        # A copy, because the model may write to the tensor before it is sent.
        with torch.inference_mode(False), torch.no_grad():
            self.tensors.append(torch.empty(value.shape, dtype=value.dtype, device=self._device).copy_(value))
        return "sent", len(self.tensors) - 1, value.device.type == "cpu"


class _Unpacker(pickle.Unpickler):
    def __init__(self, payload: Serialized, device: torch.device, known: Sequence[object]) -> None:
        super().__init__(io.BytesIO(payload.structure))
        self._tensors, self._device, self._known = payload.tensors, device, known

    def persistent_load(self, pid: Any) -> Any:
        match pid:
            case "known", number:
                return self._known[number]
            case "absent", shape, dtype:
                return absent(shape, dtype, self._device)
            case "sent", number, on_host:
                tensor = self._tensors[number]
                return tensor.cpu() if on_host and not isinstance(tensor, Absent) else tensor
