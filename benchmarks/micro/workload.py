"""The data that contenders are timed on: random values, and fresh, scattered samples.

Each sample keeps its label, and every visit updates a random stored average.
"""

import functools
import itertools
import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

from softtarget_ext import SoftTargetLoss

# A rehearsal runs the GPU's benchmarks on the CPU, at tiny sizes.
IS_REHEARSAL = os.environ.get("GPU_CHECK_REHEARSAL") == "1"

BETA, GAMMA = 0.7, 0.5
DRAWS, TEACHER_DRAWS = 16, 64
IGNORED = -100
IMAGENET_SAMPLES = 1_281_167
IMAGENET_ELEMENTS = IMAGENET_SAMPLES * 1000  # 5.1 GB
SEGMENTED_IMAGES = 64

Batches = Iterator[tuple[Tensor, Tensor]]  # labels and index


def sizes(shape: str) -> list[int]:
    stated = [int(size) for size in shape.split("x")]
    return [min(size, 4 + size % 2) for size in stated] if IS_REHEARSAL else stated


def actual_device(device: str) -> str:
    return "cpu" if IS_REHEARSAL else device


@dataclass(eq=False)
class Workload:
    table: str
    labels: Tensor  # of each sample
    logits: Tensor
    batches: Batches
    weight: Tensor | None = None
    scale: Callable[[Tensor], Tensor] | None = None  # of the loss, before backward

    @property
    def device(self) -> str:
        return self.logits.device.type

    def criterion(self) -> SoftTargetLoss:
        classes = self.logits.shape[1]
        return trained_criterion(
            self.table, len(self.labels), classes, self.device, weight=self.weight
        )

    def autocast(self) -> torch.autocast:
        """Half-precision logits are timed as they arise in training, under autocast."""
        if self.logits.dtype is torch.float32:
            return torch.autocast(self.device, enabled=False)
        return torch.autocast(self.device, self.logits.dtype)

    def loaded_batches(self, tracker: SoftTargetLoss | None = None) -> Batches:
        """Batches from a shuffling ``DataLoader``, which ``tracker`` tracks."""
        dataset = TensorDataset(self.labels.cpu(), torch.arange(len(self.labels)))
        loader = DataLoader(dataset, len(self.logits), shuffle=True, drop_last=True)
        for epoch in itertools.repeat(loader if tracker is None else tracker.track(loader)):
            for labels, index in epoch:
                yield labels.to(self.device), index.to(self.device)


@functools.cache
def workload(
    device: str,
    shape: str,
    dtype: str = "float32",
    table: str = "dense",
    case: str | None = None,
    samples: int | None = None,
) -> Workload:
    """``shape`` is batch x classes, and for segmentation x height x width."""
    device = actual_device(device)
    batch, classes, *image = sizes(shape)
    if samples is None:
        samples = SEGMENTED_IMAGES * math.prod(image) if image else _sample_count(table, classes)
    labels = torch.randint(classes, (samples,), device=device)
    logits = (3 * torch.randn(sizes(shape), device=device)).to(getattr(torch, dtype))
    batches = scattered_batches(labels, (batch, *image), case)
    work = Workload(table, labels, logits, batches)
    if case == "weighted":
        work.weight = 0.5 + torch.rand(classes, device=device)
    if case == "scaled":
        work.scale = lambda loss: loss / 4
    if dtype == "float16":
        work.scale = torch.amp.GradScaler(device).scale
    return work


def scattered_batches(labels: Tensor, shape: tuple[int, ...], case: str | None = None) -> Batches:
    """Batches for ever, in which no sample returns until all have had a turn."""
    pixels = math.prod(shape[1:])
    images = len(labels) // pixels
    with torch.device(labels.device):
        order = torch.randperm(images)[: images // shape[0] * shape[0]]
        indices = (order[:, None] * pixels + torch.arange(pixels)).view(-1, *shape)
    targets = labels[indices]
    if case == "ignored":  # few, since each one saves a row's work
        targets[:, ::16] = IGNORED
    return ((targets[n], indices[n]) for n in itertools.cycle(range(len(indices))))


def _sample_count(table: str, classes: int) -> int:
    """A dense table has MNIST's samples for few classes, and otherwise ImageNet's bytes."""
    if table == "sampled":
        return IMAGENET_SAMPLES
    return 60_000 if classes <= 100 else IMAGENET_ELEMENTS // classes


def trained_criterion(
    table: str, samples: int, classes: int, device: str, **options: Any
) -> SoftTargetLoss:
    """Criteria of one shape share their averages, which last until another shape is asked for."""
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
