"""Ranks of a node taking turns."""

import contextlib
import gc
import os
import re
import tempfile
from collections.abc import Iterator

from filelock import FileLock

from shardfit.machine.allocator import trim_heap
from shardfit.spec.job import current_assignment


@contextlib.contextmanager
def one_rank_at_a_time() -> Iterator[None]:
    """Let the ranks of each node run a block one after another, in no fixed order.

    This is for loaders that cannot be made lazy, such as `torch.load` and timm, where their weights are not to go
    through files. Move the model to the GPU inside the block, and the host holds one copy at a time:

        with one_rank_at_a_time():
            model = timm.create_model(name, pretrained=True).to(accelerator.device)

    A turn ends with the block, an exception or the death of the rank. No rank waits for one that never comes, and no
    process group is needed. The block must not call a collective, because the other ranks are not there to answer.
    """
    with node_lock("turn"):
        try:
            yield
        finally:
            # What the block has dropped must really be free before the next rank loads its copy.
            gc.collect()
            trim_heap()


def is_taking_turn() -> bool:
    lock = node_lock("turn")
    return isinstance(lock, FileLock) and lock.is_locked


def node_lock(purpose: str) -> contextlib.AbstractContextManager[object]:
    """A reentrant lock among this job's ranks on this node."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        return contextlib.nullcontext()
    if assignment := current_assignment():
        if not assignment.mailbox:  # a forecast, which has no launcher
            return contextlib.nullcontext()
        path = os.path.join(assignment.mailbox, f"{purpose}.lock")
    else:
        job = "-".join(os.environ.get(name, "") for name in ("MASTER_ADDR", "MASTER_PORT", "GROUP_RANK"))
        name = re.sub(r"[^\w.-]", "_", f"shardfit-{os.getuid()}-{job}-{purpose}.lock")
        path = os.path.join(tempfile.gettempdir(), name)
    return FileLock(path, mode=0o600, is_singleton=True)
