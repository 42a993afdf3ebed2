"""The dense table's benchmarks. Parameters are saved with the times, and report.py reads them."""

import functools
import itertools
from typing import Any

import pytest
import torch
from torch import nn
from torchvision.models import resnet18

from .contenders import Step, checked_step, contender_names, fused_backends
from .measure import TURNS, captured, fused_pass_seconds, peak_bytes, time_step
from .workload import DEVICES, IMAGENET_SAMPLES, Workload

DTYPES = ["float32", "bfloat16"]
# In order of class count, so that each table is filled once.
SHAPES = {
    "cpu": ["128x10", "256x100", "1024x100", "256x1000", "1024x1000", "4096x1000", "1024x21841"],
    "cuda": [
        *("128x10", "256x100", "256x1000", "4096x1000", "32768x1000"),
        *("1024x21841", "8192x32768"),
    ],
}
REPLAY_SHAPES = [*SHAPES["cuda"][:5], "32768x1001", "8192x4096", "8192x8192", *SHAPES["cuda"][5:]]
# name: rows, samples
GROWTH = {
    "a tenth of the table": (10_000, IMAGENET_SAMPLES // 10),
    "base": (10_000, IMAGENET_SAMPLES),
    "ten times the batch": (100_000, IMAGENET_SAMPLES),
    "one sample in every row": (10_000, IMAGENET_SAMPLES),
    "one sample, ten times the batch": (100_000, IMAGENET_SAMPLES),
    "subnormal averages": (10_000, IMAGENET_SAMPLES),
}


@functools.lru_cache(maxsize=1)
def _workload(shape: str, dtype: str, device: str) -> Workload:
    rows, classes = map(int, shape.split("x"))
    return Workload.make(rows, classes, dtype, device)


@pytest.mark.parametrize("device", DEVICES)
def bench_copy(benchmark: Any, device: str) -> None:
    source = torch.rand(2**28, device=device)
    copy = source.clone()
    benchmark.extra_info["bytes"] = 2 * source.nbytes
    time_step(benchmark, lambda: copy.copy_(source), device, seconds=0.5)


@pytest.mark.parametrize(
    ("device", "shape", "dtype", "turn", "contender"),
    [
        (device, *case)
        for device in DEVICES
        for case in itertools.product(SHAPES[device], DTYPES, range(TURNS), contender_names(device))
    ],
)
def bench_eager(
    benchmark: Any, device: str, shape: str, dtype: str, turn: int, contender: str
) -> None:
    work = _workload(shape, dtype, device)
    with work.autocast():
        step = checked_step(contender, work)
        time_step(benchmark, step, device)
        if turn == 0:
            benchmark.extra_info["peak_bytes"] = peak_bytes(step, device)


@pytest.mark.parametrize(
    ("device", "shape", "dtype", "contender"),
    [
        ("cuda", *case)
        for case in itertools.product(REPLAY_SHAPES, DTYPES, [*fused_backends("cuda"), "plain"])
        if "cuda" in DEVICES
    ],
)
def bench_replay(benchmark: Any, device: str, shape: str, dtype: str, contender: str) -> None:
    work = _workload(shape, dtype, device)
    # Enough different batches that their table rows do not stay in the cache between replays.
    steps = min(max(2**27 // work.logits.numel(), 2), 128)
    with work.autocast():
        step = checked_step(contender, work)
        benchmark.extra_info["steps"] = steps
        if contender != "plain":
            benchmark.extra_info["pass_seconds"] = fused_pass_seconds(step, "dense_rows")
        time_step(benchmark, captured(step, steps), device, seconds=0.05)


@pytest.mark.parametrize(
    ("device", "shape", "turn", "contender"),
    list(
        itertools.product(
            ["cpu"], ["128x10", "256x1000", "4096x1000"], range(5 * TURNS), ["auto", "unchecked"]
        )
    ),
)
def bench_label_check(benchmark: Any, device: str, shape: str, turn: int, contender: str) -> None:
    time_step(benchmark, checked_step(contender, _workload(shape, "float32", device)), device)


@pytest.mark.parametrize(("device", "case"), list(itertools.product(DEVICES, GROWTH)))
def bench_growth(benchmark: Any, device: str, case: str) -> None:
    rows, samples = GROWTH[case]
    work = Workload.make(rows, 1000, "float32", device, samples)
    step = checked_step("auto", work)
    if case.startswith("one sample"):
        work.indices = itertools.repeat(torch.zeros_like(work.labels))
    if case == "subnormal averages":  # as long training leaves them; this case comes last
        work.criterion.ema[:, 1:] = 1e-40
        work.criterion.ema[:, 0] = 1
    time_step(benchmark, step, device, seconds=1)


@pytest.mark.parametrize(
    ("device", "model_name", "turn", "contender"),
    list(itertools.product(DEVICES, ["perceptron", "resnet18"], range(TURNS), ["auto", "plain"])),
)
def bench_training_step(
    benchmark: Any, device: str, model_name: str, turn: int, contender: str
) -> None:
    time_step(benchmark, _training_step(model_name, contender, device), device)


@functools.lru_cache(maxsize=2)
def _training_step(model_name: str, contender: str, device: str) -> Step:
    if model_name == "resnet18":
        model, images, classes = resnet18(num_classes=100), torch.randn(128, 3, 32, 32), 100
    else:
        hidden = [(nn.Linear(width, 256), nn.ReLU()) for width in (784, 256, 256)]
        model = nn.Sequential(*itertools.chain(*hidden), nn.Linear(256, 10))
        images, classes = torch.randn(128, 784), 10
    model, images = model.to(device), images.to(device)
    work = Workload.make(len(images), classes, "float32", device)
    criterion, plain = work.criterion, nn.CrossEntropyLoss()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)

    def step() -> None:
        optimizer.zero_grad()
        logits, labels, index = model(images), work.labels, next(work.indices)
        loss = plain(logits, labels) if contender == "plain" else criterion(logits, labels, index)
        loss.backward()
        optimizer.step()

    step()
    return step
