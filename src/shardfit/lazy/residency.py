"""Whether a lazy model that is run without `prepare()` is loaded. `memory` decides, and is a higher package.

`shardfit/__init__.py` provides the component and imports this file, so this one imports no torch.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True)
class Residency:
    """A component of the context."""

    # Asked before each call of a module that has unread weights. If it says no, they are streamed.
    may_load: Callable[[nn.Module], bool]
