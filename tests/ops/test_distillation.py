"""``draw_classes``, and distillation in compiled graphs."""

import functools
import math

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from softtarget_ext import DistillationLoss
from softtarget_ext._options import Options
from softtarget_ext.functional import draw_classes
from tests.support.batches import CLASSES, class_weights
from tests.support.distillation import make_head, make_lesson
from tests.support.tables import assert_identical


@pytest.fixture(autouse=True)
def _forget_compiled_code():
    torch.compiler.reset()


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(), (0,), (3,), (2, 3), (2, 0)])
def test_draws_have_the_shape_of_the_rows(dtype, shape):
    certain = torch.randint(CLASSES, shape)
    logits = torch.nn.functional.one_hot(certain, 2 * CLASSES).to(dtype).log().requires_grad_()
    drawn = draw_classes(logits[..., :CLASSES], temperature=2)
    assert_identical(drawn, certain[..., None].expand(*shape, 64).int())
    assert draw_classes(logits.to("meta"), 3).shape == (*shape, 3)


def test_drawing_leaves_the_logits_alone():
    logits = torch.randn(3, CLASSES)
    before = logits.clone()
    draw_classes(logits, temperature=2)
    assert_identical(logits, before)


def test_the_generators_state_decides_the_draws():
    logits, generator = torch.zeros(8, 1000), torch.Generator()
    before = torch.get_rng_state()
    first, second = (draw_classes(logits, 4, generator=generator.manual_seed(1)) for _ in range(2))
    assert_identical(first, second)
    assert not torch.equal(draw_classes(logits, 4, generator=generator), first)
    assert len(first.unique(dim=0)) > 1
    assert_identical(torch.get_rng_state(), before)
    torch.manual_seed(1)
    assert_identical(draw_classes(logits, 4), first)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"input": [0.0]}, TypeError, "input must be a tensor"),
        ({"input": torch.zeros(2, 3).long()}, TypeError, "input must hold float32"),
        ({"input": torch.zeros(())}, ValueError, r"shape \[\.\.\., C\]"),
        ({"input": torch.zeros(2, 0)}, ValueError, r"shape \[\.\.\., C\]"),
        ({"draws": 0}, ValueError, "draws must be between 1 and 256"),
        ({"draws": 257}, ValueError, "draws must be between 1 and 256"),
        ({"draws": 2.0}, TypeError, "draws must be an integer"),
        ({"temperature": -1}, ValueError, "temperature must be positive"),
        ({"generator": 0}, TypeError, "generator must be a torch.Generator"),
    ],
)
def test_bad_arguments_of_draw_classes_are_refused_by_name(arguments, error, message):
    with pytest.raises(error, match=message):
        draw_classes(**{"input": torch.zeros(2, 3)} | arguments)


def test_compiled_draws_are_eagers():
    draw = functools.partial(draw_classes, draws=8, temperature=2.5)
    compiled = torch.compile(draw, fullgraph=True, backend="aot_eager")
    for rows in (3, 5):
        logits = torch.randn(2, rows, 1000).bfloat16()
        logits[0, 0, 0] = math.nan
        with torch.random.fork_rng([]):
            expected = draw(logits)
        assert_identical(compiled(logits), expected)


def test_a_generator_breaks_the_graph_and_draws_the_same():
    logits, generator = torch.randn(3, 1000), torch.Generator()
    expected = draw_classes(logits, generator=generator.manual_seed(1))
    compiled = torch.compile(draw_classes, backend="eager")
    assert_identical(compiled(logits, generator=generator.manual_seed(1)), expected)


def both_calls(criterion, input, weight, target, drawn, totals):
    unfused = criterion(input @ weight.T, target, drawn, totals=totals)
    return unfused, criterion.linear(input, weight, target, drawn, totals=totals)


def assert_compiled_is_eager(compiled, criterion, rows, teacher=True):
    (input, weight, _), (_, target, drawn) = make_head(rows), make_lesson(rows)
    results = []
    for function in (compiled, both_calls):
        totals = torch.zeros(5)
        losses = function(criterion, input, weight, target, drawn if teacher else None, totals)
        total = (losses[0] + 2 * losses[1]).sum()
        results.append((*losses, totals, *torch.autograd.grad(total, (input, weight))))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    ("backend", "temperature"),
    [
        ("aot_eager", 3),
        pytest.param("inductor", 1, marks=pytest.mark.sweep),
    ],
)
def test_batch_sizes_and_gamma_do_not_recompile(backend, temperature):
    criterion = DistillationLoss(temperature=temperature, weight=class_weights())
    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(both_calls, fullgraph=True, backend=counter)
    for rows, criterion.gamma in [(5, 0.5), (5, 1), (7, 0.25), (12, 0)]:
        assert_compiled_is_eager(compiled, criterion, rows)
    assert counter.frame_count == 2  # one size, then any size


@pytest.mark.sweep
def test_a_compiled_call_follows_the_temperature_and_takes_no_teacher():
    criterion = DistillationLoss(reduction="none")
    compiled = torch.compile(both_calls, fullgraph=True, backend="aot_eager")
    for criterion.temperature in (2, 3, 4):
        assert_compiled_is_eager(compiled, criterion, 5)
    assert_compiled_is_eager(compiled, criterion, 5, teacher=False)


def test_a_compiled_call_names_a_draw_out_of_range():
    compiled = torch.compile(DistillationLoss(), fullgraph=True, backend="aot_eager")
    with pytest.raises(IndexError, match="row 0 of drawn has 4294967296"):
        compiled(torch.zeros(1, 2), torch.tensor([0]), torch.tensor([[2**32]]))


def assert_passes_opcheck(operator, *arguments, **keywords):
    assert set(torch.library.opcheck(operator, arguments, keywords).values()) == {"SUCCESS"}


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_opcheck_of_narrowing(dtype):
    _, target, drawn = make_lesson()
    columns = drawn.to(dtype).T.contiguous().T
    assert_passes_opcheck(torch.ops.softtarget_ext.narrow_draws, columns, target, CLASSES, -100)


@pytest.mark.sweep
def test_opcheck_of_the_head():
    _, target, drawn = make_lesson()
    rows, positions = (
        torch.ops.softtarget_ext.narrow_draws(drawn, target, CLASSES, -100),
        torch.arange(5),
    )
    tensors = *make_head(), target, positions, *rows, None, positions, torch.ones(2) / 2, None, None
    head = {"logit_scale": 1.0, "softcap": None, "dtype": torch.float32, "temperature": 2.0}
    # Under a reduction backward consumes the gradients, before opcheck has compared them.
    options = Options(burn_in=0, reduction="none")
    keywords = head | {"record": False, "needs": [True] * 4} | options._asdict()
    assert_passes_opcheck(torch.ops.softtarget_ext.linear_pass, *tensors, **keywords)
