"""The dense kernel's index arithmetic, for rows staged in shared memory or taken in chunks."""

import copy

import pytest
import torch

from softtarget_ext import SoftTargetLoss
from softtarget_ext._operands import labels_in
from tests.backends.emulator.boundaries import dense_boundaries, staged_boundary
from tests.support.backends import backend_parameters
from tests.support.batches import loss_and_gradient, offset_copy, random_rows
from tests.support.comparison import Comparison
from tests.support.tables import assert_identical

pytestmark = pytest.mark.parametrize(
    "backend",
    [parameter for parameter in backend_parameters() if parameter.values[0].name == "cuda"],
    indirect=True,
)

CHUNK = dense_boundaries()[-1]


@pytest.mark.parametrize(
    ("classes", "dtype"),
    [
        (1001, torch.bfloat16),  # one warp, and several rows to a block
        (1027, torch.float16),  # a second warp with less than a pack
        (1028, torch.bfloat16),  # packs of 4, so rows start at two alignments
        (staged_boundary(), torch.bfloat16),
        (staged_boundary() + 1, torch.bfloat16),  # a chunk in which some warps have nothing
        (2 * CHUNK + 4, torch.float16),
    ],
)
def test_a_staged_row_has_the_same_bits_at_any_alignment(backend, classes, dtype):
    comparison = Comparison(backend, num_classes=classes, label_smoothing=0.1).filled()
    other = copy.deepcopy(comparison.criterion)
    rows = random_rows([4, 2, 4, 0] if classes < CHUNK else [4, 2, 4], classes, dtype=dtype)
    rows.target[[0, 2]], rows.target[1] = 0, classes - 1
    rows.logits[0, -1] = rows.logits[1, 0] = 15
    expected = comparison.step(rows)

    logits, labels, index = rows.to(backend.device)
    shifted = loss_and_gradient(other, offset_copy(logits), labels, index)
    assert_identical([each.cpu() for each in shifted], expected)
    assert_identical(other.ema, comparison.criterion.ema)


def test_the_first_of_equal_probabilities_in_several_chunks_is_the_label(backend):
    classes = 2 * CHUNK + 8
    criterion = SoftTargetLoss(1, classes, backend=backend.name)
    logits, target = torch.zeros(2, 1, classes, device=backend.device)
    target[0, 5::CHUNK] = 1 / 3  # all in one thread
    criterion(logits, target, [0])
    assert labels_in(criterion.state_dict()["visits"]).tolist() == [5]
