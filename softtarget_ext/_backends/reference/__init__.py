"""The ``torch`` back end: the rule in plain PyTorch, for any device and for float64."""

import torch
from torch import Tensor

from ..._checks import check_draws, check_ranges, counted_rows
from ..._operands import NO_LABEL, Batch, DenseTensors, Outputs, Rule, SampledTensors, Updates
from ..interface import decline
from .draws import average_of_draws, draw_systematically
from .rule import labels_of, observe, read_rows, report_changes, scale_rows, visit, write_outputs


class ReferenceBackend:
    device_type: str | None = None
    usual_forward = usual_backward = staticmethod(decline)

    def why_unavailable(self, device: torch.device) -> None:
        return None

    def dense_pass(
        self, batch: Batch, table: DenseTensors, rule: Rule, record: bool, outputs: Outputs | None
    ) -> None:
        check_ranges(batch, len(table.visits), rule.options.ignore_index)
        rows = read_rows(batch, rule)
        visited = rows.is_visited.nonzero()[:, 0]
        labels = labels_of(batch)
        for at in _rounds(visited, batch.samples[visited]):
            samples = batch.samples[at]
            stored, visits = table.ema[samples], table.visits[samples]
            if batch.target is None:
                result = observe(rows.p[at], stored, visits, rule)
            else:
                result = visit(rows, at, stored, visits, rule, record)
            if record:
                table.ema[samples] = result.average.float().where(result.is_due, stored)
                table.visits[samples] = result.visits
                _remember_labels(table, samples, labels[at])
        if outputs is not None:
            write_outputs(batch, rows, rule, outputs)

    def sampled_pass(
        self,
        batch: Batch,
        table: SampledTensors,
        rule: Rule,
        seeds: Tensor,
        updates: Updates | None,
        outputs: Outputs | None,
    ) -> None:
        options, classes = rule.options, batch.logits.shape[1]
        check_ranges(batch, len(table.visits), options.ignore_index)
        counted = counted_rows(batch, options.ignore_index)
        check_draws(table, batch.samples[counted], classes, options.burn_in, seeds[counted])
        rows = read_rows(batch, rule)
        at = rows.is_visited.nonzero()[:, 0]
        drawn, visits = table.drawn[batch.samples[at]], table.visits[batch.samples[at]]
        valid = drawn.where(visits[:, None] > options.burn_in, 0)
        stored = average_of_draws(valid, classes, rows.p.dtype)
        if batch.target is None:
            result = observe(rows.p[at], stored, visits, rule)
        else:
            result = visit(rows, at, stored, visits, rule, record=updates is not None)
        if updates is not None:
            has_mass = (result.average > 0).any(1, keepdim=True)  # a target of zeros has none
            average = result.average.where(has_mass, rows.p[at])
            new = draw_systematically(average, seeds[at], result.visits, drawn.shape[1])
            updates.drawn[at] = new.where(result.is_due, drawn)
            updates.visits.zero_()[at] = result.visits
            if updates.labels is not None:
                updates.labels.copy_(labels_of(batch))
        if outputs is not None:
            write_outputs(batch, rows, rule, outputs)

    def commit(self, samples: Tensor, updates: Updates, table: SampledTensors) -> None:
        recorded = updates.visits.nonzero()[:, 0]
        samples, order = samples[recorded].sort(stable=True)
        rows = recorded[order]
        is_first = torch.searchsorted(samples, samples) == torch.arange(len(rows)).to(rows)
        table.drawn[samples[is_first]] = updates.drawn[rows[is_first]]
        table.visits[samples[is_first]] = updates.visits[rows[is_first]]
        if updates.labels is None or table.labels is None or table.label_changes is None:
            return
        labels = updates.labels[rows]
        _remember_labels(table, samples[is_first], labels[is_first])
        report_changes(table.label_changes, samples, table.labels[samples], labels)

    def backward(self, gradient: Tensor, factors: Tensor, upstream: Tensor, result: Tensor) -> None:
        result.copy_(scale_rows(gradient, factors, upstream))


def _remember_labels(table: DenseTensors | SampledTensors, samples: Tensor, labels: Tensor) -> None:
    """Check and store the labels of distinct samples."""
    if table.labels is not None and table.label_changes is not None:
        before = table.labels[samples]
        report_changes(table.label_changes, samples, before, labels)
        table.labels[samples] = labels.where(labels != NO_LABEL, before)


def _rounds(rows: Tensor, samples: Tensor) -> tuple[Tensor, ...]:
    """Split rows into every sample's first row, then every sample's second, and so on."""
    samples, order = samples.sort(stable=True)
    repeat = torch.arange(len(rows), device=rows.device) - torch.searchsorted(samples, samples)
    return rows[order][repeat.argsort(stable=True)].split_with_sizes(repeat.bincount().tolist())
