"""Finding a model's blocks: the repeated layers that FSDP gathers, and a pipeline assigns, one at a time."""

from collections.abc import Iterable

from torch import Tensor, nn

from shardfit.models.adapter import adapter_for
from shardfit.models.encoding import stored_bytes

LARGE_LAYER = 16 * 2**20  # bytes. Outside the blocks, such a layer is worth a collective in a model of any size
_LISTS = (nn.ModuleList, nn.Sequential)


class BlockFinder:
    def __init__(self, model: nn.Module, no_split: Iterable[str] = ()) -> None:
        """`no_split` names classes of blocks, besides those that the model's library declares."""
        declared = (name for module in model.modules() for name in adapter_for(module).block_classes(module))
        self._declared = {*no_split, *declared}

    def is_declared(self, module: nn.Module) -> bool:
        return type(module).__name__ in self._declared

    def is_block(self, module: nn.Module, parent: nn.Module) -> bool:
        """An element of a list that is declared, or else holds no declared block and is repeated or holds no list."""
        if not isinstance(parent, _LISTS):
            return False
        if any(map(self.is_declared, module.modules())):
            return self.is_declared(module)
        return sum(type(sibling) is type(module) for sibling in parent.children()) > 1 or not holds_list(module)


def holds_list(module: nn.Module) -> bool:
    return any(isinstance(inner, _LISTS) for inner in module.modules())


def has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def bytes_of(tensors: Iterable[Tensor]) -> int:
    """With the scales of those that are quantized."""
    return sum(map(stored_bytes, tensors))
