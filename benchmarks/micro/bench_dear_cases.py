"""The calls that cost more than the usual one, against cross-entropy given the same case."""

import itertools
from typing import Any

import pytest

from .contenders import fused_backends
from .measure import time_contender, turns
from .workload import DEVICES, workload

CASES = ["usual", "ignored", "weighted", "scaled", "float16", "tracked"]
# For each table, a batch whose time is mostly Python's and one whose time is the kernel's.
BATCHES = {
    "cpu": {"dense": ["128x10", "4096x1000"], "sampled": ["32x1000", "512x8192"]},
    "cuda": {"dense": ["256x1000", "8192x32768"], "sampled": ["32x32768", "8192x32768"]},
}


@pytest.mark.parametrize(
    ("device", "table", "shape", "turn", "case", "contender"),
    [
        (device, table, shape, *rest)
        for device in DEVICES
        for table, shapes in BATCHES[device].items()
        for shape in shapes
        for rest in itertools.product(
            turns(device, shape), CASES, [*fused_backends(device), "plain"]
        )
    ],
)
def bench_dear_case(
    benchmark: Any, device: str, table: str, shape: str, turn: int, case: str, contender: str
) -> None:
    work = workload(device, shape, "float16" if case == "float16" else "float32", table, case)
    time_contender(benchmark, contender, work, "track" if case == "tracked" else "memory")
