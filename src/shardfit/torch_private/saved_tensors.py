"""What operators save for the backward pass, and running code inside checkpoints that others have begun."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.utils import checkpoint as _checkpoint

from shardfit.patching.patcher import Patcher

Surround = Callable[[], AbstractContextManager[object]]


def next_node_number() -> int:
    """Autograd numbers the nodes of this thread in the order in which they are made."""
    number: int = torch._C._autograd._get_sequence_nr()
    return number


def saved_in_graph(outputs: Iterable[torch.Tensor], first_number: int) -> Iterator[torch.Tensor]:
    """By the nodes that lead to `outputs`, from that number on. Not what saved-tensor hooks have taken."""
    waiting: list[Any] = [output.grad_fn for output in outputs]
    seen = {None}
    while waiting:
        if (node := waiting.pop()) in seen or node._sequence_nr() < first_number:
            continue
        seen.add(node)
        waiting += [following for following, _ in node.next_functions]
        for name in _saved_names(type(node)):  # type: ignore[arg-type]
            try:
                found = getattr(node, name)
            except RuntimeError:  # a backward pass has freed them
                continue
            for saved in found if isinstance(found, tuple) else [found]:
                if saved is not None and saved.unpack_hook is None and saved.data is not None:
                    yield saved.data


@functools.cache
def _saved_names(kind: type) -> tuple[str, ...]:
    return tuple(name for name in dir(kind) if name.startswith("_raw_saved_"))


@contextlib.contextmanager
def watching_saved_tensor_hooks(note: Callable[[torch.Tensor], None]) -> Iterator[None]:
    """Show `note` each tensor that the hooks which are now in force get. Where there are none, it adds none."""
    if (hooks := torch._C._autograd._top_saved_tensors_default_hooks(True)) is None:
        yield
        return
    notes = [note]

    def pack(tensor: torch.Tensor) -> object:
        notes[0](tensor)
        return hooks[0](tensor)

    with torch.autograd.graph.saved_tensors_hooks(pack, hooks[1]):
        yield
    notes.clear()  # the graph keeps `pack`, and must not keep what `note` refers to, such as an offloaded input


def in_checkpoint() -> bool:
    """Directly inside a run of a non-reentrant one."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None and getattr(hooks[0], "__module__", None) == _checkpoint.__name__


def surround_checkpointed(patcher: Patcher, first: Surround, again: Surround) -> None:
    """The function of any checkpoint that begins from now on runs inside `first()`, and is recomputed in `again()`."""

    def inside(surround: Surround, function: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        with surround():
            return function(*args, **kwargs)

    def non_reentrant(original: Any, function: Any, /, *args: object, **kwargs: object) -> Iterator[None]:
        begin = contextlib.contextmanager(original)(functools.partial(inside, again, function), *args, **kwargs)
        with begin, first():
            yield

    def reentrant(original: Any, node: Any, function: Any, *args: object) -> object:
        outputs = original(node, functools.partial(inside, first, function), *args)
        node.run_function = functools.partial(inside, again, function)
        return outputs

    patcher.wrap(_checkpoint, "_checkpoint_without_reentrant_generator", non_reentrant)
    patcher.wrap(_checkpoint.CheckpointFunction, "forward", reentrant)
