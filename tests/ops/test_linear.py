"""``criterion.linear`` equals the criterion on the head's logits, which it never holds whole."""

import copy
import itertools
import math
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset
from torch.utils.flop_counter import FlopCounterMode

from softtarget_ext import SoftTargetLoss, SoftTargetWarning
from softtarget_ext._ops import linear
from tests.support.batches import CLASSES, class_weights
from tests.support.tables import (
    DRAWS,
    assert_identical,
    assert_same_table,
    each_table,
    filled_criterion,
    table_unchanged,
)

HIDDEN = 8
INDEX = [4, 2, 0, 5, 4, 3, 1, 2]  # the repeats fall in other chunks than their first rows


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(linear, "CPU_CHUNK_ROWS", 3)
    monkeypatch.setattr(linear, "GPU_CHUNK_ROWS", 3)


class Problem(NamedTuple):
    input: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor
    target: torch.Tensor
    index: torch.Tensor

    @property
    def leaves(self):
        return self.input, self.weight, self.bias


def make_problem(dtype=torch.float32, device="cpu", index=INDEX, classes=CLASSES):
    """Small multiples of 1/4, whose products are exact in any type and any order."""
    shapes = [(len(index), HIDDEN), (classes, HIDDEN), (classes,)]
    leaves = [
        (torch.randint(-3, 4, shape) / 4).to(device, dtype).requires_grad_() for shape in shapes
    ]
    target = (7 * torch.tensor(index, dtype=torch.int64) + 3) % classes
    target[3::50] = -100
    return Problem(*leaves, target.to(device), torch.tensor(index, dtype=torch.int64).to(device))


def fused(criterion, problem, **keywords):
    input, weight, bias, target, index = problem
    return criterion.linear(input, weight, target, index, linear_bias=bias, **keywords)


def unfused(criterion, problem, logit_scale=1.0, softcap=None, **keywords):
    logits = logit_scale * F.linear(*problem.leaves)
    logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
    return criterion(logits, problem.target, problem.index, **keywords)


def assert_agree(criterion, problem, upstream=None, autocast=None, **keywords):
    """Each tensor may be off by a few roundings of its largest element."""
    duplicate, results = copy.deepcopy(criterion), []
    for call, each in ((fused, criterion), (unfused, duplicate)):
        with torch.autocast(problem.input.device.type, autocast, enabled=autocast is not None):
            loss = call(each, problem, **keywords)
        scale = torch.ones_like(loss) if upstream is None else upstream.to(loss)
        results.append((loss.detach(), *torch.autograd.grad(loss, problem.leaves, scale)))
    rounding = max(4 * torch.finfo(autocast or problem.input.dtype).eps, 1e-14)
    for actual, expected in zip(*results, strict=True):
        assert expected.isfinite().all()
        torch.testing.assert_close(
            actual, expected, rtol=0, atol=rounding * expected.abs().max().item()
        )
    assert_same_table(criterion, duplicate)


@pytest.mark.parametrize(
    ("dtype", "reduction", "keywords"),
    [
        (torch.float32, "mean", {}),
        (torch.float32, "none", {"logit_scale": 0.5, "softcap": 2.0}),
        (torch.bfloat16, "sum", {"softcap": 2.0, "record": False}),
        (torch.float16, "mean", {"logit_scale": 2}),
    ],
)
def test_on_every_back_end(backend, dtype, reduction, keywords):
    options = {"backend": backend.name, "device": backend.device, "reduction": reduction}
    criterion = filled_criterion(draws=DRAWS, **options)
    upstream = torch.randn(len(INDEX) if reduction == "none" else ())
    assert_agree(criterion, make_problem(dtype, backend.device), upstream, **keywords)


@each_table
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("is_training", [True, False], ids=["training", "evaluation"])
def test_every_option_together(draws, dtype, reduction, is_training):
    options = {"weight": class_weights(), "label_smoothing": 0.1, "reduction": reduction}
    criterion = SoftTargetLoss.self_adaptive(6, CLASSES, burn_in=1, draws=draws, **options)
    for _ in range(3):
        problem = make_problem(dtype) if is_training else make_problem(dtype)._replace(index=None)
        assert_agree(criterion.train(is_training), problem, logit_scale=0.5, softcap=4)


@each_table
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_acts_as_in_linear(draws, dtype):
    assert_agree(filled_criterion(draws=draws), make_problem(), autocast=dtype)


def test_float16_gradients_survive_loss_scaling():
    input = torch.ones(1, 1, requires_grad=True)
    weight = torch.tensor([[0.0], [-19.0]], requires_grad=True)  # a probability that float16 lacks
    with torch.autocast("cpu", torch.float16):
        loss = SoftTargetLoss(1, 2, draws=1).linear(input, weight, torch.tensor([0]), [0])
    (loss * 2**15).backward()
    assert weight.grad[1].item() / 2**15 == pytest.approx(math.exp(-19), rel=1e-3)


def test_the_weights_gradient_is_rounded_once():
    # Rounded after each chunk, a bfloat16 sum of these equal terms would stall at about 256.
    rows = 3000
    input = torch.ones(rows, 1, dtype=torch.bfloat16)
    weight = torch.zeros(2, 1, dtype=torch.bfloat16, requires_grad=True)
    zeros = torch.zeros(rows, dtype=torch.int64)
    SoftTargetLoss(1, 2, draws=1, reduction="sum").linear(input, weight, zeros, zeros).backward()
    assert_identical(weight.grad, torch.tensor([[-1500], [1500]]).bfloat16())


@pytest.mark.parametrize(
    ("dtype", "capability", "accumulates_in_float16", "expected"),
    [
        (torch.bfloat16, (7, 5), False, False),
        (torch.bfloat16, (8, 0), True, True),
        (torch.float16, (7, 5), False, True),
        (torch.float16, (9, 0), True, False),
    ],
)
def test_a_float32_result_is_asked_of_cublas_only_where_torch_allows_it(
    monkeypatch, dtype, capability, accumulates_in_float16, expected
):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    matmul = SimpleNamespace(allow_fp16_accumulation=accumulates_in_float16)
    monkeypatch.setattr(torch.backends.cuda, "matmul", matmul)
    assert linear._has_float32_result(dtype, torch.device("cuda", 0)) is expected


@each_table
def test_leading_dimensions_strides_and_no_bias(draws):
    criterion = filled_criterion(draws=draws, reduction="none")
    input, weight, _, target, index = make_problem()
    expected = copy.deepcopy(criterion)(input @ weight.T, target, index)
    strided = input.view(2, 4, HIDDEN).transpose(0, 1).contiguous().transpose(0, 1)
    columns = weight.T.contiguous().T
    loss = criterion.linear(strided, columns, target.view(2, 4).int(), index.view(2, 4).tolist())
    torch.testing.assert_close(loss, expected.view(2, 4))
    assert criterion.linear(input[0], weight, target[0], 3).shape == ()


@each_table
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rows", [0, 4])
def test_a_wholly_ignored_batch_gives_zero_gradients(draws, reduction, dtype, rows):
    criterion = filled_criterion(draws=draws, reduction=reduction)
    problem = make_problem(dtype, index=[-1] * rows)
    problem.target[:], problem.input.data[:] = -100, math.nan
    with table_unchanged(criterion):
        loss = fused(criterion, problem).sum() / (problem.target != -100).sum()
        gradients = torch.autograd.grad(loss, problem.leaves)
    assert_identical(gradients, tuple(map(torch.zeros_like, problem.leaves)))


@each_table
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("upstream", [math.inf, math.nan])
@pytest.mark.parametrize("mode", ["eager", "retained", "evaluation", "captured"])
def test_an_ignored_row_has_no_gradient_whatever_comes_from_upstream(
    monkeypatch, draws, reduction, upstream, mode
):
    monkeypatch.setattr(linear, "is_capturing", lambda device: mode == "captured")
    criterion = filled_criterion(draws=draws, reduction=reduction).train(mode != "evaluation")
    problem = make_problem()
    loss = (upstream * fused(criterion, problem)).sum()
    (gradient,) = torch.autograd.grad(loss, problem.input, retain_graph=mode == "retained")
    assert (gradient == 0).all(1).tolist() == (problem.target == -100).tolist()


def test_a_compiled_step_on_a_wholly_ignored_batch_gives_zero_gradients():
    criterion, problem = filled_criterion(draws=DRAWS, reduction="sum"), make_problem()
    problem.target[:] = -100

    @torch.compile(backend="aot_eager", fullgraph=True)
    def step(problem):
        return fused(criterion, problem) / (problem.target != -100).sum()

    gradients = torch.autograd.grad(step(problem), problem.leaves)
    assert_identical(gradients, tuple(map(torch.zeros_like, problem.leaves)))


def test_ignored_rows_are_masked_where_they_cannot_be_dropped(monkeypatch):
    criterion, problem = filled_criterion(draws=DRAWS), make_problem()
    problem.input.data[3] = math.nan
    expected = torch.autograd.grad(fused(copy.deepcopy(criterion), problem), problem.leaves)
    monkeypatch.setattr(linear, "is_capturing", lambda device: True)
    torch.testing.assert_close(
        torch.autograd.grad(fused(criterion, problem), problem.leaves), expected
    )


def test_a_row_that_is_not_finite_is_not_recorded():
    criterion, problem = filled_criterion(draws=DRAWS), make_problem(index=[4, 2])
    problem.input.data[0, 0] = math.nan
    assert fused(criterion, problem).isnan()
    assert criterion.visits.tolist() == [0, 1, 3, 3, 4, 5]


def test_tied_weights_add_up():
    criterion, problem = filled_criterion(draws=DRAWS), make_problem()
    gradients = []
    for call in (fused, unfused):
        tied = problem._replace(input=problem.weight[torch.tensor(INDEX)])
        gradients.append(torch.autograd.grad(call(copy.deepcopy(criterion), tied), problem.weight))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_backward_needs_nothing_that_has_changed_since(reduction):
    criterion, problem = filled_criterion(draws=DRAWS, reduction=reduction), make_problem()
    expected = torch.autograd.grad(
        3 * unfused(copy.deepcopy(criterion), problem).sum(), problem.leaves
    )
    loss = 3 * fused(criterion, problem).sum()
    criterion.reset()
    criterion.gamma = 0
    for retain_graph in (True, False):
        gradients = torch.autograd.grad(loss, problem.leaves, retain_graph=retain_graph)
        torch.testing.assert_close(gradients, expected)


def profile_of(step):
    """The most bytes that ``step`` holds, and the rows of each of its matrix products."""
    with torch.profiler.profile(profile_memory=True, record_shapes=True) as profiler:
        step()
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    products = [e for e in events if e.name() in ("aten::mm", "aten::addmm", "aten::addmm_")]
    return max(itertools.accumulate(event.nbytes() for event in events)), len(products)


@pytest.mark.parametrize("mode", ["mean", "none", "evaluation"])
def test_the_logits_never_exist_whole(monkeypatch, mode):
    monkeypatch.setattr(linear, "CPU_CHUNK_ROWS", 16)
    rows, classes = 512, 4000
    criterion = SoftTargetLoss(
        rows, classes, draws=16, burn_in=0, reduction=mode.replace("evaluation", "mean")
    )
    problem = make_problem(index=range(rows), classes=classes)
    peak, _ = profile_of(
        lambda: fused(criterion.train(mode != "evaluation"), problem).sum().backward()
    )
    assert peak < 4 * rows * classes / 8


@pytest.mark.parametrize(("frozen", "products"), [((), 3), ((0,), 2), ((1,), 2), ((0, 1, 2), 1)])
def test_a_frozen_operand_costs_no_product_and_no_buffer(frozen, products):
    criterion = SoftTargetLoss(6, 50_000, draws=DRAWS)
    problem = make_problem(
        index=[0, 1, 2, 3], classes=50_000
    )  # one chunk, with the ignored row gone
    for position in frozen:
        problem[position].requires_grad_(False)
    anchor = torch.zeros((), requires_grad=True)
    peak, count = profile_of(lambda: (fused(criterion, problem) + anchor).backward())
    assert count == products
    assert peak // problem.weight.nbytes == problem.weight.requires_grad


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("classes", [17, 333, 1000])
def test_a_16_bit_weights_gradient_is_rounded_in_place_to_the_same_bits(
    monkeypatch, dtype, classes
):
    monkeypatch.setattr(linear, "ROUNDING_ELEMENTS", 3 * HIDDEN)
    criterion = filled_criterion(classes, draws=DRAWS)
    problem = make_problem(dtype, classes=classes)
    assert_agree(copy.deepcopy(criterion), problem, torch.tensor(0.3))
    loss = 0.3 * fused(criterion, problem)
    with FlopCounterMode(display=False):  # under a dispatch mode nothing is overwritten
        expected = torch.autograd.grad(loss, problem.leaves, retain_graph=True)
    assert_identical(torch.autograd.grad(loss, problem.leaves), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_weights_gradient_needs_only_its_float32_sum(dtype):
    classes = 8193
    input = torch.randn(2, 1024, dtype=dtype)
    weight = torch.zeros(classes, 1024, dtype=dtype, requires_grad=True)
    criterion, index = SoftTargetLoss(2, classes, draws=DRAWS), torch.arange(2)
    peak, _ = profile_of(lambda: (criterion.linear(input, weight, index, index) / 3).backward())
    assert 2 < peak / weight.nbytes < 2.2
    assert weight.grad.untyped_storage().nbytes() < 1.01 * weight.nbytes


class ProductOperands(TorchDispatchMode):
    """Collects the matrices that products read and write."""

    def __init__(self):
        super().__init__()
        self.matrices = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.softtarget_ext.linear_pass.default:
            with self:  # a mode is off inside the operators that it sees
                return func.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs)
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket.__name__ in ("mm", "addmm", "matmul"):
            self.matrices += [each for each in (*args, result) if each.dim() == 2]
        return result


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("softcap", [None, 30.0])
@pytest.mark.parametrize("classes", [32_001, 50_257])
def test_an_odd_vocabulary_gives_aligned_matrix_products(monkeypatch, dtype, softcap, classes):
    monkeypatch.setattr(linear, "CPU_CHUNK_ROWS", 4)
    # Take the products as a GPU does, with no float32 copy of their operands.
    monkeypatch.setattr(
        linear, "_accumulate", lambda total, left, right, *_: total.copy_(left @ right)
    )
    criterion, problem = (
        filled_criterion(classes, draws=DRAWS),
        make_problem(dtype, classes=classes),
    )
    with ProductOperands() as products:
        fused(criterion, problem, softcap=softcap).backward()
    assert len(products.matrices) >= 2 * 3 * 3
    for matrix in products.matrices:
        assert (matrix.data_ptr() % 16, max(matrix.stride()) * matrix.itemsize % 16) == (0, 0)


def test_a_tracked_loader_gives_the_index():
    criterion, (input, weight, *_) = SoftTargetLoss(8, CLASSES, draws=DRAWS), make_problem()
    for x, y in criterion.track(DataLoader(TensorDataset(input.detach(), torch.arange(8)), 3)):
        criterion.linear(x, weight, y).backward()
    assert criterion.visits.tolist() == [1] * 8


def test_labels_are_checked():
    criterion, problem = filled_criterion(draws=DRAWS), make_problem(index=[4, 2])
    fused(criterion, problem._replace(target=torch.tensor([1, 2])))
    with pytest.warns(SoftTargetWarning, match="sample 2 had label 2 and now has label 3"):
        fused(criterion, problem._replace(target=torch.tensor([1, 3])))


def test_meta_tensors_give_a_shape():
    criterion = filled_criterion(draws=DRAWS, reduction="none")
    with table_unchanged(criterion):
        assert fused(criterion, make_problem(device="meta")).shape == (len(INDEX),)


class FakeDTensor(torch.Tensor):
    placements = ("Shard(0)",)


@each_table
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"input": torch.zeros(8, HIDDEN + 1)}, ValueError, r"\[\.\.\., hidden\].* \[8, 9\]"),
        ({"weight": torch.zeros(11, HIDDEN), "bias": None}, ValueError, "has 11 classes"),
        ({"weight": torch.zeros(CLASSES, HIDDEN).half()}, TypeError, "linear_weight must have"),
        ({"weight": torch.zeros(CLASSES, HIDDEN).char()}, TypeError, "linear_weight must be float"),
        ({"weight": torch.nn.Linear(HIDDEN, CLASSES)}, TypeError, "must be a tensor, got Linear"),
        ({"weight": torch.zeros(CLASSES, HIDDEN).as_subclass(FakeDTensor)}, TypeError, "DTensor"),
        ({"bias": torch.zeros(1)}, ValueError, r"linear_bias must have shape \[10\]"),
        ({"bias": torch.zeros(CLASSES, device="meta")}, ValueError, "on the input's device"),
        ({"target": torch.zeros(8, CLASSES)}, TypeError, "takes integer labels"),
        ({"target": torch.zeros(7).long()}, ValueError, "target must have one entry for each"),
        ({"target": torch.tensor([0] * 7 + [10])}, IndexError, "target 10 is out of range"),
        ({"index": [0] * 7 + [6]}, IndexError, "index 6 is out of range"),
        ({"index": [0] * 7 + [-1]}, IndexError, "index -1 is out of range"),
        ({"index": [0]}, ValueError, "index must have one entry for each"),
        ({"index": None}, ValueError, "IndexedDataset"),
        ({"softcap": 0}, ValueError, "softcap must be positive"),
        ({"logit_scale": math.nan}, ValueError, "logit_scale must be finite"),
        ({"logit_scale": torch.ones(())}, TypeError, "logit_scale must be a number"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(draws, change, error, message):
    criterion = filled_criterion(draws=draws)
    fields = {name: value for name, value in change.items() if name in Problem._fields}
    keywords = {name: value for name, value in change.items() if name not in fields}
    with table_unchanged(criterion), pytest.raises(error, match=message):
        fused(criterion, make_problem()._replace(**fields), **keywords)


def test_double_backward_is_refused_by_name():
    problem = make_problem()
    with pytest.raises(RuntimeError, match="does not support double backward"):
        torch.autograd.grad(
            fused(filled_criterion(draws=DRAWS), problem), problem.input, create_graph=True
        )


def test_recomputation_is_refused_and_never_a_second_visit():
    criterion = filled_criterion(draws=DRAWS)
    loss = checkpoint(lambda *p: fused(criterion, p), *make_problem(), use_reentrant=False)
    with table_unchanged(criterion), pytest.raises(RuntimeError, match="Keep the loss outside"):
        loss.backward()
