"""A collate_fn or sampler may be the user's own, and rows under the wrong sample are reported."""

import contextlib
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Subset, default_collate

from softtarget_ext import IndexedDataset, SoftTargetLoss, SoftTargetWarning
from tests.support.filing import (
    CLASSES,
    DATASET,
    LABELS,
    LOGITS,
    SAMPLES,
    assert_filed,
    make_criterion,
    make_loader,
)
from tests.support.world import assert_same_on_all_ranks, on_every_rank

LABEL_CHECK = r"sample \d+ had label \d and now has label \d"
either_table = pytest.mark.parametrize("draws", [None, 4])


def stacked(items):
    return torch.stack([x for x, _ in items]), torch.tensor([int(y) for _, y in items])


def smoothed(items):
    logits, labels = default_collate(items)
    return logits, 0.9 * F.one_hot(labels, CLASSES) + 0.1 / CLASSES


def sorted_in_place(items):
    items.sort(key=lambda item: item[0][0])
    return default_collate(items)


def mixed(items):
    logits, labels, *index = default_collate(items)
    share, target = torch.rand(()), F.one_hot(labels, CLASSES).float()
    return logits.lerp(logits.flip(0), share), target.lerp(target.flip(0), share), *index


def with_second_labels(items):
    logits, labels = default_collate(items)
    return logits.lerp(logits.roll(1, 0), 0.3), labels, labels.roll(1, 0)


def train(criterion, loader, epochs=4):
    for _ in range(epochs):
        for batch in loader:
            criterion(*batch)


@contextlib.contextmanager
def warns(pattern):
    """As ``pytest.warns``, with other warnings allowed."""
    with warnings.catch_warnings(record=True) as given:
        warnings.simplefilter("always")
        yield
    (warning,) = (w for w in given if pattern in str(w.message))
    assert warning.category is SoftTargetWarning


@pytest.mark.parametrize("collate_fn", [stacked, smoothed])
def test_a_collate_fn_that_keeps_its_rows(collate_fn):
    criterion = make_criterion()
    loader = criterion.track(make_loader(collate_fn=collate_fn))
    train(criterion, loader)
    criterion.refresh(nn.Identity(), loader)
    assert_filed(criterion, 5)


def test_a_flag_that_a_collate_fn_adds_is_not_taken_for_reordered_labels():
    criterion = make_criterion()
    loader = DataLoader(
        DATASET, 2, collate_fn=lambda items: (*stacked(items), torch.tensor([1, 0]))
    )
    for logits, labels, _ in criterion.track(loader):
        criterion(logits, labels)
    assert_filed(criterion, 1)


def test_a_data_set_that_collates_its_own_batches():
    class Batched(list):
        def __getitems__(self, keys):
            return {"x": LOGITS[keys], "y": LABELS[keys]}

    criterion = make_criterion()
    for batch in criterion.track(make_loader(Batched(range(SAMPLES)), collate_fn=lambda b: b)):
        criterion(batch["x"], batch["y"])
    assert_filed(criterion, 1)


@pytest.mark.parametrize("change", [lambda items: items[1:], lambda items: items * 2])
def test_a_changed_row_count_is_refused(change):
    criterion = make_criterion()
    loader = criterion.track(make_loader(collate_fn=lambda items: stacked(change(items))))
    for call in (criterion, lambda _, labels: criterion.targets(labels)):
        batches = iter(loader)
        with pytest.raises(ValueError, match=r"samples of shape \[4\].*one row for each item"):
            call(*next(batches))
    with pytest.raises(ValueError, match="one entry for each row"):
        criterion.refresh(nn.Identity(), loader)
    assert_filed(criterion, 0)


@either_table
def test_the_label_check_catches_data_sets_joined_after_wrapping(draws):
    first, second = (IndexedDataset(Subset(DATASET, part)) for part in (range(5), range(5, 10)))
    with pytest.warns(SoftTargetWarning, match=LABEL_CHECK):
        train(make_criterion(draws=draws), make_loader(first + second), epochs=1)


@either_table
def test_the_label_check_catches_mixup_in_a_collate_fn(draws):
    with pytest.warns(SoftTargetWarning, match=LABEL_CHECK):
        train(make_criterion(draws=draws), make_loader(IndexedDataset(DATASET), collate_fn=mixed))


@either_table
@pytest.mark.parametrize("collate_fn", [sorted_in_place, mixed])
def test_the_label_check_catches_a_tracked_collate_fn(draws, collate_fn):
    criterion = make_criterion(draws=draws)
    with warns("had label"):
        train(criterion, criterion.track(make_loader(collate_fn=collate_fn)))


@pytest.mark.parametrize("collate_fn", [sorted_in_place, mixed, with_second_labels])
@pytest.mark.parametrize("use", ["unchecked", "record=False", "targets", "refresh"])
def test_changed_rows_are_reported_once_where_the_label_check_is_blind(collate_fn, use):
    criterion = make_criterion(check_labels=use != "unchecked")
    criterion.observe(LOGITS, torch.arange(SAMPLES))
    loader = criterion.track(make_loader(collate_fn=collate_fn))
    with warns("seems to reorder or mix rows"):
        for _ in range(2):
            if use == "refresh":
                criterion.refresh(nn.Identity(), loader)
                continue
            for logits, labels, *_ in loader:
                if use == "targets":
                    criterion.targets(labels)
                else:
                    criterion(logits, labels, record=use == "unchecked")


def test_refresh_reports_mixup_in_an_indexed_loader():
    with pytest.warns(SoftTargetWarning, match=r"(?s)mix rows.*criterion\.targets"):
        make_criterion().refresh(
            nn.Identity(), make_loader(IndexedDataset(DATASET), collate_fn=mixed)
        )


@pytest.mark.parametrize("world", [2], indirect=True)
@on_every_rank
def test_repeated_augmentation_over_ranks(rank, size):
    order = [sample for sample in range(SAMPLES) for _ in range(3)]
    criterion = make_criterion()
    loader = criterion.track(DataLoader(DATASET, 4, sampler=order[rank::size]))
    with warnings.catch_warnings():
        warnings.simplefilter("error", SoftTargetWarning)
        train(criterion, loader, epochs=1)
        criterion.refresh(nn.Identity(), loader)
    assert_filed(criterion, 6)
    assert_same_on_all_ranks(criterion)


@pytest.mark.parametrize("world", [2], indirect=True)
@on_every_rank
def test_a_shard_on_each_rank_is_reported(rank, size):
    shard = Subset(DATASET, range(rank, SAMPLES, size))
    checked, unchecked, refreshed = (
        SoftTargetLoss(len(shard), CLASSES, check_labels=check) for check in (True, False, True)
    )
    with warns("had label"):
        train(checked, checked.track(make_loader(shard)), epochs=1)
    with warns("If ranks hold different shards"):
        train(unchecked, unchecked.track(make_loader(shard)), epochs=1)
    with warns("If ranks hold different shards"):
        refreshed.refresh(nn.Identity(), refreshed.track(make_loader(shard)))
