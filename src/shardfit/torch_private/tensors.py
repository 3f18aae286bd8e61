"""Tensors, their subclasses and nested containers of them."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch._functorch import pyfunctorch
from torch.utils import _pytree

from shardfit.patching.patcher import Patcher

T = TypeVar("T", bound=torch.Tensor)

Operator = torch._ops.OpOverload
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
PARAMETER_MARK = "_is_param"  # the attribute that makes a tensor of a subclass an `nn.Parameter`
WRITE_COUNT = "_version"
_OPERATOR_MODULES = (
    *(None, "torch", "torch._tensor", "torch.functional", "torch.nn.functional", "torch._ops.aten"),
    *("torch._C._nn", "torch._C._linalg", "torch._C._fft", "torch._C._special"),
)
_ON_DATA = "_shardfit_on_data"
_DATA: Any = torch._C.TensorBase.__dict__["data"]

# Nested containers

map_only: Callable[..., Any] = _pytree.tree_map_only
leaves: Callable[[Any], list[Any]] = _pytree.tree_leaves

# Tensor subclasses


def make_wrapper(cls: type[T], like: torch.Tensor, device: torch.device) -> T:
    """A tensor of this class with the shape and dtype of `like`, and no storage."""
    with torch.inference_mode(False):
        return torch.Tensor._make_wrapper_subclass(
            cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
        )


def inner_tensors(tensor: Any) -> list[torch.Tensor]:
    """The tensors that a traceable subclass wraps, or else the tensor itself."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return [tensor]
    wrapped = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    return [inner for each in wrapped if isinstance(each, torch.Tensor) for inner in inner_tensors(each)]


def without_subclass_functions() -> AbstractContextManager[None]:
    context: AbstractContextManager[None] = torch._C.DisableTorchFunctionSubclass()
    return context


def has_subclass_functions() -> bool:
    return torch._C._is_torch_function_enabled()


def aliased_arguments(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[tuple[Any, bool]]:
    """The arguments that an operator writes or returns a view of, and for each whether it is written."""
    for position, argument in enumerate(op._schema.arguments):
        if argument.alias_info is not None:
            value = args[position] if position < len(args) else kwargs.get(argument.name)
            yield value, argument.alias_info.is_write


def named_arguments(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """All arguments of an operator, with the defaults of those that were left out."""
    return {
        argument.name: args[position] if position < len(args) else kwargs.get(argument.name, argument.default_value)
        for position, argument in enumerate(op._schema.arguments)
    }


def forbid_data_pointer(tensor: torch.Tensor) -> None:
    """Have an extension that asks for the address of a tensor without memory fail, and not crash."""
    torch._C._set_throw_on_mutable_data_ptr(tensor)


def run_custom_backward(node: Any, gradients: dict[int, torch.Tensor]) -> Any:
    """Call an autograd function's `backward` outside any pass, with the gradients of some of its outputs."""
    return node.apply(*map(gradients.get, range(len(node._input_metadata))))


def is_operator(func: object) -> bool:
    """One of torch's own functions, which count their writes and keep no reference to an argument."""
    return getattr(func, "__module__", None) in _OPERATOR_MODULES


def unwraps_tensors(function: type) -> bool:
    """An autograd function of DTensor or of `torch.func`, which must get its arguments as they are."""
    return function.__module__.startswith(("torch.distributed.tensor", "torch._functorch"))


def set_data(tensor: torch.Tensor, data: torch.Tensor) -> None:
    """`tensor.data = data`, past any override, and past a mode such as that of `torch.set_default_device`."""
    with torch._C.DisableTorchFunction():
        _DATA.__set__(tensor, data)


def convert_assigned_data(patcher: Patcher) -> None:
    """Make `tensor.data = value` assign `value.as_plain_tensor()` where the value has that method.

    The assignment copies the value's storage without asking its class, and a tensor that only stands for another has
    none to copy. `as_assigned_data()` comes first, for a value that can go on sharing its memory.
    """
    if "data" not in vars(torch.Tensor):

        def data(tensor: torch.Tensor) -> Any:
            if callback := getattr(tensor, _ON_DATA, None):
                callback()
            return _DATA.__get__(tensor)

        def assign(tensor: torch.Tensor, value: Any) -> None:
            convert = getattr(value, "as_assigned_data", None) or getattr(value, "as_plain_tensor", None)
            _DATA.__set__(tensor, convert() if convert else value)

        patcher.set(torch.Tensor, "data", property(data, assign))


def call_when_data_is_read(tensor: torch.Tensor, callback: Callable[[], None]) -> None:
    """A write through `tensor.data` is not counted. Needs `convert_assigned_data`."""
    vars(tensor)[_ON_DATA] = callback


def intercept_autograd_functions(patcher: Patcher, wrapper: Callable[..., Any]) -> None:
    """Have `wrapper(function, apply, args, kwargs)` run in place of any autograd function's `apply`."""
    inner = torch._C._FunctionBase.__dict__["apply"]

    def apply(cls: type, /, *args: object, **kwargs: object) -> object:
        return wrapper(cls, inner.__get__(None, cls), args, kwargs)

    # Before torch 2.14 `Function.apply` calls its parent's, which also serves an `apply` that was looked up earlier.
    function = torch.autograd.Function
    owner = function if vars(function)["apply"] is inner else torch.autograd.function._SingleLevelFunction
    patcher.set(owner, "apply", classmethod(apply))


def saved_tensor_hook() -> object:
    """The one that packs what operators save for the backward pass now, as a checkpoint's does, or None."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks[0] if hooks else None


def in_checkpoint() -> bool:
    """In either run of a function under torch's non-reentrant checkpointing."""
    return getattr(saved_tensor_hook(), "__module__", None) == "torch.utils.checkpoint"


def is_ddps_sink(function: type) -> bool:
    """The autograd function through which DDP passes a model's outputs. It returns a copy of each, in their order."""
    return function is torch.nn.parallel.distributed._DDPSink


def become(tensor: torch.Tensor, other: torch.Tensor) -> bool:
    """Turn a tensor into another in place, keeping its attributes. Fails if a graph or a view refers to it."""
    if tensor._use_count() > 1:  # type: ignore[attr-defined]
        return False
    tensor.__class__, other.__class__ = other.__class__, tensor.__class__
    torch._C._swap_tensor_impl(tensor, other)
    return True


def take_values(tensor: torch.Tensor, other: torch.Tensor) -> None:
    """Give a DTensor the local shard and dtype of another, in place."""
    set_data(tensor, other)
    tensor._local_tensor, tensor._spec = other._local_tensor, other._spec  # type: ignore[attr-defined]


def allow_foreach(patcher: Patcher, cls: type[torch.Tensor]) -> None:
    """Let optimizers and clipping use their multi-tensor kernels on this class."""
    from torch.optim import optimizer
    from torch.utils import _foreach_utils

    for types in (optimizer._foreach_supported_types, _foreach_utils._foreach_supported_types):
        types.append(cls)
        patcher.callback(types.remove, cls)


def keep_out_of_graphs(patcher: Patcher, cls: type[torch.Tensor]) -> None:
    """Have `torch.compile` take a tensor of this class for an ordinary object, and not look at what it wraps."""
    from torch._dynamo import config

    config.nontraceable_tensor_subclasses.add(cls)
    patcher.callback(config.nontraceable_tensor_subclasses.discard, cls)


# Any tensor


def is_any_autocast_enabled() -> bool:
    return torch._C._is_any_autocast_enabled()


def write_count(tensor: torch.Tensor) -> int:
    return tensor._version


def has_storage(tensor: torch.Tensor) -> bool:
    """Not a sparse tensor, or one inside a transform of `torch.func`."""
    return torch._C._has_storage(tensor)


def in_transform() -> bool:
    """Inside one of `torch.func`, or where forward-mode gradients are taken."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def outside_transforms() -> AbstractContextManager[object]:
    """Inside it, tensors are ordinary ones, whichever transforms of `torch.func` are running."""
    context: AbstractContextManager[object] = pyfunctorch.temporarily_clear_interpreter_stack()
    return context


def storage_id(tensor: torch.Tensor) -> int:
    """Unlike an address, it is there for any storage, and stays when the storage is resized."""
    number: int = tensor.untyped_storage()._cdata
    return number


def storage_users(tensor: torch.Tensor) -> int:
    """How many tensors refer to this one's storage, itself included."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) - 1


def view_of_storage(tensor: torch.Tensor) -> tuple[int, int, torch.Size, tuple[int, ...], torch.dtype]:
    """Equal for tensors that show the same memory in the same way. The first element is the storage's id."""
    return storage_id(tensor), int(tensor.storage_offset()), tensor.shape, tensor.stride(), tensor.dtype


def register_leaf_hook(tensor: torch.Tensor, hook: Callable[[Any], Any]) -> None:
    """`register_hook`, past any override, and also for a tensor that is frozen for now."""
    with without_subclass_functions():
        was_trained = tensor.requires_grad
        torch.Tensor.register_hook(tensor.requires_grad_(), hook)
        tensor.requires_grad_(was_trained)


def view_base(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def as_non_view(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory and gradient, but not a view to autograd, so that writing to it keeps its hooks."""
    result: torch.Tensor = torch.ops.aten._unsafe_view(tensor, tensor.shape)
    return result


def gradient_hooks(tensor: torch.Tensor) -> tuple[dict[int, Any] | None, dict[int, Any] | None]:
    """What `register_hook` and `register_post_accumulate_grad_hook` were given."""
    return tensor._backward_hooks, tensor._post_accumulate_grad_hooks


def backward_pass_id() -> int:
    return torch._C._current_graph_task_id()


def in_backward_pass() -> bool:
    return backward_pass_id() != -1


def call_after_backward(callback: Callable[[], None], rounds: int = 1) -> None:
    """From inside a backward pass, or from such a callback. They run in the order in which they were given.

    One with more `rounds` comes after all that have fewer, also those that are given later in the pass.
    """
    queued = callback if rounds == 1 else lambda: call_after_backward(callback, rounds - 1)
    torch.autograd.Variable._execution_engine.queue_callback(queued)


def checkpoint_offset(tensor: torch.Tensor) -> int:
    """Where in its file the storage of a tensor begins, for one from `torch.load(map_location="meta")`."""
    offset: int = tensor.untyped_storage()._checkpoint_offset  # type: ignore[assignment]
    return offset


def replace_loaded_storages(patcher: Patcher, replace: Callable[[Any], Any]) -> None:
    """Have `torch.load` build its tensors on `replace(storage)`. Each storage is given before the next is read."""

    def restorer(original: Callable[..., Any], map_location: object) -> Callable[[Any, str], Any]:
        restore = original(map_location)
        return lambda storage, location: replace(restore(storage, location))

    patcher.wrap(torch.serialization, "_get_restore_location", restorer)


def as_parameter(dtensor: Any, requires_grad: bool) -> Any:
    """`nn.Parameter(dtensor)` for one that is new, in place. The constructor would detach it, which is slow."""
    dtensor._is_param = True
    return dtensor.requires_grad_(requires_grad)
