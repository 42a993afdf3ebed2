"""Where the table lives, and what casts and moves leave of it."""

import copy

import pytest
import torch
from torch import nn

from softtarget_ext import SoftTargetLoss
from softtarget_ext.functional import soft_target_cross_entropy
from tests.support.batches import CLASSES, class_weights, random_rows
from tests.support.tables import (
    assert_identical,
    assert_same_table,
    filled_criterion,
    table_unchanged,
)

CONVERSIONS = {
    "half": nn.Module.half,
    "bfloat16": nn.Module.bfloat16,
    "double": nn.Module.double,
    "to-dtype": lambda module: module.to("cpu", torch.bfloat16),
    "type": lambda module: module.type(torch.HalfTensor),
    "channels-last": lambda module: module.to(memory_format=torch.channels_last),
    "to-meta-and-back": lambda module: module.to("meta").to_empty(device="cpu"),
}


@pytest.mark.parametrize("convert", CONVERSIONS.values(), ids=CONVERSIONS)
def test_converting_a_parent_leaves_the_table_and_the_rates_exact(convert):
    criterion = filled_criterion(beta=0.99, gamma=0.3)
    duplicate = copy.deepcopy(criterion)
    convert(nn.Sequential(nn.Linear(2, CLASSES), criterion))
    assert (criterion.ema.dtype, criterion.visits.dtype) == (torch.float32, torch.int32)
    rows = random_rows([4, 2])
    assert_identical(criterion(*rows), duplicate(*rows))
    assert_same_table(criterion, duplicate)


def test_the_table_is_neither_a_parameter_nor_a_buffer():
    # An optimiser would step the one, and DDP would overwrite the other.
    criterion = filled_criterion()
    assert [*criterion.parameters(), *criterion.buffers()] == []


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_meta_call_gives_a_shape_and_harms_nothing(reduction):
    criterion = filled_criterion(weight=class_weights(), reduction=reduction)
    duplicate = copy.deepcopy(criterion)
    rows = random_rows([4, 2])
    logits, target, index = rows.to("meta")
    loss = criterion(logits.requires_grad_(), target, index)
    loss.sum().backward()
    criterion.observe(logits, index)
    assert loss.is_meta
    assert loss.shape == ((2,) if reduction == "none" else ())
    assert_identical(criterion(*rows), duplicate(*rows))
    assert_same_table(criterion, duplicate)


def test_a_meta_call_of_the_functional_form():
    owner = filled_criterion()
    with table_unchanged(owner):
        loss = soft_target_cross_entropy(*random_rows([4]).to("meta"), owner.ema, owner.visits)
    assert loss.is_meta


@pytest.mark.parametrize("to_empty", [False, True], ids=["follows-logits", "to_empty"])
def test_a_criterion_built_on_the_meta_device_starts_from_zero(to_empty):
    with torch.device("meta"):
        criterion = SoftTargetLoss(6, CLASSES, burn_in=0, beta=0.1)
    assert criterion.ema.is_meta
    criterion.gamma = 0.9
    if to_empty:
        criterion.to_empty(device="cpu")
    expected = SoftTargetLoss(6, CLASSES, burn_in=0, beta=0.1, gamma=0.9)
    rows = random_rows([4, 4, 4])
    assert_identical(criterion(*rows), expected(*rows))
    assert_same_table(criterion, expected)


@pytest.mark.parametrize(
    ("num_samples", "size"),
    [(10**12, "4,004,000.0 GB"), (2**62, "GB")],
    ids=["beyond-memory", "beyond-int64"],
)
def test_a_table_too_large_says_how_large(num_samples, size):
    with pytest.raises(torch.OutOfMemoryError, match=f"num_samples={num_samples} .*{size}"):
        SoftTargetLoss(num_samples, 1000)


def test_reset_forgets_everything_in_place():
    criterion = filled_criterion()
    ema, visits = criterion.ema, criterion.visits
    criterion.reset()
    assert criterion.ema is ema
    assert criterion.visits.is_set_to(visits)
    assert_same_table(criterion, SoftTargetLoss(6, CLASSES))
