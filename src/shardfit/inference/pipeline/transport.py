"""The two ways between the ranks of a pipeline: objects from host to host, and tensors from device to device.

Neither makes the host wait for its GPU.
"""

import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from shardfit.inference import process_group

T = TypeVar("T")
BUFFER_BYTES = 2**20  # for each peer's next object. As in MPI, a message may be shorter than the buffer that takes it
_LENGTH_BYTES = 8
_OBJECT, _REST, _TENSOR = range(3)  # tags


class TensorTransfer(NamedTuple):
    tensor: torch.Tensor
    source: int
    reader: int | None  # None for every other rank


class Transport:
    """For one call. All ranks make it, and use `all_to_all` and `transfer` in the same order."""

    def __init__(self, device: torch.device) -> None:
        self._rank, size = process_group.rank(), process_group.size()
        self._peers = [(self._rank + step) % size for step in range(1, size)]  # the next stage hears first
        self._hosts, self._devices = process_group.host_group(), process_group.group()
        # gloo can broadcast a GPU's tensor, but not send it.
        self.can_send = device.type == "cpu" or not process_group.uses_gloo(device.type)
        self._receives: list[Any] = []
        with torch.inference_mode(False):
            self._buffers = {peer: _host_bytes(BUFFER_BYTES) for peer in self._peers}
            if device.type != "cpu":  # NCCL needs every rank in a group's first operation
                dist.all_reduce(torch.zeros(1, device=device), group=self._devices)

    def listen(self) -> None:
        """Let the objects of the next `all_to_all`, which must follow, arrive while this rank works."""
        if not self._receives:
            self._receives = [dist.irecv(self._buffers[peer], peer, self._hosts, _OBJECT) for peer in self._peers]

    def all_to_all(self, values: Sequence[T]) -> list[T]:
        """Give each rank the value at its index. Returns what each has given this one."""
        self.listen()
        frames: dict[int, torch.Tensor] = {}
        sends = []
        for peer in self._peers:
            if id(values[peer]) not in frames:
                frames[id(values[peer])] = _frame(values[peer])
            frame = frames[id(values[peer])]
            sends.append(dist.isend(frame[:BUFFER_BYTES], peer, self._hosts, _OBJECT))
            if len(frame) > BUFFER_BYTES:
                sends.append(dist.isend(frame[BUFFER_BYTES:], peer, self._hosts, _REST))
        receives, self._receives = self._receives, []
        wait_for_peers(receives)
        theirs = {peer: self._read(peer) for peer in self._peers}
        wait_for_peers(sends)
        return [theirs.get(rank, own) for rank, own in enumerate(values)]

    def _read(self, peer: int) -> Any:
        data = self._buffers[peer].numpy().data
        if (length := int.from_bytes(data[:_LENGTH_BYTES])) > BUFFER_BYTES:
            frame = _host_bytes(length)
            frame[:BUFFER_BYTES] = self._buffers[peer]
            dist.recv(frame[BUFFER_BYTES:], peer, self._hosts, _REST)
            data = frame.numpy().data
        return pickle.loads(data[_LENGTH_BYTES:length])

    def transfer(self, transfers: Sequence[TensorTransfer]) -> None:
        """Sends and receives go in one batch, so that none waits for another. On a GPU, only the stream waits."""
        pairs, broadcasts = [], []
        for tensor, source, reader in transfers:
            if not tensor.numel():
                continue
            if reader is None and self.can_send and len(self._peers) == 1:
                reader = 1 - source
            if reader is None:
                broadcasts.append((bytes_view(tensor), source))
            elif source == self._rank:
                pairs.append(dist.P2POp(dist.isend, bytes_view(tensor), reader, self._devices, _TENSOR))
            else:
                pairs.append(dist.P2POp(dist.irecv, bytes_view(tensor), source, self._devices, _TENSOR))
        pending = dist.batch_isend_irecv(pairs) if pairs else []
        pending += [dist.broadcast(data, source, self._devices, async_op=True) for data, source in broadcasts]
        wait_for_peers(pending)


def wait_for_peers(pending: Sequence[Any]) -> None:
    """The launcher knows a waiting rank by this function's name, since torch keeps no record of gloo's receives."""
    for work in pending:
        work.wait()


def bytes_view(tensor: torch.Tensor) -> torch.Tensor:
    """Of a contiguous tensor."""
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)


def _host_bytes(count: int) -> torch.Tensor:
    return torch.empty(count, dtype=torch.uint8, device="cpu")


def _frame(value: object) -> torch.Tensor:
    data = pickle.dumps(value)
    return torch.frombuffer(bytearray((_LENGTH_BYTES + len(data)).to_bytes(_LENGTH_BYTES)) + data, dtype=torch.uint8)
