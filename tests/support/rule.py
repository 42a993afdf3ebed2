"""The rule in float64 NumPy, one row after another. It shares no code with the package."""

import contextlib
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

MOST_VISITS = 2**31 - 1
NO_LABEL = -1
MASKED_GAP = 1000


class Expected(NamedTuple):
    loss: torch.Tensor
    gradient: torch.Tensor
    # The gradient is a difference of two terms. Rounding errors follow their sum.
    gradient_terms: torch.Tensor
    targets: torch.Tensor


@dataclass
class Float64Rule:
    """Takes the options of ``SoftTargetLoss``, and logits of shape ``[rows, classes]``."""

    num_samples: int
    num_classes: int
    beta: float = 0.7
    gamma: float = 0.5
    burn_in: int = 2
    update_every: int = 2
    weight: torch.Tensor | None = None
    ignore_index: int = -100
    reduction: str = "mean"
    label_smoothing: float = 0.0
    init: str = "prediction"
    lagged: bool = False
    online: bool = True
    weighs_by_confidence: bool = False
    check_labels: bool = True
    # With draws, `ema` is set from the draws before each call, and is the exact `new` after it.
    draws: int | None = None

    def __post_init__(self):
        self.ema = np.zeros((self.num_samples, self.num_classes))
        self.visits = np.zeros(self.num_samples, dtype=np.int64)
        self.labels = np.full(self.num_samples, NO_LABEL)

    @np.errstate(all="ignore")
    def __call__(self, logits, target, index, *, record=True, upstream=1.0):
        logits = _to_float64(logits)
        weight = np.ones(self.num_classes) if self.weight is None else _to_float64(self.weight)
        losses, shares, counted = np.zeros(len(logits)), np.zeros(len(logits)), []
        pushes, pulls, targets = np.zeros((3, *logits.shape))
        visit, records = self._visitor(), record and self.online
        for row, (given, sample) in enumerate(zip(target.cpu(), index.tolist(), strict=True)):
            if not given.is_floating_point() and given == self.ignore_index:
                continue
            counted.append(row)
            shares[row] = 1 if given.is_floating_point() else weight[int(given)]
            log_p, y = _log_softmax(logits[row]), self._smoothed(given)
            if np.isnan(log_p).any() or not np.isfinite(y).all():
                losses[row] = pushes[row] = pulls[row] = np.nan
                continue
            p = np.exp(log_p)
            with visit(sample, writes=records):
                self._check_label(sample, given)
                average = self._visit(sample, p, y) if records else self._read(sample)
                t = y if average is None else self._blend(average, y, logits[row])
                is_weighted = self.weighs_by_confidence and self.visits[sample] > self.burn_in
                confidence = self.ema[sample].max() if is_weighted else 1
            targets[row], pulls[row] = t, confidence * weight * t
            pushes[row] = pulls[row].sum() * p
            losses[row] = -(pulls[row] * log_p)[pulls[row] != 0].sum()
            shares[row] *= confidence

        divisor = shares.sum() if self.reduction == "mean" else 1
        loss = losses if self.reduction == "none" else losses.sum() / divisor
        scale = np.zeros((len(logits), 1))
        scale[counted, 0] = np.broadcast_to(_to_float64(upstream), len(logits))[counted] / divisor
        results = loss, scale * (pushes - pulls), abs(scale) * (pushes + pulls), targets
        return Expected(*map(torch.as_tensor, results))

    @np.errstate(all="ignore")
    def observe(self, logits, index):
        visit = self._visitor()
        for z, i in zip(_to_float64(logits), index.tolist(), strict=True):
            p = np.exp(_log_softmax(z))
            if np.isnan(p).any():
                continue
            with visit(i):
                has_average = self.visits[i] > self.burn_in
                self.ema[i] = self.beta * self.ema[i] + (1 - self.beta) * p if has_average else p
                self.visits[i] = min(max(self.visits[i], self.burn_in) + 1, MOST_VISITS)

    def _visitor(self):
        """In a sampled table a call's rows all read it as it was, and only the first one writes."""
        before = {}

        @contextlib.contextmanager
        def visit(i, writes=True):
            state = self.ema[i].copy(), self.visits[i], self.labels[i]
            is_repeat = self.draws is not None and i in before
            if is_repeat:
                self.ema[i], self.visits[i], self.labels[i] = before[i]
            before.setdefault(i, state)
            yield
            if is_repeat or not writes:
                self.ema[i], self.visits[i], self.labels[i] = state

        return visit

    def _check_label(self, i, given):
        if not self.check_labels:
            return
        label = np.argmax(_to_float64(given)) if given.is_floating_point() else int(given)
        if self.labels[i] not in (NO_LABEL, label):
            self.ema[i], self.visits[i] = 0, 0
        self.labels[i] = label

    def _visit(self, i, p, y):
        """The average that the target takes, or None in burn-in."""
        k = self.visits[i] - self.burn_in
        self.visits[i] = min(self.visits[i] + 1, MOST_VISITS)
        if k < 0:
            return None
        old = self.ema[i].copy() if k > 0 else (p if self.init == "prediction" else y)
        new = self.beta * old + (1 - self.beta) * p if k % self.update_every == 0 else old
        self.ema[i] = new
        return old if self.lagged else new

    def _read(self, i):
        return self.ema[i] if self.visits[i] > self.burn_in else None

    def _blend(self, average, y, z):
        return self.gamma * np.where(z.max() - z > MASKED_GAP, 0, average) + (1 - self.gamma) * y

    def _smoothed(self, given):
        y = _to_float64(given)
        if not given.is_floating_point():
            y = np.arange(self.num_classes) == y
        return (1 - self.label_smoothing) * y + self.label_smoothing / self.num_classes


def _log_softmax(z):
    shifted = z - z.max()
    return shifted - np.log(np.exp(shifted).sum())


def _to_float64(values):
    if isinstance(values, torch.Tensor):
        return values.detach().cpu().double().numpy()
    return np.float64(values)
