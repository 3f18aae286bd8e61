"""Whether the offload folder can take the state of the models that arrive, before any of their weights is read."""

from shardfit.distributed.context import context
from shardfit.distributed.ranks import all_gather_object
from shardfit.lazy.file_tensors import FileTensors
from shardfit.memory import estimates
from shardfit.memory.candidates import Decision
from shardfit.offload.settings import offload_folder
from shardfit.spec.errors import DoesNotFitError, UsageError
from shardfit.spec.sizes import format_size


def require_disk_room(decision: Decision, makes_folder: bool) -> None:
    """A collective, so that no rank takes space before all have measured it. DeepSpeed makes its `nvme_path`."""
    plan, topology = decision.choice.plan, decision.candidates.topology
    if (folder := offload_folder()) is None:
        raise UsageError("offload to disk needs a folder. Add --offload-dir DIR, or nvme_path to the DeepSpeed config.")
    try:
        found: int | str = context().get(FileTensors).open_for_offload(makes_folder)
    except UsageError as error:
        found = str(error)
    arriving = [(size, plan) for size in decision.candidates.arriving]
    needed = topology.ranks_per_node * estimates.offloaded_bytes(arriving, topology, on_disk=True)[0]
    for rank, free in enumerate(all_gather_object(found)):
        if isinstance(free, str):
            raise UsageError(free)
        if free < needed:
            raise DoesNotFitError(
                f"this job does not fit: node {rank // topology.ranks_per_node} needs at least {format_size(needed)} "
                f"in the offload folder {folder}, which has {format_size(free)} free. Free some space, or name another "
                "folder with --offload-dir."
            )
