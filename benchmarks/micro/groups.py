"""The benchmarks, a function for each group. The most important come first, for a run cut short.

The contenders of a comparison take many short turns, so that a noisy machine hits them all alike.
"""

import contextlib
import dataclasses
import functools
import itertools
import math
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any

import pytest
import torch
from torch import Tensor, nn

from .contenders import (
    Step,
    backend_for,
    checked_head_step,
    checked_step,
    checked_student_step,
    head_operands,
)
from .measure import (
    IS_GLIBC,
    captured,
    cold_allocator,
    pass_seconds,
    peak_bytes,
    time_calls,
    time_long_call,
)
from .report import CASES, EAGER_TARGET, HEAD_TARGETS, SAMPLED_TARGETS
from .workload import (
    DRAWS,
    IMAGENET_SAMPLES,
    Workload,
    actual_device,
    random_averages,
    sizes,
    workload,
)

DEVICES = ["cpu", "cuda"]
DTYPES = ["float32", "bfloat16"]
BACKENDS = {"cpu": ["cpu"], "cuda": ["cuda", "triton"]}
# On a CPU, compiling cross-entropy for every shape would take longer than all the timing.
PLAIN = {"cpu": ["plain"], "cuda": ["plain", "plain-compiled", "plain-liger", "plain-quack"]}
TURNS = 11


def turns(device: str, shape: str) -> range:
    """Fewer where a CPU's turn is long, and on a GPU, which has more contenders."""
    if device == "cuda":
        return range(7)
    return range(5 if math.prod(sizes(shape)) > 5_000_000 else TURNS)


def by_shape(
    shapes: dict[str, list[str]], choices: Callable[[str], Iterable[tuple[str, str]]]
) -> pytest.MarkDecorator:
    """At each shape of each device, the types and contenders of ``choices`` take turns."""
    cases = [
        (device, shape, turn, *choice)
        for device in shapes
        for shape in shapes[device]
        for turn in turns(device, shape)
        for choice in choices(device)
    ]
    return pytest.mark.parametrize(("device", "shape", "turn", "dtype", "contender"), cases)


def time_contender(benchmark: Any, name: str, work: Workload, source: str = "memory") -> Step:
    step = checked_step(name, work, source)
    with work.autocast():
        time_calls(benchmark, step.run, work.device, before=step.draw)
    return step


@pytest.mark.parametrize("device", DEVICES)
def bench_copy(benchmark: Any, device: str) -> None:
    """The memory's bandwidth, which the other groups are compared with."""
    shape = "16384x16384" if device == "cuda" else "8192x16384"
    source = torch.ones(sizes(shape), device=actual_device(device))
    copy = source.clone()
    benchmark.extra_info["bytes"] = 2 * source.nbytes
    time_calls(benchmark, lambda: copy.copy_(source), source.device.type, seconds=0.5)


SAMPLED_SHAPES = {
    "cpu": ["4096x1000", "512x8192", "256x50257", "64x262144"],
    "cuda": SAMPLED_TARGETS,
}


def _sampled_choices(device: str) -> Iterable[tuple[str, str]]:
    dtypes = DTYPES if device == "cpu" else ["bfloat16"]
    return itertools.product(dtypes, BACKENDS[device] + PLAIN[device])


@by_shape(SAMPLED_SHAPES, _sampled_choices)
def bench_sampled(
    benchmark: Any, device: str, shape: str, turn: int, dtype: str, contender: str
) -> None:
    """Eager calls with a sampled table, against cross-entropy."""
    work = workload(device, shape, dtype, "sampled")
    step = time_contender(benchmark, contender, work)
    with work.autocast():
        if turn == 0 and shape == SAMPLED_SHAPES[device][-1]:
            benchmark.extra_info["peak_bytes"] = peak_bytes(step, work.device)
        if turn == 0 and contender in BACKENDS["cuda"]:
            benchmark.extra_info["pass_seconds"] = pass_seconds(step, work.device)


# rows x hidden x classes. The last two differ only in the rows.
HEAD_SHAPES = {
    "cpu": ["2048x768x50257", "512x256x16384", "5120x256x16384"],
    "cuda": [*HEAD_TARGETS, "2048x1024x32768", "20480x1024x32768"],
}
OTHER_HEADS = {
    "cpu": ["head-plain", "head-chunked"],
    "cuda": ["head-plain", "head-chunked", "head-liger", "head-quack"],
}


@pytest.mark.parametrize(
    ("device", "shape", "turn", "contender"),
    [
        (device, shape, turn, contender)
        for device in DEVICES
        for shape, turn in itertools.product(HEAD_SHAPES[device], range(3))
        for contender in [*BACKENDS[device], "products", *OTHER_HEADS[device]]
        # On a CPU a step takes seconds, and this one's takes longest.
        if not (device == "cpu" and contender == "head-chunked" and turn)
    ],
)
def bench_linear(benchmark: Any, device: str, shape: str, turn: int, contender: str) -> None:
    """The fused head, against its three matrix products and against other heads."""
    _, weight = head_operands(shape, device)
    step = checked_head_step(contender, shape, device)
    if turn == 0:  # which is the warm-up too
        peak = peak_bytes(step, weight.device.type)
        if contender != "products":
            benchmark.extra_info.update(peak_bytes=peak, weight_bytes=weight.nbytes)
    time_long_call(benchmark, step, weight.device.type)


DISTILLATION_SHAPES = {
    "cpu": ["128x8192", "512x8192", "256x50257"],
    "cuda": ["8192x50257"],
}


def _distillation_choices(device: str) -> Iterable[tuple[str, str]]:
    dtypes = DTYPES if device == "cpu" else ["bfloat16"]
    return itertools.product(dtypes, [*BACKENDS[device], "tempered", "plain", "kl-div"])


@by_shape(DISTILLATION_SHAPES, _distillation_choices)
def bench_distillation(
    benchmark: Any, device: str, shape: str, turn: int, dtype: str, contender: str
) -> None:
    """A teacher's draws, against labels alone and against the teacher's whole logits."""
    work = workload(device, shape, dtype, "sampled")
    step = checked_student_step(contender, work)
    with work.autocast():
        time_calls(benchmark, step, work.device)


TOTALS_SHAPES = {"cpu": ["512x256x16384", "512x768x50257"], "cuda": HEAD_TARGETS[-1:]}


@pytest.mark.parametrize(
    ("device", "shape", "turn", "contender"),
    [
        (device, *rest)
        for device in DEVICES
        for rest in itertools.product(TOTALS_SHAPES[device], range(TURNS), ["auto", "totals"])
    ],
)
def bench_totals(benchmark: Any, device: str, shape: str, turn: int, contender: str) -> None:
    """The fused head with the metrics of a training log, and without."""
    step = checked_head_step(contender, shape, device)
    if turn == 0:
        step()
    time_long_call(benchmark, step, actual_device(device))


@by_shape({"cuda": SAMPLED_TARGETS}, _sampled_choices)
def bench_scaled(
    benchmark: Any, device: str, shape: str, turn: int, dtype: str, contender: str
) -> None:
    """As under gradient accumulation, where backward goes over the whole gradient again."""
    time_contender(benchmark, contender, workload(device, shape, dtype, "sampled", "scaled"))


FIRST_CALL = """
import time
import torch
from softtarget_ext import SoftTargetLoss

torch.set_default_device("{device}")
logits = torch.randn(256, 1000, dtype=torch.bfloat16, requires_grad=True)
index = torch.arange(256)
torch.nn.functional.cross_entropy(logits, index).item()
criterion = SoftTargetLoss(256, 1000, draws={draws}, backend="{backend}")
started = time.perf_counter()
criterion(logits, index, index).item()
print(time.perf_counter() - started)
"""


@pytest.mark.parametrize(
    ("device", "table", "contender"),
    list(itertools.product(["cuda"], ["sampled", "dense"], ["cuda", "auto"])),
)
def bench_first_call(benchmark: Any, device: str, table: str, contender: str) -> None:
    """A new process's first call, in which ``auto`` checks the back end that it picks."""
    draws = DRAWS if table == "sampled" else None
    backend = backend_for(contender)
    program = FIRST_CALL.format(device=actual_device(device), draws=draws, backend=backend)
    command = [sys.executable, "-c", program]
    seconds = benchmark.pedantic(subprocess.check_output, (command,))
    benchmark.extra_info["call_seconds"] = float(seconds)


# In order of class count, so that each table is filled once.
DENSE_SHAPES = {
    "cpu": [
        *("8x10", "128x10", "256x100", "128x365"),
        *("256x1000", "4096x1000", "512x8192", "1024x21841"),
    ],
    "cuda": ["128x10", EAGER_TARGET, "32768x1000", "1024x21841", "8192x32768"],
}


def _dense_choices(device: str) -> Iterable[tuple[str, str]]:
    for dtype in DTYPES:
        compiled = ["by-hand-compiled"] * (dtype == "float32")  # each compilation takes seconds
        for contender in [*BACKENDS[device], *PLAIN[device], "by-hand", *compiled]:
            yield dtype, contender


@by_shape(DENSE_SHAPES, _dense_choices)
def bench_eager(
    benchmark: Any, device: str, shape: str, turn: int, dtype: str, contender: str
) -> None:
    """Eager calls with a dense table, against cross-entropy and SoftTarget written by hand."""
    work = workload(device, shape, dtype)
    step = time_contender(benchmark, contender, work)
    if turn == 0 and shape == DENSE_SHAPES[device][-1]:
        with work.autocast():
            benchmark.extra_info["peak_bytes"] = peak_bytes(step, work.device)


REPLAY_SHAPES = [
    *("128x10", "256x100", "256x1000", "4096x1000", "32768x1000", "32768x1001"),
    *("8192x4096", "8192x8192", "1024x21841", "8192x32768"),
]


@pytest.mark.parametrize(
    ("device", "shape", "dtype", "contender"),
    list(itertools.product(["cuda"], REPLAY_SHAPES, DTYPES, [*BACKENDS["cuda"], "plain"])),
)
def bench_replay(benchmark: Any, device: str, shape: str, dtype: str, contender: str) -> None:
    """A GPU's time with a dense table, under CUDA-graph replay, which takes Python out."""
    work = workload(device, shape, dtype)
    step = checked_step(contender, work)
    # Enough different batches that their table rows do not stay in the cache between replays.
    steps = min(max(2**27 // work.logits.numel(), 2), 128)
    benchmark.extra_info["steps"] = steps
    with work.autocast():
        if contender != "plain":
            benchmark.extra_info["pass_seconds"] = pass_seconds(step, work.device)
        time_calls(benchmark, captured(step, steps, work.device), work.device, seconds=0.05)


MODEL_SHAPES = {"perceptron": "128x10", "resnet18": "128x100"}  # of the logits
# contender: the loss, and the source of its batches
TRAINING_LOSSES = {
    "auto": ("auto", "loader"),
    "tracked": ("auto", "track"),
    "plain": ("plain", "loader"),
}


@functools.lru_cache(maxsize=1)
def _model(name: str, device: str) -> tuple[nn.Module, Tensor, torch.optim.Optimizer]:
    batch, classes = sizes(MODEL_SHAPES[name])
    if name == "resnet18":
        from torchvision.models import resnet18

        model, images = resnet18(num_classes=classes), torch.randn(batch, 3, 32, 32)
    else:
        hidden = [(nn.Linear(width, 256), nn.ReLU()) for width in (784, 256, 256)]
        model = nn.Sequential(*itertools.chain(*hidden), nn.Linear(256, classes))
        images = torch.randn(batch, 784)
    model, images = model.to(device), images.to(device)
    return model, images, torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)


def _train(model_name: str, device: str, step: Step) -> float:
    """Take one training step. Returns the host's time in the loss's forward and backward."""
    model, images, optimizer = _model(model_name, device)
    optimizer.zero_grad()
    logits = model(images)
    detached = logits.detach().requires_grad_()
    started = time.perf_counter()
    step.loss(detached, step.labels, step.index).backward()
    seconds = time.perf_counter() - started
    logits.backward(detached.grad)
    optimizer.step()
    return seconds


@pytest.mark.parametrize(
    ("device", "model_name", "turn", "contender"),
    list(itertools.product(DEVICES, MODEL_SHAPES, range(TURNS), TRAINING_LOSSES)),
)
def bench_training_step(
    benchmark: Any, device: str, model_name: str, turn: int, contender: str
) -> None:
    """A whole training step, and the loss's own time inside it, where its caches are cold."""
    name, source = TRAINING_LOSSES[contender]
    work = workload(device, MODEL_SHAPES[model_name])
    step = checked_step(name, work, source)
    loss_seconds: list[float] = []

    def train() -> None:
        loss_seconds.append(_train(model_name, work.device, step))

    if turn == 0:
        step.draw()
        _train(model_name, work.device, step)
    if model_name == "resnet18":
        time_long_call(benchmark, train, work.device, before=step.draw)
    else:
        time_calls(benchmark, train, work.device, seconds=0.1, before=step.draw)
    benchmark.extra_info["loss_seconds"] = statistics.median(loss_seconds)


# For each table, a batch whose time is mostly Python's and one whose time is the kernel's.
CASE_SHAPES = {
    "cpu": {"dense": ["128x10", "4096x1000"], "sampled": ["32x1000", "512x8192"]},
    "cuda": {"dense": ["256x1000", "8192x32768"], "sampled": ["32x32768", "8192x32768"]},
}


@pytest.mark.parametrize(
    ("device", "table", "shape", "turn", "case", "contender"),
    [
        (device, table, shape, *rest)
        for device in DEVICES
        for table, shapes in CASE_SHAPES[device].items()
        for shape in shapes
        for rest in itertools.product(turns(device, shape), CASES, [*BACKENDS[device], "plain"])
    ],
)
def bench_dear_case(
    benchmark: Any, device: str, table: str, shape: str, turn: int, case: str, contender: str
) -> None:
    """The calls that cost more than the simplest, against cross-entropy given the same case."""
    work = workload(device, shape, "float16" if case == "float16" else "float32", table, case)
    time_contender(benchmark, contender, work, "track" if case == "tracked" else "memory")


@pytest.mark.parametrize(
    ("device", "shape", "turn", "contender"),
    list(
        itertools.product(
            ["cpu"], ["128x10", "256x1000", "4096x1000"], range(3 * TURNS), ["auto", "unchecked"]
        )
    ),
)
def bench_label_check(benchmark: Any, device: str, shape: str, turn: int, contender: str) -> None:
    """A dense table with the label check and without. They differ little, so take more turns."""
    time_contender(benchmark, contender, workload(device, shape))


def _segmentation_choices(device: str) -> Iterable[tuple[str, str]]:
    left_out = PLAIN["cuda"][1:] + ["by-hand-compiled"] * (device == "cuda")
    return [choice for choice in _dense_choices(device) if choice[1] not in left_out]


@by_shape(
    {device: ["4x2x256x256", "4x21x256x256"] for device in DEVICES},
    _segmentation_choices,
)
def bench_segmentation(
    benchmark: Any, device: str, shape: str, turn: int, dtype: str, contender: str
) -> None:
    """Input of shape [B, C, H, W], with a dense table that has a row for each pixel."""
    time_contender(benchmark, contender, workload(device, shape, dtype))


ALLOCATOR_SHAPES = {"dense": ["4096x1000", "1024x21841"], "sampled": ["512x8192", "256x50257"]}
ALLOCATOR_STATES = {"warm": contextlib.nullcontext, "cold": cold_allocator}


@pytest.mark.skipif(not IS_GLIBC, reason="needs glibc's malloc")
@pytest.mark.parametrize(
    ("device", "table", "shape", "turn", "state", "contender"),
    [
        ("cpu", table, *rest)
        for table, shapes in ALLOCATOR_SHAPES.items()
        for rest in itertools.product(shapes, range(5), ALLOCATOR_STATES, ["cpu", "plain"])
    ],
)
def bench_allocator(
    benchmark: Any, device: str, table: str, shape: str, turn: int, state: str, contender: str
) -> None:
    """Large batches with every buffer freshly mapped, in turns with the warm allocator."""
    work = workload(device, shape, table=table)
    checked_step(contender, work, "memory")  # beforehand, since it leaves holes in the heap
    with ALLOCATOR_STATES[state]():
        time_contender(benchmark, contender, work)


# case: shape, samples
DENSE_GROWTH = {
    "a tenth of the table": ("10000x1000", IMAGENET_SAMPLES // 10),
    "base": ("10000x1000", IMAGENET_SAMPLES),
    "ten times the batch": ("100000x1000", IMAGENET_SAMPLES),
    "one sample in every row": ("10000x1000", IMAGENET_SAMPLES),
    "one sample, ten times the batch": ("100000x1000", IMAGENET_SAMPLES),
    "subnormal averages": ("10000x1000", IMAGENET_SAMPLES),
}
SAMPLED_GROWTH = {
    "base": ("1000x10000", IMAGENET_SAMPLES),
    "ten times the rows": ("10000x10000", IMAGENET_SAMPLES),
    "one sample in every row": ("1000x10000", IMAGENET_SAMPLES),
    "one sample, ten times the rows": ("10000x10000", IMAGENET_SAMPLES),
    "ten times the classes": ("1000x100000", IMAGENET_SAMPLES),
    "ten times the table": ("1000x10000", 10 * IMAGENET_SAMPLES),
}


def _time_growth(benchmark: Any, case: str, work: Workload, seconds: float) -> None:
    step = checked_step("auto", work)
    if case.startswith("one sample"):
        index = torch.zeros_like(step.index)
        step = dataclasses.replace(step, batches=itertools.repeat((work.labels[index], index)))
    time_calls(benchmark, step.run, work.device, seconds, before=step.draw)


@pytest.mark.parametrize(("device", "case"), list(itertools.product(DEVICES, DENSE_GROWTH)))
def bench_growth(benchmark: Any, device: str, case: str) -> None:
    """How a dense table's time grows with the table, the batch and repeated samples."""
    shape, samples = DENSE_GROWTH[case]
    work = workload(device, shape, samples=samples)
    if case == "subnormal averages":  # as long training leaves them; this case comes last
        ema = work.criterion().ema
        ema[:, 1:], ema[:, 0] = 1e-40, 1
    _time_growth(benchmark, case, work, seconds=0.5)
    if case == "subnormal averages":
        random_averages.cache_clear()


@pytest.mark.parametrize(
    ("device", "turn", "case"), list(itertools.product(DEVICES, range(3), SAMPLED_GROWTH))
)
def bench_sampled_growth(benchmark: Any, device: str, turn: int, case: str) -> None:
    """The same for a sampled table, and with the classes."""
    shape, samples = SAMPLED_GROWTH[case]
    _time_growth(benchmark, case, workload(device, shape, table="sampled", samples=samples), 0.1)
