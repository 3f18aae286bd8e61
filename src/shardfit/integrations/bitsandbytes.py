"""bitsandbytes' optimizers on sharded weights, with sharded state and the bits that they give under DDP.

Their kernels take the memory of a weight, and quantize its state in blocks of 256 values. So each update is run on
ordinary tensors: on the local shard where it is whole blocks, and otherwise on one gathered weight at a time.
"""

import functools
import math
from typing import Any

import torch
from torch import nn, optim
from torch.distributed.tensor import DTensor

from shardfit import torch_private
from shardfit.distributed.ranks import shard_dimension
from shardfit.fsdp import local_shards
from shardfit.fsdp.sharded_parameter import ShardedParameter, current
from shardfit.fsdp.state_dict_tensor import on_host
from shardfit.train.optimizers import WeightState

_BLOCK = 256
_NORMED = ("lamb", "lars")  # whose step depends on the norm of the full weight
_WRAPPED = "__bnb_optimizer_quant_state__"  # the key under which its state dicts have their tensors
_SHARDED = ("state1", "state2", "absmax1", "absmax2")
# AdEMAMix stacks two moments in one tensor. They are held apart, as `state1.0` and `state1.1`, to be sharded.
_STACKED = ("state1", "absmax1")


def owns(optimizer: optim.Optimizer) -> bool:
    return any(
        (kind.__module__, kind.__name__) == ("bitsandbytes.optim.optimizer", "Optimizer8bit")
        for kind in type(optimizer).__mro__
    )


def adapt(optimizer: optim.Optimizer, is_sharded: bool) -> None:
    """One whose state is not sharded only learns to load that of one whose state is."""
    if owns(optimizer):
        methods = (get_config, init_state, prefetch_state, update_step, state_dict, load_state_dict)
        for method in methods if is_sharded else ():
            vars(optimizer)[method.__name__] = functools.partial(method, optimizer)
        if is_sharded:
            vars(optimizer)["to_gpu"] = lambda: None  # each update brings its state
        vars(optimizer).setdefault("load_state_dict", functools.partial(_load_unsharded, optimizer))


def twin(optimizer: optim.Optimizer, groups: list[dict[str, Any]]) -> Any:
    """A new one with its settings, which its constructor takes and its groups do not hold."""
    made: Any = object.__new__(type(optimizer))
    vars(made).update({name: value for name, value in vars(optimizer).items() if not callable(value)})
    vars(made).update(name2qmap={}, initialized=False)
    optim.Optimizer.__init__(made, groups, optimizer.defaults)
    return made


def weight_states(optimizer: Any) -> dict[int, WeightState]:
    """Learnt from its own `init_state`, on meta tensors."""
    probe = twin(optimizer, [{"params": []}])
    probe.is_paged, probe.name2qmap = False, dict(optimizer.name2qmap)
    overrides = {id(getattr(module, name)): new for module, name, new in optimizer.mng.module_weight_config_triple}
    found = {}
    for group_index, group in enumerate(optimizer.param_groups):
        for index, holder in enumerate(group["params"]):
            weight = current(getattr(holder, "master_of", holder))
            config = optimizer.get_config(group_index, index, group) | overrides.get(id(weight), {})
            probe.get_config = lambda *_, config=config: config
            probe.init_state(group, empty := torch.empty(weight.shape, device="meta"), group_index, index)
            size = sum(value.nbytes for name, value in probe.state.pop(empty).items() if _is_cut(name))
            found[id(weight)] = WeightState(size, follows_dtype=False, is_paged=optimizer.is_paged)
    return found


def get_config(optimizer: Any, group_index: int, index: int, group: dict[str, Any]) -> dict[str, Any]:
    """Overrides are kept by the id of the script's own parameter, and the bits follow the size of the full weight."""
    config: dict[str, Any] = _inherited(optimizer, "get_config")(group_index, index, group)
    holder = group["params"][index]
    weight, manager = getattr(holder, "master_of", holder), optimizer.mng
    ids = [id(weight), weight.record.former_id] if isinstance(weight, ShardedParameter) else [id(weight)]
    for module, name, override in manager.module_weight_config_triple if weight is not holder else ():
        config.update(override if getattr(module, name) is weight else {})
    for number in reversed(ids):
        config.update(manager.pid2config.get(number, {}))
    return config | {"min_8bit_size": 0 if holder.numel() >= config["min_8bit_size"] else math.inf}


def init_state(optimizer: Any, group: dict[str, Any], weight: Any, *indexes: int) -> None:
    if not isinstance(weight, DTensor):
        return _inherited(optimizer, "init_state")(group, weight, *indexes)  # type: ignore[no-any-return]
    own = torch_private.local_tensor(weight).detach()
    _inherited(optimizer, "init_state")(group, own, *indexes)
    for name, value in _unstacked(optimizer.state.pop(own), weight.ndim).items():
        if name.startswith("state"):
            value = ShardedParameter.of(local_shards.as_shards(value, weight.shape, weight.device_mesh))
        elif name.startswith("absmax"):
            value = _cut(value.new_zeros(-(-weight.numel() // _BLOCK)), weight)
        optimizer.state[weight][name] = value
    return None


def prefetch_state(optimizer: Any, weight: Any) -> None:
    if not isinstance(weight, DTensor):
        _inherited(optimizer, "prefetch_state")(weight)


@torch.no_grad()
def update_step(optimizer: Any, group: dict[str, Any], weight: Any, *indexes: int) -> None:
    if not isinstance(weight, DTensor):
        return _inherited(optimizer, "update_step")(group, weight, *indexes)  # type: ignore[no-any-return]
    state = optimizer.state[weight] = _cut_state(optimizer.state[weight], weight)
    is_local = _steps_locally(optimizer, optimizer.get_config(*indexes, group), weight, state)
    device = getattr(weight, "master_of", weight).device

    def working(tensor: Any) -> Any:
        """An offloaded shard is copied to the device, whose kernels round in their own way."""
        if isinstance(tensor, DTensor):
            tensor = torch_private.local_tensor(tensor) if is_local else local_shards.gather(tensor)
        return tensor.to(device) if isinstance(tensor, torch.Tensor) and not hasattr(tensor, "is_paged") else tensor

    part = nn.Parameter(working(weight), requires_grad=False)
    part.grad = working(weight.grad)
    optimizer.state[part] = _stacked({name: working(value) for name, value in state.items()})
    try:
        if part.numel():
            _inherited(optimizer, "prefetch_state")(part)
            _inherited(optimizer, "update_step")(group, part, *indexes)
        else:
            optimizer.state[part]["step"] += 1
    finally:
        stepped = _unstacked(optimizer.state.pop(part), weight.ndim)
    for target, values in [(weight, part), *((state[name], stepped[name]) for name in state if _is_cut(name))]:
        own = torch_private.local_tensor(target)
        if not is_local or values.data_ptr() != own.data_ptr():
            own.copy_(values if is_local else local_shards.local_rows(values, weight.device_mesh))
    state.update({name: value for name, value in stepped.items() if not _is_cut(name) and "qmap" not in name})
    return None


def _steps_locally(optimizer: Any, config: dict[str, Any], weight: DTensor, state: dict[str, Any]) -> bool:
    if config["max_unorm"] > 0 or optimizer.optimizer_name in _NORMED or not weight.ndim:
        return False
    shards = weight.device_mesh.size(shard_dimension(weight.device_mesh))
    has_blocks = any(name.startswith("absmax") for name in state)
    return not has_blocks or shards == 1 or (len(weight) % shards == 0 and weight.numel() // shards % _BLOCK == 0)


def state_dict(optimizer: Any) -> dict[str, Any]:
    """In bitsandbytes' own form, unless the caller has asked for the shards."""
    saved: dict[str, Any] = _inherited(optimizer, "state_dict")()
    for index, state in saved["state"].items():
        tensors = {**state.pop(_WRAPPED, {}), **{name: state.pop(name) for name in list(state) if _is_cut(name)}}
        if any(isinstance(value, DTensor) for value in tensors.values()) or not tensors:
            saved["state"][index] = state | tensors
        else:
            state[_WRAPPED] = _stacked(tensors)
    return saved


def load_state_dict(optimizer: Any, saved: dict[str, Any], move_to_device: bool = True) -> None:
    """bitsandbytes' own would copy the full state, and call no hook. torch's casts state to the weight's type."""
    states = {index: _unwrapped(state) for index, state in on_host(saved["state"]).items()}
    uncast = {
        index: {name: state.pop(name) for name in list(state) if _is_cut(name) or name.startswith(("qmap", "unorm"))}
        for index, state in states.items()
    }

    def put_back(optimizer: Any) -> None:
        indexes = [index for group in saved["param_groups"] for index in group["params"]]
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        for index, weight in zip(indexes, weights, strict=True):
            if (state := uncast.get(index)) and isinstance(weight, DTensor):
                small = {name: value.clone() for name, value in state.items() if not _is_cut(name)}
                optimizer.state[weight].update(_cut_state(state | small, weight))
            elif state:
                optimizer.state[weight].update({n: v.to(weight.device, copy=True) for n, v in _stacked(state).items()})

    with optimizer.register_load_state_dict_post_hook(put_back, prepend=True):
        optim.Optimizer.load_state_dict(optimizer, {**saved, "state": states})


def _load_unsharded(optimizer: Any, saved: dict[str, Any], move_to_device: bool = True) -> None:
    states = {index: _stacked(_unwrapped(state)) for index, state in on_host(saved["state"]).items()}
    _inherited(optimizer, "load_state_dict")({**saved, "state": states}, move_to_device)


def _unwrapped(state: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in (state | state.get(_WRAPPED, {})).items() if name != _WRAPPED}


def _inherited(optimizer: Any, name: str) -> Any:
    return functools.partial(getattr(type(optimizer), name), optimizer)


def _is_cut(name: str) -> bool:
    return name.startswith(_SHARDED)


def _cut_state(state: dict[str, Any], weight: DTensor) -> dict[str, Any]:
    return {
        name: _cut(value, weight) if _is_cut(name) and not isinstance(value, DTensor) else value
        for name, value in _unstacked(state, weight.ndim).items()
    }


def _cut(full: torch.Tensor, weight: DTensor) -> ShardedParameter:
    return ShardedParameter.of(local_shards.cut(full, weight.device_mesh, torch_private.local_tensor(weight).device))


def _unstacked(state: dict[str, Any], dimensions: int) -> dict[str, Any]:
    state = dict(state)
    for name, plain in zip(_STACKED, (dimensions, 1), strict=True):
        if name in state and state[name].ndim > plain:
            state.update({f"{name}.{number}": part for number, part in enumerate(state.pop(name))})
    return state


def _stacked(state: dict[str, Any]) -> dict[str, Any]:
    state = dict(state)
    for name in _STACKED:
        if f"{name}.0" in state:
            state[name] = torch.stack([state.pop(f"{name}.0"), state.pop(f"{name}.1")])
    return state
