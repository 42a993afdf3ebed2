"""A device-side assertion ends a process's use of the GPU, so each gets a process of its own."""

import subprocess
import sys

import pytest

from tests.support.backends import GPU

pytestmark = pytest.mark.gpu

PROGRAM = """
import torch
from softtarget_ext import SoftTargetLoss

torch.set_default_device("{device}")
criterion = SoftTargetLoss(4, 10, draws={draws}, backend="{backend}")
{damage}
criterion(torch.zeros(3, 10), torch.tensor({labels}), torch.tensor({index})).item()
"""


DISTILLATION = """
import torch
from softtarget_ext import DistillationLoss

torch.set_default_device("{device}")
criterion = DistillationLoss(backend="{backend}")
criterion(torch.zeros(1, 10), torch.tensor([0]), torch.tensor([{drawn}])).item()
"""


def failure_of(backend, draws, labels=(0, 1, 2), index=(0, 1, 2), damage=""):
    values = {"labels": labels, "index": index, "damage": damage}
    return assertion_in(PROGRAM.format(device=GPU, backend=backend.name, draws=draws, **values))


def assertion_in(program):
    """The output of a process that must end in a device-side assertion."""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode != 0
    assert "device-side assert" in result.stderr
    return result.stdout + result.stderr


@pytest.mark.parametrize(
    ("culprit", "labels", "index"),
    [
        ("index", [0, 1, 2], [0, 4, 1]),
        ("index", [0, 1, 2], [0, -1, 1]),
        ("index", [0, 1, 2], [0, 2**32, 1]),  # in range if it were narrowed first
        ("target", [0, 1, 10], [0, 1, 1]),  # in a sample's second row
        ("target", [0, -(2**32), 2], [0, 1, 2]),
    ],
)
def test_a_value_out_of_range_trips_an_assertion_that_names_it(
    backend, draws, culprit, labels, index
):
    assert f"SoftTarget: {culprit} must be in" in failure_of(backend, draws, labels, index)


@pytest.mark.parametrize(
    "damage", ["drawn[2, -1] = 10", "drawn[2, 0] = -(2**31)", "visits[2] = -1"]
)
def test_a_damaged_sampled_table_trips_an_assertion(backend, damage):
    damage = f"criterion.visits.fill_(criterion.burn_in + 1); criterion.{damage}"
    assert "SoftTarget: the table is damaged" in failure_of(backend, 16, damage=damage)


@pytest.mark.parametrize("drawn", [[3, -1], [0, 2**32]])
def test_distillation_from_a_draw_out_of_range_trips_an_assertion(backend, drawn):
    program = DISTILLATION.format(device=GPU, backend=backend.name, drawn=drawn)
    assert "must be in [0, num_classes)" in assertion_in(program)
