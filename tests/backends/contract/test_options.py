"""Every option and every kind of call, against the float64 rule."""

import pytest
import torch

from tests.support.batches import FLOAT_TYPES, class_weights, random_rows
from tests.support.rule import MOST_VISITS
from tests.support.tables import table_unchanged

EVERY_OPTION = {
    "beta": 0.4,
    "gamma": 0.8,
    "burn_in": 1,
    "update_every": 3,
    "weight": class_weights(),
    "label_smoothing": 0.2,
    "init": "label",
    "lagged": True,
}
OPTIONS = {
    "defaults": {},
    **{name: {name: value} for name, value in EVERY_OPTION.items()},
    "beta-0": {"beta": 0.0},
    "beta-1": {"beta": 1.0},
    "gamma-1": {"gamma": 1.0},
    "no-burn-in": {"burn_in": 0, "update_every": 1},
    "full-smoothing": {"label_smoothing": 1.0},
    "confidence": {"weighs_by_confidence": True},
}

either_target = pytest.mark.parametrize("probabilities", [False, True], ids=["labels", "soft"])


@either_target
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_each_option_at_every_stage_of_the_schedule(compare, options, probabilities):
    comparison = compare(**options).filled()
    comparison.step(random_rows(torch.randperm(6), probabilities=probabilities))


@either_target
@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_all_options_together(compare, reduction, dtype, probabilities):
    options = EVERY_OPTION | {"weighs_by_confidence": True, "reduction": reduction}
    comparison = compare(**options).filled()
    rows = random_rows([3, 0, 5, 1, 3, 4], dtype=dtype, probabilities=probabilities)
    comparison.step(rows, upstream=torch.randn(6 if reduction == "none" else ()))


def test_epochs_from_an_empty_table(compare):
    comparison = compare(num_samples=3)
    for _ in range(6):
        comparison.step(random_rows(torch.randperm(3)))


def test_rates_can_change_between_steps(compare):
    comparison = compare(update_every=1).filled()
    for beta, gamma in [(0.1, 0.9), (0.95, 0.2)]:
        comparison.criterion.beta = comparison.rule.beta = beta
        comparison.criterion.gamma = comparison.rule.gamma = gamma
        comparison.step(random_rows([3, 4, 5]))


@either_target
@pytest.mark.parametrize(
    "options", [{}, EVERY_OPTION | {"weighs_by_confidence": True}], ids=["defaults", "all"]
)
def test_a_call_that_does_not_record_uses_the_table_as_it_is(compare, options, probabilities):
    comparison = compare(**options).filled()
    with table_unchanged(comparison.criterion):
        rows = random_rows([4, 0, 1, 2, 3, 4, 5], probabilities=probabilities)
        comparison.step(rows, record=False)


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_observe_ignores_the_schedule(compare, dtype):
    comparison = compare().filled()
    comparison.observe(random_rows([0, 1, 2, 3, 4, 5, 0, 3], dtype=dtype))


def test_observe_starts_at_the_prediction_whatever_the_options(compare):
    comparison = compare(ignore_index=0, **EVERY_OPTION).filled()
    comparison.observe(random_rows(range(6)))


def test_offline_only_observe_moves_the_table(compare):
    comparison = compare(num_samples=3, online=False)
    for _ in range(2):
        with table_unchanged(comparison.criterion):
            comparison.step(random_rows(range(3)))
        comparison.observe(random_rows([2, 0]))


def test_visits_stop_at_the_largest_int32(compare):
    comparison = compare(update_every=1).filled()
    comparison.criterion.visits[4:] = MOST_VISITS - 1
    comparison.adopt_table()
    comparison.step(random_rows([4, 4, 4]))
    comparison.observe(random_rows([5, 5, 5]))
    assert comparison.criterion.visits[4:].tolist() == [MOST_VISITS] * 2
