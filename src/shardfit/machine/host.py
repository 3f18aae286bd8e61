"""How much host memory is free, within the limits of any container or scheduler."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

# Per cgroup version: the limits, the usage, and the keys of memory.stat for caches, which the kernel can drop.
# Above memory.high the kernel kills nothing, but slows the job to a standstill.
_FILES = {
    "cgroup": (("memory.limit_in_bytes",), "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
    "cgroup2": (("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file", "slab_reclaimable")),
}
_NO_LIMIT = 2**62  # version 1 writes "no limit" as a number near 2**63


@dataclass(frozen=True)
class MemoryLimit:
    cgroup: str  # its folder
    size: int
    room: int


@dataclass(frozen=True)
class Kills:
    """The kernel's counts of the processes that it has killed for memory. None where it keeps none."""

    on_host: int | None
    in_cgroup: int | None
    at_limit: int | None  # times that a cgroup's own limit was the reason

    def since(self, start: "Kills") -> "Kills":
        pairs = zip(vars(self).values(), vars(start).values(), strict=True)
        return Kills(*(None if now is None or then is None else now - then for now, then in pairs))


class Host:
    """`root` holds `proc` and the cgroup mounts."""

    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root
        self._cgroups = list(_memory_cgroups(root))

    def memory(self) -> tuple[int, int]:
        """The host's total and available bytes, whatever the limits."""
        figures = _figures(self._root / "proc/meminfo")
        return figures["MemTotal"] * 1024, figures.get("MemAvailable", figures.get("MemFree", 0)) * 1024

    def limits(self) -> list[MemoryLimit]:
        """Of this process's cgroup and its parents, the tightest first."""
        found = []
        for folder, kind in self._cgroups:
            files, usage, caches = _FILES[kind]
            sizes = [_number(folder / file) for file in files]
            stat = _figures(folder / "memory.stat") if kind == "cgroup" or any(sizes) else {}
            # Version 1 also tells the lowest limit of the parents, which a container cannot see.
            sizes.append(stat.get("hierarchical_memory_limit"))
            if (size := min((size for size in sizes if size is not None), default=_NO_LIMIT)) < _NO_LIMIT:
                held = max(0, (_number(folder / usage) or 0) - sum(stat.get(key, 0) for key in caches))
                found.append(MemoryLimit(str(folder), size, max(0, size - held)))
        return sorted(found, key=lambda limit: limit.room)

    def room(self) -> tuple[int, MemoryLimit | None]:
        """Bytes that this process and its children can still take, and the limit that binds, if one does."""
        available, limits = self.memory()[1], self.limits()
        return (limits[0].room, limits[0]) if limits and limits[0].room < available else (available, None)

    def lets_dirty_pages_pile_up(self) -> bool:
        """Version 1 does not slow a writer to the disk's pace, and may kill it for pages that are yet to be written."""
        limited = {limit.cgroup for limit in self.limits()}
        return any(kind == "cgroup" and str(folder) in limited for folder, kind in self._cgroups)

    def blind_spot(self) -> str | None:
        """Why a limit may exist that `limits` cannot see."""
        if not self._cgroups:
            return "no memory cgroup is mounted where this process can read it"
        files = [folder / _FILES[kind][0][0] for folder, kind in self._cgroups]
        unread = [file for file in files if os.path.lexists(file) and not _read(file)]
        closed = [file.parent for file in files if os.path.isdir(file.parent) and not os.access(file.parent, os.X_OK)]
        return f"{(unread + closed)[0]} cannot be read" if unread or closed else None

    def kills(self) -> Kills:
        names = {"cgroup": "memory.oom_control", "cgroup2": "memory.events"}
        events = [figures for folder, kind in self._cgroups if (figures := _figures(folder / names[kind]))]
        on_host = _figures(self._root / "proc/vmstat").get("oom_kill")
        # A parent's `oom` counts those of other jobs below it too, so only the nearest cgroup is asked.
        return Kills(on_host, *(events[0].get(key) if events else None for key in ("oom_kill", "oom")))


def available_memory(root: Path = Path("/")) -> int:
    """Bytes that this process and its children can still take."""
    return Host(root).room()[0]


def free_swap(root: Path = Path("/")) -> int:
    """Bytes of swap that this process and its children can still take."""
    room: list[int | None] = [_figures(root / "proc/meminfo").get("SwapFree", 0) * 1024]
    for folder, kind in _memory_cgroups(root):
        if kind == "cgroup2":
            room.append(_left(folder, "memory.swap.max", "memory.swap.current"))
        elif (both := _left(folder, "memory.memsw.limit_in_bytes", "memory.memsw.usage_in_bytes")) is not None:
            # Version 1 limits the sum of memory and swap.
            memory = _left(folder, "memory.limit_in_bytes", "memory.usage_in_bytes") or 0
            room.append(both - memory if both < _NO_LIMIT else None)
    return max(0, min(left for left in room if left is not None))


def _left(folder: Path, limit_file: str, usage_file: str) -> int | None:
    limit = _number(folder / limit_file)
    return None if limit is None else limit - (_number(folder / usage_file) or 0)


def _number(path: Path) -> int | None:
    """A cgroup with no limit has no such file, or `max` in it."""
    text = _read(path).strip()
    return int(text) if text.isdigit() else None


def _figures(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value in re.findall(r"^([^\s:]+):?[ \t]+(\d+)", _read(path), re.MULTILINE)}


def _read(path: Path) -> str:
    """Which files exist depends on the kernel, the cgroup's place and the sandbox."""
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""


def _unescape(field: str) -> str:
    """mountinfo writes a space or a backslash in a path as an octal code."""
    return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), field)


def _memory_cgroups(root: Path) -> Iterator[tuple[Path, str]]:
    """This process's memory cgroup and its parents, whose limits bind too."""
    memberships = [line.split(":", 2) for line in _read(root / "proc/self/cgroup").splitlines()]
    paths = {
        "cgroup" if controllers else "cgroup2": PurePosixPath(path)
        for _, controllers, path in memberships
        if not controllers or "memory" in controllers.split(",")
    }
    for line in _read(root / "proc/self/mountinfo").splitlines():
        place, _, filesystem = line.partition(" - ")
        kind, *_, options = filesystem.split()
        if kind in paths and (kind == "cgroup2" or "memory" in options.split(",")):
            # A container sees only its own part of the hierarchy, mounted as if it were the whole.
            mounted, mount_point = map(_unescape, place.split()[3:5])
            below = paths[kind].relative_to(mounted) if paths[kind].is_relative_to(mounted) else PurePosixPath()
            for part in (below, *below.parents):
                yield root / mount_point.lstrip("/") / part, kind
