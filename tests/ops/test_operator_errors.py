"""Anyone can call ``torch.ops.softtarget_ext``, so it checks all that a kernel relies on."""

import math

import pytest
import torch

from tests.support.batches import CLASSES, random_rows
from tests.support.operators import loss_arguments, operator_of, update_arguments
from tests.support.tables import filled_criterion, table_unchanged

OPERATORS = {"loss": loss_arguments, "read": loss_arguments, "update": update_arguments}
each_operator = pytest.mark.parametrize("operator", OPERATORS)

SPOILERS = {
    "shorter": lambda tensor: tensor[..., :-1].clone(),
    "one-more-dimension": lambda tensor: tensor[None],
    "scalar": lambda tensor: tensor.flatten()[0],
    "empty": lambda tensor: tensor[:0],
    "narrower-type": lambda tensor: tensor.to(torch.int8),
    "complex": lambda tensor: tensor.cfloat(),
    "strided": lambda tensor: tensor.repeat_interleave(2, -1)[..., ::2],
    "expanded": lambda tensor: tensor[:1].clone().expand_as(tensor),
    "meta": lambda tensor: tensor.to("meta"),
}


def assert_refused(operator, spoil, error, message=None, probabilities=False, draws=None):
    criterion = filled_criterion(weight=torch.ones(CLASSES), draws=draws)
    rows = random_rows([4, 2, 5], probabilities=probabilities)
    arguments = OPERATORS[operator](criterion, rows)
    arguments |= spoil(arguments)
    with table_unchanged(criterion), pytest.raises(error, match=message):
        operator_of(criterion, operator)(**arguments)


@each_operator
@pytest.mark.parametrize("spoiler", SPOILERS)
@pytest.mark.parametrize(
    "name",
    ["logits", "target", "index", "ema", "visits", "label_changes", "rates", "weight"],
)
def test_every_tensor_is_checked(operator, name, spoiler):
    def spoil(arguments):
        return {name: SPOILERS[spoiler](arguments[name])}

    assert_refused(operator, spoil, (TypeError, ValueError), "must|num_classes")


@each_operator
@pytest.mark.parametrize("spoiler", [name for name in SPOILERS if name != "shorter"])
@pytest.mark.parametrize("name", ["drawn", "visits", "labels"])
def test_a_sampled_table_is_checked(operator, name, spoiler):
    def spoil(arguments):
        return {name: SPOILERS[spoiler](arguments[name])}

    assert_refused(operator, spoil, (TypeError, ValueError), f"{name} must", draws=4)


@each_operator
@pytest.mark.parametrize(
    "spoiler", [*SPOILERS.values(), torch.Tensor.half], ids=[*SPOILERS, "half"]
)
def test_probabilities_are_checked(operator, spoiler):
    def spoil(arguments):
        return {"target": spoiler(arguments["target"])}

    assert_refused(operator, spoil, (TypeError, ValueError), "target must", probabilities=True)


@each_operator
@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("burn_in", -1, ValueError),
        ("burn_in", 2**31 - 1, ValueError),  # one more visit would overflow
        ("update_every", 0, ValueError),  # kernels divide by it
        ("update_every", 2**32, ValueError),  # 0 as an int32
        ("label_smoothing", math.nan, ValueError),
        ("backend", "gpu", ValueError),
        ("target", torch.tensor([0, 0, CLASSES]), IndexError),
        ("index", torch.tensor([0, 0, 6]), IndexError),
        ("index", torch.tensor([0, 0, -1]), IndexError),
    ],
)
def test_values_are_checked(operator, name, value, error):
    assert_refused(operator, lambda _: {name: value}, error, name)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("target", None, TypeError),
        ("reduction", "average", ValueError),
        ("loss_dtype", torch.int8, TypeError),
        ("loss_dtype", torch.float64, TypeError),
    ],
)
def test_the_request_is_checked(name, value, error):
    assert_refused("loss", lambda _: {name: value}, error, f"{name} must")


@pytest.mark.parametrize("shape", [(2**30 + 1, 1), (1, 2**30 + 1)])
def test_sizes_beyond_the_kernels_integers(shape):
    def spoil(_):
        # These take no memory, and meet the same checks.
        return {
            "logits": torch.empty(shape, device="meta"),
            "ema": torch.empty(6, shape[1], device="meta"),
        }

    assert_refused("loss", spoil, ValueError, r"at most 2\*\*30")
