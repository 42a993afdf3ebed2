"""The sampled pass and backward take padded rows, and neither read nor write the padding."""

import math

import pytest
import torch

from softtarget_ext._backends import BACKENDS
from softtarget_ext._operands import Batch, Outputs, TableRows, Updates, gradient_dtype
from tests.support.batches import CLASSES, FLOAT_TYPES, class_weights, random_rows
from tests.support.operators import rule_of
from tests.support.tables import DRAWS, assert_identical, filled_criterion

# It would be the largest logit of any row that read it, and any arithmetic would change it.
POISON = 2.0**10


class Padded:
    """Makes matrices of one row stride, whose padding must hold the poison afterwards."""

    def __init__(self, stride):
        self.stride = stride
        self.paddings = []

    def __call__(self, values):
        rows, classes = values.shape
        buffer = values.new_full((rows, self.stride), POISON)
        self.paddings.append(buffer[:, classes:])
        return buffer[:, :classes].copy_(values)

    def assert_padding_is_intact(self):
        for padding in self.paddings:
            assert padding.eq(POISON).all()


def pass_and_backward(backend, criterion, rows, place, in_place):
    """Everything that the two write, with each matrix put in memory by ``place``."""
    kernels, count = BACKENDS[backend.name], len(rows.index)
    logits, target, index = rows.to(backend.device)
    blank = torch.full_like(logits, math.nan)
    logits = place(logits)
    wide = gradient_dtype(logits)
    gradient = logits if in_place and wide is logits.dtype else place(blank.to(wide))
    floats, integers = blank.float(), criterion.visits
    outputs = Outputs(floats.new_empty(count), gradient, floats.new_empty(2, count))
    updates = Updates(*(integers.new_empty(shape) for shape in ([count, DRAWS], count, count)))
    table_rows = TableRows(criterion.drawn, criterion.visits, None, index)
    batch = Batch(logits, target, index)
    kernels.sampled_pass(batch, table_rows, rule_of(criterion), updates, outputs)

    saved = gradient.clone()
    result = logits if in_place else place(blank)
    upstream = (1.0 + torch.arange(count) % 3).to(floats)
    kernels.backward(gradient, outputs.factors, upstream, result)
    recorded = [field[updates.visits != 0] for field in updates]
    return outputs.loss, outputs.factors, saved, result, updates.visits, *recorded


def assert_padding_changes_nothing(backend, criterion, rows, stride, in_place):
    padded = Padded(stride)
    assert_identical(
        pass_and_backward(backend, criterion, rows, padded, in_place),
        pass_and_backward(backend, criterion, rows, torch.clone, in_place),
    )
    padded.assert_padding_is_intact()


@pytest.mark.parametrize("in_place", [False, True], ids=["apart", "in-place"])
@pytest.mark.parametrize(
    ("classes", "stride", "dtype"),
    [
        *((CLASSES, 16, dtype) for dtype in FLOAT_TYPES),  # as the fused head pads
        (CLASSES, 11, torch.bfloat16),  # one access could hold parts of two rows
        (1, 8, torch.float32),
        (1000, 1003, torch.float32),  # whole packs, which start at every alignment
        (1001, 1008, torch.float16),
        (1001, 9000, torch.bfloat16),  # some GPU blocks of backward get nothing but padding
        (60_001, 60_008, torch.bfloat16),  # longer than a GPU's shared memory
    ],
)
def test_padded_rows_have_the_bits_of_contiguous_ones(backend, classes, stride, dtype, in_place):
    options = {"draws": DRAWS, "reduction": "none", "device": backend.device}
    criterion = filled_criterion(classes, **options)
    rows = random_rows([4, 2, 1, 4, 5], classes, dtype=dtype)
    rows.target[1], rows.logits[3, 0] = -100, math.nan
    assert_padding_changes_nothing(backend, criterion, rows, stride, in_place)


@pytest.mark.parametrize(("classes", "stride"), [(CLASSES, 16), (1001, 1008)])
def test_probability_targets_stay_contiguous(backend, classes, stride):
    options = {"weight": class_weights(classes), "init": "label", "label_smoothing": 0.1}
    criterion = filled_criterion(
        classes, draws=DRAWS, reduction="none", device=backend.device, **options
    )
    rows = random_rows([4, 2, 0], classes, dtype=torch.bfloat16, probabilities=True)
    assert_padding_changes_nothing(backend, criterion, rows, stride, in_place=True)


def test_one_padded_row(backend):
    criterion = filled_criterion(draws=DRAWS, reduction="none", device=backend.device)
    assert_padding_changes_nothing(backend, criterion, random_rows([4]), 16, in_place=True)


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize(("count", "classes", "stride"), [(1501, 3, 5), (9, 1001, 1008)])
def test_backward_scales_each_class_of_a_padded_row_once(backend, count, classes, stride, dtype):
    padded = Padded(stride)
    result = padded(torch.randn(count, classes).to(backend.device, dtype))
    gradient = padded(result.float()) if dtype is torch.float16 else result
    upstream = torch.randint(1, 4, (count,)).float().to(backend.device)
    expected = (gradient * upstream[:, None]).to(dtype)
    BACKENDS[backend.name].backward(gradient, upstream.new_ones(2, count), upstream, result)
    assert_identical(result, expected)
    padded.assert_padding_is_intact()
