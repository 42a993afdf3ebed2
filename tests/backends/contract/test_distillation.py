"""``DistillationLoss`` and its fused head against float64, and the teacher's draws."""

import math

import pytest
import torch

from softtarget_ext import DistillationLoss
from softtarget_ext._backends import reference
from softtarget_ext._ops import distillation, linear
from softtarget_ext._ops.distillation import draw_with_seeds
from tests.backends.contract.test_sampled_statistics import GROUPS, LIMIT, bias
from tests.support.backends import CPU, BackendUnderTest
from tests.support.batches import CLASSES, class_weights
from tests.support.comparison import assert_gradient, assert_loss
from tests.support.distillation import (
    Lesson,
    assert_head_is_right,
    expected_of,
    make_head,
    make_lesson,
    totals_of,
)
from tests.support.metrics import assert_metrics
from tests.support.tables import DRAWS, assert_identical

each_temperature = pytest.mark.parametrize("temperature", [1, 3])
OPTIONS = {"gamma": 0.75, "weight": class_weights(), "label_smoothing": 0.1}


def check_step(backend, lesson, **options):
    criterion = DistillationLoss(backend=backend.name, **options)
    logits, target, drawn = lesson.to(backend.device)
    loss = criterion(logits.requires_grad_(), target, drawn)
    upstream = torch.randn_like(loss)
    (gradient,) = torch.autograd.grad(loss, logits, upstream)
    expected = expected_of(lesson, upstream, **options)
    assert_loss(loss, expected)
    assert_gradient(gradient, expected)
    return loss


@each_temperature
@pytest.mark.parametrize(
    ("lesson", "options"),
    [
        ({}, {}),
        ({"dtype": torch.bfloat16}, OPTIONS),
        ({"dtype": torch.float16}, OPTIONS | {"reduction": "none"}),
        ({"probabilities": True}, OPTIONS),
        ({"classes": 2500, "draws": 256}, {"reduction": "sum"}),
        ({"draws": 1}, {"gamma": 0}),
    ],
    ids=["usual", "bfloat16", "float16", "probabilities", "long", "no-share"],
)
def test_the_loss_follows_the_formula(backend, temperature, lesson, options):
    check_step(backend, make_lesson(**lesson), temperature=temperature, **options)


@pytest.mark.parametrize("temperature", [1, 0.5])
def test_masked_draws_and_a_masked_label_with_no_share_count_for_nothing(backend, temperature):
    lesson = make_lesson()
    lesson.target[[0, 3, 4]] = 0
    lesson.drawn[[0, 3, 4], :2] = 0
    lesson.logits[[0, 3, 4], 0] = torch.tensor([-math.inf, -1e9, torch.finfo().min])
    loss = check_step(backend, lesson, gamma=1, temperature=temperature, reduction="none")
    assert (loss < 100).all()


@each_temperature
@pytest.mark.parametrize(
    ("dtype", "options", "keywords"),
    [
        (torch.float32, OPTIONS | {"reduction": "none"}, {"logit_scale": 0.5, "softcap": 2.0}),
        (torch.bfloat16, OPTIONS, {}),
        (torch.float16, {"reduction": "sum"}, {"logit_scale": 2}),
    ],
    ids=["float32", "bfloat16", "float16"],
)
def test_the_head_follows_the_formula(monkeypatch, backend, temperature, dtype, options, keywords):
    monkeypatch.setattr(linear, "CPU_CHUNK_ROWS", 2)
    monkeypatch.setattr(linear, "GPU_CHUNK_ROWS", 2)
    options = options | {"temperature": temperature}
    criterion = DistillationLoss(backend=backend.name, **options)
    input, weight, bias = head = make_head(dtype=dtype, device=backend.device)
    _, target, drawn = make_lesson().to(backend.device)
    loss = criterion.linear(input, weight, target, drawn, linear_bias=bias, **keywords)
    upstream = torch.randn_like(loss)
    results = loss, *torch.autograd.grad(loss, head, upstream)
    rounding = max(2 * torch.finfo(dtype).eps, 2e-6)
    assert_head_is_right(results, head, target, drawn, upstream, rounding, **options, **keywords)


@each_temperature
def test_both_calls_add_their_metrics_once(monkeypatch, backend, temperature):
    monkeypatch.setattr(linear, "CPU_CHUNK_ROWS", 2)
    options = OPTIONS | {"temperature": temperature, "reduction": "none"}  # backward recomputes
    criterion = DistillationLoss(backend=backend.name, **options)
    input, weight, _ = make_head(device=backend.device)
    logits, (_, target, drawn) = input @ weight.T, make_lesson().to(backend.device)
    target[0] = logits[0].argmax()
    expected = totals_of(Lesson(logits, target, drawn))
    totals = torch.zeros(5, device=backend.device)
    criterion(logits, target, drawn, totals=totals).sum().backward()
    assert_metrics(totals, expected)
    criterion.linear(input, weight, target, drawn, totals=totals).sum().backward()
    assert_metrics(totals, 2 * expected)


def draw(backend, logits, seeds, draws=DRAWS, temperature=1.0):
    operands = logits.to(backend.device), seeds.to(backend.device)
    return draw_with_seeds(*operands, draws, temperature, backend.name).cpu()


def counts_of(drawn, classes):
    return torch.nn.functional.one_hot(drawn.long(), classes).sum(1)


def bias_of_draws(backend, temperature, rows=1000, classes=24):
    logits = (2 * torch.randn(classes)).bfloat16()
    drawn = draw(backend, logits.repeat(rows, 1), torch.arange(rows), 8, temperature)
    expected = 8 * (logits.double() / temperature).softmax(0)
    by_size = (expected > expected.median()).long()
    groupings = torch.arange(classes) * GROUPS // classes, by_size
    return max(bias(counts_of(drawn, classes), expected, groups) for groups in groupings)


@each_temperature
def test_the_draws_are_unbiased(backend, temperature):
    assert bias_of_draws(backend, temperature) < LIMIT


@pytest.mark.parametrize("fault", ["temperature off by a fifth", "one seed for all rows"])
def test_the_statistics_find_a_planted_fault(monkeypatch, fault):
    tempered, systematic = distillation.tempered, reference.draw_systematically
    if fault == "one seed for all rows":
        monkeypatch.setattr(
            reference,
            "draw_systematically",
            lambda p, seeds, *rest: systematic(p, 0 * seeds, *rest),
        )
    else:
        monkeypatch.setattr(distillation, "tempered", lambda z, t: tempered(z, 1.2 * t))
    assert bias_of_draws(BackendUnderTest("torch", CPU), 3) > LIMIT


@pytest.mark.parametrize(
    ("classes", "draws", "temperature"), [(CLASSES, 1, 1), (CLASSES, 256, 0.3), (2500, 64, 3)]
)
def test_the_draws_are_even_sorted_and_never_masked(backend, classes, draws, temperature):
    logits = 3 * torch.randn(4, classes)
    logits[:, ::2] = logits[:, -1] = -math.inf
    drawn = draw(backend, logits, torch.arange(4), draws, temperature)
    counts = counts_of(drawn, classes)
    assert ((counts - draws * (logits.double() / temperature).softmax(1)).abs() < 2).all()
    assert not counts[logits.isinf()].any()
    assert (drawn.diff() >= 0).all()


def test_a_row_that_is_not_finite_has_no_draws(backend):
    logits = torch.randn(4, CLASSES)
    logits[0, 3], logits[1, 9], logits[3] = math.nan, math.inf, -math.inf
    drawn = draw(backend, logits, torch.arange(4))
    assert (drawn[[0, 1, 3]] == -1).all()
    assert (drawn[2] >= 0).all()


def test_a_rows_draws_depend_on_its_seed_and_not_on_the_batch(backend):
    logits = torch.randn(2500).repeat(4, 1)
    seeds = torch.tensor([0, 2**32, -(2**63), 2**63 - 1])
    drawn = draw(backend, logits, seeds, 64)
    assert len(drawn.unique(dim=0)) == 4
    assert_identical(draw(backend, logits[:2], seeds[[3, 1]], 64), drawn[[3, 1]])
