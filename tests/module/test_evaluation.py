"""In evaluation mode, and without gradients, the loss is plain cross-entropy."""

import contextlib

import pytest
import torch
import torch.nn.functional as F

from softtarget_ext import SoftTargetLoss
from softtarget_ext.functional import soft_target_cross_entropy
from tests.support.batches import CLASSES, FLOAT_TYPES, class_weights, random_rows
from tests.support.tables import assert_identical, filled_criterion, table_unchanged

WITHOUT_GRADIENTS = {"no_grad": torch.no_grad, "inference_mode": torch.inference_mode}
OPTIONS = {"weight": class_weights(), "label_smoothing": 0.2, "reduction": "none"}
each_mode = pytest.mark.parametrize("mode", ["eval", *WITHOUT_GRADIENTS])


@contextlib.contextmanager
def evaluating(criterion, mode):
    criterion.train(mode != "eval")
    with WITHOUT_GRADIENTS.get(mode, contextlib.nullcontext)():
        yield
    criterion.train()


@each_mode
@pytest.mark.parametrize("index", [None, [4, 5, 3], [10**6, -1]], ids=["none", "real", "wrong"])
def test_the_index_is_not_needed_and_not_used(mode, index):
    criterion = filled_criterion(ignore_index=3, **OPTIONS)
    logits, target, _ = random_rows(range(3))
    target[0] = 3
    with table_unchanged(criterion), evaluating(criterion, mode):
        loss = criterion(logits, target, index)
    assert_identical(loss, F.cross_entropy(logits, target, ignore_index=3, **OPTIONS))


@pytest.mark.parametrize("mode", WITHOUT_GRADIENTS)
def test_the_functional_form_without_gradients(mode):
    owner = filled_criterion()
    rows = random_rows([4, 5])
    with table_unchanged(owner), WITHOUT_GRADIENTS[mode]():
        loss = soft_target_cross_entropy(*rows, owner.ema, owner.visits, **OPTIONS)
    assert_identical(loss, F.cross_entropy(rows.logits, rows.target, **OPTIONS))


@pytest.mark.parametrize("autocast", [False, True], ids=["plain", "autocast"])
@pytest.mark.parametrize("target_type", [torch.int16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("dtype", [*FLOAT_TYPES, torch.float64], ids=str)
def test_it_takes_what_training_takes_and_gives_the_same_type(dtype, target_type, autocast):
    # F.cross_entropy itself refuses int16 labels, weights of another type than the logits, and
    # ignore_index beside probabilities. Training is in burn-in, so the two must agree.
    criterion = SoftTargetLoss(2, CLASSES, ignore_index=0, **OPTIONS)
    logits, target, index = random_rows(
        range(2), dtype=dtype, probabilities=target_type.is_floating_point
    )
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        trained = criterion(logits, target.to(target_type), index)
        evaluated = criterion.eval()(logits, target.to(target_type))
    coarsest = max(torch.finfo(t).eps for t in (dtype, target_type) if t.is_floating_point)
    torch.testing.assert_close(evaluated, trained, rtol=4 * coarsest, atol=0)


def test_evaluation_mode_has_the_gradient_of_cross_entropy():
    logits, target, _ = random_rows([4, 5])
    losses = (
        filled_criterion().eval()(logits.requires_grad_(), target),
        F.cross_entropy(logits, target),
    )
    assert_identical(*(torch.autograd.grad(loss, logits) for loss in losses))


@each_mode
def test_observe_works_in_any_mode_and_training_goes_on(mode):
    criterion = SoftTargetLoss(2, CLASSES)
    logits, target, index = random_rows(range(2))
    with evaluating(criterion, mode):
        criterion.observe(logits.requires_grad_(), index)
    torch.testing.assert_close(criterion.ema, logits.softmax(1))
    assert not criterion.ema.requires_grad
    criterion(logits, target, index).backward()
    assert criterion.visits.tolist() == [4, 4]


def test_a_criterion_built_in_inference_mode_can_train():
    with torch.inference_mode():
        criterion = SoftTargetLoss(2, CLASSES, backend="torch")
    criterion.gamma = 0.9
    logits, target, index = random_rows(range(2))
    criterion(logits.requires_grad_(), target, index).backward()
    assert criterion.visits.tolist() == [1, 1]
