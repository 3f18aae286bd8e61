"""What is known of one sharded value: a weight, a gradient, an optimizer's state, or a tensor made like a weight.

Under DDP each rank has the full value, and may change it at will. Here the ranks' rows hold one value for all of them,
so they change only when every rank makes the same change. Any other change goes to a *private* full copy.
"""

import weakref
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.distributed.tensor import DTensor


@dataclass(eq=False)
class FullCopy:
    """The full value on this rank, while something refers to its memory or while it is private."""

    tensor: torch.Tensor
    fingerprint: int | None = None  # at the last look; None while nothing can write to it
    line: str = ""  # that took a view of it, or wrote to it
    is_private: bool = False  # it counts on this rank in place of the rows
    is_addressed: bool = False  # the script has its address, so it can be neither moved nor freed


@dataclass(eq=False)
class ShardRecord:
    """What the aliases of one shard have in common."""

    hooks: dict[int, Callable[[torch.Tensor], torch.Tensor | None]] = field(default_factory=OrderedDict)
    key: str | None = None  # by which other ranks can ask for this rank's rows
    shard: "ShardedTensor | None" = None  # of a model's weight
    may_go_unused: bool = False  # other ranks may be busy with units that this one has skipped
    name: str = "a sharded tensor"
    origin: str = ""  # tells apart those that have no key, alike on all ranks
    device: torch.device | None = None  # where it is computed with, if its rows lie elsewhere
    former_id: int | None = None  # of the parameter that it has replaced
    aliases: "weakref.WeakValueDictionary[int, ShardedTensor]" = field(default_factory=weakref.WeakValueDictionary)
    version: int = 0
    copy: FullCopy | None = None
    no_address: object | None = None  # what `data_ptr()` gives, if it may have no full copy for that
    is_viewed: bool = False  # any rank may have a full copy that is written to. The same on all ranks
    is_left_alone: bool = False  # the other ranks have no rows of it, so that its private copy is all there is
    # What stands in the module while its unit runs. Its hooks lead to the model, which a served weight must not hold.
    unit_tensor: Callable[[], torch.Tensor | None] = lambda: None
    unit_memory: torch.Tensor | None = None  # the same, unknown to autograd
    has_new_rows: bool = False  # of another type, which FSDP has yet to take
    rebound: tuple[int, str] | None = None  # the rows' fingerprint before a `.data =` since the last use, and its line
    tied: tuple["weakref.ref[ShardRecord]", str] | None = None  # `.data =` gave it the same memory, and at what line
    is_used_outside: bool = False  # its unit, so that its gradient may come in several parts
    sync: Any = None  # the `GradientSync` of its model
    gradient_arrives: torch.Event | None = None  # after it, an offloaded weight's gradient is on the host
    gradient_of: "ShardRecord | None" = None
    unsynced: str | None = None  # why DDP would have this gradient differ between the ranks

    @property
    def label(self) -> str:
        return self.key or self.origin

    @property
    def written_at(self) -> str:
        return self.copy.line if self.copy else ""

    @property
    def private(self) -> torch.Tensor | None:
        return self.copy.tensor if self.copy and self.copy.is_private else None


class ShardedTensor(DTensor):
    """The data of a `ShardedParameter`, for the modules on which its behaviour is built."""

    record: ShardRecord
    is_alias = False  # as `detach()` and `.data` give
    cut_from_graph = ""  # the line that wrote to it something with a gradient
