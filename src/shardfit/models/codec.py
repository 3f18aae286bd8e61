"""What shardfit asks of a quantization format, so that its weights can be lazy and sharded.

A quantized weight is a tensor of packed values, of a class of its library's, with other tensors such as scales in its
attributes. A codec takes it apart into ordinary tensors, its *parts*, and says how to put it together again. It lives
in `integrations/`, and is listed in `shardfit/__init__.py`. That file imports this one, so this one imports no torch.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from shardfit.distributed.context import context

if TYPE_CHECKING:
    from torch import Tensor, nn

DATA = "data"  # the part that is the weight's own tensor


@dataclass(frozen=True)
class FlatWeight:
    parts: Mapping[str, Tensor]
    attributes: Mapping[str, object]  # of the weight, less those that hold tensors
    spec: Any = None  # what else `unflatten` needs. Plain data


class ParameterCodec(Protocol):
    """`empty` is the weight that the library has put in a layer before loading, on the meta device."""

    sharded_parts: tuple[str, ...]  # besides the data. Each rank holds all of any other part, so those must be small
    tensor_attributes: tuple[str, ...]  # the names of those that `unflatten` gives

    def owns(self, weight: Tensor) -> bool:
        """Whether it is of this format's class. It is asked about any model, so it must import no library."""

    def obstacle(self, weight: Tensor) -> str | None:
        """Why this weight, or one that is loaded in its place, cannot be taken apart. It completes "because"."""

    def flatten(self, weight: Tensor, layer: nn.Module | None) -> FlatWeight:
        """Without a copy. Without the layer, small parts may be left out."""

    def unflatten(self, parts: Mapping[str, Tensor], spec: Any) -> dict[str, object]:
        """The attributes that hold tensors. It must not read the parts, which may be lazy or sharded."""

    def describe(self, empty: Tensor, values: Tensor) -> FlatWeight:
        """What `quantize` will give for values like these, with parts on the meta device."""

    def quantize(self, empty: Tensor, values: Tensor) -> Mapping[str, Tensor]:
        """The parts, with the bits that the library gives on the device of the values."""

    def deserialize(self, empty: Tensor, data: Tensor, saved: Mapping[str, Tensor]) -> FlatWeight:
        """From a checkpoint's lazy tensors. `saved` has the others of this weight, by their keys within the layer."""

    def is_metadata(self, key: str) -> bool:
        """Whether this tensor of a checkpoint holds settings, and so must be read at once."""

    def bind(self, layer: nn.Module, weight: Tensor | None) -> None:
        """Have the layer's own state follow this weight. With None, have it refer to no tensor of any."""


class ParameterCodecs:
    """The context's component."""

    def __init__(self, make: Callable[[], Sequence[ParameterCodec]]) -> None:
        self._make = make

    @functools.cached_property
    def all(self) -> Sequence[ParameterCodec]:
        return self._make()


def codec_for(weight: Tensor) -> ParameterCodec | None:
    return next((codec for codec in context().get(ParameterCodecs).all if codec.owns(weight)), None)
