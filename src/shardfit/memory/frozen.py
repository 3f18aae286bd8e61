"""Lazy models that are run and never prepared, such as text encoders, teachers and reward models.

Each is loaded when it is called, if the rank has room for it beside the prepared models. Otherwise it is streamed (see
lazy/streaming.py). That changes no collective, so a rank decides alone, and with the dtype that the model has by then.
"""

import dataclasses
import gc
import os
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from shardfit.distributed.devices import is_host
from shardfit.fsdp.sharded_parameter import ReplacedParameter
from shardfit.lazy import materialize
from shardfit.lazy.lazy_tensor import LazyTensor, lazy_parameters, unread_source
from shardfit.lazy.sources import Stored, TensorSource, files_of
from shardfit.memory import estimates
from shardfit.memory.budgets import measure_rank, request_from
from shardfit.memory.candidates import Candidates, Choice
from shardfit.memory.estimates import ModelBytes, Need
from shardfit.models.blocks import LARGE_LAYER, bytes_of
from shardfit.spec.capacity import ACTIVATION_RESERVE, HOST_FLAG, Pool, Rank, pools_of
from shardfit.spec.notices import announce
from shardfit.spec.parallel_plan import ParallelPlan, ParallelRequest
from shardfit.spec.sizes import format_size


@dataclass(frozen=True)
class Spare:
    """What a device or a host has left for models that are not prepared."""

    pool: Pool
    size: int  # for each rank that draws on it
    holds_device_tensors: bool  # not a host, nor the budget of a CPU rank

    def applies_to(self, device: torch.device) -> bool:
        return self.holds_device_tensors != is_host(device)


def waiting_models_fit(candidates: Candidates, plan: ParallelPlan) -> bool:
    """Beside the prepared ones, if they stay frozen and every rank loads them."""
    (waiting, _), *_ = estimates.as_known([(candidates.waiting, plan)])
    return estimates.tightest(dataclasses.replace(candidates, waiting=waiting).needs(plan)).comfortable


def with_waiting_streamed(candidates: Candidates, choice: Choice) -> tuple[Candidates, Choice]:
    """The plan stays. A faster one might fit now, but would leave no room if the script prepared them later."""
    # A weight as it lies in its file, which may be twice as wide, and as it is used.
    in_flight = 3 * candidates.waiting.largest_unit
    if in_flight >= candidates.waiting.weights or candidates.waiting.largest_unit == 0:
        return candidates, choice
    smaller = dataclasses.replace(
        candidates, waiting=ModelBytes(in_flight, candidates.waiting.unshardable, pending=True)
    )
    return smaller, dataclasses.replace(choice, options={**choice.options, choice.plan: smaller.needs(choice.plan)})


def spare_beside(needs: Sequence[Need], ranks: Sequence[Rank], rank: int, reserve: float | None) -> list[Spare]:
    """In this rank's pools. `needs` are those of the prepared models.

    `reserve` is a part of the room, or None for a job that trains nothing.
    """
    node, on_host = (
        list(dict.fromkeys(each.node for each in ranks)).index(ranks[rank].node),
        ranks[rank].tensors_on_host,
    )
    hosts = [need for need in needs if need.pool.local_ranks]
    devices = [need for need in needs if not need.pool.local_ranks and rank in need.pool.ranks]
    return [
        Spare(
            need.pool,
            max(0, _usable(need.pool, reserve) - need.pessimistic) // (need.pool.local_ranks or 1),
            holds_device_tensors=not on_host and not need.pool.local_ranks,
        )
        for need in (*devices, hosts[node])
    ]


def _usable(pool: Pool, reserve: float | None = None) -> int:
    if reserve is None:  # streaming to a GPU is slow, so a job that only generates may fill what the card has free
        reserve = ACTIVATION_RESERVE if pool.local_ranks or pool.budget.given else 0
    return int((1 - reserve) * pool.budget.room)


def unprepared_weights(prepared: Collection[int]) -> list[torch.Tensor]:
    """All that were loaded lazily, read or not, but for those with these ids."""
    return [w for w in lazy_parameters() if id(w) not in prepared and type(w) is not ReplacedParameter]


class FrozenModels:
    """A part of the `ModelRegistry`."""

    def __init__(self, prepared: Callable[[], set[int]]) -> None:
        """`prepared` gives the ids of the prepared models' weights."""
        self._prepared = prepared
        self._spare: list[Spare] = []
        self._requests: weakref.WeakKeyDictionary[object, ParallelRequest] = weakref.WeakKeyDictionary()
        self._is_training = False
        # By name, each loaded weight's source if it lies in files. Another would keep a copy of the weight alive.
        self._loaded = weakref.WeakKeyDictionary[nn.Module, dict[str, TensorSource | None]]()
        # For each streamed module, the circumstances in which it had no room.
        self._streamed: weakref.WeakKeyDictionary[nn.Module, object] = weakref.WeakKeyDictionary()
        self._announced: weakref.WeakSet[object] = weakref.WeakSet()

    def note_request(self, accelerator: object, request: ParallelRequest) -> None:
        """Its budgets also hold for a model that is run before its `prepare()`."""
        self._requests[accelerator] = request

    def leave(self, spare: list[Spare], is_training: bool) -> None:
        """Say what the prepared models leave. Those that were loaded earlier are streamed, if they exceed that."""
        self._spare, self._is_training, prepared = spare, is_training, self._prepared()
        self._streamed.clear()
        for module, sources in sorted(self._loaded.items(), key=lambda item: -bytes_of(item[0].parameters())):
            own = {name: w for name, w in module.named_parameters() if name in sources and id(w) not in prepared}
            self._loaded[module] = {name: sources[name] for name in own}
            if not own:
                del self._loaded[module]
            elif self._shortage_beside_prepared([], {weight.device for weight in own.values()}, prepared):
                del self._loaded[module]
                materialize.unload(module, {name: source for name in own if (source := sources[name])})

    def may_load(self, module: nn.Module, models: int) -> bool:
        """`models` is the number of prepared ones that are alive."""
        unread = {name: weight for name, weight in module.named_parameters() if unread_source(weight)}
        if not any(type(weight) is LazyTensor for weight in unread.values()):
            return True
        weights: list[torch.Tensor] = list(unread.values())
        circumstances = bytes_of(weights), weights[0].device, len(lazy_parameters()), models
        if self._streamed.get(module) == circumstances:
            return False
        if (shortage := self._shortage(weights)) and module not in self._streamed:
            gc.collect()  # a model that the script has dropped no longer counts
            shortage = self._shortage(weights)
        if shortage:
            self._streamed[module] = circumstances
            self._announce(module, weights, shortage)
        else:
            self._loaded.setdefault(module, {}).update({name: _file_source(w) for name, w in unread.items()})
        return not shortage

    def _shortage(self, weights: list[torch.Tensor]) -> Spare | None:
        devices = {weight.device for weight in weights}
        if self._spare and (prepared := self._prepared()):
            shortage = self._shortage_beside_prepared(weights, devices, prepared)
            if shortage or self._is_training:
                return shortage
        return next(filter(None, (self._shortage_alone(weights, device) for device in devices)), None)

    def _shortage_beside_prepared(
        self, weights: list[torch.Tensor], devices: Iterable[torch.device], prepared: set[int]
    ) -> Spare | None:
        """Mapped weights count too, since a cast or a write would make them the rank's own."""
        held = [weight for weight in unprepared_weights(prepared) if not unread_source(weight)]
        for device in devices:
            others, needed = (bytes_of(w for w in each if w.device == device) for each in (held, weights))
            for spare in self._spare:
                if spare.applies_to(device) and others + needed > spare.size:
                    return Spare(spare.pool, max(0, spare.size - others), spare.holds_device_tensors)
        return None

    def _shortage_alone(self, weights: list[torch.Tensor], device: torch.device) -> Spare | None:
        """Nothing is known of the training yet, and there may be none. The node's other ranks are like this one."""
        needed = bytes_of(w for w in weights if w.device == device and not _is_mapped(w, unread_source(w)))
        if not needed:
            return None
        held = [
            weight
            for module, sources in self._loaded.items()
            for name, weight in module.named_parameters()
            if name in sources and weight.device == device and not _is_mapped(weight, sources[name])
        ]
        rank = measure_rank([request_from(), *self._requests.values()][-1], device, held)
        pools = pools_of([rank] * int(os.environ.get("LOCAL_WORLD_SIZE", "1")))
        pool = pools[-1] if is_host(device) else pools[0]
        size = max(0, _usable(pool) // (pool.local_ranks or 1) - bytes_of(held))
        return Spare(pool, size, not is_host(device)) if needed > size else None

    def _announce(self, module: nn.Module, weights: list[torch.Tensor], spare: Spare) -> None:
        name, flag = type(module).__name__, spare.pool.budget.flag
        # The parts of a model may be called one by one.
        is_model = hasattr(module, "save_pretrained")
        subject = module if is_model else type(module)
        if subject not in self._announced and (is_model or bytes_of(weights) >= LARGE_LAYER):
            self._announced.add(subject)
            memory = "host memory for each rank" if flag == HOST_FLAG else "device memory"
            shared = bytes_of(weight for weight in weights if _file_source(weight))
            held = "It is held once per host, in its files, and each weight is in a rank's memory only"
            if own := bytes_of(weights) - shared:
                held = (
                    f"The script has built or filled {format_size(own)} of it, so each rank keeps its own copy of that "
                    "on the host, in memory or in a file. A weight is on the device only"
                )
            announce(
                f"note: {name} ({format_size(bytes_of(weights))}) is not prepared, and {format_size(spare.size)} of "
                f"{memory} is left for it. {held} while the rank computes with it; "
                f"same result, slower ({flag} overrides)"
            )


def _file_source(weight: torch.Tensor) -> TensorSource | None:
    return source if (source := unread_source(weight)) and files_of(source) else None


def _is_mapped(weight: torch.Tensor, source: TensorSource | None) -> bool:
    """Or will be. It then lies on the file's pages, and takes none of the rank's own memory."""
    return isinstance(source, Stored) and source.is_mappable and source.dtype == weight.dtype and is_host(weight.device)
