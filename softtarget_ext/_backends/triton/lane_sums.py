"""The sums of the sampled pass's first sweep: for each lane, and then for the whole row."""

from typing import NamedTuple

import triton
import triton.language as tl

from .batch import Inputs, KernelBatch, Rows, smoothed_label
from .floats import FLOAT32_MAX, exp_of
from .label_check import NO_LABEL, Argmax, empty_argmax, merge_argmax, reduce_argmax
from .per_row import exact_row_sum, row_max, row_sum
from .rule import KernelRule


class LaneSums(NamedTuple):
    """Each lane's online softmax and its other sums. The compiler drops those that go unused."""

    largest: tl.tensor
    exp: tl.tensor  # of exp(logit - largest)
    weighted_exp: tl.tensor
    weighted_label: tl.tensor
    positive_label: tl.tensor
    argmax: Argmax


class Masses(NamedTuple):
    """What the draws are made from, for each lane."""

    exp: tl.tensor  # the sum of exp(logit - the row's largest logit)
    label: tl.tensor  # the sum of the smoothed label, where that is positive


class RowSums(NamedTuple):
    largest: tl.tensor
    exp: tl.tensor
    weighted_exp: tl.tensor
    weighted_label: tl.tensor  # of an integer label, only the part that smoothing spreads
    label: tl.tensor  # for the label check
    shift: tl.tensor
    body: Masses
    edges: Masses  # 0 for a short row


@triton.jit
def label_without_one_hot(
    batch: KernelBatch, rule: KernelRule, inputs: Inputs, CLASSES: tl.constexpr
) -> tl.tensor:
    """The smoothed label, leaving out the 1 of an integer label."""
    label = rule.label_smoothing / CLASSES
    if batch.probabilities is not None:
        label = smoothed_label(batch, rule, 0, inputs.column, inputs.probabilities, CLASSES)
        label = tl.where(inputs.is_class, label, 0.0)
    return label


@triton.jit
def empty_lane_sums(ROWS: tl.constexpr, LANES: tl.constexpr) -> LaneSums:
    zero = tl.full((ROWS, LANES), 0, tl.float32)
    return LaneSums(
        largest=zero - FLOAT32_MAX,  # not -inf, or a masked class would give -inf - -inf
        exp=zero,
        weighted_exp=zero,
        weighted_label=zero,
        positive_label=zero,
        argmax=empty_argmax(ROWS, LANES),
    )


@triton.jit
def lane_sums_of(
    batch: KernelBatch, rule: KernelRule, inputs: Inputs, CLASSES: tl.constexpr
) -> LaneSums:
    """The sums of one class in each lane."""
    one = tl.full(inputs.logits.shape, 1, tl.float32)
    label = label_without_one_hot(batch, rule, inputs, CLASSES) * one
    probabilities = tl.where(inputs.is_class, inputs.probabilities, float("-inf"))
    return LaneSums(
        largest=inputs.logits,
        exp=one,
        weighted_exp=inputs.weight * one,
        weighted_label=inputs.weight * label,
        positive_label=tl.maximum(label, 0.0),
        argmax=Argmax(value=probabilities, column=inputs.column),
    )


@triton.jit
def merge_lane_sums(earlier: LaneSums, later: LaneSums) -> LaneSums:
    """One exponential is enough, since only the sum with the smaller maximum is rescaled."""
    rise = later.largest - earlier.largest
    decay = exp_of(-tl.abs(rise))
    of_earlier = tl.where(rise > 0, decay, 1.0)
    of_later = tl.where(rise > 0, 1.0, decay)
    return LaneSums(
        largest=tl.maximum(earlier.largest, later.largest),
        exp=tl.fma(of_earlier, earlier.exp, of_later * later.exp),
        weighted_exp=tl.fma(of_earlier, earlier.weighted_exp, of_later * later.weighted_exp),
        weighted_label=earlier.weighted_label + later.weighted_label,
        positive_label=earlier.positive_label + later.positive_label,
        argmax=merge_argmax(earlier.argmax, later.argmax),
    )


@triton.jit
def total_lane_sums(
    batch: KernelBatch,
    rule: KernelRule,
    rows: Rows,
    body: LaneSums,
    edges: LaneSums,  # None for a short row
    shift: tl.tensor,
    TILE: tl.constexpr,
) -> RowSums:
    largest = tl.maximum(row_max(body.largest), -FLOAT32_MAX)
    if edges is not None:
        largest = tl.maximum(largest, row_max(edges.largest))
    body = _rescaled(body, largest)
    exp = exact_row_sum(body.exp, BOUND=TILE.lane_capacity)
    at_edges = Masses(exp=0.0, label=0.0)
    if edges is not None:
        edges = _rescaled(edges, largest)
        exp += exact_row_sum(edges.exp, BOUND=1)
        at_edges = Masses(
            exp=edges.exp, label=edges.positive_label if batch.probabilities is not None else 0.0
        )

    weighted_exp = exp
    if rule.weight is not None:
        weighted_exp = exact_row_sum(body.weighted_exp)
        if edges is not None:
            weighted_exp += row_sum(edges.weighted_exp)
    weighted_label = rule.label_smoothing
    if rule.weight is not None or batch.probabilities is not None:
        weighted_label = exact_row_sum(body.weighted_label)
        if edges is not None:
            weighted_label += row_sum(edges.weighted_label)

    if batch.labels is not None:
        label = rows.label
        label_masses = _label_in_lanes(rule, rows.label, shift, TILE)
    elif batch.probabilities is not None:
        argmax = reduce_argmax(body.argmax)
        if edges is not None:
            argmax = merge_argmax(argmax, reduce_argmax(edges.argmax))
        label = argmax.column
        label_masses = body.positive_label
    else:
        label = NO_LABEL
        label_masses = 0.0
    return RowSums(
        largest=largest,
        exp=exp,
        weighted_exp=weighted_exp,
        weighted_label=weighted_label,
        label=label,
        shift=shift,
        body=Masses(exp=body.exp, label=label_masses),
        edges=at_edges,
    )


@triton.jit
def _rescaled(lanes: LaneSums, largest: tl.tensor) -> LaneSums:
    decay = exp_of(lanes.largest - largest)
    return LaneSums(
        largest=largest,
        exp=decay * lanes.exp,
        weighted_exp=decay * lanes.weighted_exp,
        weighted_label=lanes.weighted_label,
        positive_label=lanes.positive_label,
        argmax=lanes.argmax,
    )


@triton.jit
def _label_in_lanes(
    rule: KernelRule, label: tl.tensor, shift: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    """The mass of a smoothed integer label in each lane, with the edges counted in."""
    first_class = (tl.arange(0, TILE.block)[None, :] - shift) & (TILE.block - 1)
    floor = rule.label_smoothing / TILE.classes
    CHUNKS: tl.constexpr = TILE.classes // TILE.block
    mass = tl.where(first_class < TILE.classes % TILE.block, floor * (CHUNKS + 1), floor * CHUNKS)
    return mass + tl.where(first_class == label % TILE.block, 1 - rule.label_smoothing, 0.0)
