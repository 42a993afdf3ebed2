"""The sizes at which some kernel takes another path."""

import pytest
import torch

from tests.support.batches import class_weights, random_rows

CLASS_COUNTS = {
    1: "the loss and the gradient are zero",
    3: "less than the narrowest CPU vector",
    16: "whole CPU vectors, and whole packs of 4",
    17: "a tail of one lane",
    128: "the longest row for part of a CUDA warp",
    131: "the shortest rows for a whole warp",
    1024: "fills a warp",
    1028: "a team of two warps, which needs shared memory",
    4099: "a team of 256, in packs of 1",
    8192: "the longest row that Triton holds in registers",
    16_384: "the longest row that CUDA holds in registers",
    16_385: "one class in a last chunk",
    250_000: "a language model's vocabulary: many chunks, and long sums",
}


def at_the_edges(rows):
    """Put labels and largest logits where a loop that stops short would miss them."""
    rows.logits[0, -1] = rows.logits[1, 0] = 15
    if not rows.target.is_floating_point():
        rows.target[0], rows.target[1] = 0, rows.logits.shape[1] - 1
    return rows


@pytest.mark.parametrize("classes", CLASS_COUNTS)
def test_class_counts(compare, classes):
    comparison = compare(num_classes=classes).filled()
    rows = at_the_edges(random_rows([4, 2, 4, 0], classes))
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
