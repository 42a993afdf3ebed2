"""The fused head against other ways to take hidden states to a loss and its gradients."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor

from . import allocator
from .contenders import fused_backends, has_liger
from .criteria import BETA, GAMMA, IMAGENET_SAMPLES, trained_criterion
from .measure import Call, peak_bytes, time_long_call
from .workload import DEVICES, sizes

# rows x hidden x classes. The last two differ only in the rows.
SHAPES = {
    "cpu": ["2048x768x50257", "512x256x16384", "5120x256x16384"],
    "cuda": ["8192x2048x128256", "2048x1024x32768", "20480x1024x32768"],
}
DTYPES = {"cpu": torch.float32, "cuda": torch.bfloat16}
TURNS = 3  # a step takes seconds on a CPU

HeadLoss = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


def _contenders(device: str) -> list[str]:
    chunked = ["head-chunked"] * hasattr(F, "linear_cross_entropy")
    return [*fused_backends(device), "head-plain", *chunked, *["head-liger"] * has_liger(device)]


def _make_loss(name: str, classes: int, device: str) -> HeadLoss:
    if name == "head-plain":
        return lambda h, w, y, _: F.cross_entropy(F.linear(h, w).float(), y)
    if name == "head-chunked":
        options = torch.nn.LinearCrossEntropyOptions()
        return lambda h, w, y, _: F.linear_cross_entropy(h, w, y, options=options)
    if name == "head-liger":
        from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

        liger = LigerFusedLinearCrossEntropyLoss()
        return lambda h, w, y, _: liger(w, h, y)
    return trained_criterion("sampled", IMAGENET_SAMPLES, classes, device, backend=name).linear


@functools.lru_cache(maxsize=1)
def _operands(shape: str, device: str) -> tuple[Tensor, Tensor, Tensor]:
    _checked_step.cache_clear()
    rows, hidden, classes = sizes(shape)
    with torch.device(device):
        input, weight = torch.randn(rows, hidden), 3 * torch.randn(classes, hidden) / hidden**0.5
        labels = torch.randint(classes, (rows,))
    return (
        input.to(DTYPES[device]).requires_grad_(),
        weight.to(DTYPES[device]).requires_grad_(),
        labels,
    )


@functools.cache
def _checked_step(name: str, shape: str, device: str) -> Call:
    input, weight, labels = _operands(shape, device)
    loss = _make_loss(name, len(weight), device)
    order = torch.randperm(IMAGENET_SAMPLES, device=device).split(len(labels))[:-1]
    indices = itertools.cycle(order)
    _check(loss, name, input[:64], weight, labels[:64], next(indices)[:64])
    if device == "cpu":
        allocator.reserve(len(input) * len(weight))

    def step() -> None:
        torch.autograd.grad(loss(input, weight, labels, next(indices)), (input, weight))

    return step


def _check(
    loss: HeadLoss, name: str, input: Tensor, weight: Tensor, labels: Tensor, index: Tensor
) -> None:
    logits = F.linear(input, weight).float()
    target = F.one_hot(labels, len(weight)).float()
    if not name.startswith("head"):
        table = trained_criterion("sampled", IMAGENET_SAMPLES, len(weight), input.device.type)
        average = BETA * table.averages(index) + (1 - BETA) * logits.detach().softmax(1)
        target = GAMMA * average + (1 - GAMMA) * target
    got, expected = (
        (value.detach(), *torch.autograd.grad(value, (input, weight)))
        for value in (loss(input, weight, labels, index), F.cross_entropy(logits, target))
    )
    tolerance = 2e-2 if weight.dtype is torch.bfloat16 else 1e-4
    for ours, theirs in zip(got, expected, strict=True):
        assert (ours.float() - theirs.float()).norm() <= tolerance * theirs.float().norm()


@pytest.mark.parametrize(
    ("device", "shape", "turn", "contender"),
    [
        (device, *case)
        for device in DEVICES
        for case in itertools.product(SHAPES[device], range(TURNS), _contenders(device))
    ],
)
def bench_linear(benchmark: Any, device: str, shape: str, turn: int, contender: str) -> None:
    weight = _operands(shape, device)[1]
    step = _checked_step(contender, shape, device)
    if turn == 0:  # which is the warm-up too
        benchmark.extra_info["peak_bytes"] = peak_bytes(step, device)
        benchmark.extra_info["weight_bytes"] = weight.nbytes
    time_long_call(benchmark, step, device)
