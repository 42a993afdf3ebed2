"""The trainer's metrics, against whole logits, and its line at the start."""

import logging

import pytest
import torch
import torch.nn.functional as F

from tests.support.libraries import needs
from tests.support.world import on_every_rank

from .tiny import (
    LENGTHS,
    hf,
    launched,
    new_arguments,
    new_data,
    new_model,
    new_trainer,
    trained,
)

needs("trl")

from datasets import Dataset  # noqa: E402

from softtarget_ext.integrations.transformers import add_teacher_draws  # noqa: E402

from .test_sft import SoftTargetSFTTrainer, new_config, new_texts  # noqa: E402

EACH_EPOCH = {"learning_rate": 0, "logging_strategy": "epoch"}


@torch.no_grad()
def from_whole_logits(trainer, items=None):
    """Of one epoch, since the model stands still."""
    items = list(trainer.train_dataset) if items is None else items
    batch = trainer.data_collator([dict(item) for item in items])
    logits, labels = trainer.model.eval()(**batch).logits, batch["labels"]
    if trainer.model.can_generate() and not trainer.model.config.is_encoder_decoder:
        logits, labels = logits[:, :-1], labels[:, 1:]
    logits, labels = logits[labels != -100].double(), labels[labels != -100]
    return {
        "cross_entropy": F.cross_entropy(logits, labels).item(),
        "mean_token_accuracy": (logits.argmax(1) == labels).double().mean().item(),
        "entropy": torch.distributions.Categorical(logits=logits).entropy().mean().item(),
    }


def assert_logs(trainer, expected, soft_shares):
    logs = [entry for entry in trainer.state.log_history if "loss" in entry]
    assert [entry["soft_share"] for entry in logs] == pytest.approx(soft_shares)
    for entry in logs:
        assert {name: entry[name] for name in expected} == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("name", "draws"),
    [("llama", None), ("gemma2", 8), ("t5", 8), ("bert-tags", None), ("bert-classes", None)],
)
def test_the_metrics_are_those_of_whole_logits(tmp_path, name, draws):
    arguments = new_arguments(tmp_path, gradient_accumulation_steps=2, **EACH_EPOCH)
    arguments.num_train_epochs = 3
    options = {"draws": draws, "burn_in": 1, "label_smoothing": 0.2}
    trainer = trained(new_trainer(arguments, name, softtarget=options))
    assert_logs(trainer, from_whole_logits(trainer), [0, 0, 1])


@pytest.mark.parametrize("draws", [None, 8])
def test_first_tokens_under_left_padding_count_but_have_no_average(tmp_path, draws):
    arguments = new_arguments(tmp_path, per_device_train_batch_size=len(LENGTHS), **EACH_EPOCH)
    trainer = trained(
        new_trainer(arguments, **new_data("llama", "left"), softtarget={"draws": draws})
    )
    with_rows, padded = sum(LENGTHS) - len(LENGTHS), sum(n < max(LENGTHS) for n in LENGTHS)
    assert_logs(trainer, from_whole_logits(trainer), [0, with_rows / (with_rows + padded)])


def test_under_trl_they_are_weighted_by_tokens_and_match_the_stock_loss(tmp_path):
    config = new_config(tmp_path, **EACH_EPOCH)
    trainer = trained(SoftTargetSFTTrainer(new_model(), config, **new_texts()))
    assert_logs(trainer, from_whole_logits(trainer), [0, 1])
    assert "entropy" not in trainer.state.log_history[-1]


@pytest.mark.parametrize("temperature", [1, 2])
def test_under_distillation(tmp_path, temperature):
    data = new_data()
    items = Dataset.from_list(data["train_dataset"])
    data["train_dataset"] = add_teacher_draws(items, new_model(seed=1), temperature=temperature)
    trainer = trained(new_trainer(new_arguments(tmp_path, **EACH_EPOCH), **data))
    assert_logs(trainer, from_whole_logits(trainer, list(items)), [1, 1])


def test_cross_entropy_is_comparable_with_a_stock_runs_loss(tmp_path):
    arguments = new_arguments(tmp_path, logging_steps=1)
    stock = trained(new_trainer(arguments, kind=hf.Trainer))
    ours = trained(new_trainer(arguments, softtarget={"gamma": 0, "draws": 8}))
    expected = [entry["loss"] for entry in stock.state.log_history[:-1]]
    actual = [entry["cross_entropy"] for entry in ours.state.log_history[:-1]]
    assert actual == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("world", [2], indirect=True)
@on_every_rank
def test_they_cover_all_ranks(rank, size, tmp_path):
    with launched(rank, size):
        data = new_data()
        del data["train_dataset"][8:]  # so that no rank's batch is padded with repeats
        arguments = new_arguments(tmp_path, ddp_backend="gloo", **EACH_EPOCH)
        trainer = trained(new_trainer(arguments, **data, softtarget={"draws": 8}))
        assert_logs(trainer, from_whole_logits(trainer), [0, 1])
        if rank == 0:
            trainer.log({"loss": 1.0})  # is no collective


@pytest.fixture
def lines(caplog, monkeypatch):
    logger = logging.getLogger("transformers.softtarget")
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    monkeypatch.setattr(logger, "propagate", False)
    return lambda: [record.getMessage() for record in caplog.records if record.name == logger.name]


def test_one_line_says_what_will_happen(tmp_path, lines):
    trained(new_trainer(new_arguments(tmp_path), softtarget={"draws": 8, "gamma": 0.25}))
    (line,) = lines()
    rows = sum(LENGTHS) - len(LENGTHS)
    for part in (f"{rows} labelled tokens", "gamma=0.25", "table of 8 draws", " MB", "is fused"):
        assert part in line


def test_it_says_why_the_head_is_not_fused(tmp_path, lines):
    class Hooking(hf.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            model.lm_head.register_forward_hook(lambda *_: None)

    arguments = new_arguments(tmp_path)
    trained(new_trainer(arguments))
    trained(new_trainer(arguments, callbacks=[Hooking], softtarget={"draws": 8}))
    dense, fused, hooked = lines()
    assert dense.endswith("the logits are made whole, since the table is dense")
    assert fused.endswith("the head is fused")
    assert "from step 2, the logits are made whole, since a hook on lm_head" in hooked
