"""Runs a small fixed problem through a back end, and compares it with the reference in float64.

The problem is made on the CPU from a generator of its own, so the check touches none of the
caller's state. The reference runs there too, since a GPU would first have to load torch's kernels.
"""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._operands import (
    Batch,
    DenseTensors,
    Outputs,
    Rule,
    SampledTensors,
    TableRows,
    TableTensors,
    Updates,
    gradient_dtype,
    labels_in,
    to_words,
    visit_counts,
)
from .._options import Options
from .interface import Backend
from .reference import ReferenceBackend, average_of_draws

# As a share of the largest value, or of 0.1. The table is float32 whatever the logits' type.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}

# Classes, and copies of the problem. Kernels take other paths for a short row, an odd one and one
# too long for shared memory, and for a batch of more than 256 rows and of more than 8,192.
SIZES = ((10, 1), (1003, 1), (60_000, 1), (4, 64), (4, 2048))

_OPTIONS = Options(burn_in=1, update_every=2, label_smoothing=0.1)
# The samples are in burn-in, at their first average, between two updates, and due for one.
_VISITS = [0, 1, 2, 3, 3]
# Sample 4 is in the ignored row alone, and the last row repeats sample 3.
_SAMPLES = [2, 0, 3, 4, 1, 3]
_IGNORED_ROW = 3
_CPU = torch.device("cpu")


class Case(NamedTuple):
    """What decides which code a back end runs."""

    device: torch.device
    dtype: torch.dtype
    classes: int
    copies: int = 1  # of the problem's six rows, each on samples of its own
    draws: int | None = None
    padding: int = 0  # between the rows of logits
    has_weight: bool = False
    has_probabilities: bool = False
    reduction: str = "mean"
    loss_dtype: torch.dtype = torch.float32
    with_metrics: bool = False

    def __str__(self) -> str:
        draws = f" and {self.draws} draws" if self.draws else ""
        return (
            f"{self.copies * len(_SAMPLES)} rows of {self.classes} classes in {self.dtype}{draws}"
        )


def case_of(
    batch: Batch, table: TableTensors | TableRows, rule: Rule, loss_dtype: torch.dtype | None
) -> Case:
    logits, target, _ = batch
    return Case(
        logits.device,
        logits.dtype,
        logits.shape[1],
        draws=None if isinstance(table, DenseTensors) else table.drawn.shape[1],
        padding=0 if logits.is_contiguous() else logits.stride(0) - logits.shape[1],
        has_weight=rule.weight is not None,
        has_probabilities=target is not None and target.is_floating_point(),
        reduction=rule.options.reduction,
        loss_dtype=logits.dtype if loss_dtype is logits.dtype else torch.float32,
    )


def find_fault(backend: Backend, case: Case) -> str | None:
    """What the back end gets wrong in this case, or why it does not run; None if all is well."""
    if case.copies > 1:  # their sum would overflow float16
        case = case._replace(reduction="mean")
    with torch.no_grad(), torch.autocast("cpu", enabled=False), _CPU, _waiting_for(case.device):
        batch, table, rule = _make_problem(case)
        expected = _expected(batch, table, rule, case.copies)
        try:
            results = _run(backend, batch, table, rule, case)
        except Exception as error:
            if isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error):
                raise  # no fault of the back end's
            return f"with {case}: {type(error).__name__}: {error}"
        if case.draws:  # back ends draw differently, but each count is within 2 of its expectation
            exact = expected["averages"]
            results["averages"] = exact + F.softshrink(results["averages"] - exact, 2 / case.draws)
        rounded_to = {"loss": case.loss_dtype, "gradient": case.dtype}
        for name, result in results.items():
            share = (result - expected[name]).abs().max() / expected[name].abs().max().clamp(0.1)
            if not share <= TOLERANCES[rounded_to.get(name, torch.float32)]:  # so that NaN fails
                return f"with {case}: the {name} came out wrong, by {share:.2%}"
    return None


@contextlib.contextmanager
def _waiting_for(device: torch.device) -> Iterator[None]:
    """Neither an earlier kernel's error nor a ban on waiting must count against the back end."""
    mode = torch.cuda.get_sync_debug_mode() if device.type == "cuda" else 0
    if mode:
        torch.cuda.set_sync_debug_mode(0)
    try:
        if device.type == "cuda":
            torch.cuda.current_stream(device).synchronize()
        yield
    finally:
        if mode:
            torch.cuda.set_sync_debug_mode(mode)


def _make_problem(case: Case) -> tuple[Batch, TableTensors, Rule]:
    generator, classes = torch.Generator().manual_seed(0), case.classes

    def random_logits(rows: int) -> Tensor:
        logits = 3 * torch.randn(rows, classes, generator=generator, dtype=torch.float32)
        logits[:, -1] = logits.amax(1)  # so that a row's ragged end counts
        return logits

    samples = (torch.tensor(_SAMPLES) + len(_VISITS) * torch.arange(case.copies)[:, None]).flatten()
    labels = [0, classes - 1, classes // 2, classes // 3, 0]
    last_labels = torch.tensor(labels, dtype=torch.int32).repeat(case.copies)
    target = last_labels[samples].long()
    if case.has_probabilities:
        one_hot = F.one_hot(target, classes)
        target = 0.75 * one_hot.float() + 0.25 * random_logits(len(samples)).softmax(1)
    else:
        target[_IGNORED_ROW :: len(_SAMPLES)] = _OPTIONS.ignore_index
    batch = Batch(random_logits(len(samples)).to(case.dtype), target, samples)

    visits = torch.tensor(_VISITS, dtype=torch.int32).repeat(case.copies)
    has_average = visits[:, None] > _OPTIONS.burn_in
    averages = random_logits(len(visits)).softmax(1)
    changes = torch.zeros(4, dtype=torch.int64)
    table: TableTensors = DenseTensors(
        averages * has_average, to_words(visits, last_labels), changes
    )
    if case.draws:
        points = torch.rand(len(visits), case.draws, generator=generator, dtype=torch.float32)
        drawn = torch.searchsorted(averages.cumsum(1), points, out_int32=True)
        table = SampledTensors(
            drawn.clamp(max=classes - 1) * has_average, visits, last_labels, changes
        )

    weight = 0.5 + torch.rand(classes, generator=generator, dtype=torch.float32)
    rates = torch.tensor([0.7, 0.5], dtype=torch.float32)
    options = _OPTIONS._replace(reduction=case.reduction)
    return batch, table, Rule(rates, weight if case.has_weight else None, options)


def _expected(batch: Batch, table: TableTensors, rule: Rule, copies: int) -> dict[str, Tensor]:
    logits, target, samples = batch
    assert target is not None
    batch = Batch(logits.double(), target.double() if target.dim() == 2 else target, samples)
    rule = rule._replace(weight=None if rule.weight is None else rule.weight.double())
    case = Case(
        _CPU, torch.float64, logits.shape[1], copies, loss_dtype=torch.float64, with_metrics=True
    )
    expected = _run(ReferenceBackend(), batch, table, rule, case)
    if isinstance(table, SampledTensors):
        # The averages that the new draws come from. Only a repeated sample's first row counts.
        dense = DenseTensors(_averages(table, case.classes), table.visits.clone())
        is_first = torch.arange(len(samples)) % len(_SAMPLES) < len(_SAMPLES) - 1
        first_rows = Batch(*(tensor[is_first] for tensor in batch if tensor is not None))
        ReferenceBackend().dense_pass(first_rows, dense, rule, True, None)
        expected["averages"] = dense.ema.double()
    return expected


def _run(
    backend: Backend, batch: Batch, table: TableTensors, rule: Rule, case: Case
) -> dict[str, Tensor]:
    """One recording call and its backward pass, on copies of the operands on the case's device."""

    def placed(tensor: Tensor) -> Tensor:
        return tensor.to(case.device, copy=True)

    def padded(matrix: Tensor) -> Tensor:
        return placed(F.pad(matrix, (0, case.padding), value=torch.nan))[:, : case.classes]

    def unwritten(dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.full(shape, torch.nan if dtype.is_floating_point else -1, dtype=dtype)

    assert batch.target is not None
    rows, wide = len(batch.samples), torch.promote_types(case.dtype, torch.float32)
    batch = Batch(padded(batch.logits), placed(batch.target), placed(batch.samples))
    table = type(table)(*(placed(tensor) for tensor in table if tensor is not None))
    weight = None if rule.weight is None else placed(rule.weight)
    rule = Rule(placed(rule.rates), weight, rule.options)
    loss_shape = (rows,) if rule.options.reduction == "none" else ()
    outputs = Outputs(
        placed(unwritten(case.loss_dtype, *loss_shape)),
        padded(unwritten(gradient_dtype(batch.logits), rows, case.classes)),
        placed(unwritten(wide, 2, rows)),
        placed(unwritten(wide, 4, rows)) if case.with_metrics else None,
    )
    if isinstance(table, DenseTensors):
        backend.dense_pass(batch, table, rule, True, outputs)
    else:
        shapes = (rows, table.drawn.shape[1]), (rows,), (rows,)
        updates = Updates(*(placed(unwritten(torch.int32, *shape)) for shape in shapes))
        backend.sampled_pass(batch, TableRows(*table[:3], batch.samples), rule, updates, outputs)
        backend.commit(batch.samples, updates, table)
    gradient = outputs.gradient
    if gradient.dtype is not case.dtype:
        gradient = padded(unwritten(case.dtype, rows, case.classes))
    upstream = placed(torch.full(loss_shape, 3 * case.copies, dtype=case.loss_dtype))
    backend.backward(outputs.gradient, outputs.factors, upstream, gradient)

    stored, visits, *label_check = (tensor.cpu() for tensor in table if tensor is not None)
    if isinstance(table, DenseTensors):
        visits, label_check = visit_counts(visits), [labels_in(visits), *label_check]
    results = {
        "loss": outputs.loss,
        "gradient": gradient,
        "visits": visits,
        "averages": _averages(type(table)(stored, visits), case.classes),
        "labels": torch.cat(label_check),
    }
    if outputs.metrics is not None:
        results["metrics"] = outputs.metrics
    return {name: result.cpu().double() for name, result in results.items()}


def _averages(table: TableTensors, classes: int) -> Tensor:
    if isinstance(table, DenseTensors):
        return table.ema
    has_average = table.visits[:, None] > _OPTIONS.burn_in
    return average_of_draws(table.drawn * has_average, classes) * has_average
