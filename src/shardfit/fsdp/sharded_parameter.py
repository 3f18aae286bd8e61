"""A sharded tensor that a script can use as if it were not sharded.

FSDP gathers a unit's weights only while the unit runs. Scripts written for DDP use weights elsewhere too: a head that
borrows the embedding, a fused loss, a penalty on the weights, a moving average, a log line. A plain DTensor then fails,
or gives the value of one rank's shard. A `ShardedParameter` is the DTensor that stands in the module. Each operation

- asks only about its shape, type or device (`op_categories.py`),
- is known to be right on each rank's local shard, once the ranks have agreed on it (`local_ops.py`),
- or runs on the full tensor, as it would under DDP (`full_ops.py`).
"""

from collections.abc import Callable, Sequence
from typing import Any, SupportsIndex

import torch
from torch.distributed import ReduceOp
from torch.distributed.tensor import DTensor
from torch.utils.hooks import RemovableHandle

from shardfit import torch_private
from shardfit.distributed.context import context
from shardfit.distributed.fingerprint import fingerprint
from shardfit.fsdp import consensus, data_ptr, full_copies, full_ops, gradients, local_ops, local_shards, op_categories
from shardfit.fsdp.activity import activity
from shardfit.fsdp.set_data import rebind
from shardfit.fsdp.shard_record import ShardedTensor, ShardRecord
from shardfit.fsdp.unused_params import complete_gradients
from shardfit.patching import torch_patches
from shardfit.patching.patcher import AppliedPatches, Patcher
from shardfit.spec.errors import ShardfitError
from shardfit.spec.frames import direct_caller, script_line
from shardfit.torch_private import Operator

_CPU = torch.device("cpu")
_OURS = ("record", "is_alias", "cut_from_graph", torch_private.PARAMETER_MARK, torch_private.HOLDER)


class ShardedParameter(ShardedTensor):
    @classmethod
    def of(cls, shards: Any, record: ShardRecord | None = None) -> "ShardedParameter":
        """Give a DTensor this behaviour, in place."""
        if not isinstance(shards, ShardedParameter):
            shards.__class__ = ShardedParameter  # not the class of a quantized weight that it was made from
            shards.record = record or ShardRecord()
            shards.record.aliases[id(shards)] = shards
        result: ShardedParameter = shards
        return result

    @classmethod
    def __torch_function__(cls, func: Any, types: Sequence[type], args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            return _uncompiled(cls.__torch_function__, func, types, args, kwargs)
        if any(hasattr(kind, "stands_for_shard") for kind in types):
            return NotImplemented
        name = func.__name__
        if name in op_categories.ATTRIBUTES:
            name = op_categories.attribute_name(func)
            if name not in op_categories.COMPUTED_ATTRIBUTES:
                return _attribute(name, func, args)
        if name in op_categories.ABOUT_THE_TENSOR or (activity().step and _is_elementwise_step()):
            if name.startswith("_fused_"):  # DTensor knows only some of these kernels
                args = torch_private.map_only(DTensor, local_shards.held, args)
            with torch_private.without_subclass_functions():
                return func(*args, **kwargs)
        return _operate(name, func, args, kwargs)

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, op: Operator, types: Sequence[type], args: Any = (), kwargs: Any = None) -> Any:
        """For callers that pass by `__torch_function__`, such as `torch.tensor`, TorchScript and `torch.func`."""
        kwargs = kwargs or {}
        if not _has_passed_by(args):
            return super().__torch_dispatch__(op, types, args, kwargs)
        with torch.no_grad():
            if op in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
                return _alias(args[0])
            if op.is_view:  # whose result autograd would take for a view of the shard
                raise ShardfitError(
                    f"{script_line()} hands {args[0].record.name}, which is sharded, to code that takes a view of it "
                    "without asking, such as TorchScript. Give that code `weight * 1`, or use --layout replicate."
                )
            if op is torch.ops.aten._to_copy.default and args[0].record.device and kwargs.get("device") == _CPU:
                raise ShardfitError(  # torch has taken the device of its rows, or the script has asked for the CPU
                    f"{script_line()} makes a tensor from {args[0].record.name}, which is offloaded, as torch.tensor() "
                    "does. Call detach().clone() on it instead, or use --offload none."
                )
            args, kwargs = _as_shards((args, kwargs))
            return full_ops.run(op.overloadpacket.__name__, op, args, kwargs, is_foreign=True)

    @property
    def data(self) -> torch.Tensor:
        alias: ShardedParameter = _alias(self)
        return alias

    @data.setter
    @torch.compiler.disable
    def data(self, value: torch.Tensor) -> None:
        rebind(self, _as_shards(value.shard if hasattr(value, "stands_for_shard") else value))  # type: ignore[attr-defined]

    @property
    def grad(self) -> torch.Tensor | None:
        gradient: torch.Tensor | None
        if torch.compiler.is_dynamo_compiling():
            gradient = _uncompiled(getattr, self, "grad")
            return gradient
        is_complete = complete_gradients(required=False)
        if event := self.record.gradient_arrives:
            event.synchronize()
            self.record.gradient_arrives = None
        with torch_private.without_subclass_functions():
            gradient = super().grad
            if gradient is None and not is_complete and getattr(self.record.unit_tensor(), "grad", None) is not None:
                gradient = local_shards.empty_shards(self, self.device_mesh, local_shards.held(self).device)
                torch_private.local_tensor(gradient).zero_()  # to which the reduction will add
                torch.Tensor.grad.__set__(self, gradient)  # type: ignore[union-attr]
        if isinstance(gradient, DTensor) and not isinstance(gradient, ShardedParameter):
            ShardedParameter.of(gradient, self._gradient_record())
        return gradient

    @grad.setter
    @torch.compiler.disable
    def grad(self, value: torch.Tensor | None) -> None:
        if not complete_gradients(required=value is not None) and (in_unit := self.record.unit_tensor()) is not None:
            in_unit.grad = None  # as under DDP, a rank can discard its own part alone
        full = None
        if value is not None and not isinstance(value, DTensor):
            full, value = (
                value,
                ShardedParameter.of(
                    local_shards.cut(value, self.device_mesh, local_shards.held(self).device), self._gradient_record()
                ),
            )
        with torch_private.without_subclass_functions():
            torch.Tensor.grad.__set__(self, value)  # type: ignore[union-attr]
        if full is not None:  # which the script may go on writing to
            assert isinstance(value, ShardedParameter)
            value.record.is_viewed = True
            full_copies.adopt(value.record, full.to_dense())
            if not (agreed := consensus.to_write([value], fingerprint(full))):
                full_copies.keep_private(value.record, together=agreed is not None)
            del full
            full_copies.settle([])

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    _grad = grad

    def _gradient_record(self) -> ShardRecord:
        own = self.record
        name, origin = f"the gradient of {own.name}", f"gradient of {own.label}"
        return ShardRecord(name=name, origin=origin, device=own.device, gradient_of=own)

    def register_hook(self, hook: Callable[[torch.Tensor], torch.Tensor | None]) -> RemovableHandle:
        """The hook sees this rank's full gradient, as under DDP."""
        handle = RemovableHandle(self.record.hooks)
        self.record.hooks[handle.id] = hook
        return handle

    def own_attributes(self) -> dict[str, Any]:
        """Those that the script has given it."""
        return {name: value for name, value in vars(self).items() if name not in _OURS}

    def full_tensor(self, *, grad_placements: Any = None) -> torch.Tensor:
        """DTensor's would take the gradient to be the same on every rank, and not average it."""
        return torch.clone(self)

    def as_plain_tensor(self) -> torch.Tensor:
        with torch.no_grad(), torch.inference_mode(False):
            full: torch.Tensor = full_ops.run("clone", torch.clone, (_alias(self),), {})
        return full

    def as_assigned_data(self) -> torch.Tensor:
        """What `other.data = self` assigns: it goes on showing this tensor's values."""
        full: torch.Tensor = full_ops.run("detach", torch.detach, (_alias(self),), {})
        return full

    def as_subclass(self, cls: Any) -> Any:
        return full_ops.run("as_subclass", lambda full: full.as_subclass(cls), (self,), {})

    def __copy__(self) -> torch.Tensor:
        alias = _alias(self).requires_grad_(self.requires_grad)
        return torch.nn.Parameter(alias, self.requires_grad) if isinstance(self, torch.nn.Parameter) else alias

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        full = self.as_plain_tensor()
        return torch.nn.Parameter(full, self.requires_grad) if isinstance(self, torch.nn.Parameter) else full

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return self.__deepcopy__({}).__reduce_ex__(protocol)


@torch.compiler.disable
def _uncompiled(function: Callable[..., Any], *args: Any) -> Any:
    """A graph ends wherever a shard is used."""
    return function(*args)


def _attribute(name: str, access: Any, args: Any) -> Any:
    shard, record = args[0], args[0].record
    if (record.device or record.copy) and not _is_elementwise_step():
        if name in op_categories.TYPE_AND_DEVICE:
            return access(local_ops.like(shard))
        if name == "nbytes":
            return shard.numel() * shard.itemsize
    with torch_private.without_subclass_functions():
        value = access(*args)
    return value + record.version if name == torch_private.WRITE_COUNT else value


def _is_elementwise_step() -> bool:
    """Only the optimizer's own code, and not a hook or a closure that it calls."""
    return bool((step := activity().step) and step.is_elementwise and "/torch/optim/" in direct_caller())


def _has_passed_by(args: Any) -> bool:
    """Whether an operator has got a shard without `__torch_function__`, and not from shardfit or autograd."""
    return torch_private.has_subclass_functions() and not torch.compiler.is_compiling() and not _is_accumulation(args)


def _is_accumulation(args: Any) -> bool:
    """Autograd adds a weight's averaged gradient to the one that it has."""
    is_sharded = [isinstance(leaf, DTensor) for leaf in args if isinstance(leaf, torch.Tensor)]
    return (
        torch_private.in_backward_pass()
        and all(is_sharded)
        and isinstance(args[0], ShardedParameter)
        and not args[0].record.key
    )


def _as_shards(tree: Any) -> Any:
    return torch_private.map_only(DTensor, ShardedParameter.of, tree)


@torch.compiler.disable
def _alias(shard: ShardedParameter) -> ShardedParameter:
    with torch_private.without_subclass_functions(), torch.inference_mode(False):
        alias = ShardedParameter.of(shard.detach(), shard.record)
    alias.is_alias = True
    return alias


def _operate(name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    args, kwargs = _as_shards((args, kwargs))
    if name == "backward":
        return gradients.backward_for(func, args, kwargs)
    if func is torch.autograd.grad:
        return gradients.grad_for(func, *args, **kwargs)
    if name == "_amp_foreach_non_finite_check_and_unscale_":
        return local_ops.unscale(func, *args)
    if name.startswith("_foreach_") and args:
        return _on_lists(name, func, args, kwargs)
    result = NotImplemented
    if args and isinstance(args[0], ShardedParameter):
        result = _without_gathering(name, func, args[0], args[1:], kwargs)
    if (
        result is NotImplemented
        and name in op_categories.LIKE_THE_SECOND
        and len(args) > 1
        and isinstance(args[1], ShardedParameter)
    ):
        return func(args[0], local_ops.like(args[1], args[1].shape), *args[2:], **kwargs)
    return full_ops.run(name, func, args, kwargs) if result is NotImplemented else result


def _without_gathering(name: str, func: Any, shard: ShardedParameter, args: Any, kwargs: dict[str, Any]) -> Any:
    if name == "detach":
        return _alias(shard)
    if name in op_categories.FROM_TYPE_AND_DEVICE or (name == "type" and not args and not kwargs):
        return func(local_ops.like(shard), *args, **kwargs)
    if name in op_categories.RANDOM_ALIKE:
        return func(local_ops.like(shard, shard.shape), *args, **kwargs)
    # A script may average gradients itself. Their sum over the ranks is the same, whether or not they were averaged.
    if name == "all_reduce" and kwargs.get("group") is None and kwargs["op"] in (ReduceOp.SUM, ReduceOp.AVG):
        shard.record.unsynced = None
    if (
        name in op_categories.FILLED_ALIKE
        or name in op_categories.CONVERSIONS
        or (name == "clone" and shard.record.unsynced)
    ):
        return local_ops.derive(name, func, shard, args, kwargs)
    if name == "copy_" and getattr(args[0], "record", None) is shard.record:
        return shard  # as when a model loads its own state dict
    if name in op_categories.ELEMENTWISE_WRITES and local_ops.write(name, func, [((shard, *args), kwargs)]):
        return shard
    if name in ("norm", "linalg_vector_norm"):
        return local_ops.norm(shard, args, kwargs)
    if name in op_categories.ADDRESSES:
        if "/torch/" in direct_caller():  # which knows what a DTensor's are
            with torch_private.without_subclass_functions():
                return func(shard, *args, **kwargs)
        return data_ptr.stand_in_for(shard) or NotImplemented
    return NotImplemented


def _on_lists(name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A multi-tensor operator, one tensor at a time: gathering all at once would be the whole model."""
    if name == "_foreach_norm":
        return [torch.linalg.vector_norm(tensor, *args[1:2], **kwargs) for tensor in args[0]]

    def pick(value: Any, index: int) -> Any:
        if isinstance(value, torch.Tensor) and value.ndim:  # with a number for each tensor
            return value[index : index + 1]
        return [value[index]] if isinstance(value, list | tuple) else value

    calls = [
        ([pick(value, index) for value in args], {key: pick(value, index) for key, value in kwargs.items()})
        for index in range(len(args[0]))
    ]
    single = name.removeprefix("_foreach_")
    has_numbers = any(isinstance(value, torch.Tensor) and value.ndim for value in args)
    if single in op_categories.ELEMENTWISE_WRITES and not has_numbers and local_ops.write(single, func, calls):
        return args[0]
    results = [full_ops.run(name, func, *call) for call in calls]
    return args[0] if name.endswith("_") else tuple(result[0] for result in results)


def patch_torch() -> None:
    """Call before the first `ShardedParameter` is made."""

    def register(patcher: Patcher) -> None:
        torch_private.allow_foreach(patcher, ShardedParameter)
        torch_private.keep_out_of_graphs(patcher, ShardedParameter)
        torch_private.dispatch_copies_to(patcher, ShardedParameter, _has_passed_by)

    applied = context().get(AppliedPatches)
    applied.apply(torch_patches.SHARDED_PARAMETER, register)
    applied.apply(torch_patches.TENSOR_DATA, torch_private.convert_assigned_data)
    applied.apply(torch_patches.AUTOGRAD_FUNCTIONS, torch_private.intercept_autograd_functions, full_ops.apply_function)


class ReplacedParameter(torch.Tensor):
    """What a parameter becomes when it is sharded. A script that kept it, in a list say, reaches the shard."""

    shard: ShardedParameter
    stands_for_shard = True

    @classmethod
    def leave(cls, parameter: torch.Tensor, shard: ShardedParameter) -> None:
        parameter.grad = None
        parameter.data = torch.empty(0, dtype=parameter.dtype, device=parameter.device)
        parameter.__class__ = cls
        vars(parameter).clear()
        vars(parameter).update({"shard": shard, torch_private.PARAMETER_MARK: True})

    @classmethod
    def __torch_function__(cls, func: Any, types: Sequence[type], args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = torch_private.map_only(ReplacedParameter, lambda moved: moved.shard, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __getattribute__(self, name: str) -> Any:
        if name in ("shard", "__class__", "__dict__", "__torch_function__", "__torch_dispatch__"):
            return super().__getattribute__(name)
        return getattr(self.shard, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.shard, name, value)


def current(tensor: Any) -> Any:
    """The shard that a parameter has moved to, or else the parameter."""
    return tensor.shard if isinstance(tensor, ReplacedParameter) else tensor
