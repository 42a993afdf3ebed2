"""Distillation on a GPU, eager, compiled and captured, against the torch back end in float64."""

import pytest
import torch
import torch.nn.functional as F

from softtarget_ext import DistillationLoss
from softtarget_ext._ops.distillation import draw_with_seeds
from softtarget_ext.functional import draw_classes
from tests.gpu.steps import (
    DEVICE,
    ROWS,
    CapturedStep,
    assert_same_bits,
    fitted,
    forbidding_synchronisation,
    rehearsed,
)
from tests.gpu.test_linear import each_mode, make_head_batches, step_in, take_head_step, unfused
from tests.support.distillation import Lesson, totals_of
from tests.support.metrics import assert_metrics

pytestmark = rehearsed

DRAWS = 64
each_temperature = pytest.mark.parametrize("temperature", [1, 2.5])
each_call = pytest.mark.parametrize(
    "call", [DistillationLoss.linear, unfused], ids=["linear", "logits"]
)


def make_lessons(count, rows, classes):
    """Input, weight, labels and draws. Some rows have no teacher, and ignored ones garbage."""
    lessons = []
    for input, weight, labels, _ in make_head_batches(count, rows, classes, torch.float32):
        drawn = torch.randint(classes, (rows, DRAWS), device=DEVICE)
        drawn[1::5], drawn[labels == -100] = -1, 2**40
        lessons.append((input, weight, labels, drawn))
    return lessons


def check_training(backend, call, mode, rows, classes, autocast, **options):
    criterion, reference = (
        DistillationLoss(backend=name, **options).to(DEVICE) for name in (backend.name, "torch")
    )
    lessons = make_lessons(3, *fitted(rows, classes))
    step = step_in(mode, criterion, lessons[0], call, autocast)
    for gamma, (input, weight, *rest) in zip((0.5, 1, 0.25), lessons, strict=True):
        criterion.gamma = reference.gamma = gamma  # which a graph must not have frozen
        actual = step(input, weight, *rest)
        expected = take_head_step(unfused, reference, input.double(), weight.double(), *rest)
        tolerances = 2e-5, *[2 * torch.finfo(autocast).eps] * 2
        for ours, exact, tolerance in zip(actual, expected, tolerances, strict=True):
            assert ours.dtype is torch.float32
            assert (ours - exact).norm() <= tolerance * exact.norm()


@each_temperature
@each_call
@each_mode
def test_under_autocast_with_an_odd_vocabulary(backend, mode, call, temperature):
    check_training(backend, call, mode, ROWS, 50_257, torch.bfloat16, temperature=temperature)


@each_temperature
@pytest.mark.parametrize("mode", ["eager", "captured"])
def test_linear_in_several_chunks_of_float16(backend, mode, temperature):
    options = {"temperature": temperature, "label_smoothing": 0.1}
    check_training(backend, DistillationLoss.linear, mode, 2500, 1001, torch.float16, **options)


@each_temperature
@pytest.mark.parametrize("call", ["linear", "logits"])
def test_each_replay_adds_to_the_totals(backend, call, temperature):
    criterion = DistillationLoss(backend=backend.name, temperature=temperature).to(DEVICE)
    lessons, totals = make_lessons(2, *fitted(ROWS, 1001)), torch.zeros(5, device=DEVICE)

    def loss(criterion, input, weight, *rest):
        if call == "linear":
            return criterion.linear(input, weight, *rest, totals=totals)
        return criterion(F.linear(input, weight), *rest, totals=totals)

    step = step_in("captured", criterion, lessons[0], loss)
    totals.zero_()
    expected = 0
    for input, weight, *rest in lessons:
        step(input, weight, *rest)
        expected += totals_of(Lesson(F.linear(input, weight), *rest))
    assert_metrics(totals, expected)


@each_temperature
@pytest.mark.usefixtures("fresh_choice")  # in a rehearsal, draw_classes picks the stand-in
def test_neither_drawing_nor_the_loss_waits_for_the_device(backend, temperature):
    criterion = DistillationLoss(backend=backend.name, temperature=temperature).to(DEVICE)
    ((input, weight, labels, _),) = make_lessons(1, *fitted(ROWS, 1001))
    logits, totals = F.linear(input, weight).requires_grad_(), torch.zeros(5, device=DEVICE)

    def step():
        drawn = draw_classes(logits, temperature=temperature, generator=torch.Generator())
        criterion(logits, labels, drawn, totals=totals).backward()

    step()  # the self-check waits
    with forbidding_synchronisation():
        step()
    assert totals[4] == 2 * (labels != -100).sum()


@each_temperature
def test_captured_draws_are_eagers(backend, temperature):
    def draw(_, logits, seeds):
        return draw_with_seeds(logits, seeds, DRAWS, temperature, backend.name)

    rows, classes = fitted(ROWS, 50_257)
    with torch.device(DEVICE):
        batches = [(torch.randn(rows, classes).bfloat16(), torch.randperm(rows)) for _ in range(2)]
    replay = CapturedStep(None, batches[0], draw)
    for batch in batches:
        assert_same_bits(replay(*batch), draw(None, *batch))


@pytest.mark.parametrize("mode", ["captured", "default", "reduce-overhead"])
def test_each_call_of_a_graph_draws_anew(mode):
    logits = torch.randn(fitted(ROWS, 50_257), device=DEVICE)
    if mode == "captured":
        draw = CapturedStep(None, [logits], lambda _, logits: draw_classes(logits, DRAWS))
    else:
        torch.compiler.reset()
        draw = torch.compile(draw_classes, fullgraph=True, mode=mode)
    results = torch.stack([draw(logits).clone() for _ in range(4)])
    assert len(results.unique(dim=0)) == 4
    for drawn in results:
        counts = torch.zeros_like(logits).scatter_add_(
            1, drawn.long(), torch.ones_like(drawn).float()
        )
        assert ((counts - DRAWS * logits.softmax(1)).abs() < 2).all()
