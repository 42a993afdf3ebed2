"""Gradients in every way that autograd can ask for them."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.support.batches import CLASSES, FLOAT_TYPES, class_weights, random_rows
from tests.support.comparison import Comparison, assert_gradient

each_float_type = pytest.mark.parametrize("dtype", FLOAT_TYPES)


def forward(comparison, rows):
    """The logits as a leaf on the device, and their loss."""
    logits, target, index = rows.to(comparison.device)
    logits = logits.clone().requires_grad_()
    return logits, comparison.criterion(logits, target, index)


@each_float_type
def test_the_input_is_never_overwritten(backend, dtype):
    rows = random_rows([4, 2], dtype=dtype, probabilities=True)
    given = [tensor.to(backend.device, copy=True) for tensor in rows]
    (3 * Comparison(backend).filled().criterion(given[0].requires_grad_(), *given[1:])).backward()
    torch.testing.assert_close(given, list(rows), rtol=0, atol=0, check_device=False)


@each_float_type
def test_rows_whose_factor_is_one_beside_rows_whose_factor_is_not(backend, dtype):
    comparison = Comparison(backend, reduction="none").filled()
    upstream = torch.tensor([1, -2, 1, 0, 0.5, 1])
    comparison.step(random_rows(range(6), dtype=dtype), upstream=upstream)


@pytest.mark.parametrize("stride", [0, 2])
def test_a_strided_upstream_gradient(backend, stride):
    comparison = Comparison(backend, reduction="none").filled()
    upstream = torch.randn(8, device=backend.device).as_strided([3], [stride], storage_offset=1)
    comparison.step(random_rows([3, 4, 5]), upstream=upstream)


@each_float_type
def test_a_retained_graph_survives_edits_to_the_gradients_it_gave(backend, dtype):
    comparison = Comparison(backend).filled()
    rows = random_rows([4, 2], dtype=dtype)
    logits, loss = forward(comparison, rows)
    unit = comparison.rule(*rows)
    for factor, retain_graph in [(1, True), (4, True), (1, True), (2, False)]:
        (gradient,) = torch.autograd.grad(factor * loss, logits, retain_graph=retain_graph)
        assert_gradient(gradient / factor, unit)
        gradient.fill_(math.nan)
    comparison.check_table()


def test_a_freed_graph_cannot_be_used_again(backend):
    _, loss = forward(Comparison(backend).filled(), random_rows([4, 2]))
    loss.backward()
    with pytest.raises(RuntimeError, match="backward through the graph a second time"):
        loss.backward()


def test_several_calls_before_one_backward(backend):
    comparison = Comparison(backend, update_every=1).filled()
    batches = [random_rows([4, 2]) for _ in range(3)]
    leaves, losses = zip(*(forward(comparison, rows) for rows in batches), strict=True)
    comparison.criterion.reset()  # backward must not need the table
    sum(losses).backward()
    for rows, logits in zip(batches, leaves, strict=True):
        assert_gradient(logits.grad, comparison.rule(*rows))


def test_logits_that_need_no_gradient_are_still_recorded(backend):
    comparison = Comparison(backend).filled()
    rows = random_rows([4, 2])
    assert not comparison.criterion(*rows.to(backend.device)).requires_grad
    comparison.rule(*rows)
    comparison.check_table()


def test_batched_upstream_gradients(backend):
    comparison = Comparison(backend, reduction="none").filled()
    rows = random_rows([4, 2])
    logits, loss = forward(comparison, rows)
    basis = torch.eye(2, device=backend.device)
    (jacobian,) = torch.autograd.grad(loss, logits, basis, is_grads_batched=True)
    assert_gradient(jacobian.sum(0), comparison.rule(*rows))
    assert not jacobian[0, 1].any()


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_second_derivatives_treat_the_target_as_a_constant(backend, reduction):
    weight = class_weights()
    comparison = Comparison(backend, weight=weight, reduction=reduction).filled()
    rows = random_rows([4, 2, 0, 4, 5])
    direction = torch.randn(5, CLASSES)

    def derivatives(loss, logits):
        # Squaring makes the upstream gradient depend on the logits too.
        (first,) = torch.autograd.grad(loss.square().sum(), logits, create_graph=True)
        (second,) = torch.autograd.grad(first, logits, direction.to(first))
        return first.detach().float().cpu(), second.float().cpu()

    exact = rows.logits.double().requires_grad_()
    rows.target[-1], rows.logits[-1] = -100, math.nan
    targets = comparison.rule(*rows).targets
    expected = F.cross_entropy(exact, targets, weight.double(), reduction="none")
    if reduction == "mean":
        expected = expected.sum() / weight[rows.target[:-1]].sum()
    logits, loss = forward(comparison, rows)
    torch.testing.assert_close(
        derivatives(loss, logits), derivatives(expected, exact), rtol=1e-4, atol=1e-5
    )


def test_float16_gradients_survive_loss_scaling(backend):
    comparison = Comparison(backend).filled()
    rows = random_rows([0, 1, 2], dtype=torch.float16)._replace(target=torch.tensor([1, 1, 1]))
    rows.logits[:, 0], rows.logits[:, 1], rows.logits[:, 2:] = 0, -2, -19
    with torch.autocast(backend.device.type, torch.float16):  # for a float32 loss to scale
        _, gradient = comparison.step(rows, upstream=torch.tensor(2.0**16))
    assert gradient.all()
    assert not (gradient[:, 2:].float() / 2**16).half().any(), "these should underflow unscaled"


def test_a_float16_gradient_that_overflows_is_infinite(backend):
    # GradScaler lowers its scale only if it sees this.
    rows = random_rows([0], dtype=torch.float16)._replace(target=torch.tensor([0]))
    rows.logits[0, 0] = -20
    with torch.autocast(backend.device.type, torch.float16):
        logits, loss = forward(Comparison(backend), rows)
    (loss * 2.0**17).backward()
    assert logits.grad[0, 0] == -math.inf


def test_grad_scaler_skips_the_step_of_a_broken_row(backend):
    bias = torch.zeros(CLASSES, device=backend.device, requires_grad=True)
    optimiser = torch.optim.SGD([bias], lr=1)
    scaler = torch.amp.GradScaler(backend.device.type, init_scale=1024)
    logits, target, index = random_rows([4, 2]).to(backend.device)
    logits[0, 0] = 1e5  # beyond float16
    loss = Comparison(backend).filled().criterion((logits + bias).half(), target, index)
    scaler.scale(loss).backward()
    scaler.step(optimiser)
    scaler.update()
    assert not bias.any()
    assert scaler.get_scale() == 512
