"""A collator may drop placeholders. One that moves rows in any other way is refused."""

import pytest
import torch

from softtarget_ext import IndexedDataset, SoftTargetLoss

from .tiny import (
    LENGTHS,
    TAGS,
    assert_holds,
    hf,
    new_arguments,
    new_data,
    new_trainer,
    predictions,
    sweeps,
    trained,
)

pytestmark = pytest.mark.filterwarnings("error::softtarget_ext.SoftTargetWarning")
STANDING_STILL = {"beta": 0, "burn_in": 0}


def dropping(name, placeholder):
    collator = new_data(name)["data_collator"]
    return lambda items: collator([item for item in items if item != placeholder])


@pytest.mark.parametrize("placeholder", [None, {"input_ids": None}, *sweeps({}, "unreadable")])
@pytest.mark.parametrize("name", ["llama", "bert-classes", *sweeps("t5")])
def test_placeholders_train_as_in_the_stock_trainer(tmp_path, name, placeholder):
    items = new_data(name)["train_dataset"]
    data = {
        "train_dataset": [placeholder, *items[:5], placeholder, *items[5:]],
        "data_collator": dropping(name, placeholder),
    }
    arguments = new_arguments(tmp_path, per_device_train_batch_size=5)
    stock = trained(new_trainer(arguments, name, hf.Trainer, **data))
    ours = trained(new_trainer(arguments, name, softtarget={"gamma": 0}, **data))
    torch.testing.assert_close(ours.model.state_dict(), stock.model.state_dict())

    arguments.learning_rate, arguments.per_device_eval_batch_size = 0, 1
    for fill, visits in [(trained, 2), (lambda trainer: trainer.refresh(), 1)]:
        trainer = new_trainer(arguments, name, softtarget=STANDING_STILL, **data)
        fill(trainer)
        expected = predictions(trainer.model, items)
        if name == "bert-classes":  # a placeholder keeps its position
            nothing = torch.zeros(1, TAGS)
            expected = torch.cat([nothing, expected[:5], nothing, expected[5:]])
        assert_holds(trainer.criterion, expected)
        assert trainer.criterion.visits.tolist() == (visits * expected.any(1)).tolist()


def test_an_item_may_be_readable_only_at_times(tmp_path):
    items = new_data()["train_dataset"]
    dataset, arguments = [None, *items[1:]], new_arguments(tmp_path, learning_rate=0)
    trainer = new_trainer(arguments, train_dataset=dataset, data_collator=dropping("llama", None))
    dataset[0], dataset[1] = items[0], None
    expected = predictions(trainer.model, items[1:])
    expected[: LENGTHS[1] - 1] = 0
    assert_holds(trained(trainer).criterion, expected)


def test_placeholders_among_items_with_an_index(tmp_path):
    items = new_data("bert-classes")["train_dataset"]
    trainer = new_trainer(
        new_arguments(tmp_path, learning_rate=0),
        "bert-classes",
        train_dataset=[None, *(item | {"index": n} for n, item in enumerate(items))],
        data_collator=dropping("bert-classes", None),
        criterion=SoftTargetLoss(len(items), TAGS, burn_in=0),
    )
    assert_holds(trained(trainer).criterion, predictions(trainer.model, items))


@pytest.mark.parametrize("name", ["llama", "bert-classes"])
@pytest.mark.parametrize("method", ["train", "refresh"])
def test_a_collators_own_error_is_not_taken_for_a_placeholder(tmp_path, name, method):
    data = new_data(name)

    def collate(items):
        if data["train_dataset"][3] in items:
            raise KeyError("a damaged item")
        return data["data_collator"](items)

    arguments = new_arguments(tmp_path, per_device_eval_batch_size=1)
    trainer = new_trainer(arguments, name, data_collator=collate, softtarget=STANDING_STILL)
    with pytest.raises(KeyError, match="a damaged item"):
        getattr(trainer, method)()


def reversed_rows(batch):
    return {key: value.flip(0) for key, value in batch.items()}


def mixed_rows(batch):
    labels = torch.eye(TAGS)[batch["labels"]]
    return {**batch, "labels": 0.7 * labels + 0.3 * labels.roll(1, 0)}


def without_first_row(batch):
    return {key: value[-max(len(value) - 1, 1) :] for key, value in batch.items()}


@pytest.mark.parametrize("as_pairs", [False, True], ids=["dicts", "pairs"])
@pytest.mark.parametrize("change", [reversed_rows, mixed_rows, without_first_row])
def test_a_classifiers_collator_that_moves_rows_is_refused(tmp_path, change, as_pairs):
    data = new_data("bert-classes")
    dataset = [tuple(item.items()) if as_pairs else item for item in data["train_dataset"]]
    trainer = new_trainer(
        new_arguments(tmp_path, train_sampling_strategy="sequential"),
        "bert-classes",
        train_dataset=dataset,
        data_collator=lambda items: change(data["data_collator"](list(map(dict, items)))),
        softtarget=STANDING_STILL,
    )
    for method in (trainer.refresh, trainer.train):
        with pytest.raises(ValueError, match="not those of the items, in order"):
            method()
    assert not trainer.criterion.visits.any()


def test_rows_that_carry_their_index_may_be_reordered(tmp_path):
    data = new_data("bert-classes")
    trainer = new_trainer(
        new_arguments(tmp_path, learning_rate=0),
        "bert-classes",
        train_dataset=IndexedDataset(data["train_dataset"]),
        data_collator=lambda items: reversed_rows(data["data_collator"](items)),
        criterion=SoftTargetLoss(len(LENGTHS), TAGS, burn_in=0),
    )
    assert_holds(trained(trainer).criterion, predictions(trainer.model, data["train_dataset"]))


def test_a_collator_that_makes_the_labels_is_checked_only_at_first(tmp_path):
    data, sizes = new_data("bert-classes"), []

    def collate(items):
        sizes.append(len(items))
        return data["data_collator"]([i | {"labels": int(i.pop("label"))} for i in items])

    items = [
        {"input_ids": i["input_ids"], "label": str(i["labels"])} for i in data["train_dataset"]
    ]
    arguments = new_arguments(tmp_path, learning_rate=0, num_train_epochs=5)
    trainer = new_trainer(arguments, "bert-classes", train_dataset=items, data_collator=collate)
    assert_holds(trained(trainer).criterion, predictions(trainer.model, data["train_dataset"]))
    assert sizes[-6:] == [4, 4, 3] * 2
