"""Each rank adds the metrics of its own rows, whatever the kind of table."""

import copy

import pytest
import torch

from tests.ranks.steps import each_kind, refused, trained_pair
from tests.support.problem import CLASSES, SAMPLES, draw
from tests.support.tables import assert_identical
from tests.support.world import on_every_rank

pytestmark = pytest.mark.parametrize("call", ["forward", "linear"])


def totals_of(criterion, call, logits, target, index, totals=None, **keywords):
    totals = torch.zeros(5) if totals is None else totals
    if call == "forward":
        criterion(logits, target, index, totals=totals, **keywords)
    else:
        criterion.linear(logits, torch.eye(CLASSES), target, index, totals=totals, **keywords)
    return totals


@each_kind
@pytest.mark.parametrize("record", [True, False], ids=["record", "read"])
@on_every_rank
def test_totals_are_those_of_the_ranks_own_rows(rank, size, kind, call, record):
    shared, alone = trained_pair(rank, size, **kind)
    batches = [draw(8 + r, 100 + r) for r in range(size)]
    # A dense table takes the ranks' rows in order, and a sampled one all as it was.
    criteria = [alone if alone.draws is None else copy.deepcopy(alone) for _ in batches]
    expected = [
        totals_of(c, call, *b, record=record) for c, b in zip(criteria, batches, strict=True)
    ]
    totals = totals_of(shared, call, *batches[rank], record=record)
    assert_identical(totals, expected[rank])
    assert totals[0] == 8 + rank
    assert totals[4] > 0


@each_kind
@on_every_rank
def test_one_ranks_mistake_raises_on_all_and_adds_nothing(rank, size, kind, call):
    shared, _ = trained_pair(rank, size, **kind)
    (logits, target, index), totals = draw(8, rank), torch.zeros(4 if rank == 1 else 5)
    with refused(shared, ValueError, r"totals must have shape \[5\]"):
        totals_of(shared, call, logits, target, index, totals)
    assert not totals.any()
    totals = torch.zeros(5)
    with refused(shared, IndexError, "out of range"):
        totals_of(shared, call, logits, target, index + SAMPLES * (rank == 1), totals)
    assert not totals.any()
