"""Random streams of calls on a few samples, with repeated, ignored and broken rows."""

import math

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support.batches import class_weights, random_rows

SAMPLES = 3
# Options that select another Triton kernel are fixed for a test; the others are drawn.
FIXED_OPTIONS = {
    "defaults": {},
    "all": {
        "weight": class_weights(),
        "label_smoothing": 0.2,
        "init": "label",
        "lagged": True,
        "weighs_by_confidence": True,
        "reduction": "none",
    },
}

rates = st.sampled_from([0.5, 0.0, 0.125, 0.875, 1.0])
schedules = st.fixed_dictionaries(
    {"beta": rates, "gamma": rates, "burn_in": st.integers(0, 2), "update_every": st.integers(1, 3)}
)
kinds_of_row = st.sampled_from(["plain"] * 4 + ["ignored", "ignored", "nan", "inf", "all-masked"])
batches = st.lists(st.tuples(st.integers(0, SAMPLES - 1), kinds_of_row), min_size=1, max_size=6)
actions = st.sampled_from(["record", "record", "record", "read", "observe"])


def rows_for(batch):
    rows = random_rows([sample for sample, _ in batch])
    for row, (_, kind) in enumerate(batch):
        if kind == "ignored":
            rows.target[row] = -100
        elif kind == "all-masked":
            rows.logits[row] = -math.inf
        elif kind != "plain":
            rows.logits[row, row] = float(kind)
    return rows


@pytest.mark.parametrize("options", FIXED_OPTIONS.values(), ids=FIXED_OPTIONS)
@settings(
    max_examples=15,
    derandomize=True,
    deadline=None,
    # The fixture only chooses a back end, so examples can share it.
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
@given(schedule=schedules, calls=st.lists(st.tuples(actions, batches), min_size=2, max_size=5))
def test_streams_follow_the_rule(compare, options, schedule, calls):
    torch.manual_seed(0)
    comparison = compare(SAMPLES, **options, **schedule)
    for action, batch in calls:
        if action == "observe":
            comparison.observe(rows_for(batch))
        else:
            comparison.step(rows_for(batch), record=action == "record")
