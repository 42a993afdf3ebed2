"""A plain LightningModule that owns the criterion."""

import os
from unittest import mock

import pytest
import torch
from torch.utils.data import DataLoader

from softtarget_ext import IndexedDataset
from tests.support.libraries import needs
from tests.support.problem import (
    SAMPLES,
    assert_same_bits,
    new_criterion,
    new_dataset,
    new_model,
)
from tests.support.world import assert_same_on_all_ranks, launcher_environment, on_every_rank

needs("lightning")

import lightning  # noqa: E402


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model, self.criterion = new_model(), new_criterion()
        self.calls, self.validations = [], 0

    def training_step(self, batch):
        features, labels, index = batch
        logits = self.model(features)
        self.calls.append((logits.detach(), labels, index))
        return self.criterion(logits, labels, index)

    def validation_step(self, batch):
        features, labels = batch
        logits = self.model(features)
        assert self.criterion(logits, labels) == torch.nn.functional.cross_entropy(logits, labels)
        self.validations += 1

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.2, momentum=0.9)


def fit(epochs, checkpoint=None, **options):
    module = Module()
    trainer = lightning.Trainer(
        max_epochs=epochs,
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
    train_loader = DataLoader(IndexedDataset(new_dataset()), 5)
    trainer.fit(module, train_loader, DataLoader(new_dataset(), SAMPLES), ckpt_path=checkpoint)
    return module, trainer


@pytest.mark.parametrize("precision", ["32-true", "bf16-true", "bf16-mixed"])
def test_only_training_steps_reach_the_table(precision):
    module, _ = fit(4, precision=precision)
    assert module.validations == 1 + 4  # the sanity check comes first
    assert module.calls[0][0].dtype is (torch.float32 if "32" in precision else torch.bfloat16)
    replayed = new_criterion()
    for call in module.calls:
        replayed(*call)
    assert_same_bits(module.criterion, replayed)
    assert (module.criterion.visits == 4).all()


@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
def test_resume(tmp_path, precision):
    path = tmp_path / "last.ckpt"
    stopped, trainer = fit(3, precision=precision)
    trainer.save_checkpoint(path)
    assert_same_bits(Module.load_from_checkpoint(path).criterion, stopped.criterion)
    resumed, uninterrupted = (fit(6, start, precision=precision)[0] for start in (path, None))
    assert len(resumed.calls) == len(uninterrupted.calls) // 2
    assert_same_bits(resumed.criterion, uninterrupted.criterion)


@pytest.mark.parametrize("world", [2], indirect=True)
@on_every_rank
def test_ddp_and_its_resume(rank, size, tmp_path):
    path, options = tmp_path / "last.ckpt", {"strategy": "ddp", "devices": size}
    with mock.patch.dict(os.environ, launcher_environment(rank, size)):
        fit(2, **options)[1].save_checkpoint(path)
        resumed, uninterrupted = (fit(4, start, **options)[0] for start in (path, None))
    assert sum(len(index) for *_, index in uninterrupted.calls) == 4 * (SAMPLES + 1) // size
    assert uninterrupted.criterion.visits.sum() == 4 * (SAMPLES + 1)  # the sampler pads one
    assert_same_on_all_ranks(uninterrupted.criterion)
    assert_same_bits(resumed.criterion, uninterrupted.criterion)
