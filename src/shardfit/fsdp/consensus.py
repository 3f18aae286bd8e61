"""Whether all ranks are about to read or write the same sharded tensors, and to write the same values."""

import math
from collections.abc import Sequence

from shardfit.distributed.fingerprint import digest
from shardfit.distributed.store_barrier import PATIENCE_SECONDS, Priority, vote
from shardfit.fsdp.activity import activity
from shardfit.fsdp.shard_record import ShardedTensor
from shardfit.fsdp.shard_server import shard_server
from shardfit.fsdp.unused_params import barrier, complete_gradients

# In a forward pass, a rank that does not come may wait in a collective that no barrier can see.
_PASS_PATIENCE_SECONDS = 600


def to_read(shards: Sequence[ShardedTensor], with_gradient: bool = False, action: str = "gather") -> bool | None:
    """None if this rank reads these alone. Else whether the rows count on all ranks, since none has a private copy."""
    if activity().alone:
        return None
    _complete(shards)
    private = _private_mark(shards)
    if activity().running_units:
        barrier_for(action, shards)
        return not any(shard.record.is_viewed for shard in shards)
    if unserved := [shard.record.name for shard in shards if shard_server().writer or not shard.record.key]:
        return vote(f"{action} {unserved[0]}", private, detail=_labels(shards))
    patience = math.inf if with_gradient and any(shard.requires_grad for shard in shards) else PATIENCE_SECONDS
    return vote(
        f"{action} a sharded weight", private, Priority.READ, (_labels(shards), with_gradient), patience=patience
    )


def to_derive(shard: ShardedTensor) -> bool:
    """Whether a new tensor like this one can be sharded: only if every rank makes it."""
    if activity().alone or activity().in_pass:
        return False
    if activity().running_step:
        return True
    action = f"make a tensor like {shard.record.name}"
    return bool(vote(action, _private_mark([shard]), Priority.READ, _labels([shard]), patience=PATIENCE_SECONDS))


def to_write(shards: Sequence[ShardedTensor], *change: object) -> bool | None:
    """None if this rank is alone. Else whether `change`, which is plain data, is the same on all ranks."""
    if activity().alone:
        return None
    _complete(shards)
    if step := activity().running_step:
        step.writes += digest(_labels(shards), change)
        return True
    if activity().running_units:
        barrier_for("change", shards)
    patience = _PASS_PATIENCE_SECONDS if activity().in_pass else math.inf
    return vote(f"change {shards[0].record.name}", digest(change), Priority.WRITE, _labels(shards), patience=patience)


def barrier_for(action: str, shards: Sequence[ShardedTensor]) -> None:
    if any(shard.record.may_go_unused for shard in shards):
        barrier(f"{action} {', '.join(f'weight {shard.record.key} {list(shard.shape)}' for shard in shards)}")


def _complete(shards: Sequence[ShardedTensor]) -> None:
    """For a gradient that the script has held on to since before the last backward pass."""
    if any(shard.record.gradient_of for shard in shards):
        complete_gradients(required=True)


def _labels(shards: Sequence[ShardedTensor]) -> int:
    return digest([shard.record.label for shard in shards])


def _private_mark(shards: Sequence[ShardedTensor]) -> int:
    return unlike_other_ranks() if any(shard.record.private is not None for shard in shards) else 0


def unlike_other_ranks() -> int:
    """A value with which no vote is unanimous."""
    return digest("rank", shard_server().rank)
