"""The functional form is one call of the module, on a table that the caller keeps."""

import copy
import functools

import pytest
import torch

from softtarget_ext.functional import soft_target_cross_entropy
from tests.support.batches import class_weights, loss_and_gradient, random_rows
from tests.support.tables import assert_identical, assert_same_table, filled_criterion

OPTIONS = {
    "beta": 0.25,
    "gamma": 0.875,
    "burn_in": 1,
    "update_every": 3,
    "weight": class_weights(),
    "ignore_index": 3,
    "reduction": "none",
    "label_smoothing": 0.2,
    "init": "label",
    "lagged": True,
    "backend": "torch",
}


def assert_function_is_module(module_options, function_options, record=True):
    module = filled_criterion(**module_options)
    owner = copy.deepcopy(module)
    function = functools.partial(
        soft_target_cross_entropy, ema=owner.ema, visits=owner.visits, **function_options
    )
    rows = random_rows([0, 1, 2, 3, 4, 5, 4])
    rows.target[rows.index == 2] = 3
    assert_identical(
        loss_and_gradient(functools.partial(function, record=record), *rows),
        loss_and_gradient(functools.partial(module, record=record), *rows),
    )
    assert_same_table(owner, module)


@pytest.mark.parametrize("record", [True, False])
def test_the_defaults_are_the_modules(record):
    assert_function_is_module({}, {}, record)


@pytest.mark.parametrize("name", OPTIONS)
def test_each_option_means_what_it_does_in_the_module(name):
    assert_function_is_module({name: OPTIONS[name]}, {name: OPTIONS[name]})


def test_rates_can_be_tensors():
    tensors = {
        "beta": torch.tensor(0.25, dtype=torch.float64),
        "gamma": torch.tensor(0.875, requires_grad=True),
    }
    assert_function_is_module({"beta": 0.25, "gamma": 0.875}, tensors)
