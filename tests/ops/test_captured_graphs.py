"""However a call is captured, replayed or repeated, it gives eager's gradient or an error."""

import copy
from unittest import mock

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.data import DataLoader, TensorDataset

from softtarget_ext import SoftTargetLoss
from softtarget_ext._backends import BACKENDS
from softtarget_ext.functional import soft_target_cross_entropy
from tests.support.batches import CLASSES, class_weights, loss_and_gradient, random_rows
from tests.support.tables import (
    DRAWS,
    assert_same_table,
    each_table,
    filled_criterion,
    table_unchanged,
)

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit")


@pytest.fixture(autouse=True)
def _forget_compiled_code():
    torch.compiler.reset()


class Step(nn.Module):
    """A quarter of the loss, with weights and ignored rows: backward has every factor to apply."""

    def __init__(self, call, **options):
        super().__init__()
        draws = None if call == "dense" else DRAWS
        self.criterion = filled_criterion(weight=class_weights(), draws=draws, **options)
        self.head = nn.Linear(CLASSES, CLASSES)
        self.is_fused = call.startswith("linear")
        self.criterion.reduction = "none" if call == "linear-none" else "mean"

    def forward(self, x, target, index):
        if self.is_fused:
            weight, bias = self.head.weight, self.head.bias
            return self.criterion.linear(x, weight, target, index, linear_bias=bias).sum() / 4
        return self.criterion(self.head(x), target, index) / 4


def batch():
    rows = random_rows(torch.randperm(6))
    rows.target[::2] = -100
    return rows._replace(logits=rows.logits.requires_grad_())


def export(step, strict):
    return torch.export.export(step, tuple(batch()), strict=strict).module()


CAPTURES = {
    "export": lambda step: export(step, strict=False),
    "strict-export": lambda step: export(step, strict=True),
    "make_fx": lambda step: make_fx(step)(*batch()),
    "make_fx-pre-dispatch": lambda step: make_fx(step, pre_dispatch=True)(*batch()),
    "compile-eager": lambda step: torch.compile(step, fullgraph=True, backend="eager"),
    "compile-aot_eager": lambda step: torch.compile(step, fullgraph=True, backend="aot_eager"),
    "compile-inductor": lambda step: torch.compile(step, fullgraph=True),
}
each_call = pytest.mark.parametrize("call", ["dense", "sampled", "linear", "linear-none"])


@each_call
@pytest.mark.parametrize("capture", CAPTURES)
def test_a_captured_forward_pass_is_differentiable_and_records(capture, call):
    step = Step(call)
    captured = CAPTURES[capture](step)
    eager = copy.deepcopy(step)  # afterwards, since some tracers run the step for real
    for _ in range(2):
        rows = batch()
        torch.testing.assert_close(
            loss_and_gradient(captured, *rows), loss_and_gradient(eager, *rows)
        )
    assert_same_table(step.criterion, eager.criterion)


needs_jit_trace = pytest.mark.skipif(
    not hasattr(torch.jit, "trace"), reason="this torch has no torch.jit.trace"
)


@needs_jit_trace
@each_table
def test_jit_trace_holds_the_loss_and_refuses_calls_whose_writes_it_would_drop(draws):
    criterion, rows = filled_criterion(draws=draws), batch()
    traced = torch.jit.trace(lambda *b: criterion(*b) / 4, tuple(batch()), check_trace=False)
    eager = copy.deepcopy(criterion)
    for _ in range(3):
        expected = loss_and_gradient(lambda *b: eager(*b) / 4, *rows)
        torch.testing.assert_close(loss_and_gradient(traced, *rows), expected)
    assert_same_table(criterion, eager)
    with pytest.raises(RuntimeError, match=r"would drop what observe\(\) writes"):
        torch.jit.trace(lambda x, _, index: (criterion.observe(x, index), x + 1)[1], tuple(rows))


@needs_jit_trace
def test_jit_trace_refuses_the_fused_head():
    with pytest.raises(RuntimeError, match=r"would drop what linear\(\) writes"):
        torch.jit.trace(Step("linear"), tuple(batch()))


@each_call
def test_an_export_is_differentiable_whatever_its_example_needed(call):
    step = Step(call).requires_grad_(False)
    x, target, index = batch()
    exported = torch.export.export(step, (x.detach(), target, index)).module()
    expected = loss_and_gradient(copy.deepcopy(step), x, target, index)
    torch.testing.assert_close(loss_and_gradient(exported, x, target, index), expected)


@each_call
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_make_fx_of_forward_and_backward(call, dtype):
    def gradient_of(step):
        return lambda x, *rest: torch.autograd.grad(step(x.to(dtype), *rest), x)[0]

    step = Step(call)
    step.head.to(dtype)
    traced = make_fx(gradient_of(step))(*batch())
    eager = gradient_of(copy.deepcopy(step))
    for _ in range(2):
        rows = batch()
        torch.testing.assert_close(traced(*rows), eager(*rows))


@each_call
def test_make_fx_of_backward_alone_can_be_replayed_many_times(call):
    step, rows = Step(call), batch()
    _, expected = loss_and_gradient(copy.deepcopy(step), *rows)
    loss = step(*rows)
    traced = make_fx(lambda up: torch.autograd.grad(loss, rows.logits, up)[0])(torch.ones(()))
    for factor in (2.0, 3.0):
        torch.testing.assert_close(traced(torch.tensor(factor)), factor * expected)


@each_call
def test_compiled_autograd(call):
    step, rows = Step(call), batch()
    _, expected = loss_and_gradient(copy.deepcopy(step), *rows)
    loss = step(*rows)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    torch.testing.assert_close(rows.logits.grad, expected)


def penalty(step, x, *rest):
    (slope,) = torch.autograd.grad(step(x, *rest), x, create_graph=True)
    return slope.square().sum()


@pytest.mark.parametrize("call", ["dense", "sampled"])
@pytest.mark.parametrize("capture", ["export", "make_fx", "compile-eager"])
def test_a_gradient_penalty_through_a_captured_graph(capture, call):
    step, rows = Step(call), batch()
    captured = CAPTURES[capture](step)
    eager = copy.deepcopy(step)
    actual, expected = (
        torch.autograd.grad(penalty(f, *rows), rows.logits) for f in (captured, eager)
    )
    torch.testing.assert_close(actual, expected)


def test_a_gradient_penalty_inside_a_compiled_function():
    step, rows = Step("dense"), batch()
    expected = torch.autograd.grad(penalty(copy.deepcopy(step), *rows), rows.logits)
    with torch._dynamo.config.patch(trace_autograd_ops=True):
        value = torch.compile(penalty, backend="aot_eager", fullgraph=True)(step, *rows)
    torch.testing.assert_close(torch.autograd.grad(value, rows.logits), expected)


@pytest.mark.parametrize("call", ["dense", "linear"])
@pytest.mark.parametrize("capture", ["export", "strict-export", "make_fx"])
def test_a_graph_captured_without_gradients_evaluates_and_refuses_to_train(capture, call):
    step, rows = Step(call), batch()
    with torch.no_grad():
        captured, expected = CAPTURES[capture](step), step(*rows)
    loss = captured(*rows)
    torch.testing.assert_close(loss, expected)
    with pytest.raises(RuntimeError, match="captured under no_grad"):
        loss.backward()


def test_the_functional_form_is_captured_too():
    def loss_of(criterion):
        return lambda *rows: soft_target_cross_entropy(*rows, criterion.ema, criterion.visits) / 4

    criterion, rows = filled_criterion(), batch()
    traced = make_fx(loss_of(criterion))(*batch())
    expected = loss_and_gradient(loss_of(copy.deepcopy(criterion)), *rows)
    torch.testing.assert_close(loss_and_gradient(traced, *rows), expected)


def test_a_tracked_index_is_never_frozen_into_a_graph():
    criterion = filled_criterion()
    for x, y in criterion.track(DataLoader(TensorDataset(*batch()[:2]), batch_size=6)):
        with table_unchanged(criterion), pytest.raises(RuntimeError, match="a traced graph would"):
            make_fx(criterion)(x, y)


@pytest.mark.parametrize("name", ["index", "target"])
def test_an_operand_on_the_cpu_is_never_frozen_into_a_cuda_graph(name):
    with FakeTensorMode():  # stands in for a GPU
        criterion = SoftTargetLoss(6, CLASSES, device="cuda:0")
        numbers = torch.zeros(4, dtype=torch.int64, device="cuda:0")
        arguments = {"target": numbers, "index": numbers, name: torch.zeros(4, dtype=torch.int64)}
        logits = torch.zeros(4, CLASSES, device="cuda:0")
        with (
            mock.patch("torch.cuda.is_initialized", return_value=True),
            mock.patch("torch.cuda.is_current_stream_capturing", return_value=True),
            pytest.raises(RuntimeError, match=f"{name} is on the CPU during CUDA graph capture"),
        ):
            criterion(logits, **arguments)


def test_backward_after_an_interrupted_backward_never_scales_twice(monkeypatch):
    def interrupted(*operands):
        scale(*operands)
        raise KeyboardInterrupt

    rows = batch()
    loss, scale = filled_criterion(backend="cpu")(*rows) / 4, BACKENDS["cpu"].backward
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(BACKENDS["cpu"], "backward", interrupted)
        loss.backward()
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


@pytest.mark.parametrize("call", ["dense", "linear"])
def test_backward_after_a_hook_that_raised_never_scales_twice(call):
    criterion, (x, target, index) = (
        filled_criterion(draws=DRAWS if call == "linear" else None),
        batch(),
    )
    weight = torch.eye(CLASSES)
    loss = (
        criterion(x, target, index)
        if call == "dense"
        else criterion.linear(x, weight, target, index)
    )
    hook = loss.grad_fn.register_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        loss.backward()
    hook.remove()
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


@each_table
@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.functionalize])
def test_function_transforms_are_refused_before_anything_is_written(draws, transform):
    criterion, (x, target, index) = filled_criterion(draws=draws), batch()
    with table_unchanged(criterion), pytest.raises(RuntimeError, match=r"torch\.func"):
        transform(lambda z: criterion(z, target, index))(x.detach())


@each_call
@pytest.mark.parametrize("capture", [None, "export"])
def test_forward_mode_differentiation_is_refused_before_anything_is_written(capture, call):
    step, (x, target, index) = Step(call), batch()
    captured = CAPTURES[capture](step) if capture else step
    with (
        table_unchanged(step.criterion),
        forward_ad.dual_level(),
        pytest.raises(NotImplementedError, match="jvp"),
    ):
        captured(forward_ad.make_dual(x.detach(), torch.ones_like(x)), target, index)
