"""Every use of a private torch API. Each has a test in tests/torch_private, so that an upgrade fails there."""

from shardfit.torch_private.fakes import *  # noqa: F403
from shardfit.torch_private.fsdp import *  # noqa: F403
from shardfit.torch_private.groups import *  # noqa: F403
from shardfit.torch_private.modules import *  # noqa: F403
from shardfit.torch_private.optimizers import *  # noqa: F403
from shardfit.torch_private.saved_inputs import *  # noqa: F403
from shardfit.torch_private.saved_tensors import *  # noqa: F403
from shardfit.torch_private.tensors import *  # noqa: F403
