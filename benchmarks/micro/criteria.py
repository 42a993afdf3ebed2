"""Criteria whose every visit updates a random stored average, on tables that they share."""

import functools
from typing import Any

import torch
from torch import Tensor

from softtarget_ext import SoftTargetLoss

BETA, GAMMA = 0.7, 0.5
DRAWS = 16
IMAGENET_SAMPLES = 1_281_167
IMAGENET_ELEMENTS = IMAGENET_SAMPLES * 1000  # 5.1 GB


def real_sample_count(table: str, classes: int) -> int:
    """A dense table has MNIST's samples for few classes, and otherwise ImageNet's bytes."""
    if table == "sampled":
        return IMAGENET_SAMPLES
    return 60_000 if classes <= 100 else IMAGENET_ELEMENTS // classes


def trained_criterion(
    table: str, samples: int, classes: int, device: str, **options: Any
) -> SoftTargetLoss:
    """A large dense table lasts only until one of another shape is asked for."""
    draws = DRAWS if table == "sampled" else None
    rule = {"beta": BETA, "gamma": GAMMA, "burn_in": 0, "update_every": 1}
    criterion = SoftTargetLoss(1, classes, draws=draws, device=device, **rule, **options)
    if draws:
        criterion.drawn = _random_draws(samples, classes, device)
    else:
        criterion.ema = random_averages(samples, classes, device)
    criterion.visits = torch.ones(samples, dtype=torch.int32, device=device)
    return criterion


@functools.lru_cache(maxsize=1)
def random_averages(samples: int, classes: int, device: str) -> Tensor:
    elements = samples * classes
    is_large = elements > IMAGENET_ELEMENTS // 2
    memory = _large_memory(device)[:elements] if is_large else _memory(samples, classes, device)
    ema = memory.view(samples, classes).detach()  # so that the compiler does not see a view
    block = torch.randn(2**20 // classes + 1, classes, device=device).softmax(1)
    for rows in ema.split(len(block)):
        rows.copy_(block[: len(rows)])
    return ema


@functools.lru_cache(maxsize=1)
def _large_memory(device: str) -> Tensor:
    """Allocated once, because its page faults take several times as long as filling it."""
    return _memory(IMAGENET_SAMPLES, IMAGENET_ELEMENTS // IMAGENET_SAMPLES, device)


def _memory(samples: int, classes: int, device: str) -> Tensor:
    """That of a real table, which the package puts on huge pages."""
    return SoftTargetLoss(samples, classes, device=device).ema.view(-1)


@functools.lru_cache(maxsize=1)
def _random_draws(samples: int, classes: int, device: str) -> Tensor:
    return SoftTargetLoss(samples, classes, draws=DRAWS, device=device).drawn.random_(classes)
