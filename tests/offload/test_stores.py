"""The stores behind offloaded activations: their extents, their slabs and their file."""

import ctypes
import mmap
import os
import random
import resource
import signal
import stat
import sys
from pathlib import Path

import pytest
import torch
from support.jobs import start

from shardfit.machine import offload_folder
from shardfit.offload import disk_store, host_store
from shardfit.offload.extents import ExtentAllocator
from shardfit.offload.store import bytes_of
from shardfit.spec.errors import ShardfitError

CPU, MIB = torch.device("cpu"), 2**20


def open_files(folder, pid="self"):
    links = [link for link in Path(f"/proc/{pid}/fd").iterdir() if link.is_symlink()]
    return [link for link in links if str(link.readlink()).startswith(str(folder))]


def save(store, tensor):
    extents = store.allocator.allocate(tensor.nbytes)
    store.write(tensor.untyped_storage(), extents).wait()
    return extents


def load(store, extents):
    (transfer := store.read(extents)).wait()
    return bytes_of(transfer.storage)


def test_extents_never_overlap_and_the_store_only_grows_when_it_is_full():
    allocator, held, most, chance = ExtentAllocator(lambda size: size), [], 0, random.Random(0)
    for _ in range(300):
        if held and chance.random() < 0.48:
            held.pop(chance.randrange(len(held)))
            continue
        held.append(allocator.allocate(chance.randrange(1, 9 * mmap.PAGESIZE)))
        pieces = [piece for extents in held for piece in extents.pieces(lambda _: mmap.PAGESIZE)]
        assert len({offset for offset, _ in pieces}) == len(pieces)
        assert sum(part.stop - part.start for _, part in pieces) == sum(extents.nbytes for extents in held)
        most = max(most, len(pieces) * mmap.PAGESIZE)
        assert allocator.capacity == most


@pytest.mark.parametrize("size", [1, MIB, 5 * MIB + 1, 4_096_000_000])
def test_slabs_are_powers_of_two_with_little_to_spare(size):
    slabs = host_store.slab_sizes(size)
    assert all(slab.bit_count() == 1 for slab in slabs)
    assert size <= sum(slabs) < size + MIB


@pytest.mark.parametrize(
    "kind", ["disk-cpu", *(pytest.param(k, marks=pytest.mark.gpu) for k in ("disk-cuda", "cpu-cuda"))]
)
def test_bytes_come_back_from_scattered_pieces(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(disk_store, "PIECE", MIB // 3)
    device = torch.empty(0, device=kind.split("-")[1]).device
    store = disk_store.DiskStore(device, str(tmp_path)) if kind.startswith("disk") else host_store.HostStore(device)
    sizes = [MIB + 5, 3 * MIB - 1, 7, 2 * MIB, 5 * MIB + 3]
    tensors = [torch.randint(256, (size,), dtype=torch.uint8).to(device) for size in sizes]
    saved = {index: save(store, tensors[index]) for index in range(4)}
    del saved[0], saved[2]
    saved[4] = save(store, tensors[4])
    assert all(torch.equal(load(store, extents), tensors[index]) for index, extents in saved.items())


@pytest.mark.gpu
def test_a_host_that_is_full_is_an_error(monkeypatch):
    monkeypatch.setattr(host_store, "available_memory", lambda: MIB)
    with pytest.raises(ShardfitError, match=r"at least 3\.0 MiB .* can have 1\.0 MiB\. Use --offload-activations disk"):
        host_store.HostStore(torch.device("cuda", 0)).allocator.allocate(3 * MIB)


def test_the_file_has_no_name_and_stays_out_of_the_page_cache(tmp_path):
    store = disk_store.DiskStore(CPU, str(tmp_path))
    load(store, save(store, torch.ones(MIB)))
    (file,) = open_files(tmp_path)
    assert (list(tmp_path.iterdir()), file.stat().st_nlink, stat.S_IMODE(file.stat().st_mode)) == ([], 0, 0o600)
    if not offload_folder.is_in_memory(tmp_path):
        with file.open("rb") as opened, mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_COPY) as pages:
            cached = (ctypes.c_char * (len(pages) // mmap.PAGESIZE))()
            address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(pages)))
            assert ctypes.CDLL(None).mincore(address, ctypes.c_size_t(len(pages)), cached) == 0
        assert not any(cached.raw)


def test_a_kill_leaves_no_file(tmp_path):
    code = (
        "import sys, time; from shardfit.machine.offload_folder import unnamed_file;"
        "file = unnamed_file(sys.argv[1], 4096, 'a test'); print(flush=True); time.sleep(600)"
    )
    with start([sys.executable, "-c", code, tmp_path]) as process:
        process.stdout.readline()
        files = open_files(tmp_path, process.pid)
        process.kill()
    assert (len(files), process.returncode, list(tmp_path.iterdir())) == (1, -signal.SIGKILL, [])


def test_a_missing_or_full_folder_is_named_with_the_bytes(tmp_path):
    with pytest.raises(ShardfitError, match=rf"{tmp_path}/gone does not exist\. .* at least 3\.0 MiB .* --offload-dir"):
        disk_store.DiskStore(CPU, f"{tmp_path}/gone").allocator.allocate(3 * MIB)
    store = disk_store.DiskStore(CPU, str(tmp_path))
    extents = save(store, ones := torch.ones(MIB, dtype=torch.uint8))
    with pytest.raises(ShardfitError, match=rf"{tmp_path} is full\. .* at least 1,048,576\.0 GiB .* --offload-dir"):
        store.allocator.allocate(2**50)
    assert torch.equal(load(store, extents), ones)
    assert store.allocator.capacity == MIB


def test_a_write_that_fails_is_raised_to_whoever_waits(tmp_path):
    store = disk_store.DiskStore(CPU, str(tmp_path))
    extents, limits = store.allocator.allocate(64 * MIB), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (33 * MIB, limits[1]))
    try:
        with pytest.raises(ShardfitError, match=rf"{tmp_path} cannot be used: File too large\. .* 64\.0 MiB"):
            store.write(torch.empty(16 * MIB).untyped_storage(), extents).wait()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_folder_in_memory_is_known():
    assert offload_folder.is_in_memory("/dev/shm/some/folder") or not os.path.ismount("/dev/shm")
    assert not offload_folder.is_in_memory("/proc")
