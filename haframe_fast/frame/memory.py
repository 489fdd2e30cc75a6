"""How much more memory this process can take."""

from __future__ import annotations

import math
import os
import re
from pathlib import Path

import torch

# Where a container sees its own limit, under version 2 and version 1 of cgroups.
CONTAINER_LIMITS = ("sys/fs/cgroup/memory.max", "sys/fs/cgroup/memory/memory.limit_in_bytes")


def free_memory(device: torch.device) -> float:
    """In bytes. Infinite where the system does not say."""
    if device.type != "cuda":
        return free_host_memory()
    free, total = torch.cuda.mem_get_info(device)
    allowed = total * torch.cuda.get_per_process_memory_fraction(device)
    return min(free + torch.cuda.memory_reserved(device), allowed) - torch.cuda.memory_allocated(device)


def free_host_memory(root: Path = Path("/")) -> float:
    """What the machine has available, and within a container's limit. Swap does not count."""
    if not (root / "proc/meminfo").exists():
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if os.name == "posix" else math.inf
    limit = min(_number(root / name, "", math.inf) for name in CONTAINER_LIMITS)
    used = 1024 * _number(root / "proc/self/status", "RssAnon:", 0)
    return max(0, min(1024 * _number(root / "proc/meminfo", "MemAvailable:", math.inf), limit - used))


def _number(path: Path, label: str, default: float) -> float:
    """The integer after `label` at the start of a line, or `default` for a word such as "max"."""
    found = os.access(path, os.R_OK) and re.search(
        rf"^{label}\s*(\d+)", path.read_text(errors="replace"), re.M
    )
    return int(found[1]) if found else default
