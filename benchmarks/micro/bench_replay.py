"""A GPU's time with a dense table, under CUDA-graph replay, which takes Python out."""

import itertools
from typing import Any

import pytest

from .contenders import checked_step, fused_backends
from .measure import captured, fused_pass_seconds, time_calls
from .workload import DEVICES, DTYPES, workload

SHAPES = [
    *("128x10", "256x100", "256x1000", "4096x1000", "32768x1000", "32768x1001"),
    *("8192x4096", "8192x8192", "1024x21841", "8192x32768"),
]
CONTENDERS = [*(fused_backends("cuda") if "cuda" in DEVICES else []), "plain"]


@pytest.mark.parametrize(
    ("device", "shape", "dtype", "contender"),
    list(itertools.product(["cuda"], SHAPES, DTYPES, CONTENDERS)),
)
def bench_replay(benchmark: Any, device: str, shape: str, dtype: str, contender: str) -> None:
    work = workload(device, shape, dtype)
    step = checked_step(contender, work)
    # Enough different batches that their table rows do not stay in the cache between replays.
    steps = min(max(2**27 // work.logits.numel(), 2), 128)
    benchmark.extra_info["steps"] = steps
    with work.autocast():
        if contender != "plain":
            benchmark.extra_info["pass_seconds"] = fused_pass_seconds(step, "dense_rows")
        time_calls(benchmark, captured(step, steps), device, seconds=0.05)
