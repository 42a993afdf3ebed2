"""How much memory this process may use on the host."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

_ROOT = Path("/")
# Under the name of the controller in /proc/self/cgroup: cgroup v2, then v1.
_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}


def host_memory() -> float:
    """The machine's memory in bytes, or a container's limit if that is lower."""
    if not hasattr(os, "sysconf"):  # Windows does not overcommit, so its allocator refuses
        return math.inf
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *_cgroup_limits()])


def _cgroup_limits() -> Iterator[int]:
    """The limits of this process's control group and of each group above it."""
    for line in _read(_ROOT / "proc/self/cgroup").splitlines():
        _, controller, path = line.split(":", 2)
        if controller in _LIMIT_FILES:
            group = Path(path.lstrip("/"))
            for folder in (group, *group.parents):
                limit = _read(
                    _ROOT / "sys/fs/cgroup" / controller / folder / _LIMIT_FILES[controller]
                )
                if limit.strip().isdigit():  # "max" means none
                    yield int(limit)


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:  # no control groups, or this one is not mounted
        return ""
