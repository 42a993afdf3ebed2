"""What code does with a data set or a loader, it can do through IndexedDataset and track()."""

import abc
import copy
import dataclasses
import gc
import multiprocessing
import pickle
from collections import defaultdict
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
from torch.utils.data import DataLoader, Dataset, Subset, get_worker_info

from softtarget_ext import IndexedDataset
from tests.support.filing import DATASET, assert_filed, make_criterion
from tests.support.libraries import needs


class Numbers(Dataset):
    classes = ("small", "large")

    def __init__(self):
        self.transform, self.epoch = int, 0

    def __len__(self):
        return 3

    def __getitem__(self, key):
        return (self.transform(key + 10 * self.epoch),)

    def set_epoch(self, epoch):
        self.epoch = epoch

    @property
    def size(self):
        return 3


class Plain:
    """Not a torch Dataset."""

    __init__, __len__, __getitem__ = Numbers.__init__, Numbers.__len__, Numbers.__getitem__
    set_epoch = Numbers.set_epoch


@dataclasses.dataclass(frozen=True)
class Special(Dataset):
    """Has special methods that would bypass the wrapper, or close the data set with it."""

    events: list

    def __len__(self):
        return 2

    def __getitem__(self, key):
        return ((10, 11)[key],)

    def __iter__(self):
        return iter([(10,), (11,)])

    __reversed__ = __iter__

    def __contains__(self, item):
        return item in list(self)

    def __bool__(self):
        return False

    def __add__(self, other):
        return self

    def __del__(self):
        self.events.append("closed")

    def __getstate__(self):
        return [*self.events, "pickled"]

    def __setstate__(self, state):
        vars(self)["events"] = state

    def __deepcopy__(self, memo):
        return Special([])

    @property
    def dataset(self):
        return "its own"

    def first(self):
        return self[0]


class Transformed(IndexedDataset):
    """Has an attribute of the same name as its data set's."""

    def __init__(self, dataset, transform):
        super().__init__(dataset)
        self.transform = transform

    def __getitem__(self, key):
        value, index = super().__getitem__(key)
        return self.transform(value), index


class NamedLoader(DataLoader):
    def __init__(self, name, **options):
        super().__init__(DATASET, 4, **options)
        self.name = name

    def describe(self):
        return f"{self.name}: {len(self)}"


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    value: float
    count: int


def negate(value):
    return -value


def set_up_numbers(worker):
    dataset = get_worker_info().dataset
    if isinstance(dataset, Subset):
        while not isinstance(dataset, Numbers):
            dataset = dataset.dataset
    if isinstance(dataset, Numbers | Plain):
        dataset.set_epoch(1)
        dataset.transform = negate


def round_trip(value):
    return pickle.loads(pickle.dumps(value))


def test_attributes_are_read_written_and_deleted_on_the_data_set():
    plain = Numbers()
    wrapped = IndexedDataset(plain)
    assert wrapped.classes is plain.classes
    assert {"classes", "set_epoch", "dataset"} <= set(dir(wrapped))
    wrapped.transform, wrapped.added = negate, 5
    wrapped.set_epoch(2)
    assert (wrapped[1], plain.added) == ((-21, 1), 5)
    del wrapped.added
    assert not hasattr(plain, "added")
    assert not hasattr(wrapped, "added")


def test_dataset_is_the_wrappers_own_attribute():
    split = Subset(Numbers(), [2])
    wrapped = IndexedDataset(split)
    assert wrapped.dataset is split
    wrapped.dataset = "ab"
    assert (wrapped[1], len(split.dataset)) == (("b", 1), 3)


@pytest.mark.parametrize(
    ("plain", "action"),
    [
        (Numbers(), lambda wrapped: wrapped.missing),
        (Numbers(), lambda wrapped: setattr(wrapped, "size", 4)),
        (Numbers(), lambda wrapped: delattr(wrapped, "missing")),
        ([1], lambda wrapped: setattr(wrapped, "transform", negate)),
    ],
)
def test_what_the_data_set_refuses_names_the_wrapper(plain, action):
    with pytest.raises(AttributeError, match=f"IndexedDataset cannot .* {type(plain).__name__}"):
        action(IndexedDataset(plain))


@pytest.mark.parametrize("clone", [lambda value: value, copy.copy, copy.deepcopy, round_trip])
def test_isinstance_sees_both_unless_the_class_would_be_taken_apart(clone):
    for wrapped in (IndexedDataset(Numbers()), Transformed(IndexedDataset(Numbers()), negate)):
        assert isinstance(clone(wrapped), Numbers)
        assert isinstance(clone(wrapped), IndexedDataset)
    assert isinstance(clone(wrapped), Transformed)
    for plain in (Subset(Numbers(), [0]), Plain(), [1]):
        assert not isinstance(clone(IndexedDataset(plain)), type(plain))


def test_the_class_follows_the_data_set():
    class Built(IndexedDataset):
        def __init__(self):
            super().__init__(Numbers())

    wrapped = Built()
    assert isinstance(wrapped, Numbers)
    wrapped.dataset = Special([])
    assert (isinstance(wrapped, Numbers), isinstance(wrapped, Special)) == (False, True)
    assert not isinstance(type(IndexedDataset(Numbers()))([1]), Numbers)


def test_the_wrapper_inherits_no_behaviour_from_the_data_sets_class():
    plain = Special([])
    wrapped, items = IndexedDataset(plain), [(10, 0), (11, 1)]
    assert isinstance(wrapped, Special)
    assert (list(wrapped), list(reversed(wrapped))) == (items, items[::-1])
    assert (items[0] in wrapped, bool(wrapped), len(wrapped + wrapped)) == (True, True, 4)
    assert (wrapped.dataset is plain, wrapped.first()) == (True, (10,))
    assert len({wrapped, IndexedDataset(plain)}) == 2
    assert not dataclasses.is_dataclass(wrapped)
    assert list(copy.deepcopy(wrapped)) == list(round_trip(wrapped)) == items
    assert round_trip(wrapped).events == ["pickled"]
    del wrapped
    gc.collect()
    assert plain.events == []


def test_wrapping_registers_no_new_kind_of_data_set():
    registered = []

    class Registering(abc.ABCMeta):
        def __init__(cls, *args, **options):
            registered.append(cls)

    class Base(Numbers, metaclass=Registering):
        def __init_subclass__(cls, *, name):
            registered.append(name)

    class Named(Base, name="named"): ...

    wrapped = IndexedDataset(Named())
    assert (isinstance(wrapped, Base), isinstance(1, Base)) == (True, False)
    assert registered == [Base, "named", Named]


def test_a_class_with_a_layout_of_its_own_gets_the_plain_wrapper():
    class Slotted(Numbers):
        __slots__ = ("epoch",)

    class Listed(list, Dataset): ...

    for plain in (Slotted(), Listed([(0,)])):
        wrapped = IndexedDataset(plain)
        assert (type(wrapped), wrapped[0]) == (IndexedDataset, (0, 0))


def test_a_forked_process_that_is_no_worker_cannot_take_a_wrapped_subset_apart():
    wrapped, context = IndexedDataset(Subset(Numbers(), [0])), multiprocessing.get_context("fork")
    answers = context.SimpleQueue()
    process = context.Process(target=lambda: answers.put(isinstance(wrapped, Subset)))
    process.start()
    process.join()
    assert answers.get() is False


@pytest.mark.parametrize(
    "plain", [Numbers(), Subset(Numbers(), range(3)), Plain()], ids=["whole", "split", "object"]
)
@pytest.mark.parametrize("is_tracked", [False, True])
def test_a_worker_init_fn_that_tests_isinstance(plain, is_tracked):
    dataset = plain if is_tracked else IndexedDataset(plain)
    loader = DataLoader(dataset, 3, num_workers=1, worker_init_fn=set_up_numbers)
    loader = make_criterion().track(loader) if is_tracked else loader
    assert next(iter(loader))[0].tolist() == [-10, -11, -12]


def test_both_wrappers_in_a_spawned_worker():
    options = {"worker_init_fn": set_up_numbers, "multiprocessing_context": "spawn"}
    plain = DataLoader(IndexedDataset(Subset(Numbers(), range(3))), 3, num_workers=1, **options)
    values, index = next(iter(make_criterion().track(plain)))
    assert (values.tolist(), index.tolist()) == ([-10, -11, -12], [0, 1, 2])


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, round_trip])
def test_a_copy_is_wrapped_and_has_attributes_of_its_own(clone):
    wrapped = IndexedDataset(Numbers())
    copied = clone(wrapped)
    copied.transform = negate
    assert type(copied) is type(wrapped)
    assert (copied[1], wrapped[1]) == ((-1, 1), (1, 1))


def test_a_data_sets_own_copy_hook_does_not_unwrap_it():
    assert copy.deepcopy(IndexedDataset(torch.arange(3)))[2] == (2, 2)


@pytest.mark.parametrize("clone", [lambda value: value, copy.copy, round_trip])
def test_a_subclass_keeps_its_attributes_and_its_getitem(clone):
    wrapped = clone(Transformed(Numbers(), negate))
    assert wrapped.dataset.transform is int
    wrapped.epoch, wrapped.cache = 1, {}
    assert not hasattr(wrapped.dataset, "cache")
    assert next(iter(DataLoader(wrapped, 3)))[0].tolist() == [-10, -11, -12]
    wrapped.transform = str
    assert (wrapped[0], wrapped.dataset[0]) == (("10", 0), (10,))


def test_a_subclass_that_extends_getitems_is_applied_once():
    class Batched(Transformed):
        def __getitems__(self, keys):
            return [(self.transform(value), index) for value, index in super().__getitems__(keys)]

    assert Batched(Numbers(), negate).__getitems__([1, 2]) == [(-1, 1), (-2, 2)]


@pytest.mark.parametrize("kind", [Record, SimpleNamespace])
def test_an_object_is_a_pair_that_has_its_attributes(kind):
    item = kind(value=0.5, count=7)
    pair = round_trip(IndexedDataset([None, item])[1])
    assert pair == (item, 1)
    assert (pair.value, pair.count, pair.index) == (0.5, 7, 1)
    with pytest.raises(AttributeError, match=r"IndexedDataset's pair.*'missing'"):
        _ = pair.missing


def test_a_named_tuples_method_names_the_wrapper():
    class Point(NamedTuple):
        x: float

        def doubled(self):
            return 2 * self.x

    with pytest.raises(AttributeError, match=r"IndexedDataset keeps only the fields.*'doubled'"):
        IndexedDataset([Point(1.0)])[0].doubled()


def test_a_defaultdict_keeps_its_default():
    assert IndexedDataset([defaultdict(list)])[0]["missing"] == []


def test_a_batch_encoding_stays_one():
    needs("transformers")
    from transformers.tokenization_utils_base import BatchEncoding

    items = [BatchEncoding({"input_ids": torch.tensor([token])}) for token in (7, 8)]
    (batch,) = DataLoader(IndexedDataset(items), 2)
    assert isinstance(batch, BatchEncoding)
    assert (batch.input_ids.tolist(), batch["index"].tolist()) == ([[7], [8]], [0, 1])
    assert "index" not in items[0]


def test_timm_sets_its_transform_through_the_wrapper():
    from PIL import Image
    from timm.data import create_loader

    class Images(Numbers):
        def __getitem__(self, key):
            return self.transform(Image.new("RGB", (12, 12))), 0

    options = {"use_prefetcher": False, "num_workers": 0}
    ((images, _, index),) = create_loader(IndexedDataset(Images()), (3, 8, 8), 3, **options)
    assert (images.shape, index.tolist()) == ((3, 3, 8, 8), [0, 1, 2])


@pytest.mark.parametrize("clone", [lambda value: value, copy.deepcopy, round_trip])
def test_a_loaders_subclass_keeps_its_methods_and_attributes(clone):
    criterion = make_criterion()
    criterion, loader = clone((criterion, criterion.track(NamedLoader("train"))))
    assert isinstance(loader, NamedLoader)
    assert loader.describe() == "train: 3"
    for batch in loader:
        criterion(*batch)
    assert_filed(criterion, 1)


def test_a_loader_with_persistent_workers_can_be_copied():
    criterion = make_criterion().eval()
    loader = criterion.track(NamedLoader("train", num_workers=1, persistent_workers=True))
    assert len(list(loader)) == len(list(round_trip(loader))) == 3


def test_an_option_assigned_after_track_takes_effect():
    loader = make_criterion().track(DataLoader(Numbers(), 3))
    loader.collate_fn = list
    loader.dataset.set_epoch(1)
    assert next(iter(loader)) == [(10,), (11,), (12,)]


def test_rebuilding_a_tracked_loader_names_track():
    loader = make_criterion().track(NamedLoader("train"))
    with pytest.raises(TypeError, match=r"criterion\.track\(\) cannot be rebuilt"):
        type(loader)("validation")
