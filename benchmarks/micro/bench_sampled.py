"""The sampled table's benchmarks, with 16 draws and every visit updating."""

import functools
import itertools
from typing import Any

import pytest
import torch

from .contenders import checked_step, contender_names, fused_backends, step_of
from .measure import TURNS, fused_pass_seconds, peak_bytes, time_step
from .workload import DEVICES, DRAWS, IMAGENET_SAMPLES, Workload

SHAPES = {
    "cpu": ["4096x1000", "512x8192", "1024x21841", "512x50257", "128x262144"],
    "cuda": ["8192x32768", "8192x50257", "4096x128256"],
}
DTYPES = {"cpu": ["float32", "bfloat16"], "cuda": ["bfloat16"]}
# name: rows, classes, samples
GROWTH = {
    "base": (1000, 10_000, IMAGENET_SAMPLES),
    "ten times the table": (1000, 10_000, 10 * IMAGENET_SAMPLES),
    "ten times the rows": (10_000, 10_000, IMAGENET_SAMPLES),
    "ten times the classes": (1000, 100_000, IMAGENET_SAMPLES),
    "one sample in every row": (1000, 10_000, IMAGENET_SAMPLES),
    "one sample, ten times the rows": (10_000, 10_000, IMAGENET_SAMPLES),
}


@functools.lru_cache(maxsize=1)
def _workload(shape: str, dtype: str, device: str) -> Workload:
    checked_step.cache_clear()  # each of the last workload's steps holds logits of its own
    rows, classes = map(int, shape.split("x"))
    return Workload.make(rows, classes, dtype, device, draws=DRAWS)


@pytest.mark.parametrize(
    ("device", "shape", "dtype", "turn", "contender"),
    [
        (device, *case)
        for device in DEVICES
        for case in itertools.product(
            SHAPES[device], DTYPES[device], range(TURNS), contender_names(device, is_dense=False)
        )
    ],
)
def bench_sampled(
    benchmark: Any, device: str, shape: str, dtype: str, turn: int, contender: str
) -> None:
    work = _workload(shape, dtype, device)
    with work.autocast():
        step = checked_step(contender, work)
        time_step(benchmark, step, device)
        if turn == 0:
            benchmark.extra_info["peak_bytes"] = peak_bytes(step, device)
        if turn == 0 and device == "cuda" and contender in fused_backends(device):
            benchmark.extra_info["pass_seconds"] = fused_pass_seconds(step, "sampled_rows")


@pytest.mark.parametrize(
    ("device", "turn", "case"), list(itertools.product(DEVICES, range(3), GROWTH))
)
def bench_sampled_growth(benchmark: Any, device: str, turn: int, case: str) -> None:
    rows, classes, samples = GROWTH[case]
    checked_step.cache_clear()
    work = Workload.make(rows, classes, "float32", device, samples, DRAWS)
    step = step_of(work.criterion, work)  # checking so large a batch would take most of the time
    if case.startswith("one sample"):
        work.indices = itertools.repeat(torch.zeros_like(work.labels))
    time_step(benchmark, step, device, seconds=0.3)
