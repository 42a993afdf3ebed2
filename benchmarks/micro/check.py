"""Compares a contender's loss, gradient and updated averages with the formula in float64."""

import torch
import torch.nn.functional as F
from torch import Tensor

from softtarget_ext import SoftTargetLoss

from .criteria import BETA
from .step import Step
from .workload import IGNORED, Workload

# The formula is taken in chunks of rows, which stay in a CPU's cache and fill a GPU.
CHUNK_ELEMENTS = {"cpu": 2**18, "cuda": 2**24}


def as_rows(scores: Tensor) -> Tensor:
    return scores.movedim(1, -1).flatten(0, -2)


def check_step(step: Step, work: Workload, criterion: SoftTargetLoss, gamma: float) -> None:
    """``criterion`` holds the table that the step uses. ``gamma=0`` is plain cross-entropy."""
    step.draw()
    labels, index = step.labels.flatten(), step.index.flatten()
    old_averages = criterion.averages(index)
    logits = work.logits.clone().requires_grad_()  # Liger overwrites them
    loss = step.loss(logits, step.labels, step.index)
    loss.backward()

    classes = logits.shape[1]
    weight = (logits.new_ones(classes) if work.weight is None else work.weight).double()
    factor = 1 / weight[labels[labels != IGNORED]].sum()
    if work.scale:
        factor *= work.scale(loss.new_ones(()))
    tolerance = 1e-5 if logits.dtype is torch.float32 else 1e-2
    gradient_error, average_error, expected_loss = _Error(), _Error(), 0

    columns = as_rows(work.logits), labels, index, old_averages, as_rows(logits.grad)
    rows = CHUNK_ELEMENTS[work.device] // classes + 1
    for z, y, samples, old, gradient in zip(*(each.split(rows) for each in columns), strict=True):
        is_kept = (y != IGNORED)[:, None]
        log_p = z.double().log_softmax(1)
        p = log_p.exp()
        average = BETA * old.double() + (1 - BETA) * p
        target = gamma * average + (1 - gamma) * F.one_hot(y.clamp(min=0), classes)
        target *= is_kept * weight * factor
        expected_loss -= (target * log_p).sum()
        gradient_error.add(gradient, target.sum(1, keepdim=True) * p - target)
        if gamma and work.table == "dense":
            average_error.add(criterion.ema[samples], average.where(is_kept, old))

    assert abs(loss - expected_loss) <= tolerance * expected_loss, "wrong loss"
    assert gradient_error.is_within(tolerance), "wrong gradient"
    assert average_error.is_within(tolerance), "wrong averages"


class _Error:
    """The norm of a difference against that of the expected values, summed over chunks."""

    def __init__(self) -> None:
        self.squared_error = self.squared_norm = 0.0

    def add(self, got: Tensor, expected: Tensor) -> None:
        self.squared_error += float((got - expected).square().sum())
        self.squared_norm += float(expected.square().sum())

    def is_within(self, tolerance: float) -> bool:
        return self.squared_error <= tolerance**2 * self.squared_norm
