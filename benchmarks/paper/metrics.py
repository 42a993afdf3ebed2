"""The figures that a run records."""

import torch
import torch.nn.functional as F
from torch import Tensor

METRICS = ("loss", "accuracy", "calibration_error")
_BINS = 15


def measure(logits: Tensor, labels: Tensor) -> Tensor:
    """The ``METRICS`` of these predictions, without waiting for the device."""
    confidence, predicted = logits.softmax(1).max(1)
    correct = (predicted == labels).float()
    loss = F.cross_entropy(logits, labels)
    return torch.stack([loss, correct.mean(), calibration_error(confidence, correct)])


def calibration_error(confidence: Tensor, correct: Tensor) -> Tensor:
    """The gap between confidence and accuracy, averaged over equal bins."""
    bins = (confidence * _BINS).long().clamp(0, _BINS - 1)
    gaps = confidence.new_zeros(_BINS).index_add_(0, bins, confidence - correct)
    return gaps.abs().sum() / len(correct)


def auroc(scores: Tensor, is_wrong: Tensor) -> float:
    """How often a wrong label scores lower than a right one; a tie counts half."""
    wrong, right = scores[is_wrong].sort().values, scores[~is_wrong]
    below = torch.searchsorted(wrong, right) + torch.searchsorted(wrong, right, side="right")
    return below.sum().item() / (2 * len(wrong) * len(right))
