"""`--tile all`: the parts of a block that treat each row on its own run a slice of the rows at a time.

A *row* is an index of the longest dimension of a module's input, its last aside: in a language model, a token. A *part*
is a module whose `forward` is proven to give the same rows whether it gets them together or in slices, the *tiles*.

- `analysis.py` decides on one call, from runs on tensors that have a shape and no memory.
- `tracer.py` follows the rows through those runs, by the rules in `rules.py` and `routing.py`.
- `module_state.py` finds what else a module reads and writes.
- `call.py` makes a function of tensors of a call, and `tiles.py` runs it tile by tile, in both passes.
- `whole_model.py` tiles a model's other modules along with its blocks.

Only `forward` is replaced, so a part's own hooks, FSDP's among them, run once and see all rows.
"""

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from shardfit import torch_private
from shardfit.distributed.context import context
from shardfit.train.tiling.analysis import Obstacle, analyze, most_tiles
from shardfit.train.tiling.call import ModuleCall, is_plain_argument, is_plain_weight
from shardfit.train.tiling.module_state import ModuleState
from shardfit.train.tiling.tiles import Tiling, run_in_tiles

__all__ = ["Obstacle", "obstacles", "parts", "tiled"]

_MOST_VERDICTS = 512  # there is one for each kind of module and shape of its input
_MOST_CALLS = 64  # of one module that may wait for their recomputation


@dataclass
class _History:
    """Of one module."""

    is_part: bool = False
    obstacle: Obstacle | None = None  # if its latest call with enough rows ran whole
    is_input_overwritten: bool | None = None  # after the call, by the block. None until that has been seen
    calls: dict[Hashable, Tiling | Obstacle] = field(default_factory=dict)


class TilingVerdicts:
    """The context's component. Modules that are alike share a verdict."""

    def __init__(self) -> None:
        self.histories: weakref.WeakKeyDictionary[nn.Module, _History] = weakref.WeakKeyDictionary()
        self._known: dict[Hashable, Tiling | Obstacle] = {}

    def decide(self, call: ModuleCall, tensors: list[Tensor], history: _History) -> Tiling | Obstacle:
        is_recomputed = torch_private.in_backward_pass()
        if is_recomputed and call.signature in history.calls:  # a checkpoint must save what its first run saved
            return history.calls[call.signature]
        verdict = _obstacle_to_more_runs(call.module) or self._verdict(call, tensors)
        if not is_recomputed:
            _remember(history.calls, call.signature, verdict, _MOST_CALLS)
        return verdict

    def _verdict(self, call: ModuleCall, tensors: list[Tensor]) -> Tiling | Obstacle:
        state = ModuleState(call.module)
        # To refuse is always safe, so one refusal serves modules that differ only in a layer's index or a counter.
        similar = call.signature, state.description
        same = similar, tuple(state.integers)
        for key in (same, similar):
            if key in self._known:
                return self._known[key]
        verdict = analyze(call, tensors)
        _remember(self._known, same if isinstance(verdict, Tiling) else similar, verdict, _MOST_VERDICTS)
        return verdict


def tiled(module: nn.Module, skip: Collection[nn.Module] = ()) -> contextlib.AbstractContextManager[None]:
    """Inside it, the outermost parts of the module are tiled. The module itself may be one.

    It is re-entrant. A checkpoint's recomputation must run inside it if the first run did.

    Args:
        skip: modules to leave alone with all that is in them, such as the blocks of a whole model.
    """
    return _Scope(module, skip)


def parts(module: nn.Module) -> list[str]:
    """The names of the parts that have been tiled so far. The module's own is the empty one."""
    histories = context().get(TilingVerdicts).histories
    return [name for name, inner in module.named_modules() if inner in histories and histories[inner].is_part]


def obstacles(module: nn.Module) -> dict[str, Obstacle]:
    """For each module in it whose latest call with enough rows ran whole."""
    histories = context().get(TilingVerdicts).histories
    found = {name: histories[inner].obstacle for name, inner in module.named_modules() if inner in histories}
    return {name: obstacle for name, obstacle in found.items() if obstacle}


class _Scope(contextlib.AbstractContextManager[None]):
    def __init__(self, module: nn.Module, skip: Collection[nn.Module]) -> None:
        self._module, self._skip = module, skip
        self._replaced = contextlib.ExitStack()
        self._inputs: list[tuple[_History, list[Callable[[], bool]]]] = []

    @torch.compiler.disable
    def __enter__(self) -> None:
        candidates: dict[nn.Module, None] = {}
        _find_candidates(self._module, set(self._skip), candidates)
        self._replaced.enter_context(_forwards({module: self._tiled_forward(module) for module in candidates}))

    @torch.compiler.disable
    def __exit__(self, *exception: object) -> None:
        self._replaced.close()
        for history, checks in self._inputs:
            if any(was_written() for was_written in checks):
                history.is_input_overwritten = True
            elif exception[0] is None and history.is_input_overwritten is None:
                history.is_input_overwritten = False
        self._inputs.clear()

    def _tiled_forward(self, module: nn.Module) -> "_TiledForward":
        forward = _TiledForward(_forward, self, module, _untiled(module.forward))
        vars(forward)["__wrapped__"] = forward.args[-1]  # for code that reads its signature
        return forward

    @torch.compiler.disable
    def run(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        """The module's output, or None if this call is not to be tiled."""
        if torch.jit.is_tracing() or not is_plain_argument((*args, *kwargs.values())):
            return None
        call, tensors = ModuleCall.of(module, args, kwargs)
        if most_tiles(tensors[: call.inputs]) < 2:
            return None
        verdicts = context().get(TilingVerdicts)
        history = verdicts.histories.setdefault(module, _History())
        with _forwards(_own_forwards(module.modules())):
            if isinstance(tiling := verdicts.decide(call, tensors, history), Obstacle):
                history.obstacle = tiling
                return None
            history.is_part, history.obstacle = True, None
            if any(tiling.has_gradient):
                self._inputs.append((history, [_watch_writes(tensor) for tensor in tensors[: call.inputs]]))
                # The backward pass needs the values of now. What follows the scope's own module is out of sight.
                if history.is_input_overwritten is not False or module is self._module:
                    tensors[: call.inputs] = [tensor.clone() for tensor in tensors[: call.inputs]]
            return run_in_tiles(call, tiling, tensors)


class _TiledForward(functools.partial[object]):
    """Stands in a module's `forward` while a scope is open."""


@torch_private.not_compiled_alone
def _forward(scope: _Scope, module: nn.Module, forward: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
    result = scope.run(module, args, kwargs)
    return forward(*args, **kwargs) if result is None else result


def _untiled(forward: Callable[..., object]) -> Callable[..., object]:
    return forward.args[-1] if isinstance(forward, _TiledForward) else forward


def _own_forwards(modules: Iterable[nn.Module]) -> dict[nn.Module, Callable[..., object]]:
    return {module: _untiled(module.forward) for module in modules if isinstance(module.forward, _TiledForward)}


@contextlib.contextmanager
def _forwards(replacements: dict[nn.Module, Any]) -> Iterator[None]:
    def assign(forwards: dict[nn.Module, Any]) -> None:
        for module, forward in forwards.items():
            vars(module).pop("forward", None)
            if forward != module.forward:
                vars(module)["forward"] = forward

    before = {module: module.forward for module in replacements}
    assign(replacements)
    try:
        yield
    finally:
        assign(before)


def _find_candidates(module: nn.Module, skip: set[nn.Module], found: dict[nn.Module, None]) -> bool:
    """Returns whether nothing in the module is to be skipped."""
    if module in skip or isinstance(module, torch.jit.ScriptModule):
        return False
    inner = [_find_candidates(child, skip, found) for child in module.children()]
    if all(inner) and type(module).forward is not nn.Module.forward and _has_method(module):
        found[module] = None
    return all(inner)


def _has_method(module: nn.Module) -> bool:
    """Not a wrapper in its place, which is a hook by other means. Chunked logits put one on the head."""
    return inspect.ismethod(_untiled(module.forward))


def _obstacle_to_more_runs(module: nn.Module) -> Obstacle | None:
    """Further runs of its `forward` must reach no hook, and no weight that would have to be gathered or read."""
    _, *inner = module.modules()
    is_plain = all(torch_private.runs_only_forward(child) and _has_method(child) for child in inner)
    if not is_plain or (inner and torch_private.has_global_hooks()):
        return Obstacle("contains a module with hooks")
    if not all(map(is_plain_weight, (*module.parameters(), *module.buffers()))):
        return Obstacle("has a weight that is gathered at each use")
    return None


def _watch_writes(tensor: Tensor) -> Callable[[], bool]:
    """Says whether the tensor has been written to since, and does not keep its memory."""
    alias = tensor.detach()
    torch_private.set_data(alias, tensor.new_empty(0))
    count = torch_private.write_count(alias)
    return lambda: torch_private.write_count(alias) != count


def _remember(table: dict[Hashable, Tiling | Obstacle], key: Hashable, verdict: Tiling | Obstacle, most: int) -> None:
    table.pop(key, None)
    table[key] = verdict
    if len(table) > most:
        del table[next(iter(table))]
