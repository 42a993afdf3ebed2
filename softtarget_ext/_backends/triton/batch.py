"""The batch as the kernels take it, and the reading of each row's sample and label."""

from typing import NamedTuple

import triton
import triton.language as tl

from .floats import to_float32
from .rule import KernelRule

NO_ROW = tl.constexpr(-1)


class KernelBatch(NamedTuple):
    """With neither labels nor probabilities, the pass observes."""

    logits: tl.tensor  # [rows, classes], in the sampled pass with a row stride
    labels: tl.tensor  # [rows], or None
    probabilities: tl.tensor  # [rows, classes], or None
    samples: tl.tensor  # [rows]
    num_rows: tl.tensor
    num_samples: tl.tensor


class Rows(NamedTuple):
    """The rows that a program is working on. Each field has one value for each row."""

    row: tl.tensor  # NO_ROW where the tile has no row
    sample: tl.tensor
    label: tl.tensor  # 0 if the batch has no integer labels
    is_counted: tl.tensor  # not ignored, and of a sample in the table


class Inputs(NamedTuple):
    """Some classes of each row, in float32. What the call does not have is a scalar."""

    column: tl.tensor
    is_class: tl.tensor  # where it is not, the weight is 0
    logits: tl.tensor
    probabilities: tl.tensor
    weight: tl.tensor


@triton.jit
def read_rows(batch: KernelBatch, rule: KernelRule, row: tl.tensor, CLASSES: tl.constexpr) -> Rows:
    """Asserts that the rows' samples and labels are in range."""
    is_row = row < batch.num_rows
    sample = tl.load(batch.samples + row, is_row, other=0)
    label = tl.full(row.shape, 0, tl.int64)
    is_counted = is_row
    if batch.labels is not None:
        label = tl.load(batch.labels + row, is_row, other=0)
        is_counted &= label != rule.ignore_index
        tl.device_assert(
            ~is_counted | is_below(label, CLASSES),
            "SoftTarget: target must be in [0, num_classes) or ignore_index",
        )
    is_in_table = is_below(sample, batch.num_samples)
    tl.device_assert(~is_counted | is_in_table, "SoftTarget: index must be in [0, num_samples)")
    return Rows(
        row=tl.where(is_row, row, NO_ROW),
        sample=sample,
        label=label.to(tl.int32),
        is_counted=is_counted & is_in_table,
    )


@triton.jit
def is_below(index: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Whether ``index`` is in [0, size)."""
    return (index >= 0) & (index < size)


@triton.jit
def row_offset(row: tl.tensor, STRIDE: tl.constexpr) -> tl.tensor:
    """Where each row starts in a tensor that may have over 2**31 elements."""
    return row.to(tl.int64) * STRIDE


@triton.jit
def gather_inputs(
    batch: KernelBatch,
    rule: KernelRule,
    row: tl.tensor,
    column: tl.tensor,
    mask: tl.tensor,
    TILE: tl.constexpr,
) -> Inputs:
    """Any classes of the rows, one at a time."""
    offset = row_offset(row, TILE.stride)
    probabilities = 0.0
    if batch.probabilities is not None:
        row_start = batch.probabilities + row_offset(row, TILE.classes)
        probabilities = tl.load(row_start + column, mask, other=0.0)
    weight = 1.0
    if rule.weight is not None:
        weight = tl.load(rule.weight + column, mask, other=0.0)
    logits = to_float32(tl.load(batch.logits + offset + column, mask, other=0.0))
    return Inputs(
        column=column, is_class=mask, logits=logits, probabilities=probabilities, weight=weight
    )


@triton.jit
def smoothed_label(
    batch: KernelBatch,
    rule: KernelRule,
    label: tl.tensor,
    column: tl.tensor,
    probabilities: tl.tensor,
    CLASSES: tl.constexpr,
) -> tl.tensor:
    """The smoothed label at ``column``, from ``label`` or ``probabilities`` as the batch has it."""
    floor = rule.label_smoothing / CLASSES
    if batch.labels is not None:
        smoothed = tl.where(column == label, floor + (1 - rule.label_smoothing), floor)
    else:
        smoothed = floor + (1 - rule.label_smoothing) * probabilities
    return smoothed
