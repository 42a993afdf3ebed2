"""The data that contenders are timed on: random values, and fresh, scattered samples."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

from softtarget_ext import SoftTargetLoss

from .criteria import real_sample_count, trained_criterion

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
DTYPES = ["float32", "bfloat16"]
IGNORED = -100
SEGMENTED_IMAGES = 64

Batches = Iterator[tuple[Tensor, Tensor]]  # labels and index


def sizes(shape: str) -> list[int]:
    return [int(size) for size in shape.split("x")]


@dataclass(eq=False)
class Workload:
    table: str
    samples: int
    logits: Tensor
    batches: Batches  # no sample returns until all have had a turn
    weight: Tensor | None = None
    scale: Callable[[Tensor], Tensor] | None = None  # of the loss, before backward

    @property
    def device(self) -> str:
        return self.logits.device.type

    def criterion(self, **options: Any) -> SoftTargetLoss:
        classes = self.logits.shape[1]
        return trained_criterion(
            self.table, self.samples, classes, self.device, weight=self.weight, **options
        )

    def autocast(self) -> torch.autocast:
        """Half-precision logits are timed as they usually arise, under autocast."""
        if self.logits.dtype is torch.float32:
            return torch.autocast(self.device, enabled=False)
        return torch.autocast(self.device, self.logits.dtype)

    def loaded_batches(self, tracker: SoftTargetLoss | None = None) -> Batches:
        """Batches from a shuffling ``DataLoader``, which ``tracker`` tracks."""
        rows, classes = self.logits.shape
        dataset = TensorDataset(torch.randint(classes, (self.samples,)), torch.arange(self.samples))
        loader = DataLoader(dataset, rows, shuffle=True, drop_last=True)
        for epoch in itertools.repeat(loader if tracker is None else tracker.track(loader)):
            for labels, index in epoch:
                yield labels.to(self.device), index.to(self.device)


@functools.cache
def workload(
    device: str,
    shape: str,
    dtype: str = "float32",
    table: str = "dense",
    case: str = "usual",
    samples: int | None = None,
) -> Workload:
    """``shape`` is batch x classes, and for segmentation x height x width."""
    batch, classes, *image = sizes(shape)
    pixels = math.prod(image)
    samples = samples or (SEGMENTED_IMAGES * pixels if image else real_sample_count(table, classes))
    with torch.device(device):
        logits = (3 * torch.randn(sizes(shape))).to(getattr(torch, dtype))
        labels = torch.randint(classes, (batch, *image))
        order = torch.randperm(samples // pixels)[: samples // pixels // batch * batch]
        indices = (order[:, None] * pixels + torch.arange(pixels)).view(-1, batch, *image)
    work = Workload(table, samples, logits, zip(itertools.repeat(labels), itertools.cycle(indices)))
    if case == "ignored":  # few, since each one saves a row's work
        labels[::16] = IGNORED
    if case == "weighted":
        work.weight = 0.5 + torch.rand(classes, device=device)
    if case == "scaled":
        work.scale = lambda loss: loss / 4
    if dtype == "float16":
        work.scale = torch.amp.GradScaler(device).scale
    return work
