"""Input of shape [B, C, H, W], with a dense table that has a row for each pixel."""

import itertools
from typing import Any

import pytest

from .contenders import fused_backends
from .measure import time_contender, turns
from .workload import DEVICES, DTYPES, workload

SHAPES = ["4x2x256x256", "4x21x256x256"]


def _contenders(device: str, dtype: str) -> list[str]:
    compiles = device == "cpu" and dtype == "float32"  # each compilation takes seconds
    return [*fused_backends(device), "plain", "by-hand", *["by-hand-compiled"] * compiles]


@pytest.mark.parametrize(
    ("device", "shape", "turn", "dtype", "contender"),
    [
        (device, shape, turn, dtype, contender)
        for device, shape in itertools.product(DEVICES, SHAPES)
        for turn, dtype in itertools.product(turns(device, shape), DTYPES)
        for contender in _contenders(device, dtype)
    ],
)
def bench_segmentation(
    benchmark: Any, device: str, shape: str, turn: int, dtype: str, contender: str
) -> None:
    time_contender(benchmark, contender, workload(device, shape, dtype))
