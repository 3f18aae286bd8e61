"""Running microbatches on all ranks, and carrying their messages.

Time passes in rounds. In a round each rank runs its microbatches until all wait, and then the hosts exchange notices of
what was sent. From those, every rank makes its transfers in the same order from one thread, which is what NCCL needs. A
message's tensors go only to the ranks that read them. An error on one rank reaches the others in the next exchange, and
a round in which all wait and none sends shows that they disagree.

A rank runs its stage for one microbatch per round. That staggers the microbatches, so that each stage has one to run.
"""

import contextlib
import enum
import functools
import math
import pickle
import threading
import traceback
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import torch

from shardfit.distributed.context import context
from shardfit.distributed.devices import random_state, set_random_state
from shardfit.inference import process_group
from shardfit.inference.pipeline.inputs import Stamp
from shardfit.inference.pipeline.serialization import Absent, Serialized, new_absent, pack, unpack
from shardfit.inference.pipeline.transport import BUFFER_BYTES, TensorTransfer, Transport, bytes_view
from shardfit.models.generation import Outline
from shardfit.spec.errors import ShardfitError

T = TypeVar("T")
_DIVERGED = (
    "the ranks no longer agree inside one call of a split model: {}. Every rank must reach the same tokens and stop at "
    "the same step, so logits processors and stopping criteria must not depend on the rank or the clock. Otherwise "
    "use --layout zero3."
)


class _Aborted(BaseException):
    """Unwinds a microbatch whose call has failed elsewhere."""


class LinkError(Exception):
    """An exchange failed, so nothing more can be agreed on. Its cause is the backend's error."""


class Reach(enum.IntEnum):
    """Which outputs go to every rank, because the model's code between the parts reads them. Each adds to the last."""

    RESULTS = 0  # those that no block takes next, such as the last block's and the logits
    EMBEDDINGS = 1
    STAGES = 2
    BLOCKS = 3


class _Envelope(NamedTuple):
    """A message without its tensors' values."""

    microbatch: int
    subject: str
    stamp: bytes
    structure: bytes
    plain: object
    types: list[tuple[tuple[int, ...], torch.dtype]]
    reader: int | None  # the one rank that gets the values, or None if all do

    def is_read_by(self, rank: int) -> bool:
        return self.reader in (None, rank)

    @property
    def nbytes(self) -> int:
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.types)


@dataclass
class _Notice:
    """What a rank tells another in an exchange."""

    messages: list[_Envelope] = field(default_factory=list)
    finished: bool = False
    fault: bytes | None = None
    values: list[bytes] | None = None  # of the tensors that the receiver reads, if they need no transfers of their own


class _Running(threading.local):
    microbatch: "Microbatch | None" = None


def current_microbatch() -> "Microbatch | None":
    """The one that this thread is running."""
    return context().get(_Running).microbatch


def from_rank_0(subject: str, own: Callable[[], T]) -> T:
    """Inside a microbatch: what `own` returns on rank 0, which does not wait for the others."""
    microbatch = current_microbatch()
    assert microbatch
    value: T
    if process_group.rank():
        value = unpack(microbatch.receive(subject, 0), microbatch.device)
    else:
        microbatch.send(subject, pack(value := own(), microbatch.device))
    return value


class Microbatch:
    def __init__(self, schedule: "Schedule", number: int) -> None:
        self.device = schedule.device
        self.stamp = Stamp()  # of the model's latest inputs; sender and receiver must have the same
        self.is_repeatable = False
        self.reach: Reach | None = None  # in a call of a model's `forward`
        # By id, the outputs that only the next stage has got, for as long as something refers to them.
        self.withheld: weakref.WeakValueDictionary[int, Absent] = weakref.WeakValueDictionary()
        self.sends_all = False  # the output of every block, not only of a stage's last
        self.unknown = math.nan  # in the cache of other stages, so that a layer which reads it cannot go unnoticed
        self.is_in_part = False  # which this rank alone runs
        self.cache_before: Outline | None = None  # when this rank's stage began
        self.inbox: defaultdict[int, deque[tuple[_Envelope, list[torch.Tensor]]]] = defaultdict(deque)
        self.pause: Callable[[], None] = schedule.exchange
        self._schedule, self._number = schedule, number

    def send(self, subject: str, payload: Serialized, reader: int | None = None) -> None:
        """To every other rank. If there is a `reader`, the tensors arrive as `Absent` on all others."""
        self._schedule.outbox.append((self._number, subject, self.stamp, payload, reader))

    def receive(self, subject: str, source: int) -> Serialized:
        while not self.inbox[source]:
            self.pause()
        message, tensors = self.inbox[source].popleft()
        if message.subject != subject:
            raise ShardfitError(
                _DIVERGED.format(f"rank {source} ran {message.subject}, and rank {process_group.rank()} {subject}")
            )
        if message.stamp != self.stamp.digest:
            raise ShardfitError(_DIVERGED.format(f"ranks {source} and {process_group.rank()} have different tokens"))
        for tensor in tensors:
            if isinstance(tensor, Absent):
                self.withheld[id(tensor)] = tensor
        return Serialized(message.structure, tensors, message.plain)

    def take_stage(self) -> None:
        """Wait for a round in which this rank's stage is free. Microbatches get it in the order in which they ask."""
        schedule = self._schedule
        if schedule.working is not self:
            schedule.queue.append(self)
            while schedule.working is not None or schedule.queue[0] is not self:
                self.pause()
            schedule.working = schedule.queue.popleft()

    def align(self) -> None:
        """Return on all ranks after the same exchange, so that they can make collectives of their own."""
        self.send("a collective", Serialized(b"", []))
        self.pause()
        for source in range(process_group.size()):
            if source != process_group.rank():
                self.receive("a collective", source)


class Schedule:
    """One call on all ranks. Whatever a task raises on one rank, `run` raises on all."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.outbox: list[tuple[int, str, Stamp, Serialized, int | None]] = []
        self.working: Microbatch | None = None
        self.queue: deque[Microbatch] = deque()
        self._rank, self._ranks = process_group.rank(), process_group.size()
        self._most_received = [0] * self._ranks  # bytes, by transfers of one round
        self._microbatches: list[Microbatch] = []
        self._results: dict[int, Any] = {}
        self._error: Exception | None = None
        self._over = False

    def run(self, tasks: Sequence[Callable[[], T]]) -> list[T]:
        """A single task runs on the caller's thread. Several get a thread each, and only one thread runs at a time."""
        self._microbatches = [Microbatch(self, number) for number in range(len(tasks))]
        threads = [
            _MicrobatchThread(self, microbatch, n, tasks[n])
            for n, microbatch in enumerate(self._microbatches)
            if len(tasks) > 1
        ]
        with contextlib.suppress(_Aborted):
            if not threads:
                self.perform(0, tasks[0])
            while not self._over:
                for thread in threads:
                    if self._error is None:
                        thread.resume()
                self.exchange()
        for thread in threads:
            thread.abort()
        if self._error:
            raise self._error
        return [self._results[number] for number in range(len(tasks))]

    def perform(self, number: int, task: Callable[[], object]) -> None:
        context().get(_Running).microbatch = self._microbatches[number]
        try:
            with process_group.working_on(self.device):
                self._results[number] = task()
        except Exception as error:
            self._error = self._error or error
        finally:
            context().get(_Running).microbatch = None

    def exchange(self) -> None:
        if self._over:
            raise _Aborted
        self.working = None
        try:
            with torch.inference_mode(False), process_group.working_on(self.device):
                self._exchange()
        except RuntimeError as error:
            self._error = LinkError()
            self._error.__cause__ = error
        if self._error:
            self._over = True
            raise _Aborted

    @functools.cached_property
    def _transport(self) -> Transport:
        return Transport(self.device)

    def _exchange(self) -> None:
        messages, tensors = self._empty_outbox()
        notices = self._share(self._notices(messages, tensors))
        if self._error:
            return
        self._over = all(notice.finished for notice in notices)
        if any(notice.messages for notice in notices):
            self._deliver(notices, tensors)
        elif not self._over:
            done = [rank for rank, notice in enumerate(notices) if notice.finished]
            cause = f"rank {done[0]} has stopped, and others go on" if done else "each waits for another"
            self._error = ShardfitError(_DIVERGED.format(cause))
        if not (self._over or self._error):
            self._transport.listen()

    def _empty_outbox(self) -> tuple[list[_Envelope], list[list[torch.Tensor]]]:
        outbox, self.outbox = [] if self._error else self.outbox, []
        messages = []
        for number, subject, stamp, payload, reader in outbox:
            types = [(tuple(tensor.shape), tensor.dtype) for tensor in payload.tensors]
            if reader != self._rank and not self._transport.can_send:
                reader = None
            messages.append(_Envelope(number, subject, stamp.digest, payload.structure, payload.plain, types, reader))
        return messages, [payload.tensors for _, _, _, payload, _ in outbox]

    def _notices(self, messages: list[_Envelope], tensors: list[list[torch.Tensor]]) -> list[_Notice]:
        """For each rank. A CPU rank's small tensors go along, which saves a round trip for each."""
        notice = _Notice(messages, len(self._results) == len(self._microbatches))
        sent = [(message, own) for message, own in zip(messages, tensors, strict=True) if own]
        if not sent or self.device.type != "cpu" or sum(message.nbytes for message, _ in sent) > BUFFER_BYTES:
            return [notice] * self._ranks
        values = [(message, bytes_view(tensor).numpy().tobytes()) for message, own in sent for tensor in own]
        return [
            replace(notice, values=[data for message, data in values if message.is_read_by(rank)])
            for rank in range(self._ranks)
        ]

    def _share(self, own: list[_Notice]) -> list[_Notice]:
        """Every rank's notice for this one. Afterwards all ranks have an error, or none has."""
        if self._error:
            own = [_Notice(fault=_portable(self._error))] * self._ranks
        notices = self._transport.all_to_all(own)
        faults = [(rank, notice.fault) for rank, notice in enumerate(notices) if notice.fault]
        if faults and faults[0][0] != self._rank:
            theirs = pickle.loads(faults[0][1])
            self._error = self._error if type(self._error) is type(theirs) else theirs
        return notices

    def _deliver(self, notices: list[_Notice], own: list[list[torch.Tensor]]) -> None:
        """A rank without room for what it receives must say so before any sends. Few rounds need more than before."""
        is_largest, transfers = self._note_sizes(notices), []
        try:
            for source, notice in enumerate(notices):
                tensors = own if source == self._rank else self._accept(source, notice)
                for message, its in zip(notice.messages, tensors, strict=True) if notice.values is None else ():
                    if message.reader != source and (source == self._rank or message.is_read_by(self._rank)):
                        transfers += [TensorTransfer(tensor, source, message.reader) for tensor in its]
        except RuntimeError as error:
            if not is_largest:
                raise
            self._error = error
        if is_largest:
            self._share([_Notice()] * self._ranks)
        if not self._error:
            self._transport.transfer(transfers)

    def _note_sizes(self, notices: list[_Notice]) -> bool:
        """Whether the transfers bring some rank more than in any round so far. All ranks find the same."""
        received = [0] * self._ranks
        for source, notice in enumerate(notices):
            for message in notice.messages:
                if message.types and notice.values is None:
                    nbytes = message.nbytes
                    for rank in range(self._ranks):
                        if rank != source and message.is_read_by(rank):
                            received[rank] += nbytes
        before, self._most_received = self._most_received, list(map(max, self._most_received, received))
        return self._most_received != before

    def _accept(self, source: int, notice: _Notice) -> list[list[torch.Tensor]]:
        """Put the messages into the inboxes. Returns the tensors of each, which a transfer may have yet to fill."""
        values, accepted = iter(notice.values or ()), []
        for message in notice.messages:
            tensors: list[torch.Tensor] = []
            for shape, dtype in message.types:
                if not message.is_read_by(self._rank):
                    tensors.append(new_absent(shape, dtype, self.device))
                    continue
                tensors.append(torch.empty(shape, dtype=dtype, device=self.device))
                if data := next(values, None):
                    bytes_view(tensors[-1]).numpy().data[:] = data
            self._microbatches[message.microbatch].inbox[source].append((message, tensors))
            accepted.append(tensors)
        return accepted


class _MicrobatchThread:
    """A coroutine, for code that was not written as one. Each has its own stream of random numbers."""

    def __init__(self, schedule: Schedule, microbatch: Microbatch, number: int, task: Callable[[], object]) -> None:
        self._go, self._back = threading.Semaphore(0), threading.Semaphore(0)
        self._device, self._random = schedule.device, random_state(schedule.device)
        self._ended = self._aborted = False
        kind = schedule.device.type
        self._modes = (  # the caller's, which are per thread
            functools.partial(process_group.working_on, schedule.device),
            functools.partial(torch.inference_mode, torch.is_inference_mode_enabled()),
            functools.partial(torch.set_grad_enabled, torch.is_grad_enabled()),
            functools.partial(torch.autocast, kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)),
        )
        microbatch.pause = self._pause
        threading.Thread(target=self._main, args=(schedule, number, task), daemon=True).start()

    def resume(self) -> None:
        if not self._ended:
            set_random_state(self._random, self._device)
            self._go.release()
            self._back.acquire()
            self._random = random_state(self._device)

    def abort(self) -> None:
        self._aborted = True
        self.resume()

    def _main(self, schedule: Schedule, number: int, task: Callable[[], object]) -> None:
        try:
            with contextlib.suppress(_Aborted), contextlib.ExitStack() as modes:
                self._wait()
                for mode in self._modes:
                    modes.enter_context(mode())
                schedule.perform(number, task)
        finally:
            self._ended = True
            self._back.release()

    def _pause(self) -> None:
        self._back.release()
        self._wait()

    def _wait(self) -> None:
        self._go.acquire()
        if self._aborted:
            raise _Aborted


def _portable(error: Exception) -> bytes:
    """The same type where it can be pickled, so that `except OutOfMemoryError` takes one branch on every rank."""
    try:
        copy = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = RuntimeError(f"{type(error).__name__}: {error}")
    copy.add_note(
        f"It was raised on rank {process_group.rank()}:\n{''.join(traceback.format_tb(error.__traceback__)[-4:])}"
    )
    return pickle.dumps(copy)
