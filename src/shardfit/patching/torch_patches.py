"""The rows of `integrations/patches.py` that the layers below it apply. None is applied by an import."""

from shardfit.machine.versions import OLDEST
from shardfit.patching.patcher import Patch, Releases, members

TORCH = Releases("torch", OLDEST["torch"], "2.14")

TENSOR_DATA = Patch(
    "Tensor.data",
    TORCH,
    "`tensor.data = value` takes the value's storage without asking its class, and a lazy or sharded tensor has none",
    ("torch.Tensor.data",),
)
AUTOGRAD_FUNCTIONS = Patch(
    "Function.apply",
    TORCH,
    "a custom autograd function may hand a weight to any kernel, so it must get the full tensor",
    members("torch.autograd.function", "Function.apply _SingleLevelFunction.apply"),
)
SHARDED_PARAMETER = Patch(
    "ShardedParameter",
    TORCH,
    "torch's tables must name a DTensor subclass, for foreach kernels, torch.compile and (before 2.13) dispatch",
    (
        "torch.optim.optimizer._foreach_supported_types",
        "torch.utils._foreach_utils._foreach_supported_types",
        "torch._dynamo.config.nontraceable_tensor_subclasses",
        "torch.distributed.tensor.DTensor._op_dispatcher._custom_op_handlers",
    ),
)
LAZY_LOGITS = Patch(
    "chunked logits",
    TORCH,
    "torch.compile would take lazy logits into a graph, which needs their memory",
    ("torch._dynamo.config.nontraceable_tensor_subclasses",),
)
INNER_CHECKPOINTS = Patch(
    "checkpoints inside a block",
    TORCH,
    "for one call of a block: its own checkpoints must offload their inputs, and be recomputed as they first ran",
    members("torch.utils.checkpoint", "_checkpoint_without_reentrant_generator CheckpointFunction.forward"),
)
ONE_HOT = Patch(
    "one_hot",
    TORCH,
    "targets for chunked logits would be as large as the whole logits, and no logits are among its arguments",
    ("torch.nn.functional.one_hot",),
)
REPLICAS = Patch(
    "replicas of a chunked head",
    TORCH,
    "DataParallel copies a layer's attributes, and a chunked head's `forward` is bound to the original",
    ("torch.nn.Module._replicate_for_data_parallel",),
)
DATA_PARALLEL = Patch(
    "DataParallel.replicate",
    TORCH,
    "it sends the weights to the other GPUs before any hook of a lazy model has loaded them",
    ("torch.nn.DataParallel.replicate",),
)
OWN_WEIGHTS = Patch(
    "the script's own weights",
    TORCH,
    "every rank would hold a whole model that the script builds, copies, casts, moves or loads, until prepare()",
    (
        *members("torch.nn.modules.module", "_global_parameter_registration_hooks _global_module_registration_hooks"),
        *members("torch.nn.Module", "__setstate__ _apply to cuda"),
        *("torch.load", *members("torch.serialization", "load _get_restore_location")),
        "torch.optim.optimizer._global_optimizer_pre_hooks",
    ),
)
PARAMETER_DATA = Patch(
    "Parameter.data",
    TORCH,
    "a script may fill a nearly full host by assigning to each weight's data. It lasts until prepare() or a step",
    ("torch.nn.Parameter.data",),
)
GLOO_BINDING = Patch(
    "ProcessGroupGloo",
    TORCH,
    "GLOO_SOCKET_IFNAME takes an interface's first address, and other nodes may reach only a later one",
    ("torch.distributed.ProcessGroupGloo.__init__",),
)
_STEP_HOOKS = members("torch.optim.optimizer", "_global_optimizer_pre_hooks _global_optimizer_post_hooks")
SHARDED_STEPS = Patch(
    "step hooks for sharding", TORCH, "an optimizer that was never prepared may hold sharded weights", _STEP_HOOKS
)
KEPT_STATE_DICTS = Patch(
    "step hook for state dicts", TORCH, "a state dict that the script keeps must not change in a step", _STEP_HOOKS[:1]
)
