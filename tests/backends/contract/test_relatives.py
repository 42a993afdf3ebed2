"""SELC, self-adaptive training and PS-KD, each against its own formula."""

import torch
import torch.nn.functional as F

from softtarget_ext import SoftTargetLoss
from tests.support.batches import CLASSES, random_rows

SAMPLES, EPOCHS, BURN_IN = 3, 5, 2
LABELS = torch.tensor([7, 0, 2])
ONE_HOT = F.one_hot(LABELS, CLASSES).double()


def new_logits():
    return random_rows(range(SAMPLES)).logits.double().requires_grad_()


def assert_epoch_matches(criterion, logits, expected):
    """``expected`` is the formula's loss, as a function of the float64 ``logits``."""
    device = criterion.ema.device
    single = logits.detach().float().to(device).requires_grad_()
    loss = criterion(single, LABELS.to(device), torch.arange(SAMPLES, device=device))
    loss.backward()
    expected.backward()
    torch.testing.assert_close(loss.cpu(), expected.float(), rtol=1e-5, atol=0)
    torch.testing.assert_close(single.grad.cpu(), logits.grad.float(), rtol=1e-5, atol=1e-6)


def corrected_labels():
    """Each epoch's logits, and the targets of SELC and of self-adaptive training."""
    targets = ONE_HOT
    for epoch in range(EPOCHS):
        logits = new_logits()
        if epoch >= BURN_IN:
            targets = 0.9 * targets + 0.1 * logits.detach().softmax(1)
        yield logits, targets


def test_selc(backend):
    criterion = SoftTargetLoss.selc(
        SAMPLES, CLASSES, burn_in=BURN_IN, backend=backend.name, device=backend.device
    )
    for logits, targets in corrected_labels():
        assert_epoch_matches(criterion, logits, F.cross_entropy(logits, targets))


def test_self_adaptive(backend):
    criterion = SoftTargetLoss.self_adaptive(
        SAMPLES, CLASSES, burn_in=BURN_IN, backend=backend.name, device=backend.device
    )
    for logits, targets in corrected_labels():
        weights = targets.amax(1)
        losses = F.cross_entropy(logits, targets, reduction="none")
        assert_epoch_matches(criterion, logits, (weights * losses).sum() / weights.sum())


def test_ps_kd(backend):
    criterion = SoftTargetLoss.ps_kd(SAMPLES, CLASSES, backend=backend.name, device=backend.device)
    previous = ONE_HOT
    for epoch in range(EPOCHS):
        logits = new_logits()
        criterion.gamma = alpha = 0.8 * (epoch + 1) / EPOCHS
        targets = (1 - alpha) * ONE_HOT + alpha * previous
        assert_epoch_matches(criterion, logits, F.cross_entropy(logits, targets))
        previous = logits.detach().softmax(1)
