"""How time grows with the table, the batch and repeated samples."""

import dataclasses
import itertools
from typing import Any

import pytest
import torch

from .contenders import checked_step
from .criteria import IMAGENET_SAMPLES, random_averages
from .measure import time_calls
from .workload import DEVICES, Workload, workload

# case: shape, samples
DENSE = {
    "a tenth of the table": ("10000x1000", IMAGENET_SAMPLES // 10),
    "base": ("10000x1000", IMAGENET_SAMPLES),
    "ten times the batch": ("100000x1000", IMAGENET_SAMPLES),
    "one sample in every row": ("10000x1000", IMAGENET_SAMPLES),
    "one sample, ten times the batch": ("100000x1000", IMAGENET_SAMPLES),
    "subnormal averages": ("10000x1000", IMAGENET_SAMPLES),
}
SAMPLED = {
    "base": ("1000x10000", IMAGENET_SAMPLES),
    "ten times the rows": ("10000x10000", IMAGENET_SAMPLES),
    "one sample in every row": ("1000x10000", IMAGENET_SAMPLES),
    "one sample, ten times the rows": ("10000x10000", IMAGENET_SAMPLES),
    "ten times the classes": ("1000x100000", IMAGENET_SAMPLES),
    "ten times the table": ("1000x10000", 10 * IMAGENET_SAMPLES),
}


def _time_case(benchmark: Any, case: str, work: Workload, seconds: float) -> None:
    step = checked_step("auto", work)
    if case.startswith("one sample"):
        batch = step.labels, torch.zeros_like(step.index)
        step = dataclasses.replace(step, batches=itertools.repeat(batch))
    time_calls(benchmark, step.run, work.device, seconds, before=step.draw)


@pytest.mark.parametrize(("device", "case"), list(itertools.product(DEVICES, DENSE)))
def bench_growth(benchmark: Any, device: str, case: str) -> None:
    shape, samples = DENSE[case]
    work = workload(device, shape, samples=samples)
    if case == "subnormal averages":  # as long training leaves them; this case comes last
        ema = work.criterion().ema
        ema[:, 1:], ema[:, 0] = 1e-40, 1
    _time_case(benchmark, case, work, seconds=0.5)
    if case == "subnormal averages":
        random_averages.cache_clear()


@pytest.mark.parametrize(
    ("device", "turn", "case"), list(itertools.product(DEVICES, range(3), SAMPLED))
)
def bench_sampled_growth(benchmark: Any, device: str, turn: int, case: str) -> None:
    shape, samples = SAMPLED[case]
    _time_case(benchmark, case, workload(device, shape, table="sampled", samples=samples), 0.1)
