"""Processes share a table's memory after ``share_memory()``, and at no other time."""

import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.ranks.steps import at_sizes, each_kind, kinds, pair, train
from tests.support.problem import draw, new_criterion, table_of
from tests.support.tables import assert_identical
from tests.support.world import on_every_rank

# A test's arguments reach the ranks as those of torch.multiprocessing.spawn do.


@on_every_rank
def train_what_was_sent(rank, size, criterion, options):
    train(criterion, pair(**options)[1], rank, size)


@each_kind
@pytest.mark.parametrize("is_shared", [False, True], ids=["plain", "share_memory"])
def test_ranks_started_with_one_criterion_count_each_visit_once(world, kind, is_shared):
    criterion = new_criterion(**kind)
    if is_shared:
        criterion.share_memory()
    train_what_was_sent(world, criterion=criterion, options=kind)
    assert not criterion._table.tensors.visits.any()


@on_every_rank
def visit_own_samples(rank, size, model):
    for turn in range(size):
        if turn == rank:
            index = torch.arange(rank + 1)
            model["criterion"](draw(rank + 1, 0)[0], index, index)
        dist.barrier()
    model["criterion"].gamma = 0.9


@at_sizes(2)
@kinds("dense", "sampled")
@pytest.mark.parametrize(("is_shared", "visits"), [(False, [0, 0]), (True, [2, 1])])
def test_only_share_memory_shares_the_table(world, kind, is_shared, visits):
    model = nn.ModuleDict({"criterion": new_criterion(**kind, sync=False)})
    visit_own_samples(world, model=model.share_memory() if is_shared else model)
    assert model["criterion"].visits[:2].tolist() == visits
    assert model["criterion"]._rates.tensor[1] == model["criterion"].gamma == 0.5


def test_share_memory_moves_every_tensor_and_other_conversions_none():
    criterion = new_criterion(burn_in=0)
    criterion(*draw(9, 0))
    before = table_of(criterion)
    assert not criterion.float().cpu().to("cpu").ema.is_shared()
    assert all(tensor.is_shared() for tensor in criterion.share_memory()._table.tensors)
    assert_identical(table_of(criterion), before)


def test_a_saved_criterion_forgets_that_it_was_shared():
    loaded = pickle.loads(pickle.dumps(new_criterion().share_memory()))
    received = pickle.loads(ForkingPickler.dumps(loaded))
    received(*draw(4, 0))
    assert received.visits.sum() == 4
    assert torch.count_nonzero(loaded.visits) == 0
