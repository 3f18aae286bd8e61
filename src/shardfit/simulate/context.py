"""Turning this process into one rank of a job, on fake tensors."""

import torch

from shardfit import torch_private
from shardfit.distributed.context import RuntimeContext, context, install
from shardfit.distributed.ranks import Communicator
from shardfit.distributed.repeats import Repeats
from shardfit.distributed.store_barrier import StoreBarrier
from shardfit.fsdp.shard_server import ShardServer
from shardfit.fsdp.state_dict import Snapshots
from shardfit.lazy.file_tensors import FileTensors
from shardfit.lazy.sources import WeightReader
from shardfit.offload.stores import Stores
from shardfit.patching.patcher import Patcher
from shardfit.simulate import checkpoint_io, fake_storage, kernels, process_group, values
from shardfit.simulate.fake_mode import FakeMode
from shardfit.simulate.fake_storage import CPU, GPU
from shardfit.simulate.memory_tracker import DEVICE, HOST, MemoryTracker, tracker
from shardfit.simulate.offload_stores import SimulatedStores
from shardfit.simulate.own_weights import SimulatedFiles
from shardfit.simulate.phases import Phases
from shardfit.simulate.repeats import SimulatedRepeats
from shardfit.spec.layout import Topology
from shardfit.torch_private.forks import allow_backward_after_fork


class SimulatedContext(RuntimeContext):
    """It has the components of the process that it was forked from, but for those that reach other ranks or files."""

    def __init__(self, topology: Topology, architecture: int | None) -> None:
        """`architecture` is the major number of the GPU's compute capability, or None for a CPU rank."""
        super().__init__(parent=context())
        self.architecture, self.device = architecture, GPU if architecture else CPU
        self.mode = FakeMode()
        self.phases = Phases(self.mode)
        self.communicator = process_group.SimulatedCommunicator(topology, self.device)
        self._abandoned = process_group.use_fake_groups(topology)
        self.provide(Communicator, self.communicator)
        self.provide(StoreBarrier, barrier := process_group.SimulatedBarrier(topology.ranks))
        self.provide(ShardServer, process_group.SimulatedShardServer(barrier))
        self.provide(Snapshots, checkpoint_io.SimulatedSnapshots())
        self.provide(WeightReader, checkpoint_io.SimulatedReader())
        self.provide(Stores, SimulatedStores())
        self.provide(FileTensors, SimulatedFiles())
        self.provide(Repeats, SimulatedRepeats())
        self.provide(MemoryTracker, MemoryTracker(HOST if architecture else HOST | DEVICE))


def current_simulation() -> SimulatedContext | None:
    return current if isinstance(current := context(), SimulatedContext) else None


def enter(topology: Topology, architecture: int | None) -> SimulatedContext:
    torch.set_num_threads(1)  # a forked process has lost its pool
    allow_backward_after_fork()
    patcher = Patcher()
    for module in (torch.cuda, torch.accelerator):
        patcher.set(module, "is_available", lambda: False)
        patcher.set(module, "device_count", lambda: 0)
    for name in ("is_initialized", "is_current_stream_capturing"):
        patcher.set(torch.cuda, name, lambda: False)
    install(simulation := SimulatedContext(topology, architecture))
    fake_storage.watch_resizing()
    values.watch_reading()
    torch_private.cut_only_first_chunks(patcher)
    if architecture:
        kernels.imitate_cuda(simulation.mode, architecture)
        torch_private.shard_onto(patcher, GPU)
        tracker().allocate(kernels.blas_workspace(architecture), DEVICE).kind = "overhead"
    else:
        kernels.imitate_cpu(simulation.mode)
    simulation.mode.__enter__()
    return simulation
