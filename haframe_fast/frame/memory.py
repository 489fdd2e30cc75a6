"""How much more memory this process can take."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import torch

# For versions 2 and 1 of cgroups: the controller's name in /proc/self/cgroup, and the file of the limit.
CGROUPS = {"": "memory.max", "memory": "memory.limit_in_bytes"}


def free_memory(device: torch.device) -> float:
    """In bytes. Infinite where the system does not say."""
    if device.type != "cuda":
        return free_host_memory()
    free, total = torch.cuda.mem_get_info(device)
    allowed = total * torch.cuda.get_per_process_memory_fraction(device)
    return min(free + torch.cuda.memory_reserved(device), allowed) - torch.cuda.memory_allocated(device)


def free_host_memory(root: Path = Path("/")) -> float:
    """What the machine has available, and within a container's or a job's limit. Swap does not count."""
    if not (root / "proc/meminfo").exists():
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if os.name == "posix" else math.inf
    limit = min(_number(path, "", math.inf) for path in _limit_files(root))
    used = 1024 * _number(root / "proc/self/status", "RssAnon:", 0)
    return max(0, min(1024 * _number(root / "proc/meminfo", "MemAvailable:", math.inf), limit - used))


def _limit_files(root: Path) -> Iterator[Path]:
    """Of this process's cgroup and all above it. Slurm limits one of those, and a container the topmost."""
    groups = dict(re.findall(r"^\d+:(\w*):/(.*)", _text(root / "proc/self/cgroup"), re.M))
    for controller, name in CGROUPS.items():
        group = PurePosixPath(groups.get(controller, ""))
        for folder in (group, *group.parents):
            yield root / "sys/fs/cgroup" / controller / folder / name


def _number(path: Path, label: str, default: float) -> float:
    """The integer after `label` at the start of a line, or `default` for a word such as "max"."""
    found = re.search(rf"^{label}\s*(\d+)", _text(path), re.M)
    return int(found[1]) if found else default


def _text(path: Path) -> str:
    return path.read_text(errors="replace") if os.access(path, os.R_OK) else ""
