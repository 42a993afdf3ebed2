"""Rows that are ignored, not finite, extreme or out of range."""

import math

import pytest
import torch

from tests.support.backends import backends_that_raise_index_error
from tests.support.batches import CLASSES, FLOAT_TYPES, class_weights, random_rows
from tests.support.tables import table_unchanged

LONG_ROW = 16_385  # more than one chunk on a GPU


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("ignore_index", [-100, 3, 2**40])
def test_an_ignored_row_is_not_looked_at(compare, ignore_index, reduction):
    comparison = compare(ignore_index=ignore_index, reduction=reduction).filled()
    rows = random_rows([4, -1, 2**62, 4, 4, 2])
    rows.target[:] = 0
    ignored = [1, 2, 3]
    rows.target[ignored] = ignore_index
    rows.logits[1], rows.logits[2] = math.nan, math.inf
    _, gradient = comparison.step(rows)
    assert not gradient[ignored].any()


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(
    ("ignored", "options", "dtype"),
    [
        ([0, 2], {}, torch.float32),
        ([0, 2], {"weight": torch.zeros(CLASSES)}, torch.float16),
        ([0, 1, 2], {}, torch.bfloat16),
        ([0, 1, 2], {"weighs_by_confidence": True}, torch.float32),
    ],
    ids=["some", "some-zero-weights", "all", "all-confidence"],
)
def test_an_ignored_row_takes_no_upstream_gradient(compare, ignored, options, dtype, reduction):
    comparison = compare(reduction=reduction, **options).filled()
    logits, target, index = random_rows([4, 5, 2], dtype=dtype).to(comparison.device)
    target[ignored] = -100
    loss = comparison.criterion(logits.requires_grad_(), target, index)
    # The last backward pass scales the saved gradient in place.
    for value, retain_graph in [(math.inf, True), (math.nan, True), (-math.inf, False)]:
        upstream = torch.full_like(loss, value)
        (gradient,) = torch.autograd.grad(loss, logits, upstream, retain_graph=retain_graph)
        assert not gradient[ignored].any()


def test_a_batch_of_ignored_rows_has_no_mean_and_no_gradient(compare):
    comparison = compare().filled()
    rows = random_rows([4, 4, 5])
    rows.target[:] = -100
    with table_unchanged(comparison.criterion):
        loss, gradient = comparison.step(rows)
    assert loss.isnan()
    assert not gradient.any()


def with_broken_rows(rows):
    """Breaks rows 0, 2 and 4, each in its own way."""
    rows.logits[0, -1] = math.nan
    rows.logits[2, 0] = math.inf
    rows.logits[4] = -math.inf
    return rows


@pytest.mark.parametrize(
    ("classes", "dtype"),
    [*((CLASSES, dtype) for dtype in FLOAT_TYPES), (LONG_ROW, torch.float32)],
)
def test_a_broken_row_is_nan_and_spares_the_others(compare, classes, dtype):
    comparison = compare(num_classes=classes, reduction="none").filled()
    # Broken rows come first, in the middle and last among the rows of their samples.
    rows = with_broken_rows(random_rows([4, 4, 4, 4, 4], classes, dtype=dtype))
    loss, gradient = comparison.step(rows)
    assert loss.isnan().tolist() == [True, False, True, False, True]
    assert gradient[::2].isnan().all()


@pytest.mark.parametrize(
    "options",
    [{}, {"gamma": 0.0}, {"weight": class_weights(), "weighs_by_confidence": True}],
    ids=["defaults", "gamma-0", "weighted"],
)
@pytest.mark.parametrize("sample", [0, 2, 3], ids=["burn-in", "first-average", "between-updates"])
def test_a_broken_row_is_not_counted_at_any_stage(compare, sample, options):
    comparison = compare(**options).filled()
    rows = with_broken_rows(random_rows([sample] * 5)).take([0, 2, 4])
    with table_unchanged(comparison.criterion):
        loss, _ = comparison.step(rows)
    assert loss.isnan()


def test_observe_passes_over_broken_rows(compare):
    compare().filled().observe(with_broken_rows(random_rows([0, 1, 4, 4, 5])))


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_broken_probability_target_never_reaches_the_table(compare, value):
    comparison = compare(init="label", reduction="none").filled()
    rows = random_rows([0, 2, 4, 5], probabilities=True)
    rows.target[:3, 1] = value
    loss, _ = comparison.step(rows)
    assert loss.isnan().tolist() == [True, True, True, False]


def test_extreme_logits(compare):
    comparison = compare(reduction="none").filled()
    rows = random_rows([0, 1, 2, 3, 4, 5])
    lowest = torch.finfo(torch.float32).min
    rows.logits[0] = lowest  # what a padding mask leaves
    rows.logits[1] = 1e30
    rows.logits[2, ::2], rows.target[2] = lowest, 1
    rows.logits[3] *= 1e4
    rows.logits[4] += 1e4
    rows.logits[5] -= 1e4
    loss, _ = comparison.step(rows)
    assert loss.isfinite().all()


@backends_that_raise_index_error
@pytest.mark.parametrize("record", [True, False])
@pytest.mark.parametrize(
    ("field", "value"),
    [
        *(("target", value) for value in (-1, CLASSES, 2**32)),  # 2**32 is 0 as an int32
        *(("index", value) for value in (-100, 6, 2**32, -(2**63))),
    ],
)
def test_out_of_range_is_refused_before_anything_is_written(backend, compare, field, value, record):
    criterion = compare().filled().criterion
    rows = random_rows([4, 2, 5])
    getattr(rows, field)[-1] = value
    with table_unchanged(criterion), pytest.raises(IndexError, match=f"{field} {value} is out of"):
        criterion(*rows.to(backend.device), record=record)


@backends_that_raise_index_error
def test_observe_refuses_an_index_out_of_range(backend, compare):
    criterion = compare().filled().criterion
    logits, _, index = random_rows([4, 6]).to(backend.device)
    with table_unchanged(criterion), pytest.raises(IndexError, match=r"index 6 .* num_samples=6"):
        criterion.observe(logits, index)
