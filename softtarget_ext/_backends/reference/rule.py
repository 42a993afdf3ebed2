"""The rule of ``docs/rule.md`` for a batch of rows, whichever table their averages come from."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._checks import counted_rows
from ..._operands import NO_LABEL, Batch, Outputs, Rule, arithmetic_dtype
from ..._options import INT32_MAX


class Rows(NamedTuple):
    """A batch's predictions and labels. A pass fills in ``target`` and ``confidence``."""

    log_p: Tensor
    p: Tensor
    y: Tensor  # smoothed
    is_visited: Tensor  # not ignored, and finite
    target: Tensor
    confidence: Tensor


class Visit(NamedTuple):
    """What a visit to some rows leaves for their samples."""

    average: Tensor
    is_due: Tensor  # the average is to be written
    visits: Tensor


def read_rows(batch: Batch, rule: Rule) -> Rows:
    log_p, p = _predictions(batch.logits.detach())
    y = smoothed_labels(batch.target, log_p, rule.options.label_smoothing)
    is_finite = ~log_p.isnan().any(1) & y.isfinite().all(1)
    is_visited = counted_rows(batch, rule.options.ignore_index) & is_finite
    return Rows(log_p, p, y, is_visited, y.clone(), log_p.new_ones(len(p)))


def visit(
    rows: Rows, at: Tensor, stored: Tensor, visits: Tensor, rule: Rule, record: bool
) -> Visit:
    """Set the targets of the rows ``at``, whose samples have these averages and visit counts."""
    options, p, y = rule.options, rows.p[at], rows.y[at]
    beta, gamma = rule.rates.to(p.dtype)
    k = visits.long()[:, None] - options.burn_in
    has_average = k >= 0 if record else k > 0
    is_due = has_average & (k % options.update_every == 0) & record

    old = torch.where(k > 0, stored.to(p.dtype), y if options.init == "label" else p)
    new = torch.where(is_due, beta * old + (1 - beta) * p, old)
    blend = gamma * (old if options.lagged else new) + (1 - gamma) * y
    rows.target[at] = blend.where(has_average, y)
    if options.weighs_by_confidence:
        rows.confidence[at] = new.where(has_average, 1).amax(1)
    return Visit(new, is_due, _incremented(visits))


def observe(p: Tensor, stored: Tensor, visits: Tensor, rule: Rule) -> Visit:
    beta, burn_in = rule.rates[0].to(p.dtype), rule.options.burn_in
    has_average = visits[:, None] > burn_in
    new = torch.where(has_average, beta * stored.to(p.dtype) + (1 - beta) * p, p)
    return Visit(new, torch.ones_like(has_average), _incremented(visits.clamp(min=burn_in)))


def write_outputs(batch: Batch, rows: Rows, rule: Rule, outputs: Outputs) -> None:
    """The cross-entropy against ``rows.target``, and its gradient."""
    assert batch.target is not None
    log_p, reduction = rows.log_p, rule.options.reduction
    counted = counted_rows(batch, rule.options.ignore_index)
    weight = log_p.new_ones(log_p.shape[1]) if rule.weight is None else rule.weight

    weighted = weight * rows.target
    mass = weighted.sum(1)
    losses = -(weighted * log_p).where(weighted != 0, 0).sum(1)
    gradient = mass[:, None] * log_p.exp() - weighted
    losses[~rows.is_visited] = gradient[~rows.is_visited] = torch.nan

    scale = rows.confidence.where(counted, 0)
    losses = (scale * losses).where(counted, 0)
    if reduction == "mean":
        shares = scale
        if not batch.target.is_floating_point():
            shares = scale * weight[batch.target.where(counted, 0)]
        losses, scale = losses.sum() / shares.sum(), (scale / shares.sum()).where(counted, 0)
    outputs.loss.copy_(losses if reduction == "none" else losses.sum())
    outputs.gradient.copy_(gradient.where(counted[:, None], 0))
    outputs.factors.copy_(torch.stack([scale, mass.where(counted, 0)]))


def scale_rows(gradient: Tensor, factors: Tensor, upstream: Tensor) -> Tensor:
    """The backward pass in operations that autograd and the compiler can follow."""
    scale = factors[0]
    return gradient * (scale * upstream.to(scale.dtype)).where(scale != 0, 0)[:, None]


def smoothed_labels(target: Tensor | None, like: Tensor, smoothing: float) -> Tensor:
    classes = like.shape[1]
    if target is None:
        return torch.zeros_like(like)
    if not target.is_floating_point():
        target = (target[:, None] == torch.arange(classes, device=like.device)).to(like.dtype)
    return (1 - smoothing) * target + smoothing / classes


def labels_of(batch: Batch) -> Tensor:
    """What the label check remembers of each row: of probabilities, the first largest class."""
    if batch.target is None:
        return torch.full_like(batch.samples, NO_LABEL, dtype=torch.int32)
    return (batch.target.argmax(1) if batch.target.is_floating_point() else batch.target).int()


def report_changes(changes: Tensor, samples: Tensor, before: Tensor, after: Tensor) -> None:
    """Count the labels that differ from those before them, and keep the first of all."""
    is_changed = (before != after) & (before != NO_LABEL) & (after != NO_LABEL)
    found = torch.stack([samples, before, after], 1)[is_changed]
    if len(found):
        changes[1:] = changes[1:].where(changes[0] > 0, found[0])
        changes[0] += len(found)


def _predictions(logits: Tensor) -> tuple[Tensor, Tensor]:
    # A GPU's softmax orders its sums by each row's alignment, so every row gets the same one.
    classes = logits.shape[1]
    padded = F.pad(logits.to(arithmetic_dtype(logits)), (0, -classes % 8), value=-torch.inf)
    return padded.log_softmax(1)[:, :classes], padded.softmax(1)[:, :classes]


def _incremented(visits: Tensor) -> Tensor:
    return visits.clamp(max=INT32_MAX - 1) + 1
