"""Autocast, loss scaling and gradient accumulation."""

import pytest
import torch

from tests.support.problem import (
    FEATURES,
    SAMPLES,
    Classifier,
    assert_close_tables,
    assert_same_bits,
    draw,
    new_criterion,
    table_of,
)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_equals_the_float32_loss_of_the_same_logits(backend, dtype):
    mixed = Classifier(backend=backend.name).to(backend.device)
    exact = new_criterion(backend="torch")
    for number in range(4):
        features, labels, index = draw(16, number, FEATURES)
        with torch.autocast(backend.device.type, dtype):
            logits = mixed.model(features.to(backend.device))
            loss = mixed.criterion(logits, labels, index)
        expected = exact(logits.float(), labels, index)
        assert logits.dtype is dtype
        torch.testing.assert_close(loss, expected)
        torch.testing.assert_close(
            *(torch.autograd.grad(each, logits) for each in (loss, expected))
        )
    assert_close_tables(mixed.criterion, exact)


def test_grad_scaler_across_overflowing_steps(backend):
    device = backend.device
    classifier = Classifier(backend=backend.name, burn_in=0, update_every=1).to(device)
    criterion, last_layer = classifier.criterion, classifier.model[-1]
    optimizer = torch.optim.SGD(classifier.parameters(), lr=0.1)
    features, labels, _ = draw(SAMPLES, 0, FEATURES)

    def is_step_taken(scale, gain=1.0):
        scaler = torch.amp.GradScaler(device.type, init_scale=scale)
        before = last_layer.weight.clone()
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.float16):
            logits = classifier.model(features.to(device))
            logits = torch.cat([logits[:1].abs() * gain * gain, logits[1:]])
            loss = criterion(logits, labels, torch.arange(SAMPLES))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        is_taken = not torch.equal(last_layer.weight, before)
        assert scaler.get_scale() == (scale if is_taken else scale / 2)
        return is_taken

    assert is_step_taken(2.0**10)

    assert not is_step_taken(2.0**40)  # only the gradient overflows: the predictions are good
    assert (criterion.visits == 2).all()

    ema, _ = table_of(criterion)
    assert not is_step_taken(2.0**10, gain=1e4)  # the first row's logits overflow
    assert criterion.visits.tolist() == [2] + [3] * (SAMPLES - 1)
    assert torch.equal(criterion.ema[0], ema[0])

    assert is_step_taken(2.0**10)
    torch.testing.assert_close(criterion.ema.sum(1).cpu(), torch.ones(SAMPLES))


def test_micro_batches_give_the_table_and_gradient_of_one_batch(backend):
    whole, split = (new_criterion(backend=backend.name) for _ in range(2))
    for number in range(3):
        logits, labels, index = draw(24, number)
        logits = logits.to(backend.device).requires_grad_()
        (expected,) = torch.autograd.grad(whole(logits, labels, index), logits)
        for rows in torch.arange(24).split([10, 1, 13]):
            (split(logits[rows], labels[rows], index[rows]) * len(rows) / 24).backward()
        torch.testing.assert_close(logits.grad, expected)
    assert_same_bits(split, whole)
