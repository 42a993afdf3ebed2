"""Figures worked out by hand, for logits [0, ln 3], label 0 and a stored row of [1, 0]."""

import math

import pytest
import torch

from softtarget_ext import SoftTargetLoss
from softtarget_ext.functional import soft_target_cross_entropy
from tests.support.backends import backends_that_raise_index_error
from tests.support.tables import table_unchanged

LOSS = 1.26270
GRADIENT = 0.6375


class Example:
    """Two samples, each about to have a visit that updates its average."""

    def __init__(self, backend, rows=1, **options):
        device = backend.device
        self.criterion = SoftTargetLoss(2, 2, backend=backend.name, device=device, **options)
        self.criterion.ema[:, 0] = 1
        self.criterion.visits.fill_(4)
        self.logits = torch.tensor([[0, math.log(3)]] * rows, device=device, requires_grad=True)
        self.labels = torch.zeros(rows, dtype=torch.int64, device=device)
        self.index = torch.arange(rows, device=device)

    def loss(self, logits=None):
        return self.criterion(self.logits if logits is None else logits, self.labels, self.index)


def assert_equals(actual, expected):
    torch.testing.assert_close(actual.cpu(), torch.tensor(expected), rtol=0, atol=1e-5)


def test_worked_example(backend):
    example = Example(backend)
    loss = example.loss()
    loss.backward()
    assert_equals(loss, LOSS)
    assert_equals(example.logits.grad, [[-GRADIENT, GRADIENT]])
    assert_equals(example.criterion.ema, [[0.775, 0.225], [1, 0]])
    assert example.criterion.visits.tolist() == [5, 4]


def test_worked_example_through_the_functional_form(backend):
    example = Example(backend)
    ema, visits = example.criterion.ema, example.criterion.visits
    loss = soft_target_cross_entropy(
        example.logits, example.labels, example.index, ema, visits, backend=backend.name
    )
    loss.backward()
    assert_equals(loss, LOSS)
    assert_equals(example.logits.grad, [[-GRADIENT, GRADIENT]])
    assert_equals(ema, [[0.775, 0.225], [1, 0]])


def test_logits_out_of_log_softmax(backend):
    # log_softmax rereads its output in backward, so a loss that overwrote its input would show.
    example = Example(backend)
    example.loss(example.logits.log_softmax(1)).backward()
    assert_equals(example.logits.grad, [[-GRADIENT, GRADIENT]])


def test_an_upstream_gradient_for_each_row(backend):
    example = Example(backend, rows=2, reduction="none")
    example.loss().backward(torch.tensor([0.0, 2.0], device=backend.device))
    assert_equals(example.logits.grad, [[0, 0], [-1.275, 1.275]])


def test_loss_divided_in_place(backend):
    example = Example(backend)
    loss = example.loss()
    loss /= 4
    loss.backward()
    assert_equals(example.logits.grad, [[-GRADIENT / 4, GRADIENT / 4]])


def test_class_weights(backend):
    example = Example(backend, rows=2, weight=torch.tensor([1.0, 3.0]), gamma=0)
    example.labels[1] = 1
    assert_equals(example.loss(), 0.56234)


def test_an_overflowed_visit_leaves_no_trace(backend):
    example = Example(backend)
    assert example.loss(torch.tensor([[math.inf, 0]], device=backend.device)).isnan()
    assert_equals(example.loss(), LOSS)


def test_evaluation_mode(backend):
    example = Example(backend)
    example.criterion.eval()
    with table_unchanged(example.criterion):
        assert_equals(example.loss(), 1.38629)


@backends_that_raise_index_error
def test_index_of_minus_one(backend):
    example = Example(backend)
    example.index[0] = -1
    with table_unchanged(example.criterion), pytest.raises(IndexError, match="index -1 "):
        example.loss()
