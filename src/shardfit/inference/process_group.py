"""The ranks that may run a model together. They can talk through the store before any has a process group."""

import atexit
import contextlib
import functools
import os
import time
import weakref
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist

from shardfit import torch_private
from shardfit.distributed.context import context
from shardfit.distributed.ranks import all_gather_object, in_group, new_group, route_gloo
from shardfit.distributed.store_barrier import try_barrier
from shardfit.spec.errors import ShardfitError
from shardfit.spec.frames import script_line

T = TypeVar("T")
_RENDEZVOUS_SECONDS = 30
_EQUALLY_OFTEN = "Ranks must call a split model equally often: give split_between_processes apply_padding=True. "


class InferenceGroup:
    """The context's component. A simulation has one that waits for nobody."""

    device: torch.device | None = None  # in place of the one that Accelerate gives this rank

    def __init__(self) -> None:
        self.default_groups: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()  # that the script did not make
        # By backend and by default group, which a script may destroy and make anew.
        self.groups: dict[tuple[str | None, object], dist.ProcessGroup] = {}

    @functools.cached_property
    def store(self) -> dist.Store:
        shared = next(dist.rendezvous("env://"))[0] if "MASTER_PORT" in os.environ else torch_private.default_store()
        atexit.register(self._leave, rank(), os.getpid())
        return dist.PrefixStore(f"shardfit/infer/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}", shared)

    def barrier(self, action: str, device: torch.device) -> None:
        if not in_group():
            _await_all_ranks(action)
            if device.type != "cpu":
                torch.accelerator.set_device_index(device.index)
            route_gloo()
            dist.init_process_group(dist.get_default_backend_for_device(device))
            atexit.register(_destroy_group, os.getpid())
            assert dist.group.WORLD
            self.default_groups.add(dist.group.WORLD)
        try_barrier(action, fix=_EQUALLY_OFTEN)

    def _leave(self, own: int, pid: int) -> None:
        if os.getpid() == pid:
            self.groups.clear()
            with contextlib.suppress(dist.DistError):
                self.store.set(f"left/{own}", "")


def size() -> int:
    return dist.get_world_size() if in_group() else int(os.environ.get("WORLD_SIZE", "1"))


def rank() -> int:
    return dist.get_rank() if in_group() else int(os.environ.get("RANK", "0"))


def device_model(device: torch.device) -> str:
    return device.type if device.type == "cpu" else str(torch.get_device_module(device).get_device_name(device))


def working_on(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """NCCL and some kernels use the current device, which each thread has for itself."""
    return contextlib.nullcontext() if device.type == "cpu" else torch.accelerator.device_index(device.index)


def store() -> dist.Store:
    return context().get(InferenceGroup).store


def group(backend: str | None = None) -> dist.ProcessGroup:
    """Apart from the script's own, so that a call from a thread cannot cross the script's collectives."""
    groups, key = context().get(InferenceGroup).groups, (backend, dist.group.WORLD)
    if key not in groups:
        groups[key] = new_group(backend)
    return groups[key]


def host_group() -> dist.ProcessGroup:
    return group(None if uses_gloo("cpu") else "gloo")


def uses_gloo(device_type: str) -> bool:
    return f"{device_type}:gloo" in dist.get_backend_config(group()).split(",")


def barrier(action: str, device: torch.device) -> None:
    """Wait for the other ranks, and fail rather than hang if one stays away.

    If the script has no process group yet, this makes one, which `PartialState()` later adopts.
    """
    if size() > 1:
        context().get(InferenceGroup).barrier(action, device)


def gather(value: T, device: torch.device) -> list[T]:
    """Every rank's value. A collective."""
    with working_on(device):
        return all_gather_object(value, group()) if size() > 1 else [value]


def adopt_timeout(timeout: timedelta | None) -> None:
    """The script's `InitProcessGroupKwargs`, which Accelerate ignores if `barrier` has made the group already."""
    state = context().get(InferenceGroup)
    if timeout and in_group() and dist.group.WORLD in state.default_groups:
        for each in (*state.default_groups, *state.groups.values()):
            each.set_timeout(timeout)


def _await_all_ranks(action: str) -> None:
    """A rank that is in the script's own `init_process_group` says nothing here, so the wait has a limit."""
    shared, deadline = store(), time.monotonic() + _RENDEZVOUS_SECONDS
    if shared.add(f"met/{rank()}", 1) > 1:
        raise ShardfitError(
            f"{script_line()} needs every rank, to {action}, and the process group has been destroyed. "
            "Move it above destroy_process_group() or end_training()."
        )
    for other in range(size()):
        while not shared.check([f"met/{other}"]) and time.monotonic() < deadline:
            if shared.check([f"left/{other}"]):
                raise ShardfitError(
                    f"{script_line()} needs every rank, to {action}, and rank {other} has finished. "
                    "Run that line on every rank."
                )
            time.sleep(0.02)


def _destroy_group(pid: int) -> None:
    if os.getpid() == pid and in_group():
        dist.destroy_process_group()
