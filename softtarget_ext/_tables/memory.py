"""The host's memory: how much of it this process may use, and how a table takes it."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from .. import _compat
from .._backends import native

_ROOT = Path("/")
# Under the name of the controller in /proc/self/cgroup: cgroup v2, then v1.
_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}


def zero_rows(visits: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    """A row for each sample. On huge pages, scattered rows miss the TLB far less often."""
    rows = visits.new_empty((len(visits), width), dtype=dtype)
    is_plain = not _compat.is_intercepted() and type(rows) is Tensor and _compat.has_storage(rows)
    if is_plain and rows.is_cpu and not native.unavailable:
        native.module.ask_for_huge_pages(rows.data_ptr(), rows.nbytes)
    return rows.zero_()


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
