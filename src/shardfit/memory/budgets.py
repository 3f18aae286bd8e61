"""What the user allows a rank, and what it has room for."""

import os
import weakref
from collections.abc import Iterable, Sequence

import torch
from torch import nn

from shardfit.config.flags import read_parallel_request, require_offload_dir
from shardfit.distributed.context import context
from shardfit.distributed.ranks import node_name
from shardfit.lazy.lazy_tensor import loaded_value, unread_source
from shardfit.lazy.own_weights import is_large_host_tensor
from shardfit.machine.host import available_memory, free_swap
from shardfit.machine.offload_folder import require_usable
from shardfit.machine.usage import bytes_in_files, held_by
from shardfit.spec.capacity import DEVICE_FLAG, HOST_FLAG, Budget, Rank
from shardfit.spec.job import current_assignment
from shardfit.spec.layout import AUTO
from shardfit.spec.notices import announce
from shardfit.spec.parallel_plan import DISK, ParallelRequest

Sizes = int | str | Sequence[int | str] | None


def request_from(
    layout: str | None = None,
    host_memory: Sizes = None,
    device_memory: Sizes = None,
    caller: str = "Accelerator",
    offload_dir: str | os.PathLike[str] | None = None,
    **techniques: str | int | None,
) -> ParallelRequest:
    """The launcher's request, with any arguments that the script gives in their place."""

    def text(sizes: Sizes) -> str | None:
        if sizes is None or isinstance(sizes, str):
            return sizes
        return ", ".join(str(text(size)) for size in sizes) if isinstance(sizes, Sequence) else f"{sizes}B"

    chosen = {name: value for name, value in techniques.items() if value is not None}
    given = read_parallel_request(
        layout or AUTO, text(host_memory), text(device_memory), chosen, offload_dir
    ).as_flags()
    launched = assignment.job.placement if (assignment := current_assignment()) else ParallelRequest()
    arguments = {"layout": layout, "host_memory": host_memory, "device_memory": device_memory, **chosen}
    arguments["offload_dir"] = given["offload_dir"]
    changes = {name: given[name] for name, value in arguments.items() if value is not None}
    for name, value in changes.items():
        if launched.as_flags()[name] not in (value, ParallelRequest().as_flags()[name]):
            announce(f"note: the script's {caller}({name}=...) overrides --{name.replace('_', '-')}")
    request = launched.with_flags(changes)
    if DISK in changes.values():
        require_offload_dir(request)
    if offload_dir is not None:
        require_usable(changes["offload_dir"], f"{caller}(offload_dir=...)")
    return request


class LoadedWith(weakref.WeakKeyDictionary[nn.Module, dict[str, str]]):
    """A component of the context: the techniques that `shardfit.load` was given for a model, as flags by name."""

    def flags_for(self, models: Iterable[nn.Module]) -> dict[str, str]:
        """A loaded model may be a part of one of them, as under an adapter."""
        parts = (part for model in (models if self else ()) for part in model.modules() if part in self)
        return {name: value for part in parts for name, value in self[part].items()}


class Budgets:
    """A component of the context. This one measures the machine; a simulation provides its own."""

    refuses_jobs = True  # that cannot fit

    def measure(self, request: ParallelRequest, device: torch.device, tensors: Iterable[torch.Tensor]) -> Rank:
        on_host = device.type == "cpu"
        loaded = [t for t in tensors if t.device.type == device.type and unread_source(t) is None]
        resident = sum(t.nbytes for t in loaded) - bytes_in_files(_borrowed_memory(loaded))
        local_rank = int(os.environ.get("LOCAL_RANK", "0"))

        used = max(0, held_by(os.getpid()) - resident * on_host)
        if (assignment := current_assignment()) and local_rank == 0:
            used += held_by(assignment.launcher_pid)
        if request.host_memory:
            host = Budget(request.host_memory, used, HOST_FLAG)
        else:
            local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
            host = Budget(available_memory() + local_ranks * resident * on_host, used, HOST_FLAG, False, free_swap())

        budget, held = None, 0 if on_host else torch.accelerator.memory_allocated(device) - resident
        if size := _device_budget(request):
            budget = Budget(size, max(0, held), DEVICE_FLAG)
        elif not on_host:
            free = torch.get_device_module(device).mem_get_info(device)[0] + torch.accelerator.memory_reserved(device)
            budget = Budget(free, max(0, held), DEVICE_FLAG, given=False)
        return Rank(node_name(), host, budget, on_host)

    def free(self, request: ParallelRequest, device: torch.device, tensors: int = 0) -> int:
        """The bytes that this rank can still allocate there. Of a host it counts on an equal part with its other ranks.

        A CPU rank has no allocator to ask, so `tensors` is what counts against its `--device-memory`.
        """
        size = _device_budget(request)
        if device.type == "cpu":
            local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
            limits = [available_memory() // local_ranks, *([size - tensors] if size and tensors else [])]
            if request.host_memory:
                launcher = held_by(assignment.launcher_pid) if (assignment := current_assignment()) else 0
                limits.append((request.host_memory - launcher) // local_ranks - held_by(os.getpid()))
            return min(limits)
        module, figures = torch.get_device_module(device), torch.accelerator.memory_stats(device)
        free, total = module.mem_get_info(device)
        limits = [free + figures.get("reserved_bytes.all.current", 0), size or total]
        if device.type == "cuda":
            limits.append(int(total * torch.cuda.get_per_process_memory_fraction(device.index)))
        return int(min(limits) - figures.get("allocated_bytes.all.current", 0))


def _device_budget(request: ParallelRequest) -> int | None:
    """This rank's, of `--device-memory`."""
    if not (sizes := request.device_memory):
        return None
    is_by_rank = len(sizes) == int(os.environ.get("WORLD_SIZE", "1"))
    return sizes[int(os.environ.get("RANK" if is_by_rank else "LOCAL_RANK", "0")) % len(sizes)]


def _borrowed_memory(tensors: list[torch.Tensor]) -> set[tuple[int, int]]:
    """The addresses and sizes of those that torch's allocator did not give, and that may so be a file's pages."""
    plain = filter(is_large_host_tensor, map(loaded_value, tensors))
    return {(value.data_ptr(), value.nbytes) for value in plain if not value.untyped_storage().resizable()}


def measure_rank(request: ParallelRequest, device: torch.device, tensors: Iterable[torch.Tensor]) -> Rank:
    """This rank's budgets. Those of `tensors` that are in memory are left out of its use: the models count them."""
    return context().get(Budgets).measure(request, device, tensors)
