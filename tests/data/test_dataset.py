"""IndexedDataset gives every kind of item its sample number."""

from collections import OrderedDict, UserDict
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, ChainDataset, DataLoader, Subset

from softtarget_ext import IndexedDataset
from tests.support.filing import DATASET, LOGITS, SAMPLES, assert_filed, make_criterion, make_loader


class Pair(NamedTuple):
    image: float
    label: int


class Numbered(NamedTuple):
    image: float
    index: int


class FetchedInBatches(list):
    def __getitems__(self, keys):
        return [("batched", self[key]) for key in keys]


@pytest.mark.parametrize(
    ("item", "expected"),
    [
        ((0.5, 7), (0.5, 7, 1)),
        ([0.5, 7], [0.5, 7, 1]),
        ({"x": 0.5}, {"x": 0.5, "index": 1}),
        (OrderedDict(x=0.5), OrderedDict(x=0.5, index=1)),
        (UserDict(x=0.5), UserDict(x=0.5, index=1)),
        (MappingProxyType({"x": 0.5}), {"x": 0.5, "index": 1}),
        (0.5, (0.5, 1)),
        ("text", ("text", 1)),
    ],
)
def test_item_gains_its_number_and_the_stored_item_is_unchanged(item, expected):
    before = repr(item)
    indexed = IndexedDataset([None, item])[1]
    assert indexed == expected
    assert type(indexed) is type(expected)
    assert repr(item) == before


def test_named_tuple_keeps_its_names_through_a_worker():
    loader = DataLoader(IndexedDataset([Pair(0.5, 7), Pair(1.5, 8)]), batch_size=2, num_workers=1)
    (batch,) = loader
    assert batch._fields == ("image", "label", "index")
    assert batch.label.tolist() == [7, 8]
    assert batch.index.tolist() == [0, 1]


@pytest.mark.parametrize("item", [{"index": 5}, Numbered(0.5, 5)])
def test_an_existing_index_is_never_overwritten(item):
    with pytest.raises(ValueError, match=r"already have an 'index'.*rename it"):
        IndexedDataset([item])[0]


@pytest.mark.parametrize("key", [9, -1, np.int32(9), np.uint8(9), torch.tensor(9)])
def test_any_integer_key_gives_a_plain_position(key):
    index = IndexedDataset(DATASET)[key][-1]
    assert type(index) is int
    assert index == 9


def test_a_slice_gives_its_positions():
    assert IndexedDataset(DATASET)[-4::2][-1].tolist() == [6, 8]


def test_plain_iteration_ends_with_the_data_set():
    assert list(IndexedDataset("ab")) == [("a", 0), ("b", 1)]


@pytest.mark.parametrize("key", ["cat.png", 1.0, [True, False]])
def test_a_key_that_is_no_position_is_refused(key):
    with pytest.raises(TypeError, match="keys must be integers"):
        IndexedDataset({"cat.png": 0, 1.0: 1})[key]


@pytest.mark.parametrize("stream", [ChainDataset([]), iter([1])])
def test_a_stream_is_refused(stream):
    with pytest.raises(TypeError, match=r"map-style.*own sample numbers"):
        IndexedDataset(stream)


def test_batched_fetching_is_kept():
    loader = DataLoader(
        IndexedDataset(FetchedInBatches("abc")), batch_sampler=[[2, 0]], collate_fn=list
    )
    assert list(loader) == [[("batched", "c", 2), ("batched", "a", 0)]]


@pytest.mark.parametrize("fetched", [["only one"], {"x": [0, 1], "y": [0, 1]}])
def test_batched_fetching_that_filters_or_collates_is_refused(fetched):
    dataset = FetchedInBatches("ab")
    dataset.__getitems__ = lambda keys: fetched
    with pytest.raises(TypeError, match="one item for each of its 2 keys"):
        next(iter(DataLoader(IndexedDataset(dataset), batch_size=2)))


@pytest.mark.parametrize(
    "options",
    [{}, {"batch_size": None, "shuffle": None, "sampler": BatchSampler(range(SAMPLES), 4, False)}],
    ids=["collated", "a list of keys at a time"],
)
def test_training_files_each_row_under_its_sample(options):
    criterion = make_criterion()
    for logits, labels, index in make_loader(IndexedDataset(DATASET), **options):
        criterion(logits, labels, index)
    assert_filed(criterion, 1)


def test_wrapping_after_a_split_counts_from_zero():
    logits, _, index = next(iter(DataLoader(IndexedDataset(Subset(DATASET, [7, 2])), 2)))
    assert torch.equal(logits, LOGITS[[7, 2]])
    assert index.tolist() == [0, 1]


def test_a_split_after_wrapping_keeps_the_numbers_of_the_whole():
    (batch,) = DataLoader(Subset(IndexedDataset(DATASET), [7, 2]), 2)
    criterion = make_criterion()
    criterion(*batch)
    assert_filed(criterion, [0, 0, 1, 0, 0, 0, 0, 1, 0, 0])

    sized_for_the_split = make_criterion(num_samples=2)
    with pytest.raises(IndexError, match="7") as error:
        sized_for_the_split(*batch)
    assert "split" in str(error.value)
    assert not sized_for_the_split.visits.any()
