"""What the user allows this rank to offload to."""

from shardfit.distributed.context import context
from shardfit.spec.job import current_assignment
from shardfit.spec.parallel_plan import ParallelRequest


class OffloadSettings:
    """A component of the context. They are the launcher's, until an `Accelerator` gives its own."""

    def __init__(self) -> None:
        assignment = current_assignment()
        self.folder: str | None = None
        self.host_memory: int | None = None
        self.activations: str | None = None  # the value of --offload-activations
        self.update(assignment.job.placement if assignment else ParallelRequest())

    def update(self, request: ParallelRequest) -> None:
        """The folder and the budget outlast a later `Accelerator` that names neither, such as a library's own."""
        self.folder = request.offload_dir or self.folder
        self.host_memory = request.host_memory or self.host_memory
        self.activations = request.techniques.get("offload_activations")


def offload_folder() -> str | None:
    return context().get(OffloadSettings).folder
