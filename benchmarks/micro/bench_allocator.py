"""Large batches on a CPU with every buffer freshly mapped, in turns with the warm allocator."""

import contextlib
import itertools
from typing import Any

import pytest

from . import allocator
from .contenders import checked_step, fused_backends
from .measure import time_contender
from .workload import workload

BATCHES = {"dense": ["4096x1000", "1024x21841"], "sampled": ["512x8192", "256x50257"]}
STATES = {"warm": contextlib.nullcontext, "cold": allocator.cold}


@pytest.mark.skipif(not allocator.IS_GLIBC, reason="needs glibc's malloc")
@pytest.mark.parametrize(
    ("device", "table", "shape", "turn", "state", "contender"),
    [
        ("cpu", table, *rest)
        for table, shapes in BATCHES.items()
        for rest in itertools.product(shapes, range(5), STATES, [*fused_backends("cpu"), "plain"])
    ],
)
def bench_allocator(
    benchmark: Any, device: str, table: str, shape: str, turn: int, state: str, contender: str
) -> None:
    work = workload(device, shape, table=table)
    checked_step(contender, work, "memory")  # beforehand, since it leaves holes in the heap
    with STATES[state]():
        time_contender(benchmark, contender, work)
