"""Unnamed files in the offload folder. Only their owner can read them, and the kernel deletes them with the process."""

import errno
import mmap
import os
import shutil
import tempfile
from pathlib import Path
from typing import IO

import psutil

from shardfit.spec.errors import ShardfitError, UsageError
from shardfit.spec.sizes import format_size

Folder = str | os.PathLike[str]
# Without a version number at the end, as in nfs4.
_ON_NETWORK = frozenset(
    {"9p", "afs", "beegfs", "ceph", "cifs", "gcsfuse", "glusterfs", "gpfs", "juicefs", "lustre", "nfs", "panfs"}
    | {"rclone", "s3fs", "smb", "sshfs", "wekafs"}
)
_PROBE_BYTES = 8 * 2**20  # enough to show in a counter that each processor updates in batches


def empty_file(folder: Folder) -> IO[bytes]:
    """Unbuffered. The caller turns an `OSError` into a `folder_error`."""
    return tempfile.TemporaryFile(buffering=0, dir=folder, prefix="shardfit-")


def unnamed_file(folder: Folder, size: int, contents: str) -> IO[bytes]:
    """An unbuffered file, with disk space set aside for `size` bytes. `contents` names them in an error."""
    try:
        file = empty_file(folder)
    except OSError as error:
        raise folder_error(folder, size, contents, error) from None
    try:
        grow(file, folder, size, contents)
    except ShardfitError:
        file.close()
        raise
    return file


def grow(file: IO[bytes], folder: Folder, size: int, contents: str) -> None:
    """Set space aside until the file has `size` bytes, so that a full disk shows here and not in a later write."""
    held = os.fstat(file.fileno()).st_size
    if size <= held:
        return
    disk = os.fstatvfs(file.fileno())
    try:
        if disk.f_blocks and size - held > disk.f_bavail * disk.f_frsize:  # trying would fill it for everyone
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        os.posix_fallocate(file.fileno(), held, size - held)
    except OSError as error:
        file.truncate(held)  # some file systems keep what they had allocated until they were full
        raise folder_error(folder, size, contents, error, held) from None


def free_space(folder: Folder) -> int:
    """0 for a folder that is gone."""
    try:
        return shutil.disk_usage(folder).free
    except OSError:
        return 0


def folder_error(folder: Folder, size: int, contents: str, error: OSError, held: int = 0) -> ShardfitError:
    """`held` of the `size` bytes already have their space."""
    needed = f"This rank needs at least {format_size(size)} there for {contents}"
    if error.errno == errno.ENOSPC:
        return ShardfitError(
            f"the offload folder {folder} is full. {needed}, and can have {format_size(held + free_space(folder))}. "
            "Free some space, or name another folder with --offload-dir."
        )
    if error.errno == errno.ENOENT:
        fault, fix = "does not exist", "Create it, or name"
    else:
        fault, fix = f"cannot be used: {error.strerror}", "Name"
    return ShardfitError(f"the offload folder {folder} {fault}. {needed}. {fix} another folder with --offload-dir.")


def require_usable(folder: Folder, name: str = "--offload-dir") -> None:
    """Before a job starts, when its bytes are not yet known. `name` is the setting that gave the folder."""
    try:
        tempfile.TemporaryFile(dir=folder, prefix="shardfit-").close()
    except FileNotFoundError:
        raise UsageError(
            f"the offload folder {folder} does not exist. Create it, or name another with {name}. For activations, "
            "each rank needs blocks x tokens x hidden size x 2 or 4 bytes there: `shardfit plan` gives the figure."
        ) from None
    except OSError as error:
        fault = f"the offload folder {folder} cannot be written: {error.strerror}"
        raise UsageError(f"{fault}. Name another with {name}.") from None


def is_in_memory(folder: Folder) -> bool:
    """Whether its files take host memory, as those of /dev/shm do, and on some hosts those of /tmp."""
    kind = _file_system(folder)
    return kind in ("tmpfs", "ramfs") or (kind == "overlay" and _maps_shared_memory(folder))


def warning_about(folder: Folder) -> str | None:
    if is_in_memory(folder):
        return "lies in host memory. Name a folder on a disk with --offload-dir"
    if (kind := _file_system(folder)).removeprefix("fuse.").rstrip("0123456789") in _ON_NETWORK:
        return f"is on a network file system ({kind}), which is slow. Name a local folder with --offload-dir"
    return None


def _file_system(folder: Folder) -> str:
    path = Path(folder).resolve()
    mounts = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    return next((mounts[part] for part in (path, *path.parents) if part in mounts), "")


def default_folder(contents: str) -> str:
    """Where the user has named none: the first usual folder for temporary files that is on a disk and writable."""
    faults = {}
    for folder in map(os.path.abspath, (tempfile.gettempdir(), "/var/tmp", os.path.expanduser("~/.cache"), os.curdir)):
        if not os.access(folder, os.W_OK | os.X_OK):
            faults[folder] = "cannot be written"
        elif is_in_memory(folder):
            faults[folder] = "is in memory"
        else:
            return folder
    reasons = ", ".join(f"{folder} {fault}" for folder, fault in faults.items())
    raise ShardfitError(f"no folder can take {contents}: {reasons}. Name one on a disk with --offload-dir.")


def _maps_shared_memory(folder: Folder) -> bool:
    """An overlay hides what it lies on, but the kernel counts the pages of a tmpfs as shared memory."""

    def shared() -> int:
        with open("/proc/self/status") as status:
            return sum(int(line.split()[1]) * 1024 for line in status if line.startswith("RssShmem:"))

    try:
        with unnamed_file(folder, _PROBE_BYTES, "a probe") as file, mmap.mmap(file.fileno(), 0) as pages:
            before = shared()
            pages[:: mmap.PAGESIZE] = bytes(_PROBE_BYTES // mmap.PAGESIZE)
            return shared() - before > _PROBE_BYTES // 2
    except (ShardfitError, OSError):  # the first real file will say what is wrong
        return False
