"""``DistillationLoss`` as a module: its input, its options, and its refusals."""

import copy
import functools
import io
import math
import pickle
import pickletools

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from softtarget_ext import DistillationLoss
from softtarget_ext._ops import linear
from tests.support.batches import CLASSES, class_weights, loss_and_gradient
from tests.support.comparison import assert_gradient, assert_loss
from tests.support.distillation import (
    IGNORED_ROW,
    UNTAUGHT_ROW,
    Lesson,
    assert_head_is_right,
    expected_of,
    make_head,
    make_lesson,
    totals_of,
)
from tests.support.metrics import assert_metrics
from tests.support.tables import assert_identical

each_temperature = pytest.mark.parametrize("temperature", [1, 3])
OPTIONS = {
    "gamma": 0.75,
    "temperature": 2.0,
    "weight": class_weights(),
    "ignore_index": 3,
    "reduction": "none",
    "label_smoothing": 0.2,
}


def through_a_head(criterion, logits, *rest, **keywords):
    """``linear``, with the identity for a weight."""
    identity = torch.eye(logits.shape[-1], dtype=logits.dtype, device=logits.device)
    return criterion.linear(logits, identity, *rest, **keywords)


@pytest.fixture(params=[DistillationLoss.__call__, through_a_head], ids=["logits", "head"])
def call(request):
    return request.param


def step(call, criterion, lesson):
    return loss_and_gradient(functools.partial(call, criterion), *lesson)


def test_a_worked_example():
    logits = torch.tensor([[0.0, 2 * math.log(3)]], requires_grad=True)  # [1/4, 3/4] at T=2
    criterion = DistillationLoss(gamma=0.25, temperature=2)
    loss = criterion(logits, torch.tensor([0]), torch.tensor([[0, 1, 1, 1]]))
    loss.backward()
    assert loss.item() == pytest.approx(0.75 * math.log(10) + math.log(4) - 0.75 * math.log(3))
    torch.testing.assert_close(logits.grad, torch.tensor([[-0.675, 0.675]]))


@each_temperature
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("teacher", ["none", "untaught", "no share"])
def test_with_no_teacher_it_is_cross_entropy(call, temperature, reduction, teacher):
    options = {"weight": class_weights(), "label_smoothing": 0.1, "reduction": reduction}
    logits, target, drawn = make_lesson()
    drawn = {"none": None, "untaught": torch.full_like(drawn, -1), "no share": drawn}[teacher]
    gamma = 0 if teacher == "no share" else 1
    criterion = DistillationLoss(gamma=gamma, temperature=temperature, **options)
    expected = loss_and_gradient(functools.partial(F.cross_entropy, **options), logits, target)
    torch.testing.assert_close(step(call, criterion, (logits, target, drawn)), expected)


@pytest.mark.parametrize("name", OPTIONS)
def test_an_option_can_be_assigned(call, name):
    criterion, lesson = DistillationLoss(), make_lesson(dtype=torch.float64)
    lesson.target[IGNORED_ROW] = OPTIONS[name] if name == "ignore_index" else -100
    setattr(criterion, name, OPTIONS[name])
    expected = expected_of(lesson, **{name: OPTIONS[name]})
    torch.testing.assert_close(step(call, criterion, lesson), expected[:2], rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("gamma", 1.5, ValueError),
        ("temperature", 0, ValueError),
        ("temperature", math.inf, ValueError),
        ("temperature", math.nan, ValueError),
        ("temperature", "2", TypeError),
        ("temperature", True, TypeError),
        ("weight", [1.0], TypeError),
        ("weight", torch.ones(2, 2), ValueError),
        ("weight", torch.tensor([1, math.inf]), ValueError),
        ("ignore_index", 0.5, TypeError),
        ("reduction", "batchmean", ValueError),
        ("label_smoothing", -0.1, ValueError),
        ("backend", "gpu", ValueError),
    ],
)
def test_a_bad_option_is_refused_and_changes_nothing(name, value, error):
    with pytest.raises(error, match=name):
        DistillationLoss(**{name: value})
    criterion = DistillationLoss()
    with pytest.raises(error, match=name):
        setattr(criterion, name, value)
    assert getattr(criterion, name) == getattr(DistillationLoss(), name)


@each_temperature
def test_rows_of_any_shape_and_strides(temperature):
    criterion = DistillationLoss(temperature=temperature, reduction="none")
    logits, target, drawn = make_lesson(rows=6)
    expected = criterion(logits, target, drawn)
    grid = logits.view(2, 3, -1), target.view(2, 3), drawn.T.contiguous().T.view(2, 3, -1)
    assert_identical(criterion(grid[0].mT, *grid[1:]), expected.view(2, 3))
    torch.testing.assert_close(through_a_head(criterion, *grid), expected.view(2, 3))
    assert_identical(criterion(logits[0], target[0], drawn[0]), expected[0])
    torch.testing.assert_close(
        through_a_head(criterion, logits[0], target[0], drawn[0]), expected[0]
    )


@pytest.mark.parametrize(
    "dtype",
    [torch.int8, torch.uint8, torch.int16, torch.uint16, torch.int32, torch.uint32, torch.uint64],
)
def test_draws_of_any_integer_type(call, dtype):
    logits, target, drawn = make_lesson()
    drawn = drawn.clamp(-1 if dtype.is_signed else 0, CLASSES)
    criterion = DistillationLoss()
    expected = step(call, criterion, (logits, target, drawn))
    assert_identical(step(call, criterion, (logits, target, drawn.to(dtype))), expected)


@each_temperature
@pytest.mark.parametrize("gamma", [0, 1])
@pytest.mark.parametrize(
    ("draws", "dtype", "message"),
    [
        ([0, CLASSES], torch.int32, "has 10, which is out of range for the student's 10 classes"),
        ([-2, -2], torch.int32, "has -2, which"),
        ([-1, -100], torch.int64, "has -100, which"),
        ([3, -1], torch.int32, "has both classes and -1"),
        ([-1, 0], torch.int8, "has both classes and -1"),
        # Cut to 32 bits, these would be a class, or a row with no teacher.
        ([0, 2**32], torch.int64, "has 4294967296, which"),
        ([2**32 - 1] * 2, torch.int64, "has 4294967295, which"),
        ([2**32 - 1] * 2, torch.uint32, "has 4294967295, which"),
        ([2**64 - 1] * 2, torch.uint64, r"has \d{19}, which"),
    ],
)
def test_a_draw_out_of_range_is_refused(call, temperature, gamma, draws, dtype, message):
    criterion, totals = DistillationLoss(gamma=gamma, temperature=temperature), torch.zeros(5)
    drawn = torch.tensor([[0, 1], draws], dtype=dtype)
    with pytest.raises(IndexError, match=f"row 1 of drawn {message}"):
        call(criterion, torch.zeros(2, CLASSES), torch.tensor([0, 1]), drawn, totals=totals)
    assert not totals.any()


@each_temperature
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"drawn": torch.zeros(5).long()}, ValueError, r"shape \[5, draws\], got \[5\]"),
        ({"drawn": torch.zeros(4, 2).long()}, ValueError, r"shape \[5, draws\], got \[4, 2\]"),
        ({"drawn": torch.zeros(5, 0).long()}, ValueError, "1 to 256 draws"),
        ({"drawn": torch.zeros(5, 257).long()}, ValueError, "1 to 256 draws"),
        ({"drawn": torch.zeros(5, CLASSES)}, TypeError, "drawn must hold integers"),
        ({"drawn": torch.zeros(5, 2).bool()}, TypeError, "drawn must hold integers"),
        ({"drawn": [[0]] * 5}, TypeError, "drawn must be a tensor"),
        ({"target": None}, TypeError, "target must be a tensor"),
        ({"target": torch.tensor([0, -100, 0, 0, 10])}, IndexError, "target 10 is out of range"),
        ({"target": torch.zeros(4).long()}, ValueError, "target must have one entry for each"),
        ({"weight": torch.ones(3)}, ValueError, r"weight must have shape \[10\]"),
        ({"totals": torch.zeros(4)}, ValueError, r"totals must have shape \[5\]"),
    ],
)
def test_bad_input_is_refused_by_name(call, temperature, change, error, message):
    criterion = DistillationLoss(temperature=temperature, weight=change.get("weight"))
    lesson = make_lesson()._replace(**{k: v for k, v in change.items() if k in Lesson._fields})
    with pytest.raises(error, match=message):
        call(criterion, *lesson, totals=change.get("totals"))


@each_temperature
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("rows", [0, 5])
@pytest.mark.parametrize("is_captured", [False, True])
def test_ignored_rows_have_no_gradient(
    monkeypatch, call, temperature, reduction, rows, is_captured
):
    monkeypatch.setattr(linear, "is_capturing", lambda device: is_captured)
    logits, target = torch.full((rows, CLASSES), math.nan), torch.full((rows,), -100)
    criterion = DistillationLoss(temperature=temperature, reduction=reduction)
    drawn = torch.randint(-50, 50, (rows, 4))
    _, gradient = loss_and_gradient(lambda z: call(criterion, z, target, drawn) / 0, logits)
    assert_identical(gradient, torch.zeros_like(logits))


@each_temperature
def test_a_captured_head_masks_the_rows_that_it_cannot_drop(monkeypatch, temperature):
    monkeypatch.setattr(linear, "is_capturing", lambda device: True)
    lesson = make_lesson()
    lesson.logits[IGNORED_ROW] = math.nan
    loss, gradient = step(through_a_head, DistillationLoss(temperature=temperature), lesson)
    expected = expected_of(lesson, temperature=temperature)
    assert_loss(loss, expected)
    assert_gradient(gradient, expected)


@each_temperature
@pytest.mark.parametrize("gamma", [0, 0.5, 1])
def test_a_row_that_is_not_finite_gives_nan(temperature, gamma):
    lesson = make_lesson(probabilities=True)
    lesson.logits[[0, UNTAUGHT_ROW], 0] = lesson.target[3, 0] = math.nan
    criterion = DistillationLoss(gamma=gamma, temperature=temperature, reduction="none")
    loss, gradient = loss_and_gradient(criterion, *lesson)
    assert loss.isnan().tolist() == gradient.isnan().all(1).tolist() == [1, 0, 1, 1, 0]


@each_temperature
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_evaluation_computes_the_same(call, temperature, mode):
    criterion, lesson = DistillationLoss(temperature=temperature), make_lesson()
    expected, _ = step(call, criterion, lesson)
    with mode():
        assert_identical(call(criterion.eval(), *lesson), expected)


@each_temperature
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_under_autocast_the_loss_is_float32(temperature, dtype):
    criterion, (_, target, drawn) = DistillationLoss(temperature=temperature), make_lesson()
    input, weight, bias = head = make_head()
    with torch.autocast("cpu", dtype):
        fused = criterion.linear(input, weight, target, drawn, linear_bias=bias)
        unfused = criterion(F.linear(*head), target, drawn)
    for loss in (fused, unfused):
        assert loss.dtype is torch.float32
        # The logits are exact, so only a rounded quotient by the temperature could spoil the loss.
        lesson = Lesson(F.linear(*head), target, drawn)
        assert_loss(loss, expected_of(lesson, temperature=temperature))
        results = loss, *torch.autograd.grad(loss, head)
        rounding = 2 * torch.finfo(dtype).eps
        assert_head_is_right(results, head, target, drawn, 1, rounding, temperature=temperature)


@each_temperature
def test_float16_gradients_survive_loss_scaling(call, temperature):
    logits = torch.tensor([[0.0, -19.0 * temperature]], dtype=torch.float16)
    criterion, zeros = DistillationLoss(gamma=1, temperature=temperature), torch.zeros(1, 1).long()
    _, gradient = loss_and_gradient(lambda z: call(criterion, z, zeros[0], zeros) * 2**15, logits)
    assert gradient[0, 1].item() / 2**15 == pytest.approx(temperature * math.exp(-19), rel=4e-3)


@each_temperature
def test_double_backward(temperature):
    criterion = DistillationLoss(temperature=temperature, weight=class_weights())
    logits, *rest = make_lesson(dtype=torch.float64)
    assert torch.autograd.gradgradcheck(lambda z: criterion(z, *rest), logits.requires_grad_())
    with pytest.raises(RuntimeError, match="does not support double backward"):
        torch.autograd.grad(through_a_head(criterion, logits, *rest), logits, create_graph=True)


@each_temperature
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_activation_checkpointing_may_repeat_it(call, temperature, use_reentrant):
    criterion, lesson = DistillationLoss(temperature=temperature), make_lesson()
    logits, totals = lesson.logits.clone().requires_grad_(), torch.zeros(5)
    loss = functools.partial(call, criterion, totals=totals)
    checkpoint(loss, logits, *lesson[1:], use_reentrant=use_reentrant).backward()
    assert_identical(logits.grad, step(call, criterion, lesson)[1])
    assert_metrics(totals, totals_of(lesson))


@each_temperature
def test_backward_needs_nothing_that_has_changed_since(call, temperature):
    criterion = DistillationLoss(temperature=temperature, reduction="none")
    logits, target, drawn = make_lesson()
    _, expected = step(call, criterion, (logits, target, drawn))
    with torch.inference_mode():  # as a teacher is run
        drawn = drawn.int()
    loss = call(criterion, logits.requires_grad_(), target, drawn)
    criterion.gamma, criterion.temperature = 0, 5
    with torch.inference_mode():
        drawn.zero_()
    assert_identical(torch.autograd.grad(loss.sum(), logits)[0], expected)


def test_a_temperature_costs_the_head_no_more_products():
    (input, weight, _), (_, target, drawn) = make_head(), make_lesson()
    criterion = DistillationLoss(temperature=3)
    with torch.profiler.profile() as profiler:
        criterion.linear(input, weight, target, drawn).backward()
    names = [event.name for event in profiler.events()]
    assert sum(name in ("aten::mm", "aten::addmm", "aten::addmm_") for name in names) == 3


def saved_and_loaded(criterion):
    torch.save(criterion, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, saved_and_loaded])
def test_a_copy_computes_the_same_and_has_options_of_its_own(duplicate):
    criterion, lesson = DistillationLoss(**OPTIONS, backend="torch"), make_lesson()
    lesson.target[IGNORED_ROW] = OPTIONS["ignore_index"]
    expected, other = criterion(*lesson), duplicate(criterion)
    assert_identical(other(*lesson), expected)
    assert (other.backend, repr(other)) == (
        "torch",
        "DistillationLoss(gamma=0.75, temperature=2.0)",
    )
    other.gamma, other.temperature, other.weight, other.reduction = 0, 1, None, "sum"
    assert_identical(criterion(*lesson), expected)


def test_a_pickle_names_no_private_class_and_the_state_is_the_weight_alone():
    arguments = [each for _, each, _ in pickletools.genops(pickle.dumps(DistillationLoss()))]
    ours = [each for each in arguments if str(each).startswith("softtarget_ext")]
    assert ours == ["softtarget_ext._module.distillation"]
    assert list(DistillationLoss().state_dict()) == []
    assert list(DistillationLoss(weight=class_weights()).state_dict()) == ["weight"]


def test_gamma_survives_a_cast_and_the_meta_device(call):
    criterion, lesson = DistillationLoss(gamma=0.3), make_lesson()
    expected = call(criterion, *lesson)
    assert call(criterion, *lesson.to("meta")).shape == ()
    assert_identical(call(criterion, *lesson), expected)
    assert_identical(call(criterion.bfloat16(), *lesson), expected)
    assert_identical(call(criterion.to("meta").to_empty(device="cpu"), *lesson), expected)


def test_function_transforms_are_refused_by_name(call):
    logits, *rest = make_lesson()
    with pytest.raises(RuntimeError, match=r"cannot run under torch\.func"):
        torch.func.grad(lambda z: call(DistillationLoss(), z, *rest))(logits)
