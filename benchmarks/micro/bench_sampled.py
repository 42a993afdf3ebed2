"""Eager calls with a sampled table, against cross-entropy."""

import itertools
from typing import Any

import pytest

from .contenders import fused_backends, plain_contenders
from .measure import fused_pass_seconds, peak_bytes, time_contender, turns
from .workload import DEVICES, workload

SHAPES = {
    "cpu": ["4096x1000", "512x8192", "256x50257", "64x262144"],
    "cuda": ["8192x32768", "8192x50257", "4096x128256"],
}
DTYPES = {"cpu": ["float32", "bfloat16"], "cuda": ["bfloat16"]}


@pytest.mark.parametrize(
    ("device", "shape", "turn", "dtype", "contender"),
    [
        (device, shape, *rest)
        for device in DEVICES
        for shape in SHAPES[device]
        for rest in itertools.product(
            turns(device, shape), DTYPES[device], fused_backends(device) + plain_contenders(device)
        )
    ],
)
def bench_sampled(
    benchmark: Any, device: str, shape: str, turn: int, dtype: str, contender: str
) -> None:
    work = workload(device, shape, dtype, "sampled")
    step = time_contender(benchmark, contender, work)
    with work.autocast():
        if turn == 0 and shape == SHAPES[device][-1]:
            benchmark.extra_info["peak_bytes"] = peak_bytes(step, device)
        if turn == 0 and device == "cuda" and contender in fused_backends(device):
            benchmark.extra_info["pass_seconds"] = fused_pass_seconds(step, "sampled_rows")
