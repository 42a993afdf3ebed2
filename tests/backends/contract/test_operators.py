"""The operators, and the memory that a back end may and must write."""

import copy
import math

import pytest
import torch

from softtarget_ext._backends import BACKENDS
from softtarget_ext._operands import Batch, DenseTensors, Outputs, gradient_dtype
from tests.support.batches import CLASSES, FLOAT_TYPES, class_weights, random_rows
from tests.support.comparison import Comparison, assert_gradient, assert_loss
from tests.support.fences import Fenced
from tests.support.operators import loss_arguments, operator_of, rule_of, update_arguments
from tests.support.tables import assert_identical, assert_same_table, each_table


@each_table
@pytest.mark.parametrize(
    "call", ["loss", "read", "loss_with_metrics", "read_with_metrics", "update", "observe"]
)
def test_opcheck(backend, call, draws):
    criterion = Comparison(backend, draws=draws).filled().criterion
    rows = random_rows([4, 2, 4])
    operator = operator_of(criterion, call.replace("observe", "update"))
    arguments = (update_arguments if call in ("update", "observe") else loss_arguments)(
        criterion, rows
    )
    if call == "observe":
        arguments["target"] = None
    assert set(torch.library.opcheck(operator, (), arguments).values()) == {"SUCCESS"}


@each_table
@pytest.mark.parametrize(
    ("classes", "dtype", "probabilities"),
    [
        (CLASSES, torch.float32, False),
        (CLASSES, torch.float16, True),
        (1000, torch.bfloat16, True),
        (16_385, torch.float32, False),
    ],
)
def test_update_leaves_the_bits_that_a_recording_loss_leaves(
    backend, classes, dtype, probabilities, draws
):
    # Ranks rely on it: each takes the loss of its own rows, and only updates with the others'.
    options = {"init": "label", "label_smoothing": 0.1, "weight": class_weights(classes)}
    recorded = Comparison(backend, num_classes=classes, draws=draws, **options).filled().criterion
    updated = copy.deepcopy(recorded)
    rows = random_rows([4, 2, 0, 3, 3, 5], classes, dtype=dtype, probabilities=probabilities)
    rows.logits[-1, 0] = math.nan
    recorded(*rows.to(backend.device))
    operator_of(updated, "update")(**update_arguments(updated, rows))
    assert_same_table(updated, recorded)


@pytest.mark.parametrize("call", ["loss", "observe"])
def test_autograd_notices_that_the_table_was_written(backend, call):
    comparison = Comparison(backend).filled()
    scale = torch.ones((), device=backend.device, requires_grad=True)
    uses_the_table = (scale * comparison.criterion.ema).sum()
    (comparison.step if call == "loss" else comparison.observe)(random_rows([4]))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        uses_the_table.backward()


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_every_output_is_written_and_nothing_beside_it(backend, dtype, reduction):
    comparison = Comparison(backend, burn_in=0, update_every=1, reduction=reduction).filled()
    rows = random_rows([0, 2, 5, 3, 5], dtype=dtype)
    rows.target[1], rows.logits[3, 0] = -100, math.nan
    fenced = Fenced(backend.device)
    table = DenseTensors(*map(fenced.copy, comparison.criterion._table.tensors))
    outputs = Outputs(
        fenced.empty([5] if reduction == "none" else [], dtype),
        fenced.empty([5, CLASSES], gradient_dtype(rows.logits)),
        fenced.empty([2, 5], torch.float32),
    )
    gradient = fenced.empty([5, CLASSES], dtype)

    kernels = BACKENDS[backend.name]
    rule = rule_of(comparison.criterion)
    kernels.dense_pass(Batch(*map(fenced.copy, rows)), table, rule, True, outputs)
    kernels.backward(outputs.gradient, outputs.factors, torch.ones_like(outputs.loss), gradient)

    fenced.assert_written_inside_only()
    expected = comparison.rule(*rows)
    assert_loss(outputs.loss, expected)
    assert_gradient(gradient, expected)


@pytest.fixture
def deterministic_algorithms():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.usefixtures("deterministic_algorithms")
@pytest.mark.parametrize("record", [True, False])
def test_nothing_depends_on_uninitialised_memory(backend, record):
    # In this mode torch.empty fills with NaN or the largest integer, a back end's scratch too.
    rows = random_rows([4, 2, 4, 0])
    rows.target[1] = -100
    Comparison(backend).filled().step(rows, record=record)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_backward_rounds_to_the_nearest_sixteen_bit_number(backend, dtype):
    # Some kernels convert in software. Half as much again as every 16-bit number includes ties,
    # float16's subnormal numbers, overflow and NaN.
    values = torch.arange(-(2**15), 2**15).short().view(dtype).view(8, 8192).float()
    values[values.abs() < torch.finfo(torch.float32).tiny] = 0  # these may be flushed
    result = torch.empty_like(values, dtype=dtype, device=backend.device)
    gradient = values.to(backend.device, gradient_dtype(result))
    factors = torch.ones(2, 8, device=backend.device)
    upstream = torch.tensor(1.5, dtype=dtype, device=backend.device)
    BACKENDS[backend.name].backward(gradient, factors, upstream, result)
    assert_identical(result.cpu(), (1.5 * values).to(dtype))
