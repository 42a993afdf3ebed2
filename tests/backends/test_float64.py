"""float64 logits go through the ``torch`` back end, with float64 arithmetic."""

import pytest
import torch

from tests.support.backends import CPU, BackendUnderTest
from tests.support.batches import class_weights, random_rows
from tests.support.comparison import Comparison
from tests.support.tables import filled_criterion, table_unchanged


@pytest.mark.parametrize("probabilities", [False, True], ids=["labels", "soft"])
@pytest.mark.parametrize("name", ["auto", "torch"])
def test_float64_precision(name, probabilities):
    # Rates and the table are float32, so the rates here are exact in it, and no sample repeats.
    options = {"beta": 0.75, "weight": class_weights(), "label_smoothing": 0.1}
    comparison = Comparison(BackendUnderTest(name, CPU), **options).filled()
    rows = random_rows(range(6), dtype=torch.float64, probabilities=probabilities)
    loss = comparison.criterion(rows.logits.requires_grad_(), rows.target, rows.index)
    loss.backward()
    expected = comparison.rule(*rows)
    torch.testing.assert_close((loss, rows.logits.grad), expected[:2], rtol=1e-12, atol=1e-14)
    comparison.check_table()


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_finite_differences(reduction):
    criterion = filled_criterion(weight=class_weights(), reduction=reduction, online=False)
    logits, target, index = random_rows([0, 4, 5], dtype=torch.float64)
    target[2] = -100

    def loss(logits):
        return criterion(logits, target, index)

    # gradcheck leaves gradient mode on, so these are training calls.
    assert torch.autograd.gradcheck(loss, logits.requires_grad_(), check_batched_grad=True)
    assert torch.autograd.gradgradcheck(loss, logits)


@pytest.mark.parametrize("name", ["cpu", "triton", "cuda"])
def test_a_named_fused_back_end_refuses_float64(name):
    criterion = filled_criterion(backend=name)
    with table_unchanged(criterion), pytest.raises(TypeError, match=r"float64.*backend='torch'"):
        criterion(*random_rows([4], dtype=torch.float64))
