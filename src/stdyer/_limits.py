"""The memory limit of a container or a batch job, which psutil does not see."""

import math
from pathlib import Path

_MEMBERSHIP = Path("/proc/self/cgroup")
_ROOT = Path("/sys/fs/cgroup")
# By controller, for versions 2 and 1: the files with the limit and the usage, and the name of the reclaimable cache.
_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def available_under_limits() -> float:
    """The bytes left under the tightest limit of this process's control groups and their parents."""
    available = math.inf
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else []:
        _, controller, group = line.split(":", 2)
        if controller not in _FILES:
            continue
        limit, usage, cache = _FILES[controller]
        own = Path(group.lstrip("/"))
        for folder in (_ROOT / controller / part for part in (own, *own.parents)):
            if (folder / limit).exists() and (most := (folder / limit).read_text().strip()) != "max":
                stat = folder / "memory.stat"
                entries = dict(map(str.split, stat.read_text().splitlines())) if stat.exists() else {}
                used = int((folder / usage).read_text()) - int(entries.get(cache, 0))
                available = min(available, int(most) - used)
    return available
