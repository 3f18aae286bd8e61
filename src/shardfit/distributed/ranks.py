"""The ranks of the job: their groups, their meshes, and the gathering of objects."""

import contextlib
import os
import pickle
import socket
from collections import Counter
from typing import TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from shardfit import torch_private
from shardfit.distributed.context import context
from shardfit.machine import network
from shardfit.patching import torch_patches
from shardfit.patching.patcher import AppliedPatches
from shardfit.spec import mailbox
from shardfit.spec.job import SPEC_VARIABLE, current_assignment
from shardfit.spec.layout import Layout, Topology
from shardfit.spec.notices import say

T = TypeVar("T")
REPLICATE, SHARD = "replicate", "shard"  # the dimensions of a mesh


class ObjectGather:
    """Gathers a value from every rank. It keeps room for the largest so far, so most calls take one collective.

    torch's `all_gather_object` takes two.
    """

    def __init__(self, group: dist.ProcessGroup | None, device: torch.device | None = None) -> None:
        """The default device is the host if the group has a backend for it, and else the current accelerator."""
        kinds = [entry.partition(":")[0] for entry in dist.get_backend_config(group).split(",")]
        self._group, self._device = group, device or torch.device("cpu" if "cpu" in kinds else kinds[0])
        self._room = 2048

    def __call__(self, value: T) -> list[T]:
        own = pickle.dumps(value)
        while True:
            slot = bytearray(len(own).to_bytes(8) + own[: self._room].ljust(self._room, b"\0"))
            with torch.inference_mode(False):
                sent = torch.frombuffer(slot, dtype=torch.uint8).to(self._device)
                slots = sent.new_empty((dist.get_world_size(self._group), len(slot)))
                dist.all_gather(list(slots), sent, self._group)
            rows = slots.cpu().numpy()
            largest = max(int.from_bytes(row[:8].tobytes()) for row in rows)
            if largest <= self._room:
                return [pickle.loads(row[8:].data) for row in rows]
            self._room = largest + largest // 4


class Communicator:
    """This process's links to the other ranks and to its launcher. A simulation has one whose ranks do not exist."""

    compares_values = True

    def __init__(self) -> None:
        # Kept per default group, which a script may destroy and make anew.
        self._meshes: dict[tuple[object, str, int, int], DeviceMesh] = {}
        self._host_groups: dict[object, dist.ProcessGroup] = {}
        self._has_interface = False

    def all_gather_object(self, value: T, group: dist.ProcessGroup | None = None) -> list[T]:
        return ObjectGather(group)(value) if in_group() else [value]

    def mesh(self, device_type: str, replicas: int, shards: int) -> DeviceMesh:
        if (key := (dist.group.WORLD, device_type, replicas, shards)) not in self._meshes:
            route_gloo()
            sizes = {REPLICATE: replicas, SHARD: shards} if replicas > 1 else {SHARD: shards}
            mesh = self._meshes[key] = init_device_mesh(device_type, (*sizes.values(),), mesh_dim_names=(*sizes,))
            if timeout := torch_private.default_timeout():
                for group in mesh.get_all_groups():
                    group.set_timeout(timeout)
        return self._meshes[key]

    def device_of(self, mesh: DeviceMesh) -> torch.device:
        """Where this rank's tensors must be for a collective."""
        return torch.device(mesh.device_type)

    def host_group(self) -> dist.ProcessGroup:
        if dist.group.WORLD not in self._host_groups:
            self._host_groups[dist.group.WORLD] = new_group("gloo")
        return self._host_groups[dist.group.WORLD]

    def choose_interface(self) -> None:
        if not self._has_interface:
            _export_interface()
            self._has_interface = True

    def report(self, report: mailbox.Report) -> None:
        """To the launcher, if it is shardfit's."""
        if assignment := current_assignment():
            mailbox.post(assignment.mailbox, report)


def communicator() -> Communicator:
    return context().get(Communicator)


def in_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def node_name() -> str:
    """The same for the ranks of one launcher. Two launchers on one host are two nodes."""
    return f"{socket.gethostname()}/{os.environ.get('GROUP_RANK', '')}"


def all_gather_object(value: T, group: dist.ProcessGroup | None = None) -> list[T]:
    return communicator().all_gather_object(value, group)


def topology_of(nodes_by_rank: list[str]) -> Topology:
    """Unequal nodes count as one, because `hybrid` needs as many shards on each."""
    sizes = list(Counter(nodes_by_rank).values())
    return Topology(len(sizes), sizes[0]) if len(set(sizes)) == 1 else Topology(1, len(nodes_by_rank))


def mesh_for(layout: Layout, topology: Topology, device_type: str) -> DeviceMesh:
    """Its dimensions are `SHARD`, and before that `REPLICATE` if the layout keeps several copies."""
    shards = layout.shards(topology)
    return communicator().mesh(device_type, topology.ranks // shards, shards)


def shard_dimension(mesh: DeviceMesh) -> int:
    """The script's own DTensors may be on a mesh with other names."""
    names = mesh.mesh_dim_names or ()
    return names.index(SHARD) if SHARD in names else mesh.ndim - 1


def host_group() -> dist.ProcessGroup:
    """A group for small CPU tensors, which does not make the host wait for the GPU."""
    return communicator().host_group()


def route_gloo() -> None:
    """Call before a gloo group is made, on every rank. Without our launcher, the ranks choose the interface here."""
    if in_group() and dist.get_backend() == "fake":
        return
    if SPEC_VARIABLE not in os.environ and (in_group() or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"):
        communicator().choose_interface()
    if network.GLOO_ADDRESS in os.environ:
        context().get(AppliedPatches).apply(
            torch_patches.GLOO_BINDING, torch_private.bind_gloo, network.address_to_bind
        )


def _export_interface() -> None:
    variables = os.environ
    if not {"MASTER_ADDR", "MASTER_PORT"} <= variables.keys():
        return
    if in_group():
        shared, rank, size = torch_private.default_store(), dist.get_rank(), dist.get_world_size()
    else:
        shared, rank, size = next(dist.rendezvous("env://"))
    if size in (1, int(variables.get("LOCAL_WORLD_SIZE", 1))):
        return
    store = dist.PrefixStore(f"shardfit/address/{variables.get('TORCHELASTIC_RESTART_COUNT', '0')}", shared)
    own = ""
    with contextlib.suppress(OSError):  # the variables are not this group's, or there is no route: gloo is left alone
        try:
            own = network.outside_address(variables["MASTER_ADDR"], int(variables["MASTER_PORT"]))
        finally:
            store.set(str(rank), own)
        if not variables.get(network.GLOO_INTERFACE):
            everyone = (store.get(str(other)).decode() for other in range(size))
            with_nccl = torch_private.uses_nccl() if in_group() else torch.cuda.device_count() > 0
            interface = network.choose_interface(own, everyone, with_nccl)
            interface.export()
            if variables.get("LOCAL_RANK", "0") == "0":
                say(f"network: {interface}")


def new_group(backend: str | None = None) -> dist.ProcessGroup:
    """Another group of all ranks, with the script's timeout. torch would give it the backend's default."""
    route_gloo()
    group: dist.ProcessGroup = dist.new_group(backend=backend, timeout=torch_private.default_timeout())
    return group
