"""Each option is declared once, and every layer takes it from there."""

import inspect

import numpy as np
import pytest
import torch

from softtarget_ext import SoftTargetLoss, functional
from softtarget_ext._backends import BACKENDS
from softtarget_ext._options import BACKEND_NAMES, Options, make_options

DEFAULTS = make_options()._asdict()
LOSSES = [getattr(functional, name) for name in functional.__all__ if name != "draw_classes"]


@pytest.mark.parametrize("function", [SoftTargetLoss, *LOSSES])
def test_public_signatures_have_the_declared_defaults(function):
    parameters = inspect.signature(function).parameters
    defaults = {name: each.default for name, each in parameters.items() if name in DEFAULTS}
    assert len(defaults) >= 8
    assert defaults.items() <= DEFAULTS.items()


def test_the_constructor_passes_every_option_on():
    given = {
        "burn_in": 5,
        "update_every": 3,
        "ignore_index": 1,
        "label_smoothing": 0.25,
        "init": "label",
        "lagged": True,
        "check_labels": False,
        "reduction": "sum",
        "online": False,
        "backend": "torch",
        "sync": False,
    }
    criterion = SoftTargetLoss.self_adaptive(1, 2, **given)
    assert {name: getattr(criterion, name) for name in given} == given
    assert [name for name in DEFAULTS if getattr(criterion._options, name) == DEFAULTS[name]] == []


@pytest.mark.parametrize("name", ["shard", "lagged", "online", "check_labels", "sync"])
def test_a_flag_takes_only_what_is_plainly_true_or_false(name):
    for value in (False, True):
        for kind in (bool, int, np.bool_, np.int64, torch.tensor):
            assert getattr(SoftTargetLoss(1, 2, draws=1, **{name: kind(value)}), name) is value
    for value in ("no", "", None, 2, 0.5, [], torch.tensor([True, False])):
        with pytest.raises((TypeError, ValueError), match=f"{name} must be True or False"):
            SoftTargetLoss(1, 2, draws=1, **{name: value})


def test_the_operators_take_every_option_by_name():
    schema = torch.ops.softtarget_ext.dense_update.default._schema
    assert tuple(each.name for each in schema.arguments if each.kwarg_only) == Options._fields


def test_every_back_end_can_be_named():
    assert ("auto", *BACKENDS) == BACKEND_NAMES
