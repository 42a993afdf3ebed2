"""Eager calls with a dense table, against cross-entropy and SoftTarget written by hand."""

import itertools
from typing import Any

import pytest
import torch

from .contenders import fused_backends, plain_contenders
from .measure import peak_bytes, time_calls, time_contender, turns
from .workload import DEVICES, DTYPES, workload

# In order of class count, so that each table is filled once.
SHAPES = {
    "cpu": [
        *("8x10", "128x10", "256x100", "128x365"),
        *("256x1000", "4096x1000", "512x8192", "1024x21841"),
    ],
    "cuda": ["128x10", "256x1000", "32768x1000", "1024x21841", "8192x32768"],
}


def _contenders(device: str) -> list[str]:
    return [*fused_backends(device), *plain_contenders(device), "by-hand", "by-hand-compiled"]


@pytest.mark.parametrize("device", DEVICES)
def bench_copy(benchmark: Any, device: str) -> None:
    source = torch.ones(2**28 if device == "cuda" else 2**27, device=device)
    copy = source.clone()
    benchmark.extra_info["bytes"] = 2 * source.nbytes
    time_calls(benchmark, lambda: copy.copy_(source), device, seconds=0.5)


@pytest.mark.parametrize(
    ("device", "shape", "turn", "dtype", "contender"),
    [
        (device, shape, *rest)
        for device in DEVICES
        for shape in SHAPES[device]
        for rest in itertools.product(turns(device, shape), DTYPES, _contenders(device))
    ],
)
def bench_eager(
    benchmark: Any, device: str, shape: str, turn: int, dtype: str, contender: str
) -> None:
    work = workload(device, shape, dtype)
    step = time_contender(benchmark, contender, work)
    if turn == 0 and shape == SHAPES[device][-1]:
        with work.autocast():
            benchmark.extra_info["peak_bytes"] = peak_bytes(step, device)
