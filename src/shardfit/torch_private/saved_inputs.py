"""The inputs that a running `torch.utils.checkpoint` has saved for its recomputation."""

import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.utils import checkpoint as _checkpoint

from shardfit.torch_private.tensors import saved_tensor_hook, set_data

_REENTRANT_FORWARD = _checkpoint.CheckpointFunction.forward.__code__


class SavedInput(NamedTuple):
    tensor: torch.Tensor
    # Makes the checkpoint drop the tensor. It calls the function that is given here whenever it needs the values.
    replace: Callable[[Callable[[], torch.Tensor]], None]


def checkpoint_inputs() -> list[SavedInput]:
    """Of the innermost checkpoint, in its first run. There are none if saved-tensor hooks have already taken them."""
    hook: Any = saved_tensor_hook()
    if torch.is_grad_enabled():
        return _of_non_reentrant(hook) if getattr(hook, "__module__", None) == _checkpoint.__name__ else []
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code is not _REENTRANT_FORWARD:
        frame = frame.f_back
    return _of_reentrant(frame.f_locals["ctx"]) if frame and hook is None else []


def version_witness(tensor: torch.Tensor) -> torch.Tensor:
    """An empty tensor that shares the count of writes with this one, and does not keep its memory."""
    witness = tensor.detach()
    set_data(witness, tensor.new_empty(0))
    return witness


def _of_non_reentrant(hook: Any) -> list[SavedInput]:
    cells = dict(zip(hook.__code__.co_freevars, hook.__closure__ or (), strict=True))
    if "frame" not in cells:  # the hook of a recomputation
        return []
    frame = cells["frame"].cell_contents
    saved: list[Any]
    if hasattr(frame, "saved_args"):
        saved = [each for each in frame.saved_args if isinstance(each, torch._C._autograd.SavedTensor)]
    else:  # before torch 2.13, an autograd function saves them
        saved = list(frame.input_saver.grad_fn._raw_saved_tensors)
    if any(each.unpack_hook is not None for each in saved):
        return []
    try:
        tensors = frame.get_inputs() if hasattr(frame, "saved_args") else frame.input_saver.grad_fn.saved_tensors
    except RuntimeError:  # one has been written to since. The backward pass says so, if there is one
        return []

    def replacing(each: Any) -> Callable[[Callable[[], torch.Tensor]], None]:
        return lambda fetch: each.register_hooks(lambda _: None, lambda _: fetch())

    tensors = [tensor for tensor in tensors if isinstance(tensor, torch.Tensor)]
    return [SavedInput(tensor, replacing(each)) for tensor, each in zip(tensors, saved, strict=True)]


def _of_reentrant(node: Any) -> list[SavedInput]:
    """Autograd only saves these when the function returns. It gets empty ones, which are filled for its `backward`."""

    def replacing(index: int) -> Callable[[Callable[[], torch.Tensor]], None]:
        def replace(fetch: Callable[[], torch.Tensor]) -> None:
            saved = list(node.to_save)
            saved[index] = stand_in = version_witness(saved[index]).requires_grad_()
            node.save_for_backward(*saved)
            # A node keeps its hooks after its backward pass, and frees only what it has saved.
            vars(stand_in)["fetch"] = fetch
            reference = weakref.ref(stand_in)

            def fill(_: object) -> None:
                if (tensor := reference()) is not None:
                    set_data(tensor, vars(tensor)["fetch"]())

            def empty(*_: object) -> None:
                if (tensor := reference()) is not None:
                    set_data(tensor, tensor.new_empty(0))

            node.register_prehook(fill)
            node.register_hook(empty)

        return replace

    if not node.next_functions:  # no gradient will come
        return []
    # The function may write to an input that needs no gradient, and is then recomputed from what it wrote.
    return [SavedInput(tensor, replacing(index)) for index, tensor in enumerate(node.to_save) if tensor.requires_grad]
