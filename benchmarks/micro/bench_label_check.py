"""A dense table with the label check and without. They differ little, so there are more turns."""

import itertools
from typing import Any

import pytest

from .measure import TURNS, time_contender
from .workload import workload

SHAPES = ["128x10", "256x1000", "4096x1000"]


@pytest.mark.parametrize(
    ("device", "shape", "turn", "contender"),
    list(itertools.product(["cpu"], SHAPES, range(3 * TURNS), ["auto", "unchecked"])),
)
def bench_label_check(benchmark: Any, device: str, shape: str, turn: int, contender: str) -> None:
    time_contender(benchmark, contender, workload(device, shape))
