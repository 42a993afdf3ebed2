"""Autocast and loss scaling, around a model and an optimiser."""

import pytest
import torch

from tests.gpu.steps import (
    CLASSES,
    DEVICE,
    ROWS,
    assert_same_bits,
    labels_of,
    make_batches,
    make_criterion,
    rehearsed,
    share_draws,
)
from tests.support.tables import stored_of

pytestmark = rehearsed


class Trainer:
    def __init__(self, backend, dtype, draws):
        torch.manual_seed(0)
        self.model = torch.nn.Linear(CLASSES, CLASSES, device=DEVICE)
        self.criterion = make_criterion(backend, draws=draws)
        self.scaler = torch.amp.GradScaler(DEVICE.type, init_scale=256 * ROWS)  # no overflow
        self._optimiser = torch.optim.SGD(self.model.parameters(), lr=0.01)
        self._dtype = dtype

    def step(self, features, labels, index):
        self._optimiser.zero_grad()
        with torch.autocast(DEVICE.type, self._dtype):
            loss = self.criterion(self.model(features), labels, index)
        self.scaler.scale(loss).backward()
        self.scaler.step(self._optimiser)
        self.scaler.update()
        return loss


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_scaled_training_follows_the_torch_backend(backend, draws, dtype):
    fused, reference = Trainer(backend.name, dtype, draws), Trainer("torch", dtype, draws)
    for batch in make_batches(4):
        reference.model.load_state_dict(fused.model.state_dict())  # or rounding would compound
        share_draws(fused.criterion, reference.criterion)
        loss = fused.step(*batch)
        assert loss.dtype is torch.float32
        torch.testing.assert_close(loss, reference.step(*batch), rtol=2e-5, atol=0)
        ours, theirs = fused.model.weight.grad, reference.model.weight.grad
        assert (ours - theirs).norm() < 2 * torch.finfo(dtype).eps * theirs.norm()
    assert_same_bits(fused.criterion.visits, reference.criterion.visits)
    if draws is None:
        ours, theirs = fused.criterion.ema, reference.criterion.ema
        torch.testing.assert_close(ours, theirs, rtol=2e-5, atol=1e-7)


def test_an_overflow_skips_the_step_and_spares_the_table(backend, draws):
    trainer = Trainer(backend.name, torch.float16, draws)
    ((features, _, index),) = make_batches(1)
    index[0], index[1:] = 0, index[1:].clamp(min=1)
    labels = labels_of(index)
    features[0] = 1e6
    weight, scale = trainer.model.weight.clone(), trainer.scaler.get_scale()

    assert trainer.step(features, labels, index).isnan()

    assert_same_bits(trainer.model.weight, weight)
    assert trainer.scaler.get_scale() == scale / 2
    assert trainer.criterion.visits[0] == 0
    counted = index[labels != -100]  # a sampled table counts a repeated sample once
    assert trainer.criterion.visits.sum() == len(counted.unique() if draws else counted) - 1
    assert stored_of(trainer.criterion).isfinite().all()
