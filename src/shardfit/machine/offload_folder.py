"""Unnamed files in the offload folder. Only their owner can read them, and the kernel deletes them with the process."""

import errno
import os
import shutil
import tempfile
from typing import IO

from shardfit.spec.errors import ShardfitError
from shardfit.spec.sizes import format_size

Folder = str | os.PathLike[str]


def unnamed_file(folder: Folder, size: int, contents: str) -> IO[bytes]:
    """An unbuffered file, with disk space set aside for `size` bytes. `contents` names them in an error."""
    try:
        file = tempfile.TemporaryFile(buffering=0, dir=folder, prefix="shardfit-")  # noqa: SIM115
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
    try:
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
