"""Tensors whose pages belong to an unnamed file."""

import errno
import os
import re
import resource
import stat
import tempfile
import warnings
from pathlib import Path

import pytest
import torch

from shardfit.lazy.file_tensors import FileTensors
from shardfit.machine import offload_folder
from shardfit.machine.usage import bytes_in_files, held_by
from shardfit.spec.errors import ShardfitError

MIB = 2**20


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr("shardfit.machine.host.Host.lets_dirty_pages_pile_up", lambda _: False)
    if (files := FileTensors()).folder != str(tmp_path):
        pytest.skip("the tests' folder is in memory")
    return files


def open_in(folder):
    links = [link for link in Path("/proc/self/fd").iterdir() if link.exists()]
    return list({link.stat().st_ino: link.stat() for link in links if os.readlink(link).startswith(folder)}.values())


def test_writing_takes_no_memory(files):
    before = held_by(os.getpid())
    tensor = files.empty((16, MIB), torch.float32).fill_(2)
    assert held_by(os.getpid()) - before < 8 * MIB
    assert tensor.shape == (16, MIB) and tensor.mean() == 2 and files.nbytes == 64 * MIB
    assert files.holds(tensor[3]) and not files.holds(torch.ones(3))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.bool, torch.complex64])
def test_a_copy_keeps_values_and_strides(dtype, files):
    tensor = torch.randn(3, 5, 7).to(dtype).permute(2, 0, 1)[1:]
    copy = files.copy(tensor)
    assert torch.equal(copy, tensor) and copy.stride() == tensor.stride() and files.holds(copy)
    assert files.copy(torch.empty(0, 3)).shape == files.empty((0, 3), dtype).shape


def test_a_file_has_no_name_is_the_owners_alone_and_shrinks_with_its_tensors(files):
    first, second = files.copy(torch.ones(MIB)), files.copy(torch.ones(MIB))
    (status,) = open_in(files.folder)
    assert (status.st_nlink, stat.S_IMODE(status.st_mode), os.listdir(files.folder)) == (0, 0o600, [])
    del first
    assert open_in(files.folder)[0].st_blocks * 512 < 5 * MIB and second.all()
    del second
    assert (open_in(files.folder), files.nbytes) == ([], 0)


def test_a_forked_process_neither_changes_nor_loses_a_tensor(files):
    written, freed_there, freed_here = (files.copy(torch.ones(2048)) for _ in range(3))
    reader, writer = os.pipe()
    with warnings.catch_warnings(action="ignore"):
        child = os.fork()
    if not child:
        written.zero_()
        del freed_there
        own = files.copy(torch.full([2048], 5.0))
        os.read(reader, 1)
        os._exit(0 if freed_here.all() and not written.any() and own.eq(5).all() else 1)
    del freed_here
    later = files.copy(torch.ones(2048))
    os.write(writer, b".")
    assert os.waitpid(child, 0)[1] == 0
    assert written.all() and freed_there.all() and later.eq(1).all()
    os.close(reader)
    os.close(writer)


def test_a_full_disk_is_an_error_that_names_the_folder_and_the_bytes(files):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100 * MIB, limits[1]))
    try:
        with pytest.raises(ShardfitError, match=f"{re.escape(files.folder)} .* 200 MiB.*--offload-dir"):
            files.empty([200 * MIB], torch.uint8)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_failed_reservation_keeps_no_space(files, monkeypatch):
    def full(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    kept = files.copy(torch.ones(MIB))
    monkeypatch.setattr(os, "posix_fallocate", full)
    with pytest.raises(ShardfitError, match=r"is full.* 12.0 MiB"):
        files.copy(torch.ones(2 * MIB))
    assert files.nbytes == kept.nbytes


def test_a_folder_in_memory_is_never_used(monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", "/dev/shm")
    assert offload_folder.default_folder("tensors") != "/dev/shm"
    monkeypatch.setattr("shardfit.lazy.file_tensors.offload_folder", lambda: "/dev/shm")
    with pytest.raises(ShardfitError, match=r"/dev/shm is in memory.*--offload-dir"):
        FileTensors().empty([1], torch.uint8)


def test_a_tmpfs_is_known_by_its_pages(files):
    """As it must be below an overlay."""
    assert offload_folder._maps_shared_memory("/dev/shm") and not offload_folder._maps_shared_memory(files.folder)


def test_the_pages_of_a_file_are_told_from_memory(files, tmp_path):
    torch.save(torch.ones(4 * MIB), tmp_path / "ones.pt")
    mapped = torch.load(tmp_path / "ones.pt", mmap=True)
    mapped[:MIB] = 2  # which the process then holds
    tensors = files.copy(torch.ones(MIB)), torch.ones(MIB), torch.ones(MIB).share_memory_(), mapped
    found = [bytes_in_files([(tensor.data_ptr(), tensor.nbytes)]) / MIB for tensor in tensors]
    assert found == pytest.approx([4, 0, 0, 12], abs=0.1)
