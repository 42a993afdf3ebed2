"""Tensors whose memory is not what their shape and type say, which no kernel may read."""

import copy

import pytest
import torch
from torch.utils._pytree import tree_map_only

from softtarget_ext.functional import soft_target_cross_entropy
from tests.support.batches import class_weights, loss_and_gradient, random_rows
from tests.support.tables import (
    assert_identical,
    assert_same_table,
    filled_criterion,
    table_unchanged,
)


class Wrapper(torch.Tensor):
    """Has no memory of its own, like a DTensor or a quantised tensor, and passes operators on."""

    @staticmethod
    def __new__(cls, inner):
        wrapper = cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(cls, lambda wrapper: wrapper.inner, (args, kwargs or {}))
        return operator(*args, **kwargs)


class Tagged(torch.Tensor):
    """Has its own memory, like torchvision's and MONAI's tensors."""


def call_function(criterion, rows, name=None, convert=None):
    """The functional form on the criterion's table, with the argument ``name`` converted."""
    arguments = dict(zip(("input", "target", "index"), rows, strict=True))
    arguments |= {"ema": criterion.ema, "visits": criterion.visits, "weight": class_weights()}
    if name:
        arguments[name] = convert(arguments[name])
    return soft_target_cross_entropy(**arguments)


def as_tagged(tensor):
    return tensor.as_subclass(Tagged)


def as_freed(tensor):
    """What FSDP leaves of a tensor between uses."""
    freed = tensor.clone()
    freed.untyped_storage().resize_(0)
    return freed


OPERANDS = ["target", "index", "ema", "visits", "weight"]


@pytest.mark.parametrize(
    ("name", "convert"), [("input", Wrapper), *((name, as_tagged) for name in ["input", *OPERANDS])]
)
def test_a_subclass_acts_as_the_tensor_that_it_stands_for(name, convert):
    criterion = filled_criterion()
    duplicate = copy.deepcopy(criterion)
    rows = random_rows([4, 2])
    assert (
        call_function(criterion, rows, name, convert).item()
        == call_function(duplicate, rows).item()
    )
    assert_same_table(criterion, duplicate)


@pytest.mark.parametrize("name", OPERANDS)
@pytest.mark.parametrize(
    ("convert", "message"),
    [(Wrapper, "memory"), (as_freed, "memory"), (torch.Tensor.to_sparse, "dense")],
    ids=["wrapper", "freed", "sparse"],
)
def test_an_operand_without_plain_memory_is_refused(convert, message, name):
    criterion = filled_criterion()
    with table_unchanged(criterion), pytest.raises(TypeError, match=message):
        call_function(criterion, random_rows([4, 2]), name, convert)


def test_an_upstream_zero_without_memory():
    # The derivative of sgn is such a tensor.
    logits, target, index = random_rows([4, 2])
    filled_criterion()(logits.requires_grad_(), target, index).sgn().backward()
    assert_identical(logits.grad, torch.zeros_like(logits))


def test_an_upstream_gradient_that_is_negated_lazily():
    criterion, rows = filled_criterion(), random_rows([4, 2])
    _, gradient = loss_and_gradient(copy.deepcopy(criterion), *rows)
    minus_one = torch.tensor(1j).conj().imag
    assert minus_one.is_neg()
    rows.logits.requires_grad_()
    criterion(*rows).backward(minus_one)
    assert_identical(rows.logits.grad, -gradient)


@pytest.mark.parametrize(
    "pack",
    [torch.clone, lambda saved: saved.t().contiguous().t(), torch.Tensor.double, Wrapper],
    ids=["copied", "transposed", "retyped", "wrapped"],
)
def test_hooks_may_hand_saved_tensors_back_in_another_form(pack):
    criterion, rows = filled_criterion(), random_rows([4, 2, 5])
    rows.target[0] = -100  # so that backward has work to do
    _, gradient = loss_and_gradient(copy.deepcopy(criterion), *rows)
    rows.logits.requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: packed):
        loss = criterion(*rows)
    loss.backward()
    torch.testing.assert_close(rows.logits.grad, gradient)


def negated_lazily(tensor):
    """The same values, stored with the opposite sign."""
    return torch._neg_view(-tensor)


@pytest.mark.parametrize("probabilities", [False, True])
@pytest.mark.parametrize("name", ["input", "target", "index", "weight"])
def test_a_lazily_negated_operand_acts_as_its_values(name, probabilities):
    criterion, rows = filled_criterion(), random_rows([4, 2], probabilities=probabilities)
    duplicate = copy.deepcopy(criterion)
    assert_identical(
        call_function(criterion, rows, name, negated_lazily), call_function(duplicate, rows)
    )
    assert_same_table(criterion, duplicate)


@pytest.mark.parametrize("name", ["ema", "visits"])
def test_a_lazily_negated_table_is_refused(name):
    with pytest.raises(TypeError, match="negated lazily"):
        call_function(filled_criterion(), random_rows([4, 2]), name, negated_lazily)


def view_into_freed(tensor, step):
    """Its address is not null, since it starts some way into the storage."""
    whole = tensor.new_zeros(4096 + step * tensor.numel())
    view = whole[4096::step].view(tensor.shape)
    whole.untyped_storage().resize_(0)
    return view


@pytest.mark.parametrize("step", [1, 2], ids=["contiguous", "strided"])
@pytest.mark.parametrize("name", ["input", *OPERANDS])
def test_a_view_into_freed_storage_is_refused(name, step):
    criterion = filled_criterion()
    with (
        table_unchanged(criterion),
        pytest.raises((TypeError, ValueError), match=r"freed|contiguous"),
    ):
        call_function(criterion, random_rows([4, 2]), name, lambda t: view_into_freed(t, step))


def test_freed_storage_is_refused_in_evaluation_in_observe_and_in_backward():
    criterion, (logits, target, index) = filled_criterion(reduction="none"), random_rows([4, 2])
    loss = criterion(logits.requires_grad_(), target, index)
    for call in (
        lambda: criterion.eval()(view_into_freed(logits, 1), target),
        lambda: criterion.observe(view_into_freed(logits, 1), index),
        lambda: loss.backward(view_into_freed(loss, 1)),
    ):
        with pytest.raises(TypeError, match="freed"):
            call()


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_loss_of_a_subclass_can_be_edited_in_place(reduction):
    criterion, rows = filled_criterion(reduction=reduction), random_rows([4, 2])
    _, expected = loss_and_gradient(copy.deepcopy(criterion), *rows)
    loss = criterion(as_tagged(rows.logits.requires_grad_()), rows.target, rows.index)
    loss /= 2
    loss.sum().backward()
    assert_identical(rows.logits.grad, expected / 2)
