"""With ``gamma=0``, and during burn-in, the loss is ``F.cross_entropy``."""

import pytest
import torch
import torch.nn.functional as F

from softtarget_ext import SoftTargetLoss
from tests.support.batches import CLASSES, FLOAT_TYPES, class_weights, random_rows
from tests.support.tables import fill_table

SAMPLES = 12


def assert_matches_cross_entropy(backend, logits, target, index, schedule=None, **options):
    criterion = SoftTargetLoss(
        SAMPLES, CLASSES, backend=backend.name, **(schedule or {"gamma": 0}), **options
    )
    fill_table(criterion)
    ours = logits.to(backend.device, copy=True).requires_grad_()
    theirs = logits.clone().requires_grad_()
    loss = criterion(ours, target.to(backend.device), index.to(backend.device))
    expected = F.cross_entropy(theirs, target, **options)
    upstream = torch.randn_like(expected)
    loss.backward(upstream.to(backend.device))
    expected.backward(upstream)
    close = {"rtol": 1e-5, "atol": 1e-5, "equal_nan": True}
    torch.testing.assert_close(loss.cpu(), expected, **close)
    torch.testing.assert_close(ours.grad.cpu(), theirs.grad, **close)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("probabilities", [False, True], ids=["labels", "soft"])
@pytest.mark.parametrize(
    "options",
    [{}, {"weight": class_weights()}, {"weight": class_weights(), "label_smoothing": 0.2}],
    ids=["plain", "weight", "weight-smoothing"],
)
def test_gamma_zero(backend, options, probabilities, reduction):
    rows = random_rows(range(6), probabilities=probabilities)
    if probabilities:
        rows.target[0] *= 3  # F.cross_entropy does not ask that they sum to 1
        rows.target[1] = 0
    else:
        rows.target[1] = -100
    assert_matches_cross_entropy(backend, *rows, reduction=reduction, **options)


def test_burn_in(backend):
    options = {"weight": class_weights(), "label_smoothing": 0.2, "ignore_index": 3}
    rows = random_rows(range(6))
    rows.target[2] = 3
    assert_matches_cross_entropy(backend, *rows, schedule={"burn_in": 6}, **options)


def test_a_label_of_weight_zero(backend):
    rows = random_rows(range(4))._replace(target=torch.tensor([0, 1, 0, 2]))
    weight = class_weights()
    weight[0] = 0
    assert_matches_cross_entropy(backend, *rows, weight=weight, label_smoothing=0.2)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("probabilities", [False, True], ids=["labels", "soft"])
@pytest.mark.parametrize(
    "shape",
    [(CLASSES,), (1, CLASSES), (2, CLASSES, 3), (2, CLASSES, 1, 2), (0, CLASSES), (2, CLASSES, 0)],
    ids=str,
)
def test_shapes(backend, shape, probabilities, reduction):
    class_dimension = 0 if len(shape) == 1 else 1
    scores = torch.randn(shape)
    labels = scores.argmax(class_dimension)
    target = scores.softmax(class_dimension) if probabilities else labels
    index = torch.arange(labels.numel()).view(labels.shape)
    assert_matches_cross_entropy(backend, torch.randn(shape), target, index, reduction=reduction)


@pytest.mark.parametrize("autocast", [False, True], ids=["plain", "autocast"])
@pytest.mark.parametrize("target_type", ["labels", "same", "float32"])
@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_result_type(backend, dtype, target_type, autocast):
    rows = random_rows(range(2), dtype=dtype, probabilities=target_type != "labels")
    logits, target, index = rows.to(backend.device)
    target = target.to(dtype) if target_type == "same" else target
    criterion = SoftTargetLoss(2, CLASSES, backend=backend.name)
    low_precision = torch.bfloat16 if dtype is torch.float32 else dtype
    with torch.autocast(backend.device.type, low_precision, enabled=autocast):
        loss = criterion(logits.requires_grad_(), target, index)
        assert loss.dtype == F.cross_entropy(logits, target).dtype
    exact = F.cross_entropy(logits.float(), target if target_type == "labels" else target.float())
    torch.testing.assert_close(loss, exact.to(loss.dtype))
    loss.backward()
    assert logits.grad.dtype == dtype
