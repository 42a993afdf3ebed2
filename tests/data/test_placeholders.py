"""A data set may return a placeholder for an unreadable item, which its collate_fn filters out."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, default_collate

from softtarget_ext import IndexedDataset
from tests.support.filing import CLASSES, DATASET, SAMPLES, assert_filed, make_criterion

# At both ends, where refresh looks; alone in a batch of 2; and the whole of another.
UNREADABLE = {0, 4, 5, 9}
READABLE = torch.tensor([sample not in UNREADABLE for sample in range(SAMPLES)]).int()
MISSING = object()
# Each placeholder, and how a collate_fn that was written for the plain data set knows it.
PLACEHOLDERS = {
    "None": (None, lambda item: item is None),
    "False": (False, lambda item: item is False),
    "empty": ({}, lambda item: not item),
    "sentinel": (MISSING, lambda item: item is MISSING),
    "exception": (OSError("truncated"), lambda item: isinstance(item, Exception)),
    "Nones": ((None, None), lambda item: item[0] is None),
    "flagged": ((torch.zeros(CLASSES), torch.tensor(-1)), lambda item: item[1] < 0),
}


class Damaged(list):
    def __init__(self, placeholder):
        super().__init__(placeholder if n in UNREADABLE else DATASET[n] for n in range(SAMPLES))


class DamagedInBatches(Damaged):
    def __getitems__(self, keys):
        return [self[key] for key in keys]


def filtering(is_unreadable, nothing=None):
    def collate_fn(items):
        readable = [item for item in items if not is_unreadable(item)]
        return default_collate(readable) if readable else nothing

    return collate_fn


def make_loader(criterion, dataset, is_tracked, **options):
    loader = DataLoader(dataset if is_tracked else IndexedDataset(dataset), **options)
    return criterion.track(loader) if is_tracked else loader


def assert_trains_and_refreshes(dataset, is_tracked, nothing=None, **options):
    criterion = make_criterion()
    loader = make_loader(criterion, dataset, is_tracked, **options)
    for _ in range(2):
        for batch in loader:
            if batch is not None and batch is not nothing:
                criterion(*batch)
    assert_filed(criterion, 2 * READABLE)
    criterion.refresh(nn.Identity(), loader)
    assert_filed(criterion, 3 * READABLE)


either_wrapper = pytest.mark.parametrize("is_tracked", [False, True], ids=["indexed", "tracked"])


@either_wrapper
@pytest.mark.parametrize("kind", PLACEHOLDERS)
@pytest.mark.parametrize("batch_size", [2, 4])
def test_the_other_rows_keep_their_numbers(is_tracked, kind, batch_size):
    placeholder, is_unreadable = PLACEHOLDERS[kind]
    options = {"batch_size": batch_size, "collate_fn": filtering(is_unreadable)}
    assert_trains_and_refreshes(Damaged(placeholder), is_tracked, **options)


@either_wrapper
@pytest.mark.parametrize("nothing", [[], (None, None), (torch.empty(0), torch.empty(0))])
def test_a_batch_of_nothing_may_take_other_forms(is_tracked, nothing):
    options = {"batch_size": 2, "collate_fn": filtering(lambda item: item is None, nothing)}
    assert_trains_and_refreshes(Damaged(None), is_tracked, nothing, **options)


@either_wrapper
def test_shuffled_batched_reads_in_a_worker(is_tracked):
    options = {"batch_size": 3, "shuffle": True, "num_workers": 1}
    collate_fn = filtering(lambda item: item is None)
    assert_trains_and_refreshes(
        DamagedInBatches(None), is_tracked, collate_fn=collate_fn, **options
    )


@either_wrapper
def test_a_loader_of_single_items(is_tracked):
    assert_trains_and_refreshes(Damaged(None), is_tracked, batch_size=None)


def test_a_collate_fn_that_fails_on_nothing_but_placeholders():
    def collate_fn(items):
        return default_collate([item for item in items if item[1] >= 0])

    dataset = Damaged(PLACEHOLDERS["flagged"][0])
    assert_trains_and_refreshes(dataset, True, batch_size=5, collate_fn=collate_fn)


def test_a_placeholder_may_become_an_ignored_row():
    def collate_fn(items):
        return default_collate(
            [item or (torch.zeros(CLASSES), torch.tensor(-100)) for item in items]
        )

    criterion = make_criterion()
    for batch in make_loader(criterion, Damaged(None), True, batch_size=4, collate_fn=collate_fn):
        criterion(*batch)
    assert_filed(criterion, READABLE)


def test_a_batch_of_objects_and_none_is_not_taken_for_an_empty_one():
    def collate_fn(items):
        return SimpleNamespace(logits=default_collate(items)[0]), None

    criterion = make_criterion()
    loader = make_loader(criterion, DATASET, True, batch_size=4, collate_fn=collate_fn)
    criterion.refresh(nn.Identity(), loader, forward=lambda _, batch: batch[0].logits)
    assert_filed(criterion, 1)
