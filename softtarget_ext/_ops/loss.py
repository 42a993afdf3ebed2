"""The loss of a batch of rows: the passes on a back end, their operators, and autograd.

A sampled call has three steps, and only the first and the last know where the rows live::

    rows = table.gather(...)
    outputs, updates = sampled_pass(batch, rows, ...)
    table.commit(samples, updates, ...)

The exchanges of ``_ranks`` and the fused head gather copies. A call on logits with a
:class:`LocalTable` needs none: its rows are the table's own tensors, read in place.

Plain eager code calls the back end directly. Everything else, such as compilers, tracers and tensor
subclasses, reaches the same functions through the operators at the end of this file, which hold the
guards that only those cases need.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _compat
from .._backends import BACKENDS, backend_for_pass, resolve_backend
from .._backends.interface import Backend
from .._backends.reference import scale_rows
from .._checks import (
    check_not_freed,
    check_operands,
    check_ranges,
    check_samples,
    counted_rows,
    refuse_other_differentiation,
    refuse_recomputation,
)
from .._operands import (
    Batch,
    DenseTensors,
    Outputs,
    Rule,
    SampledTensors,
    TableRows,
    TableTensors,
    Updates,
    arithmetic_dtype,
    gradient_dtype,
    halves_of,
    labels_in,
)
from .._options import Options
from .inputs import result_dtype, row_shape, to_batch, to_target
from .labels import count_label_changes, is_relabelled, labels_of
from .library import (
    OPTIONS_SCHEMA,
    by_name,
    checked_options,
    define,
    refuse_jit_trace,
    tensors_schema,
)

# Kernels release the GIL, so two threads on one table would lose visits. Locks go by address,
# because the functional form and compiled graphs have no criterion that could hold one.
_LOCKS = [threading.RLock() for _ in range(61)]


class TableAccess(Protocol):
    """How one call reaches a table's rows, wherever they live."""

    def visit(
        self,
        batch: Batch,
        rule: Rule,
        record: bool,
        loss_dtype: torch.dtype | None,
        with_metrics: bool = False,
    ) -> tuple[Any, ...] | None:
        """A whole call on logits, which gives ``Outputs``, or with no ``loss_dtype`` None.

        Metrics that were not asked for may be left off the tuple's end.
        """

    def observe(self, batch: Batch, rule: Rule) -> None:
        """Fold the predictions into the averages. Labels, if the batch has any, are remembered."""

    def gather(
        self, samples: Tensor, target: Tensor | None, options: Options
    ) -> tuple[TableRows, Tensor | None]:
        """Copies of these samples' rows of a sampled table, and the target to pass with them.

        Among ranks, that target ignores rows that are out of range, until all ranks can raise.
        """

    def commit(self, samples: Tensor, updates: Updates, options: Options) -> None:
        """Write the updates of the rows that were gathered."""

    def read(
        self, samples: Tensor, target: Tensor | None, options: Options
    ) -> tuple[Tensor, Tensor]:
        """Copies of these samples' averages or draws, and of their visits."""

    def last_labels(self, samples: Tensor, target: Tensor, options: Options) -> Tensor:
        """The labels of samples that this call has just read, where it checks labels."""


def soft_target_loss(
    batch: Batch,
    table: TableAccess | TableRows,
    rule: Rule,
    record: bool,
    dtype: torch.dtype,
    totals: Tensor | None = None,
) -> Tensor:
    """The differentiable loss of ``batch``: a scalar, or one for each row."""
    logits, backend, with_metrics = batch.logits, rule.options.backend, totals is not None
    is_plain = type(logits) is Tensor and _compat.is_plain_eager()
    if not is_plain:
        refuse_other_differentiation(logits)
    # Kernels write the loss in the logits' type or in that of their arithmetic.
    loss_dtype = dtype if dtype is logits.dtype else arithmetic_dtype(logits)
    if is_plain and type(table) is LocalTable:  # as table.visit, without asking twice
        outputs = _visit(batch, table.tensors, rule, record, loss_dtype, with_metrics)
    elif isinstance(table, TableRows):  # a teacher's, which belong to no table
        outputs, _ = sampled_pass(batch, table, rule, False, loss_dtype, with_metrics)
    else:
        outputs = table.visit(batch, rule, record, loss_dtype, with_metrics)
    assert outputs is not None
    if totals is not None:
        add_to_totals(totals, outputs[3], counted_rows(batch, rule.options.ignore_index))
    if is_plain:
        loss: Tensor = _AttachGradient.apply(logits, outputs, backend)
    else:
        loss = _attach_gradient(logits, *outputs[:3], backend)
    return loss if dtype is loss_dtype else loss.to(dtype)


def add_to_totals(totals: Tensor, metrics: Tensor, counted: Tensor) -> None:
    """Add the number of rows that are not ignored, and the sums of ``Outputs.metrics``."""
    if not _compat.is_dynamo_compiling() and _compat.is_in_backward():
        return  # activation checkpointing is repeating a call
    totals.add_(torch.cat([counted[None], metrics]).sum(1, dtype=totals.dtype))


class LocalTable:
    """A :class:`TableAccess` for tensors in this process.

    ``gather`` and ``commit`` always take their operators, whose cost a fused head does not notice.
    """

    def __init__(self, tensors: TableTensors) -> None:
        self.tensors = tensors

    def visit(
        self,
        batch: Batch,
        rule: Rule,
        record: bool,
        loss_dtype: torch.dtype | None,
        with_metrics: bool = False,
    ) -> tuple[Any, ...] | None:
        table = self.tensors
        if type(batch.logits) is Tensor and _compat.is_plain_eager():
            return _visit(batch, table, rule, record, loss_dtype, with_metrics)
        operators = _DENSE if isinstance(table, DenseTensors) else _SAMPLED
        tensors, options = (*batch, rule.rates, rule.weight, *table), by_name(rule.options)
        if loss_dtype is None:
            refuse_jit_trace("observe()")
            operators.update(*tensors, **options)
            return None
        if with_metrics:
            operator = operators.loss_with_metrics if record else operators.read_with_metrics
        else:
            operator = operators.loss if record else operators.read
        return Outputs(*operator(*tensors, loss_dtype=loss_dtype, **options))

    def observe(self, batch: Batch, rule: Rule) -> None:
        if batch.target is None:
            self.visit(batch, rule, record=True, loss_dtype=None)
            return
        table, options = self.tensors, rule.options
        check_operands(batch, table, rule)
        check_ranges(batch, len(table.visits), options.ignore_index)
        resolve_backend(options.backend, batch.logits)  # the last that could refuse the call
        counted = batch.target != options.ignore_index
        if not counted.all():
            batch = Batch(batch.logits[counted], batch.target[counted], batch.samples[counted])
        with lock_of(table):
            self._remember_labels(batch, options)
            self.visit(batch._replace(target=None), rule, record=True, loss_dtype=None)

    def _remember_labels(self, batch: Batch, options: Options) -> None:
        table, changes = self.tensors, self.tensors.label_changes
        if batch.target is None or changes is None:
            return
        before = self.last_labels(batch.samples, batch.target, options)
        now = labels_of(batch.target, options)
        count_label_changes(changes, batch.samples, before, now)
        relabelled = batch.samples[is_relabelled(before, now)]
        table[0][relabelled] = table.visits[relabelled] = 0
        stored = (
            table.labels if isinstance(table, SampledTensors) else halves_of(table.visits)[:, 1]
        )
        assert stored is not None
        now = now if isinstance(table, SampledTensors) else now + 1
        # Unlike an assignment, this gives every rank the same result for a repeated sample.
        stored.scatter_reduce_(0, batch.samples, now, "amax", include_self=False)

    def gather(
        self, samples: Tensor, target: Tensor | None, options: Options
    ) -> tuple[TableRows, Tensor | None]:
        assert isinstance(self.tensors, SampledTensors)
        drawn, visits, labels = _gather_rows(
            _without_ignored(samples, target, options), *self.tensors[:3]
        )
        labels = None if self.tensors.labels is None else labels
        positions = torch.arange(samples.shape[0], device=samples.device)
        return TableRows(drawn, visits, labels, positions), target

    def commit(self, samples: Tensor, updates: Updates, options: Options) -> None:
        _commit_rows(samples, *updates, *self.tensors, backend=options.backend)

    def read(
        self, samples: Tensor, target: Tensor | None, options: Options
    ) -> tuple[Tensor, Tensor]:
        stored, visits = self.tensors[:2]
        samples = _without_ignored(samples, target, options)
        # Elsewhere this would wait for the device, whose own indexing asserts the range.
        if samples.is_cpu and not torch.compiler.is_compiling():
            check_samples(samples, visits.shape[0])
        # The cast leaves the count of a word.
        return stored.index_select(0, samples), visits.index_select(0, samples).int()

    def last_labels(self, samples: Tensor, target: Tensor, options: Options) -> Tensor:
        table, samples = self.tensors, _without_ignored(samples, target, options)
        if isinstance(table, DenseTensors):
            return labels_in(table.visits.index_select(0, samples))
        assert table.labels is not None
        return table.labels.index_select(0, samples)


def copy_rows(table: TableTensors, samples: Tensor) -> TableRows:
    """The rows of samples that are known to be in range."""

    def select(tensor: Tensor) -> Tensor:
        check_not_freed("the table", tensor)
        return tensor.index_select(0, samples)

    assert isinstance(table, SampledTensors)
    labels = None if table.labels is None else select(table.labels)
    positions = torch.arange(len(samples), device=samples.device)
    return TableRows(select(table[0]), select(table.visits), labels, positions)


def unvisited_rows(target: Tensor) -> TableRows:
    """Rows that train on their labels alone."""
    visits = target.new_zeros(target.shape[0], dtype=torch.int32)
    positions = torch.arange(target.shape[0], device=target.device)
    return TableRows(visits[:, None], visits, None, positions)


def _without_ignored(samples: Tensor, target: Tensor | None, options: Options) -> Tensor:
    """An ignored row's index may be anything, so it takes sample 0."""
    if target is None or target.is_floating_point():
        return samples
    return samples.where(target != options.ignore_index, 0)


def _visit(
    batch: Batch,
    table: TableTensors,
    rule: Rule,
    record: bool,
    loss_dtype: torch.dtype | None,
    with_metrics: bool,
) -> tuple[Any, ...] | None:
    backend = backend_for_pass(batch, table, rule, loss_dtype, with_metrics)
    with lock_of(table):
        outputs: Any = (
            not with_metrics
            and backend.visit is not None
            and backend.visit(batch, table, rule, record, loss_dtype)
        )
        if outputs is False:
            outputs = _visit_in_steps(backend, batch, table, rule, record, loss_dtype, with_metrics)
    if record:
        # Kernels write through raw pointers, which autograd's version counters do not see.
        _compat.increment_version(table[:2])
    return outputs  # type: ignore[no-any-return]


def _visit_in_steps(
    backend: Backend,
    batch: Batch,
    table: TableTensors,
    rule: Rule,
    record: bool,
    loss_dtype: torch.dtype | None,
    with_metrics: bool,
) -> Outputs | None:
    if isinstance(table, DenseTensors):
        dense_outputs = _allocate_outputs(batch, rule, loss_dtype, with_metrics)
        backend.dense_pass(batch, table, rule, record, dense_outputs)
        return dense_outputs
    rows = TableRows(table.drawn, table.visits, table.labels, batch.samples)  # no copy
    outputs, updates = _sampled_pass(batch, rows, rule, record, loss_dtype, with_metrics)
    if updates is not None:
        backend.commit(batch.samples, updates, table)
    return outputs


def sampled_pass(
    batch: Batch,
    rows: TableRows,
    rule: Rule,
    record: bool,
    loss_dtype: torch.dtype | None,
    with_metrics: bool = False,
) -> tuple[Outputs | None, Updates | None]:
    """The loss if there is a ``loss_dtype``, and updates if it records. It changes no operand."""
    if type(batch.logits) is Tensor and _compat.is_plain_eager():
        return _sampled_pass(batch, rows, rule, record, loss_dtype, with_metrics)
    tensors = (*batch, rule.rates, rule.weight, *rows)
    results = _sampled_pass_operator(
        *tensors,
        record=record,
        loss_dtype=loss_dtype,
        with_metrics=with_metrics,
        **by_name(rule.options),
    )
    outputs, updates = Outputs(*results[:4]), Updates(*results[4:])
    return None if loss_dtype is None else outputs, updates if record else None


def _sampled_pass(
    batch: Batch,
    rows: TableRows,
    rule: Rule,
    record: bool,
    loss_dtype: torch.dtype | None,
    with_metrics: bool = False,
) -> tuple[Outputs | None, Updates | None]:
    outputs = _allocate_outputs(batch, rule, loss_dtype, with_metrics)
    updates = allocate_updates(rows) if record else None
    backend = backend_for_pass(batch, rows, rule, loss_dtype, with_metrics)
    backend.sampled_pass(batch, rows, rule, updates, outputs)
    return outputs, updates


def lock_of(table: TableTensors) -> threading.RLock:
    return _LOCKS[table.visits.data_ptr() % len(_LOCKS)]


def _allocate_outputs(
    batch: Batch, rule: Rule, loss_dtype: torch.dtype | None, with_metrics: bool
) -> Outputs | None:
    if loss_dtype is None:
        return None
    logits = batch.logits
    dtype = arithmetic_dtype(logits)
    if batch.target is None:
        raise TypeError("target must be a tensor, got None")
    if loss_dtype is not dtype and loss_dtype is not logits.dtype:
        raise TypeError(f"loss_dtype must be {dtype} or {logits.dtype}, got {loss_dtype}")
    rows = batch.samples.numel()
    # An explicit dtype doubles the time of an allocation, so each type is borrowed from a tensor.
    wide: Tensor = rule.rates if dtype is torch.float32 else logits
    loss_shape = (rows,) if rule.options.reduction == "none" else ()
    return Outputs(
        (wide if loss_dtype is dtype else logits).new_empty(size=loss_shape),
        torch.empty_like(logits)
        if gradient_dtype(logits) is logits.dtype
        else wide.new_empty(logits.shape),
        wide.new_empty(2, rows),
        wide.new_empty(4, rows) if with_metrics else None,
    )


def allocate_updates(rows: TableRows) -> Updates:
    drawn, count = rows.drawn, rows.positions.numel()
    labels = None if rows.labels is None else drawn.new_empty(count)
    return Updates(drawn.new_empty(count, *drawn.shape[1:]), drawn.new_empty(count), labels)


class _AttachGradient(torch.autograd.Function):
    """Connects a loss to its logits. The pass has saved the gradient, and backward scales it."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, outputs: tuple[Tensor, ...], backend: str) -> Tensor:
        loss, gradient, factors = outputs[:3]
        # Only a second derivative reads the logits, but forward cannot know if one will be taken.
        ctx.save_for_backward(logits, gradient, factors)
        ctx.backend = backend
        ctx.is_overwritten = False
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        if ctx.is_overwritten:
            raise second_backward_error()
        logits, gradient, factors = ctx.saved_tensors
        if torch.is_grad_enabled():  # create_graph
            gradient = gradient + _softmax_curvature(logits, factors)
        elif not _compat.is_intercepted():
            if not upstream.is_contiguous():
                check_not_freed("the gradient of the loss", upstream)
                upstream = upstream.contiguous()
            # A graph that is not retained never reads its gradient again, so the caller gets it.
            in_place = gradient.dtype is logits.dtype and not _compat.is_graph_retained()
            result = gradient if in_place else torch.empty_like(gradient, dtype=logits.dtype)
            backend = BACKENDS[resolve_backend(ctx.backend, factors)]
            ctx.is_overwritten = in_place
            if backend.backward(gradient, factors, upstream, result):
                return result, None, None
            ctx.is_overwritten = False
        check_not_freed("the gradient of the loss", upstream)
        return scale_rows(gradient, factors, upstream).to(logits.dtype), None, None


def second_backward_error() -> RuntimeError:
    """After an interrupted backward pass, autograd may not have freed the saved tensors."""
    return RuntimeError(
        "Trying to backward through the graph a second time: the first backward pass has "
        "consumed the SoftTarget loss's saved gradient. Compute the loss again (with a table, "
        "pass record=False), or pass retain_graph=True to the first backward pass"
    )


def _softmax_curvature(logits: Tensor, factors: Tensor) -> Tensor:
    """Zeros, whose derivative is that of the saved gradient, ``mass * softmax(logits)``."""
    scale, mass = factors[0, :, None], factors[1, :, None]
    probabilities = logits.where(scale != 0, 0).softmax(1, dtype=factors.dtype)
    return mass * (probabilities - probabilities.detach())


def plain_cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None, options: Options
) -> Tensor:
    """``F.cross_entropy`` on every kind of input that the fused loss takes."""
    target = to_target(target, input, row_shape(input))
    check_not_freed("input", input)
    check_not_freed("target", target)
    if weight is not None:
        weight = weight.to(input.device, result_dtype(input, target))
    return F.cross_entropy(
        input,
        target,
        weight,
        ignore_index=-100 if target.is_floating_point() else options.ignore_index,
        reduction=options.reduction,
        label_smoothing=options.label_smoothing,
    )


def add_plain_metrics(totals: Tensor, input: Tensor, target: Tensor, ignore_index: int) -> None:
    """The metrics that go with :func:`plain_cross_entropy`, from a pass over unvisited samples."""
    index = input.new_zeros(row_shape(input), dtype=torch.int64)
    batch = to_batch(input.detach(), target.detach(), index)
    options = Options(ignore_index=ignore_index, reduction="none")
    rule = Rule(input.new_zeros(2, dtype=torch.float32), None, options)
    rows, dtype = unvisited_rows(batch.samples), arithmetic_dtype(input)
    outputs, _ = sampled_pass(batch, rows, rule, False, dtype, with_metrics=True)
    assert outputs is not None
    assert outputs.metrics is not None
    add_to_totals(totals, outputs.metrics, counted_rows(batch, ignore_index))


def only_for_evaluation(loss: Tensor) -> Tensor:
    """Keep a graph that is traced under ``no_grad`` from later training as plain cross-entropy."""
    is_traced = not torch.is_grad_enabled() and _compat.is_traced_without_guards()
    return _refuse_backward(loss) if is_traced else loss


class _RefuseBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor) -> Any:
        with _compat.below_autograd():
            return _refuse_backward(loss)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> None:
        raise RuntimeError(
            "this graph was captured under no_grad, where the SoftTarget loss is plain "
            "cross-entropy and records nothing. To train on it, capture it with gradients enabled"
        )


def shaped_as_rows(loss: Tensor, input: Tensor) -> Tensor:
    """A loss for each flattened row gets back the shape that the rows had in ``input``."""
    return loss if input.dim() == 2 or loss.dim() == 0 else loss.view(row_shape(input))


def _define_pass(
    name: str,
    kind: Any,
    is_written: bool,
    ending: str,
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
) -> Any:
    """An operator for functions of ``(batch, kind(...), rule, **keywords)``.

    ``ending`` closes its schema, with those keywords and the result.
    """

    def from_flat(
        function: Callable[..., Any],
        make_options: Callable[..., Options],
        logits: Tensor,
        target: Tensor | None,
        index: Tensor,
        rates: Tensor,
        weight: Tensor | None,
        *table: Tensor,
        **keywords: Any,
    ) -> Any:
        options = make_options(**{name: keywords.pop(name) for name in Options._fields})
        if keywords.get("loss_dtype"):  # a captured graph has skipped the module's test
            refuse_other_differentiation(logits)
        batch, rule = Batch(logits, target, index), Rule(rates, weight, options)
        return function(batch, kind(*table), rule, **keywords)

    tensors = "Tensor logits, Tensor? target, Tensor index, Tensor rates, Tensor? weight"
    return define(
        name,
        f"({tensors}, {tensors_schema(kind, is_written)}, *, {OPTIONS_SCHEMA}{ending}",
        functools.partial(from_flat, kernel, checked_options),
        # A compiler may have made the options symbolic, so they cannot be checked.
        functools.partial(from_flat, fake, Options),
    )


class _Operators(NamedTuple):
    loss: Any  # records a visit, and returns Outputs
    read: Any  # returns them, and leaves the table unchanged
    # An operator that writes a table cannot have an optional result.
    loss_with_metrics: Any
    read_with_metrics: Any
    update: Any  # only records; without a target, it observes


def _define_visits(prefix: str, kind: type[TableTensors]) -> _Operators:
    def define_loss(name: str, record: bool, with_metrics: bool) -> Any:
        results = 3 + with_metrics

        def kernel(batch: Batch, table: TableTensors, rule: Rule, loss_dtype: torch.dtype) -> Any:
            refuse_recomputation()
            records = record and not _compat.is_inferring_pipeline_shapes()  # on made-up logits
            return (_visit(batch, table, rule, records, loss_dtype, with_metrics) or ())[:results]

        def fake(batch: Batch, table: TableTensors, rule: Rule, loss_dtype: torch.dtype) -> Any:
            check_operands(batch, table, rule)
            return (_allocate_outputs(batch, rule, loss_dtype, with_metrics) or ())[:results]

        ending = f", ScalarType loss_dtype) -> ({', '.join(['Tensor'] * results)})"
        return _define_pass(f"{prefix}_{name}", kind, record, ending, kernel, fake)

    def update(batch: Batch, table: TableTensors, rule: Rule) -> None:
        refuse_recomputation()
        if not _compat.is_inferring_pipeline_shapes():
            _visit(batch, table, rule, record=True, loss_dtype=None, with_metrics=False)

    return _Operators(
        define_loss("loss", record=True, with_metrics=False),
        define_loss("read", record=False, with_metrics=False),
        define_loss("loss_with_metrics", record=True, with_metrics=True),
        define_loss("read_with_metrics", record=False, with_metrics=True),
        _define_pass(f"{prefix}_update", kind, True, ") -> ()", update, check_operands),
    )


def _sampled_pass_kernel(*operands: Any, **keywords: Any) -> list[Tensor | None]:
    return _joined(*_sampled_pass(*operands, **keywords))


def _fake_sampled_pass(
    batch: Batch,
    rows: TableRows,
    rule: Rule,
    record: bool,
    loss_dtype: torch.dtype | None,
    with_metrics: bool = False,
) -> list[Tensor | None]:
    check_operands(batch, rows, rule)
    updates = allocate_updates(rows) if record else None
    return _joined(_allocate_outputs(batch, rule, loss_dtype, with_metrics), updates)


def _joined(outputs: Outputs | None, updates: Updates | None) -> list[Tensor | None]:
    return [*(outputs or [None] * 4), *(updates or [None] * 3)]


def _gather_kernel(
    samples: Tensor, drawn: Tensor, visits: Tensor, labels: Tensor | None
) -> tuple[Tensor | None, ...]:
    refuse_recomputation()
    if samples.is_cpu:  # as in LocalTable.read
        check_samples(samples, len(visits))
    # An operator's results cannot be None.
    table = SampledTensors(drawn, visits, visits if labels is None else labels)
    return copy_rows(table, samples)[:3]


def _commit_kernel(samples: Tensor, *tensors: Any, backend: str) -> None:
    if _compat.is_inferring_pipeline_shapes():  # the updates come from made-up logits
        return
    (drawn, visits, labels), table = tensors[:3], SampledTensors(*tensors[3:])
    # Anyone can call an operator, and a back end's commit trusts its samples.
    is_in_table = (samples >= 0) & (samples < len(table.visits))
    updates = Updates(drawn, visits.where(is_in_table, 0), labels)
    with lock_of(table):
        BACKENDS[resolve_backend(backend, drawn)].commit(samples, updates, table)
    _compat.increment_version(table[:2])


def _attach_with_autograd(logits: Tensor, *operands: Any) -> Any:
    _, gradient, factors, backend = operands
    with _compat.below_autograd():
        loss = _attach_gradient(logits, *operands)
    return _AttachGradient.apply(logits, (loss, gradient, factors), backend)


_DENSE = _define_visits("dense", DenseTensors)
_SAMPLED = _define_visits("sampled", SampledTensors)
_sampled_pass_operator = _define_pass(
    "sampled_pass",
    TableRows,
    False,
    ", bool record, ScalarType? loss_dtype, bool with_metrics=False) -> Tensor?[]",
    _sampled_pass_kernel,
    _fake_sampled_pass,
)
_gather_rows = define(
    "gather_rows",
    "(Tensor samples, Tensor drawn, Tensor visits, Tensor? labels) -> (Tensor, Tensor, Tensor)",
    kernel=_gather_kernel,
    fake=lambda samples, drawn, visits, _: tuple(
        tensor.index_select(0, samples) for tensor in (drawn, visits, visits)
    ),
)
_commit_rows = define(
    "commit_rows",
    f"(Tensor samples, {tensors_schema(Updates, prefix='new_')}, "
    f"{tensors_schema(SampledTensors, is_written=True)}, *, str backend) -> ()",
    kernel=_commit_kernel,
    fake=lambda *_, backend: None,
)
_attach_gradient = define(
    "attach_gradient",
    "(Tensor logits, Tensor loss, Tensor gradient, Tensor factors, str backend) -> Tensor",
    kernel=lambda logits, loss, *_: loss.clone(),
    fake=lambda logits, loss, *_: torch.empty_like(loss),
    autograd=_attach_with_autograd,
)
_refuse_backward = define(
    "refuse_backward",
    "(Tensor loss) -> Tensor",
    kernel=lambda loss: loss.clone(),
    fake=lambda loss: torch.empty_like(loss),
    autograd=lambda loss: _RefuseBackward.apply(loss),
)
