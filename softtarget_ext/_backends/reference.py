"""The ``torch`` back end: the rule in plain PyTorch, for any device and for float64.

``docs/settings.md`` states that rule.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._checks import (
    check_operands,
    check_ranges,
    check_table_rows,
    check_updates,
    counted_rows,
    suits_backward,
)
from .._operands import (
    NO_LABEL,
    Batch,
    DenseTensors,
    Outputs,
    Rule,
    SampledTensors,
    TableRows,
    Updates,
    arithmetic_dtype,
    labels_in,
    to_words,
    visit_counts,
)
from .._options import INT32_MAX

_MASKED_GAP = 1000  # a class is masked if its logit is further below the row's largest
_LOW_32_BITS = 2**32 - 1


# ---- One visit -----------------------------------------------------------------------------------


class _Terms(NamedTuple):
    """What the rule takes from each row of a batch, ``[rows, classes]``."""

    log_p: Tensor
    p: Tensor
    y: Tensor  # smoothed
    is_masked: Tensor

    def take(self, rows: Tensor) -> "_Terms":
        return _Terms(*(term[rows] for term in self))


class _Visit(NamedTuple):
    """What some rows train on, and what they leave for their samples."""

    t: Tensor
    confidence: Tensor
    had_average: Tensor  # before this visit
    new: Tensor  # the average
    is_due: Tensor  # [rows, 1]: the average is to be written
    visits: Tensor


def _visit(terms: _Terms, ema: Tensor, visits: Tensor, rule: Rule, record: bool) -> _Visit:
    """Each row is given its sample's average and count of visits."""
    options, p, y = rule.options, terms.p, terms.y
    beta, gamma = rule.rates.to(p.dtype)
    k = visits.long()[:, None] - options.burn_in
    has_average = k >= 0 if record else k > 0
    is_due = has_average & (k % options.update_every == 0) & record

    old = torch.where(k > 0, ema.to(p.dtype), y if options.init == "label" else p)
    new = torch.where(is_due, beta * old + (1 - beta) * p, old)
    t = gamma * (old if options.lagged else new).masked_fill(terms.is_masked, 0) + (1 - gamma) * y
    confidence = p.new_ones(len(p))
    if options.weighs_by_confidence:
        confidence = new.where(has_average, 1).amax(1)
    t = t.where(has_average, y)
    return _Visit(t, confidence, k[:, 0] > 0, new, is_due, _incremented(visits))


def _observe(terms: _Terms, ema: Tensor, visits: Tensor, rule: Rule) -> _Visit:
    p, burn_in = terms.p, rule.options.burn_in
    beta = rule.rates[0].to(p.dtype)
    has_average = visits[:, None] > burn_in
    new = torch.where(has_average, beta * ema.to(p.dtype) + (1 - beta) * p, p)
    visits = _incremented(visits.clamp(min=burn_in))
    is_due = torch.ones_like(has_average)
    return _Visit(terms.y, p.new_ones(len(p)), has_average[:, 0], new, is_due, visits)


def _incremented(visits: Tensor) -> Tensor:
    return visits.clamp(max=INT32_MAX - 1) + 1


def _write_outputs(
    batch: Batch,
    terms: _Terms,
    t: Tensor,
    confidence: Tensor,
    had_average: Tensor,
    rule: Rule,
    outputs: Outputs,
) -> None:
    """The cross-entropy against ``t``, and its gradient. A row that is not finite has NaN there."""
    assert batch.target is not None
    if outputs.metrics is not None:  # first, since the gradient may be written over the logits
        outputs.metrics.copy_(_metrics(batch, terms, had_average, rule.options.ignore_index))
    log_p, reduction = terms.log_p, rule.options.reduction
    counted = counted_rows(batch, rule.options.ignore_index)
    weight = log_p.new_ones(log_p.shape[1]) if rule.weight is None else rule.weight

    weighted = weight * t
    mass = weighted.sum(1)
    losses = -(weighted * log_p).where(weighted != 0, 0).sum(1)
    gradient = mass[:, None] * log_p.exp() - weighted

    scale = confidence.where(counted, 0)
    losses = (scale * losses).where(counted, 0)
    if reduction == "mean":
        shares = scale
        if not batch.target.is_floating_point():
            shares = scale * weight[batch.target.where(counted, 0)]
        losses, scale = losses.sum() / shares.sum(), (scale / shares.sum()).where(counted, 0)
    outputs.loss.copy_(losses if reduction == "none" else losses.sum())
    outputs.gradient.copy_(gradient.where(counted[:, None], 0))
    outputs.factors.copy_(torch.stack([scale, mass.where(counted, 0)]))


def _metrics(batch: Batch, terms: _Terms, had_average: Tensor, ignore_index: int) -> Tensor:
    """``Outputs.metrics``."""

    def cross_entropy(target: Tensor) -> Tensor:
        return -(target * terms.log_p).where(target != 0, 0).sum(1)

    plain = cross_entropy(smoothed_labels(batch.target, terms.p, 0))
    is_correct = (batch.logits.argmax(1) == _labels_of(batch)) & ~terms.y.isnan().any(1)
    metrics = torch.stack([plain, is_correct, cross_entropy(terms.p), had_average])
    return metrics.where(counted_rows(batch, ignore_index), 0)


def scale_rows(gradient: Tensor, factors: Tensor, upstream: Tensor) -> Tensor:
    """The backward pass in operations that autograd and the compiler can follow."""
    scale = factors[0]
    return gradient * (scale * upstream.to(scale.dtype)).where(scale != 0, 0)[:, None]


# ---- A batch -------------------------------------------------------------------------------------


class ReferenceBackend:
    device_type: str | None = None
    self_check_sizes: tuple[tuple[int, int], ...] | None = None
    visit = None

    def why_unavailable(self, device: torch.device) -> None:
        return None

    def dense_pass(
        self, batch: Batch, table: DenseTensors, rule: Rule, record: bool, outputs: Outputs | None
    ) -> None:
        check_operands(batch, table, rule, outputs)
        check_ranges(batch, len(table.visits), rule.options.ignore_index)
        terms, labels = _terms_of(batch, rule), _labels_of(batch)
        t, confidence = torch.full_like(terms.p, torch.nan), terms.p.new_ones(len(labels))
        counts, had_average = visit_counts(table.visits), torch.zeros_like(labels, dtype=torch.bool)
        for rows in _rounds(_visited_rows(batch, terms, rule), batch.samples):
            samples = batch.samples[rows]
            before = labels_in(table.visits[samples]) if table.checks_labels(rule.options) else None
            ema, visits = _recall(table.ema[samples], counts[samples], before, labels[rows])
            if batch.target is None:
                visit = _observe(terms.take(rows), ema, visits, rule)
            else:
                visit = _visit(terms.take(rows), ema, visits, rule, record)
            t[rows], confidence[rows] = visit.t, visit.confidence
            had_average[rows] = visit.had_average
            if record:
                table.ema[samples] = visit.new.float().where(visit.is_due, ema)
                counts[samples] = visit.visits
                if before is not None and table.label_changes is not None:
                    after = _checked_labels(table.label_changes, samples, before, labels[rows])
                    table.visits[samples] = to_words(visit.visits, after)
        if outputs is not None:
            _write_outputs(batch, terms, t, confidence, had_average, rule, outputs)

    def sampled_pass(
        self,
        batch: Batch,
        table_rows: TableRows,
        rule: Rule,
        updates: Updates | None,
        outputs: Outputs | None,
    ) -> None:
        check_operands(batch, table_rows, rule, outputs)
        options, classes = rule.options, batch.logits.shape[1]
        check_table_rows(batch, table_rows, options)
        terms, labels = _terms_of(batch, rule), _labels_of(batch)
        rows = _visited_rows(batch, terms, rule)
        at = table_rows.positions[rows]
        before = None if table_rows.labels is None else table_rows.labels[at]
        drawn, visits = _recall(table_rows.drawn[at], table_rows.visits[at], before, labels[rows])
        drawn = drawn.where(visits[:, None] > options.burn_in, 0)
        ema = average_of_draws(drawn, classes, terms.p.dtype)
        if batch.target is None:
            visit = _observe(terms.take(rows), ema, visits, rule)
        else:
            visit = _visit(terms.take(rows), ema, visits, rule, record=updates is not None)
        if updates is not None:
            has_mass = (visit.new > 0).any(1, keepdim=True)  # a target of zeros has none
            average = visit.new.where(has_mass, terms.p[rows])
            new = draw_systematically(average, batch.samples[rows], visit.visits, drawn.shape[1])
            updates.drawn[rows] = new.where(visit.is_due, drawn)
            updates.visits.zero_()[rows] = visit.visits
            if updates.labels is not None:
                updates.labels.copy_(labels)
        if outputs is not None:
            t, confidence = torch.full_like(terms.p, torch.nan), terms.p.new_ones(len(labels))
            had_average = torch.zeros_like(labels, dtype=torch.bool)
            t[rows], confidence[rows] = visit.t, visit.confidence
            had_average[rows] = visit.had_average
            _write_outputs(batch, terms, t, confidence, had_average, rule, outputs)

    def commit(self, samples: Tensor, updates: Updates, table: SampledTensors) -> None:
        check_updates(samples, updates, table)
        recorded = updates.visits.nonzero()[:, 0]
        samples, order = samples[recorded].sort(stable=True)
        rows = recorded[order]
        is_first = torch.searchsorted(samples, samples) == torch.arange(
            len(rows), device=rows.device
        )
        table.drawn[samples[is_first]] = updates.drawn[rows[is_first]]
        table.visits[samples[is_first]] = updates.visits[rows[is_first]]
        if updates.labels is None or table.labels is None or table.label_changes is None:
            return
        labels, distinct = updates.labels[rows], samples[is_first]
        table.labels[distinct] = _checked_labels(
            table.label_changes, distinct, table.labels[distinct], labels[is_first]
        )
        _report_changes(table.label_changes, samples, table.labels[samples], labels)

    def backward(self, gradient: Tensor, factors: Tensor, upstream: Tensor, result: Tensor) -> bool:
        if not suits_backward(gradient, factors, upstream, result):
            return False
        result.copy_(scale_rows(gradient, factors, upstream))
        return True


def _terms_of(batch: Batch, rule: Rule) -> _Terms:
    logits, classes = batch.logits.detach(), batch.logits.shape[1]
    dtype = arithmetic_dtype(logits)
    # A CPU's softmax keeps as few as 8 running sums, which lose the small terms of a long row.
    sum_dtype = torch.float64 if logits.is_cpu and classes > 2**17 else dtype
    # A GPU's orders its sums by each row's alignment, so every row gets the same one.
    padded = F.pad(logits.to(sum_dtype), (0, -classes % 8), value=-torch.inf)
    log_p, p = (
        padded.log_softmax(1)[:, :classes].to(dtype),
        padded.softmax(1)[:, :classes].to(dtype),
    )
    y = smoothed_labels(batch.target, log_p, rule.options.label_smoothing)
    return _Terms(log_p, p, y, logits.amax(1, keepdim=True).to(dtype) - logits > _MASKED_GAP)


def smoothed_labels(target: Tensor | None, like: Tensor, smoothing: float) -> Tensor:
    classes = like.shape[1]
    if target is None:
        return torch.zeros_like(like)
    if not target.is_floating_point():
        target = (target[:, None] == torch.arange(classes, device=like.device)).to(like.dtype)
    return (1 - smoothing) * target + smoothing / classes


def _visited_rows(batch: Batch, terms: _Terms, rule: Rule) -> Tensor:
    """The numbers of the rows that are finite and not ignored."""
    is_finite = ~terms.log_p.isnan().any(1) & terms.y.isfinite().all(1)
    return (counted_rows(batch, rule.options.ignore_index) & is_finite).nonzero()[:, 0]


def _rounds(rows: Tensor, samples: Tensor) -> tuple[Tensor, ...]:
    """Split rows into every sample's first row, then every sample's second, and so on."""
    samples, order = samples[rows].sort(stable=True)
    repeat = torch.arange(len(rows), device=rows.device) - torch.searchsorted(samples, samples)
    return rows[order][repeat.argsort(stable=True)].split_with_sizes(repeat.bincount().tolist())


# ---- The label check -----------------------------------------------------------------------------


def _labels_of(batch: Batch) -> Tensor:
    """What the label check remembers of each row: of probabilities, the first largest class."""
    if batch.target is None:
        return torch.full_like(batch.samples, NO_LABEL, dtype=torch.int32)
    return (batch.target.argmax(1) if batch.target.is_floating_point() else batch.target).int()


def _recall(
    stored: Tensor, visits: Tensor, before: Tensor | None, labels: Tensor
) -> tuple[Tensor, Tensor]:
    """Rows' averages, or draws, and visits. A sample that had another label is a new one."""
    if before is None:
        return stored, visits
    forgets = _is_changed(before, labels)
    return stored.masked_fill(forgets[:, None], 0), visits.masked_fill(forgets, 0)


def _is_changed(before: Tensor, after: Tensor) -> Tensor:
    return (before != after) & (before != NO_LABEL) & (after != NO_LABEL)


def _checked_labels(changes: Tensor, samples: Tensor, before: Tensor, labels: Tensor) -> Tensor:
    """The labels to store for distinct samples, whose changes it counts."""
    _report_changes(changes, samples, before, labels)
    return labels.where(labels != NO_LABEL, before)


def _report_changes(changes: Tensor, samples: Tensor, before: Tensor, after: Tensor) -> None:
    """Count the labels that differ from those before them, and keep the first of all."""
    found = torch.stack([samples, before, after], 1)[_is_changed(before, after)]
    if len(found):
        changes[1:] = changes[1:].where(changes[0] > 0, found[0])
        changes[0] += len(found)


# ---- Between an average and its draws ------------------------------------------------------------


def average_of_draws(drawn: Tensor, classes: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """How often each class occurs in each row of ``drawn``, as a share of the draws."""
    counts = drawn.new_zeros((len(drawn), classes), dtype=dtype)
    counts.scatter_add_(1, drawn.long(), counts.new_ones(()).expand(drawn.shape))
    return counts.div_(drawn.shape[1])


def draw_systematically(averages: Tensor, seeds: Tensor, visits: Tensor, draws: int) -> Tensor:
    """The classes under ``draws`` evenly spaced points on each row's cumulative mass.

    Every row must have some mass. ``visits`` is the count after the visit that draws.
    """
    mass = averages.clamp(min=0)
    # Integer sums are exact in any order, and a class with no mass adds exactly nothing.
    fraction_bits = 62 - 9 - mass.shape[1].bit_length()
    units = (mass / mass.amax(1, keepdim=True) * 2.0**fraction_bits).long()
    ends = units.cumsum(1)
    total = ends[:, -1:]
    # total * offset, in two parts that cannot overflow.
    offset = _hash(seeds, visits)[:, None] >> 9
    start = (total >> 23) * offset + ((total & (2**23 - 1)) * offset >> 23)
    points = (torch.arange(draws, device=mass.device) * total + start) // draws
    return torch.searchsorted(ends, points, right=True, out_int32=True)


def _hash(seeds: Tensor, visits: Tensor) -> Tensor:
    """The 32 bits of ``draw_offset`` in ``csrc/draws.h``."""
    bits = _mix_bits(seeds + 0x9E3779B9)
    bits = _mix_bits(bits ^ (seeds >> 32))
    return _mix_bits(bits + visits)


def _mix_bits(bits: Tensor) -> Tensor:
    bits = bits & _LOW_32_BITS
    bits = (bits ^ bits >> 16) * 0x85EBCA6B & _LOW_32_BITS
    bits = (bits ^ bits >> 13) * 0xC2B2AE35 & _LOW_32_BITS
    return bits ^ bits >> 16
