"""A whole training step, and the loss's own time inside it, where its caches are cold."""

import functools
import itertools
import statistics
import time
from typing import Any

import pytest
import torch
from torch import Tensor, nn

from .contenders import checked_step
from .measure import TURNS, time_calls, time_long_call
from .step import Step
from .workload import DEVICES, workload

BATCH = 128
CLASSES = {"perceptron": 10, "resnet18": 100}
# contender: the loss, and the source of its batches
CONTENDERS = {
    "auto": ("auto", "loader"),
    "tracked": ("auto", "track"),
    "plain": ("plain", "loader"),
}


@functools.lru_cache(maxsize=1)
def _model(name: str, device: str) -> tuple[nn.Module, Tensor, torch.optim.Optimizer]:
    if name == "resnet18":
        from torchvision.models import resnet18

        model, images = resnet18(num_classes=CLASSES[name]), torch.randn(BATCH, 3, 32, 32)
    else:
        hidden = [(nn.Linear(width, 256), nn.ReLU()) for width in (784, 256, 256)]
        model = nn.Sequential(*itertools.chain(*hidden), nn.Linear(256, CLASSES[name]))
        images = torch.randn(BATCH, 784)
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
    list(itertools.product(DEVICES, CLASSES, range(TURNS), CONTENDERS)),
)
def bench_training_step(
    benchmark: Any, device: str, model_name: str, turn: int, contender: str
) -> None:
    name, source = CONTENDERS[contender]
    step = checked_step(name, workload(device, f"{BATCH}x{CLASSES[model_name]}"), source)
    loss_seconds: list[float] = []

    def train() -> None:
        loss_seconds.append(_train(model_name, device, step))

    if turn == 0:
        step.draw()
        _train(model_name, device, step)
    if model_name == "resnet18":
        time_long_call(benchmark, train, device, before=step.draw)
    else:
        time_calls(benchmark, train, device, seconds=0.1, before=step.draw)
    benchmark.extra_info["loss_seconds"] = statistics.median(loss_seconds)
