"""Activation checkpointing runs code again during backward, when the table has moved on."""

import copy

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.support.batches import random_rows
from tests.support.tables import (
    assert_identical,
    assert_same_table,
    filled_criterion,
    table_unchanged,
)

pytestmark = pytest.mark.parametrize("use_reentrant", [False, True])


@pytest.mark.parametrize("record", [True, False])
def test_a_loss_inside_a_checkpoint_is_refused_in_backward(use_reentrant, record):
    criterion = filled_criterion()
    logits, target, index = random_rows([4, 2])

    def region(logits):
        return criterion(logits.tanh(), target, index, record=record)

    loss = checkpoint(region, logits.requires_grad_(), use_reentrant=use_reentrant)
    with table_unchanged(criterion), pytest.raises(RuntimeError, match="Keep the loss outside"):
        loss.backward()
    assert logits.grad is None


def test_observe_inside_a_checkpoint_never_counts_twice(use_reentrant):
    criterion = filled_criterion()
    logits, _, index = random_rows([4, 2])

    def region(logits):
        criterion.observe(logits, index)
        return logits.tanh().sum()

    output = checkpoint(region, logits.requires_grad_(), use_reentrant=use_reentrant)
    with table_unchanged(criterion), pytest.raises(RuntimeError, match="Keep the loss outside"):
        output.backward()


def test_a_loss_outside_a_checkpoint_is_unaffected(use_reentrant):
    criterion = filled_criterion()
    duplicate = copy.deepcopy(criterion)
    logits, target, index = random_rows([4, 2])
    logits.requires_grad_()
    expected = torch.autograd.grad(duplicate(logits.tanh(), target, index), logits)
    criterion(checkpoint(torch.tanh, logits, use_reentrant=use_reentrant), target, index).backward()
    assert_identical([logits.grad], expected)
    assert_same_table(criterion, duplicate)
