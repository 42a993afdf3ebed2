"""The outputs as the kernels take them, and the writing of each row's loss and factors."""

from typing import NamedTuple

import triton
import triton.language as tl

from .batch import NO_ROW, KernelBatch, Rows, is_below
from .divisor import LossTerms, with_counted_scale
from .flags import is_set
from .rule import KernelRule, RowResult, Visit


class KernelOutputs(NamedTuple):
    """A run-time flag turns them off, so a pass records the same bits with and without them."""

    is_wanted: tl.tensor
    gradient: tl.tensor  # [rows, classes]
    factors: tl.tensor  # [2, rows]: scale, mass
    terms: LossTerms


@triton.jit
def load_gradient_scale(outputs: KernelOutputs, num_rows: tl.tensor) -> KernelOutputs:
    """The outputs, with the scale that was counted for this batch, if one was."""
    terms = with_counted_scale(outputs.terms, num_rows)
    return KernelOutputs(outputs.is_wanted, outputs.gradient, outputs.factors, terms)


@triton.jit
def write_row_outputs(
    batch: KernelBatch,
    rule: KernelRule,
    outputs: KernelOutputs,
    rows: Rows,
    visit: Visit,
    result: RowResult,
    loss: tl.tensor,
    largest_average: tl.tensor,
    CLASSES: tl.constexpr,
) -> None:
    is_weighted = is_set(rule.weighs_by_confidence) & visit.has_average & result.is_finite
    scale = tl.where(rows.is_counted, tl.where(is_weighted, largest_average, 1.0), 0.0)
    share = scale
    if batch.labels is not None and rule.weight is not None:
        is_class = rows.is_counted & is_below(rows.label, CLASSES)
        share *= tl.load(rule.weight + rows.label, is_class, other=0.0)
    loss = tl.where(rows.is_counted, scale * loss, 0.0)
    mass = tl.where(rows.is_counted, outputs.terms.gradient_scale * result.mass, 0.0)

    is_row = rows.row != NO_ROW
    tl.store(outputs.terms.buffer + rows.row, loss, is_row)
    if outputs.terms.is_mean != 0:
        tl.store(outputs.terms.buffer + batch.num_rows + rows.row, share, is_row)
    tl.store(outputs.factors + rows.row, scale, is_row)
    tl.store(outputs.factors + batch.num_rows + rows.row, mass, is_row)
