"""Triton's pass writes the finished gradient, and backward touches only the rows that change."""

import math

import pytest
import torch

from softtarget_ext._backends import BACKENDS
from softtarget_ext._backends.triton import tiles
from tests.support.backends import backend_parameters
from tests.support.batches import class_weights, random_rows
from tests.support.comparison import Comparison
from tests.support.tables import assert_identical, each_table

pytestmark = pytest.mark.parametrize(
    "backend", [each for each in backend_parameters() if "triton" in each.id], indirect=True
)


@each_table
@pytest.mark.parametrize("record", [True, False])
@pytest.mark.parametrize("weight", [None, class_weights()], ids=["plain", "weighted"])
def test_a_mean_leaves_scales_of_exactly_one(backend, monkeypatch, draws, weight, record):
    def backward(gradient, factors, *rest):
        scales.extend(factors[0].tolist())
        original(gradient, factors, *rest)

    scales, original = [], BACKENDS["triton"].backward
    monkeypatch.setattr(BACKENDS["triton"], "backward", backward)
    rows = random_rows([4, 2, 0, 1, 3])
    rows.target[[1, 3]] = -100
    Comparison(backend, draws=draws, weight=weight).filled().step(rows, record=record)
    assert scales == [1, 0, 1, 0, 1]


def test_the_count_takes_every_row_of_a_long_batch(backend):
    from softtarget_ext._backends.triton.reduction import Count, launch_count

    rows, weight = 5000, class_weights().to(backend.device)
    labels = torch.randint(10, (rows,), device=backend.device)
    terms = torch.zeros(2 * rows + 1, device=backend.device)
    launch_count(terms.get_device(), Count(labels, weight, terms, rows, 10, 3))
    assert terms[-1] == (1 / weight[labels[labels != 3]].double().sum()).float()


def test_backward_in_place_leaves_finished_rows_alone(backend):
    # An ignored row, a finished one, one of confidence 0, and one to scale. Only a row that is
    # written can lose these values, which no pass would leave in an ignored row.
    factors = torch.tensor([[0, 1, 0, 0.5], [0, 1, 1, 1]], device=backend.device)
    gradient = torch.full([4, 7], 6.0, device=backend.device)
    BACKENDS["triton"].backward(gradient, factors, torch.ones_like(gradient[0, 0]), gradient)
    assert gradient.tolist() == [[value] * 7 for value in (6, 6, 0, 3)]


@pytest.mark.parametrize(
    ("rows", "classes", "dtype", "offset"),
    [
        (300, 3, torch.bfloat16, 0),  # some rows lie inside one vector
        (9, 15, torch.bfloat16, 0),  # with a vector or without, by where the row starts
        (9, 1001, torch.bfloat16, 2),  # a shorter vector
        (5, 4099, torch.float32, 0),  # two chunks
        (5, 17, torch.float32, 1),
    ],
)
def test_backward_scales_each_class_once(backend, monkeypatch, rows, classes, dtype, offset):
    monkeypatch.setattr(tiles, "_SCALE_PROGRAMS", 2)  # so that a program takes several tiles
    storage = torch.randn(offset + rows * classes + 8).to(backend.device, dtype)
    upstream = 2.0 ** torch.randint(-1, 3, (rows,), device=backend.device)
    expected = storage.clone()
    expected[offset:-8] *= upstream.repeat_interleave(classes)
    gradient = storage[offset:-8].view(rows, classes)
    BACKENDS["triton"].backward(gradient, upstream.new_ones(2, rows), upstream, gradient)
    assert_identical(storage, expected)


@pytest.mark.parametrize("classes", [10, 1000, 50_257])
def test_backward_starts_few_programs(backend, classes):
    rows, tile = 32_768, tiles.scale_tile(classes, classes, vector=4)
    assert math.ceil(rows / tile.rows_per_program(rows)) <= 1024
