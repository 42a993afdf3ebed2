"""A data set that is cheap to read stays so under IndexedDataset and track()."""

import copy
import gc
import pickle

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Subset, default_collate

from softtarget_ext import IndexedDataset
from tests.support.filing import DATASET, SAMPLES, assert_filed, make_criterion
from tests.support.libraries import needs

LENGTHS = [3, 9, 1, 7, 5, 10, 2, 8, 4, 6]


class InBatches(list):
    lengths = LENGTHS

    def __getitem__(self, key):
        raise AssertionError("an item was read alone")

    def __getitems__(self, keys):
        return [DATASET[key] for key in keys]


@pytest.fixture
def stored():
    needs("datasets")
    from datasets import Dataset

    return Dataset.from_dict({"input_ids": [[1] * n for n in LENGTHS], "length": LENGTHS})


@pytest.fixture
def reads(stored, monkeypatch):
    """The number of items in each read of the stored tokens."""
    from datasets.formatting import PythonFormatter

    def counting(method):
        def read(formatter, table):
            if "input_ids" in table.column_names:
                sizes.append(len(table))
            return method(formatter, table)

        return read

    sizes = []
    for name in ("format_row", "format_batch"):
        monkeypatch.setattr(PythonFormatter, name, counting(getattr(PythonFormatter, name)))
    return sizes


def stock_loader(dataset, tmp_path, **options):
    needs("transformers")
    from transformers import Trainer, TrainingArguments

    class Model(nn.Linear):
        def forward(self, input_ids, index): ...

    options |= {"per_device_train_batch_size": 4, "use_cpu": True, "report_to": []}
    arguments = TrainingArguments(tmp_path, **options)
    trainer = Trainer(Model(1, 1), arguments, train_dataset=dataset, data_collator=list)
    return trainer.get_train_dataloader()


def test_transformers_groups_by_the_stored_lengths(stored, reads, tmp_path):
    options = {"train_sampling_strategy": "group_by_length", "remove_unused_columns": False}
    loader = stock_loader(IndexedDataset(stored), tmp_path, **options)
    assert reads == []
    items = [item for batch in loader for item in batch]
    assert reads == [4, 4, 2]
    assert [LENGTHS[item["index"]] for item in items] == [len(i["input_ids"]) for i in items]
    assert items[0]["length"] == max(LENGTHS)


def test_removing_unused_columns_keeps_the_numbers(stored, tmp_path):
    items = [item for batch in stock_loader(IndexedDataset(stored), tmp_path) for item in batch]
    expected = [{"input_ids": [1] * length, "index": at} for at, length in enumerate(LENGTHS)]
    assert sorted(items, key=lambda item: item["index"]) == expected


@pytest.mark.parametrize("is_set_on_wrapper", [False, True])
def test_a_transform_keeps_the_columns_that_the_model_does_not_take(
    stored, tmp_path, is_set_on_wrapper
):
    def transform(batch):
        return {
            "input_ids": [[2] * length for length in batch["length"]],
            "unused": batch["length"],
        }

    wrapped = IndexedDataset(stored if is_set_on_wrapper else stored.with_transform(transform))
    if is_set_on_wrapper:
        wrapped.set_transform(transform)
    items = [item for batch in stock_loader(wrapped, tmp_path) for item in batch]
    expected = [{"input_ids": [2] * length, "index": at} for at, length in enumerate(LENGTHS)]
    assert sorted(items, key=lambda item: item["index"]) == expected


def test_a_sampler_of_your_own_reads_the_column(stored, reads):
    tracked = make_criterion().track(DataLoader(stored, 4, collate_fn=list))
    for dataset in (IndexedDataset(stored), tracked.dataset):
        assert list(dataset["length"]) == LENGTHS
    assert reads == []


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda d: pickle.loads(pickle.dumps(d))]
)
def test_a_wrapped_arrow_table_is_a_wrapper_like_any_other(stored, clone):
    plain = stored.with_format(None)
    wrapped = clone(IndexedDataset(plain))
    assert isinstance(wrapped, IndexedDataset)
    assert [item["index"] for item in wrapped] == list(range(SAMPLES))
    assert wrapped.select([2])[0] == plain[2]
    assert wrapped.map(lambda item: item).column_names == plain.column_names
    wrapped.set_format("torch")
    assert isinstance(wrapped[2]["length"], torch.Tensor)

    dropped = IndexedDataset(plain)
    dropped.note = "on the data set"
    del dropped
    gc.collect()
    assert (plain.note, plain[2]) == ("on the data set", {"input_ids": [1], "length": 1})


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("is_tracked", [False, True])
def test_batched_reads_stay_batched(is_tracked, split):
    criterion, plain = make_criterion(), InBatches(range(SAMPLES))
    dataset = plain if is_tracked else IndexedDataset(plain)
    assert dataset.lengths is LENGTHS
    dataset = Subset(dataset, range(SAMPLES)) if split else dataset
    loader = DataLoader(dataset, 4, collate_fn=lambda items: default_collate(items))
    loader = criterion.track(loader) if is_tracked else loader
    for batch in loader:
        criterion(*batch)
    criterion.refresh(nn.Identity(), loader)
    assert_filed(criterion, 2)


def test_a_wrapper_can_be_copied_after_a_data_set_of_its_class_has_been(stored):
    class Table(type(stored)):
        pass

    plain = copy.copy(Table(stored.data))
    assert copy.deepcopy(IndexedDataset(plain))[2]["index"] == 2
