"""The sizes at which some kernel takes another path."""

import re

import pytest
import torch

from softtarget_ext._backends.triton import tiles
from tests.backends.emulator import boundaries
from tests.support.batches import class_weights, random_rows
from tests.support.docs import ROOT


def cpu_boundaries():
    """The widest vector, and the block of such vectors that is summed on its own."""
    source = "".join((ROOT / "csrc/cpu" / name).read_text() for name in ("simd.h", "row.h"))
    lanes = max(map(int, re.findall(r"int kLanes = (\d+)", source)))
    return [lanes, lanes * int(re.search(r"kVectorsPerBlock = (\d+)", source)[1])]


def on_both_sides(largest_counts):
    return sorted({count + step for count in largest_counts for step in (0, 1)})


CLASS_COUNTS = [
    1,  # the loss and the gradient are zero
    3,  # less than the narrowest CPU vector
    1028,  # several warps, in packs of 4
    *on_both_sides(
        [
            *cpu_boundaries(),
            *boundaries.dense_boundaries(),
            *boundaries.sampled_boundaries(item_size=4),
            *tiles.class_boundaries(),
        ]
    ),
    262_144,  # a language model's vocabulary: many chunks, and long sums
]


def at_the_edges(rows):
    """Put labels and largest logits where a loop that stops short would miss them."""
    rows.logits[0, -1] = rows.logits[1, 0] = 15
    if not rows.target.is_floating_point():
        rows.target[rows.index == rows.index[0]], rows.target[1] = 0, rows.logits.shape[1] - 1
    return rows


@pytest.mark.parametrize(
    ("classes", "dtype"),
    [
        *((classes, torch.float32) for classes in CLASS_COUNTS),
        *((classes, torch.bfloat16) for classes in on_both_sides(boundaries.sampled_boundaries(2))),
    ],
)
def test_class_counts(compare, classes, dtype):
    comparison = compare(num_classes=classes).filled()
    rows = at_the_edges(random_rows([4, 2, 4, 0], classes, dtype=dtype))
    rows.target[3] = -100
    comparison.step(rows)


@pytest.mark.parametrize(
    ("classes", "dtype", "probabilities"),
    [
        (31, torch.bfloat16, False),  # the longest tail of every CPU vector
        (31, torch.float16, True),
        (1000, torch.bfloat16, True),
        (1000, torch.float16, False),
        (16_388, torch.float16, True),  # one pack in a last chunk
        (50_257, torch.bfloat16, False),  # several chunks, in packs of 1
        (250_000, torch.float32, False),  # smoothing adds many small terms to one large one
    ],
)
def test_class_counts_with_options(compare, classes, dtype, probabilities):
    options = {"weight": class_weights(classes), "label_smoothing": 0.1}
    comparison = compare(num_classes=classes, weighs_by_confidence=True, **options)
    rows = random_rows([4, 1], classes, dtype=dtype, probabilities=probabilities)
    comparison.filled().step(at_the_edges(rows), upstream=torch.tensor(3.0))


@pytest.mark.parametrize("classes", [17, 16_385])
def test_observe(compare, classes):
    comparison = compare(num_classes=classes).filled()
    comparison.observe(at_the_edges(random_rows([4, 0], classes)))


@pytest.mark.parametrize(
    "count",
    [
        17,  # one row in a second block
        300,  # past the CPU's threading grain, and the CUDA reduction's first warp
    ],
)
def test_row_counts(compare, count):
    comparison = compare(num_samples=count, weight=class_weights()).filled()
    comparison.step(random_rows(torch.randperm(count)))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_an_empty_batch(compare, reduction):
    comparison = compare(reduction=reduction).filled()
    comparison.step(random_rows([]))
    comparison.observe(random_rows([]))
