"""A step with no label changes the weights, and the logs, just as it does in the stock trainer."""

from functools import partial

import pytest
import torch

from tests.support.libraries import needs
from tests.support.world import on_every_rank

from .tiny import (
    SoftTargetMixin,
    SoftTargetTrainer,
    assert_trains_as_stock,
    draw_tokens,
    hf,
    launched,
    new_arguments,
    new_data,
    new_model,
    new_tokenizer,
    trained,
)

# In order and two at a time: a whole step with no label at one or two batches a step, on one rank
# or two, and then a step in which only the second batch, or the second rank, has none.
UNLABELLED = {0, 1, 2, 3, 6, 7}
STEPS = {
    "per_device_train_batch_size": 2,
    "train_sampling_strategy": "sequential",
    "logging_steps": 1,
    "logging_nan_inf_filter": False,
}


def partly_labelled(name, side="right"):
    data = new_data(name, side)
    if "labels" not in data["train_dataset"][0]:
        data["data_collator"] = hf.DataCollatorForSeq2Seq(new_tokenizer(side))
    for n, item in enumerate(data["train_dataset"]):
        labels = torch.tensor(item.get("labels", item["input_ids"]))
        item["labels"] = (labels.fill_(-100) if n in UNLABELLED else labels).tolist()
    return data


def assert_as_stock(arguments, name, data, draws, kinds=(hf.Trainer, SoftTargetTrainer)):
    make, is_fused = partial(new_model, name), bool(draws) and not name.startswith("bert")
    is_fused |= kinds[0] is not hf.Trainer  # TRL makes no logits, so a dense table gets a head too
    trainers = assert_trains_as_stock(
        arguments, make, data, {"draws": draws}, kinds, is_fused, is_all_labelled=False
    )
    expected, actual = (
        torch.tensor([log["loss"] for log in trainer.state.log_history[:-1]])
        for trainer in trainers
    )
    assert not expected[0] > 0  # NaN, or TRL's zero
    torch.testing.assert_close(actual, expected, equal_nan=True)

    soft = trained(kinds[1](make(), arguments, **data, softtarget={"draws": draws, "burn_in": 0}))
    assert all(weight.isfinite().all() for weight in soft.model.parameters())


@pytest.mark.parametrize("draws", [None, 8])
@pytest.mark.parametrize(
    ("name", "side", "accumulated"),
    [
        ("gpt2", "right", 1),
        ("llama", "left", 2),
        ("t5", "right", 2),
        ("bert-classes", "right", 1),
        pytest.param("gemma2", "left", 1, marks=pytest.mark.sweep),
        pytest.param("phi", "right", 2, marks=pytest.mark.sweep),
        pytest.param("bart", "right", 1, marks=pytest.mark.sweep),
        pytest.param("bert-tags", "right", 2, marks=pytest.mark.sweep),
    ],
)
def test_trainer(tmp_path, name, side, accumulated, draws):
    arguments = new_arguments(tmp_path, gradient_accumulation_steps=accumulated, **STEPS)
    assert_as_stock(arguments, name, partly_labelled(name, side), draws)


def assert_sft_as_stock(folder, draws, **options):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    class Soft(SoftTargetMixin, SFTTrainer):
        pass

    items = [
        {"input_ids": ids, "labels": [-100] * len(ids) if n in UNLABELLED else ids}
        for n, ids in enumerate(draw_tokens())
    ]
    data = {"train_dataset": Dataset.from_list(items), "processing_class": new_tokenizer()}
    as_given = {"dataset_kwargs": {"skip_prepare_dataset": True}}  # or TRL drops those items
    config = new_arguments(folder, SFTConfig, bf16=False, **STEPS | as_given | options)
    assert_as_stock(config, "llama", data, draws, (SFTTrainer, Soft))


@pytest.mark.parametrize("draws", [None, 8])
def test_sft_trainer(tmp_path, draws):
    needs("trl")
    assert_sft_as_stock(tmp_path, draws, gradient_accumulation_steps=2)


@pytest.mark.parametrize("world", [2], indirect=True)
@on_every_rank
def test_two_ranks(rank, size, tmp_path):
    with launched(rank, size):
        for name, draws, averages in [("llama", None, True), ("llama", 8, False), ("t5", 8, True)]:
            options = {"ddp_backend": "gloo", "average_tokens_across_devices": averages}
            arguments = new_arguments(tmp_path, **STEPS | options)
            assert_as_stock(arguments, name, partly_labelled(name, "left"), draws)


@pytest.mark.sweep
@pytest.mark.parametrize("world", [2], indirect=True)
def test_sft_trainer_on_two_ranks(world, tmp_path):
    needs("trl")
    sft_on_each_rank(world, tmp_path=tmp_path)


@on_every_rank
def sft_on_each_rank(rank, size, tmp_path):
    with launched(rank, size):
        for draws in (None, 8):
            assert_sft_as_stock(tmp_path, draws, ddp_backend="gloo")
