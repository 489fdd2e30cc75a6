"""How much more memory this process can take."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import torch

# For each version of cgroups: the files of the limit and of the use, and the prefix in memory.stat.
CGROUP_FILES = {
    "cgroup2": ("memory.max", "memory.current", ""),
    "cgroup": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def free_memory(device: torch.device) -> float:
    """In bytes. Infinite where the system does not say."""
    if device.type != "cuda":
        return free_host_memory()
    free, total = torch.cuda.mem_get_info(device)
    allowed = total * torch.cuda.get_per_process_memory_fraction(device)
    return min(free + torch.cuda.memory_reserved(device), allowed) - torch.cuda.memory_allocated(device)


def free_host_memory(proc: Path = Path("/proc")) -> float:
    """The least that the machine, the enclosing cgroups and ``ulimit -v`` leave. Swap does not count."""
    available = _number(proc / "meminfo", "MemAvailable:")
    rooms = [_physical_memory() if available is None else 1024 * available, *_cgroup_rooms(proc)]
    if (address_space := _number(proc / "self/limits", "Max address space")) is not None:
        rooms.append(address_space - 1024 * (_number(proc / "self/status", "VmSize:") or 0))
    return max(0, min(rooms))


def _physical_memory() -> float:
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError, OSError):
        return math.inf


def _cgroup_rooms(proc: Path) -> Iterator[int]:
    for version, folder in _cgroup_folders(proc):
        limit_file, use_file, prefix = CGROUP_FILES[version]
        if (limit := _number(folder / limit_file)) is not None:
            # The use counts cached files, which the kernel drops before it kills a process.
            lists = (f"{prefix}active_file", f"{prefix}inactive_file")
            cached = sum(_number(folder / "memory.stat", name) or 0 for name in lists)
            yield limit - max(0, (_number(folder / use_file) or 0) - cached)


def _cgroup_folders(proc: Path) -> Iterator[tuple[str, Path]]:
    """This process's memory cgroup and the visible ones above it, since any of them may set a limit."""
    groups = {}
    for controllers, path in re.findall(r"^\d+:([^:\n]*):(.*)$", _text(proc / "self/cgroup"), re.M):
        if not controllers or "memory" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    mounts = re.findall(r"^\S+ \S+ \S+ (\S+) (\S+) .* - (cgroup2?) ", _text(proc / "self/mountinfo"), re.M)
    for root, mount_point, version in mounts:
        if (group := groups.get(version)) is not None:
            inside = group.relative_to(root) if group.is_relative_to(root) else PurePosixPath()
            for folder in (inside, *inside.parents):
                yield version, Path(mount_point, folder)


def _number(path: Path, label: str = "") -> int | None:
    """The integer after `label` at the start of a line. None for a word such as "max", or no file."""
    found = re.search(rf"^{label}[ \t]*(\d+)", _text(path), re.M)
    return int(found[1]) if found else None


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
