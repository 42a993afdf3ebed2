"""The data that every contender is timed on: the dearest case, with a table of real size."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from softtarget_ext import SoftTargetLoss

IMAGENET_SAMPLES = 1_281_167
DRAWS = 16
DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


def real_sample_count(classes: int) -> int:
    """MNIST's or CIFAR's size for few classes; otherwise as many as fill ImageNet's 5.1 GB."""
    return 60_000 if classes <= 100 else IMAGENET_SAMPLES * 1000 // classes


@functools.lru_cache(maxsize=1)
def trained_criterion(
    samples: int, classes: int, device: str, draws: int | None = None
) -> SoftTargetLoss:
    """A criterion whose every visit updates a random stored average."""
    criterion = SoftTargetLoss(
        samples, classes, draws=draws, burn_in=0, update_every=1, device=device
    )
    if draws is None:
        averages = torch.randn(1024, classes, device=device).softmax(1)
        for rows in criterion.ema.split(len(averages)):
            rows.copy_(averages[: len(rows)])
    else:
        criterion.drawn.random_(classes)
    criterion.visits.fill_(1)
    return criterion


@dataclass(eq=False)
class Workload:
    criterion: SoftTargetLoss
    logits: Tensor
    labels: Tensor
    indices: Iterator[Tensor]  # scattered, and no sample returns until all have had a turn

    @classmethod
    def make(
        cls,
        rows: int,
        classes: int,
        dtype: str,
        device: str,
        samples: int | None = None,
        draws: int | None = None,
    ) -> "Workload":
        samples = samples or (real_sample_count(classes) if draws is None else IMAGENET_SAMPLES)
        logits = 3 * torch.randn(rows, classes, device=device)
        order = torch.randperm(samples, device=device)[: samples // rows * rows]
        criterion = trained_criterion(samples, classes, device, draws)
        criterion._table.tensors.labels.fill_(-1)  # the last workload's would count as changes
        return cls(
            criterion,
            logits.to(getattr(torch, dtype)).requires_grad_(),
            torch.randint(classes, (rows,), device=device),
            itertools.cycle(order.split(rows)),
        )

    def autocast(self) -> torch.autocast:
        """bfloat16 logits are timed as they usually arise, under autocast."""
        is_half = self.logits.dtype is torch.bfloat16
        return torch.autocast(self.logits.device.type, torch.bfloat16, enabled=is_half)
