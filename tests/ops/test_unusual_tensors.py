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
    twin = copy.deepcopy(criterion)
    rows = random_rows([4, 2])
    assert call_function(criterion, rows, name, convert).item() == call_function(twin, rows).item()
    assert_same_table(criterion, twin)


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
