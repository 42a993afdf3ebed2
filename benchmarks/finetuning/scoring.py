"""Held-out figures, before and after temperature scaling."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..paper.metrics import calibration_error
from .task import Examples, Top

_POSITIONS_PER_BATCH = 512
_LOGITS_IN_CACHE = 2**16


class Predictions(NamedTuple):
    logits: list[Tensor]  # in parts that fit the processor's cache
    labels: list[Tensor]

    def parts(self) -> Iterator[tuple[Tensor, Tensor]]:
        return zip((logits.float() for logits in self.logits), self.labels, strict=True)


def batches(examples: Examples) -> Iterator[Tensor]:
    """The examples' numbers, grouped by length so that little is padded."""
    size = _POSITIONS_PER_BATCH // int(examples.lengths.median())
    yield from examples.lengths.argsort(stable=True).split(size)


def logits_of(model: Top, batch: Examples) -> Tensor:
    with model.autocast():
        return model.head(model(batch)).flatten(0, -2)


@torch.no_grad()
def predict(model: Top, examples: Examples) -> Predictions:
    model.eval()
    predictions = Predictions([], [])
    rows = max(1, _LOGITS_IN_CACHE // model.head.out_features)
    for batch in map(examples.select, batches(examples)):
        predictions.logits.extend(logits_of(model, batch).split(rows))
        predictions.labels.extend(batch.labels.flatten().split(rows))
    return predictions


def mean_loss(predictions: Predictions, temperature: float = 1.0) -> float:
    losses = [
        F.cross_entropy(logits / temperature, labels, reduction="none")
        for logits, labels in predictions.parts()
    ]
    return torch.cat(losses).mean().item()


def score(predictions: Predictions, temperature: float) -> dict[str, float]:
    confidence = torch.cat([logits.softmax(1).amax(1) for logits, _ in predictions.parts()])
    predicted = torch.cat([torch.from_numpy(x.numpy().argmax(1)) for x, _ in predictions.parts()])
    correct = (predicted == torch.cat(predictions.labels)).float()
    return {
        "loss": mean_loss(predictions),
        "scaled_loss": mean_loss(predictions, temperature),
        "accuracy": correct.mean().item(),
        "calibration_error": calibration_error(confidence, correct).item(),
    }


def fit_temperature(predictions: Predictions) -> float:
    """The temperature with the least loss, by Newton's method. The loss is convex in 1 / T."""
    inverse = 1.0
    for _ in range(20):
        slope = curvature = 0.0
        for logits, labels in predictions.parts():
            margins = logits - logits.gather(1, labels[:, None])
            weighted = (inverse * margins).softmax(1).mul_(margins)
            means = weighted.sum(1)
            slope += means.sum().item()
            curvature += (weighted.mul_(margins).sum() - means.square().sum()).item()
        step = min(max(slope / curvature, -inverse / 3), inverse / 3)
        inverse -= step
        if abs(step) < 0.01:  # the error is now about the square of this
            break
    return 1 / inverse
