"""The fused head: a linear layer and the loss in one call, so that the logits never exist whole.

A chunk's logits go into one buffer, the sampled pass writes their gradient over them, and two more
matrix products take that gradient to the input and the weight.

Under ``mean`` and ``sum`` the forward pass makes every gradient, and backward multiplies each by
one number. That cannot serve ``reduction="none"``, whose rows have factors of their own, or
float16, whose gradient must be scaled before it is rounded. There backward runs the chunks again.

``_head_pass`` calls the operator, whose autograd kernel is ``_HeadFunction``. That sees which
operands need a gradient, and calls the operator again below autograd, where ``_run_chunks`` runs.
"""

import contextlib
import math
from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _compat
from .._backends import backend_for_pass
from .._checks import (
    check_class_count,
    check_is_tensor,
    check_not_freed,
    is_capturing,
    refuse_other_differentiation,
)
from .._operands import (
    Batch,
    Outputs,
    Rule,
    TableRows,
    TableTensors,
    Updates,
    arithmetic_dtype,
    gradient_dtype,
)
from .._options import Options
from .distillation import split_terms, tempered
from .inputs import to_rows, to_weight
from .library import OPTIONS_SCHEMA, by_name, checked_options, define, refuse_jit_trace
from .loss import (
    TableAccess,
    add_to_totals,
    allocate_updates,
    lock_of,
    second_backward_error,
    unvisited_rows,
)

# Enough rows that the products are bound by arithmetic, and not by reading the weight.
CPU_CHUNK_ROWS, GPU_CHUNK_ROWS = 512, 2048
# In elements. Matrix products are much slower on rows that start off a 16-byte boundary.
ROW_ALIGNMENT = 16
# How much of the weight's gradient is rounded through a temporary at once.
ROUNDING_ELEMENTS = 2**18

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class Head(NamedTuple):
    """``softcap * tanh(logit_scale * (input @ weight.T + bias) / softcap)``, not yet computed."""

    input: Tensor  # [rows, hidden]
    weight: Tensor  # [classes, hidden]
    bias: Tensor | None  # [classes]
    logit_scale: float
    softcap: float | None
    dtype: torch.dtype  # of the products, which autocast may make narrower than the operands


class Needs(NamedTuple):
    """Which gradients to make, and whether metrics."""

    input: bool = False
    weight: bool = False
    bias: bool = False
    metrics: bool = False


class HeadOutputs(NamedTuple):
    """Metrics and gradients are in the type of the arithmetic, and empty unless asked for."""

    loss: Tensor  # [rows] or a scalar
    row_share: Tensor  # a scalar: the loss's derivative by a row's, which the gradients leave out
    drawn: Tensor  # as in Updates
    visits: Tensor
    metrics: Tensor  # as in Outputs
    input_gradient: Tensor
    # In two blocks of classes. For a 16-bit weight each is about its size, and backward rounds
    # both into the first. Otherwise the second is empty.
    weight_gradient: Tensor
    weight_gradient_rest: Tensor
    bias_gradient: Tensor

    @property
    def gradients(self) -> tuple[Tensor, ...]:
        return (
            self.input_gradient,
            self.weight_gradient,
            self.weight_gradient_rest,
            self.bias_gradient,
        )


def linear_loss(
    head: Head,
    labels: Tensor,
    samples: Tensor,
    table: TableAccess,
    rule: Rule,
    record: bool,
    totals: Tensor | None = None,
) -> Tensor:
    """Every chunk reads the table as it was before the call, and one commit follows them all."""
    refuse_jit_trace("linear()")
    rows, target = table.gather(samples, labels, rule.options)
    assert target is not None
    # Among ranks the commit may still refuse the call, which must then have added nothing.
    pending = None if totals is None else torch.zeros_like(totals)
    outputs = _head_pass(head, target, samples, rows, rule, pending, record=record)
    if record:
        new_labels = None if rows.labels is None else target.int()
        table.commit(samples, Updates(outputs.drawn, outputs.visits, new_labels), rule.options)
    if totals is not None and pending is not None:
        totals.add_(pending)
    return outputs.loss


def holding(table: TableTensors) -> contextlib.AbstractContextManager[Any]:
    """Keeps other threads out between a gather and its commit. A graph can hold no lock."""
    return contextlib.nullcontext() if _compat.is_intercepted() else lock_of(table)


def plain_linear_loss(
    head: Head,
    labels: Tensor,
    weight: Tensor | None,
    options: Options,
    totals: Tensor | None = None,
) -> Tensor:
    """Plain cross-entropy, as the loss of samples that have never been visited."""
    rates = labels.new_zeros(2, dtype=torch.float32)
    # Evaluation takes any device and type, which a named back end may not.
    rule = Rule(rates, to_weight(weight, head.input), options._replace(backend="auto"))
    rows = unvisited_rows(labels)
    return _head_pass(head, labels, rows.positions, rows, rule, totals).loss


def distillation_linear_loss(
    head: Head,
    labels: Tensor,
    rows: TableRows,
    rule: Rule,
    temperature: float,
    totals: Tensor | None,
) -> Tensor:
    """``rows`` hold a teacher's draws."""
    return _head_pass(
        head, labels, rows.positions, rows, rule, totals, temperature=temperature
    ).loss


def whole_logits(head: Head, labels: Tensor, ignore_index: int) -> Tensor:
    """The logits in plain PyTorch. An ignored row's input may be anything, so it is zeroed."""
    input = head.input.where((labels != ignore_index)[:, None], 0)
    logits = F.linear(input, head.weight, head.bias)
    if head.logit_scale != 1:
        logits = logits * head.logit_scale
    return logits if head.softcap is None else head.softcap * torch.tanh(logits / head.softcap)


def to_head(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scale: Any,
    softcap: Any,
    classes: int | None,
) -> Head:
    tensors = {"input": input, "linear_weight": weight}
    if bias is not None:
        tensors["linear_bias"] = bias
    for name, tensor in tensors.items():
        _check_operand(name, tensor, input)
    if weight.dim() != 2 or input.dim() == 0 or input.shape[-1] != weight.shape[1]:
        raise ValueError(
            "input must have shape [..., hidden] and linear_weight [num_classes, hidden], got "
            f"{list(input.shape)} and {list(weight.shape)}"
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"linear_bias must have shape [{len(weight)}], got {list(bias.shape)}")
    if classes is not None:
        check_class_count(weight.shape[0], classes)
    dtype = _product_dtype(input)
    for name, tensor in tensors.items():
        if _product_dtype(tensor) is not dtype:
            raise TypeError(f"{name} must have the input's type, {input.dtype}, got {tensor.dtype}")
    scale = _checked_number("logit_scale", scale)
    if softcap is not None and not (softcap := _checked_number("softcap", softcap)) > 0:
        raise ValueError(f"softcap must be positive or None, got {softcap}")
    rows = input.reshape(math.prod(input.shape[:-1]), input.shape[-1])
    return Head(rows, weight, bias, scale, softcap, dtype)


def to_labels(target: Tensor, input: Tensor) -> Tensor:
    check_is_tensor("target", target)
    if target.is_floating_point():
        raise TypeError(
            f"linear() takes integer labels, got a {target.dtype} target. For probabilities, "
            "compute the logits and call the criterion"
        )
    return to_rows("target", target, "input", input, input.shape[:-1])


def _check_operand(name: str, tensor: Tensor, input: Tensor) -> None:
    check_is_tensor(name, tensor)
    if hasattr(tensor, "placements"):
        raise TypeError(
            f"{name} is a DTensor, and linear() does not take a sharded or vocabulary-parallel "
            "head. Under FSDP, call it inside the module's forward; otherwise pass full_tensor()"
        )
    if tensor.dtype not in _DTYPES:
        raise TypeError(f"{name} must be float32, bfloat16, float16 or float64, got {tensor.dtype}")
    if tensor.device != input.device:
        raise ValueError(
            f"{name} must be on the input's device, {input.device}, got {tensor.device}"
        )
    check_not_freed(name, tensor)


def _product_dtype(tensor: Tensor) -> torch.dtype:
    """The type in which ``F.linear`` would use ``tensor``."""
    device = tensor.device.type
    if tensor.dtype is torch.float64 or tensor.is_meta or not torch.is_autocast_enabled(device):
        return tensor.dtype
    return torch.get_autocast_dtype(device)


def _checked_number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, (float, int, Real)):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not abs(float(value)) < math.inf:
        raise ValueError(f"{name} must be finite, got {value}")
    return float(value)


def _head_pass(
    head: Head,
    labels: Tensor,
    samples: Tensor,
    rows: TableRows,
    rule: Rule,
    totals: Tensor | None,
    *,
    record: bool = False,
    temperature: float = 1.0,
) -> HeadOutputs:
    """The sampled pass over a head, through its operator. It changes only ``totals``."""
    refuse_other_differentiation(head.input, head.weight, head.bias)
    outputs = HeadOutputs(
        *_linear_pass(
            *(head.input, head.weight, head.bias, labels, samples, *rows),
            # Backward may compute the chunks again, by when a rate may have been assigned.
            *(rule.rates.clone(), rule.weight, None),
            logit_scale=head.logit_scale,
            softcap=head.softcap,
            dtype=head.dtype,
            record=record,
            temperature=temperature,
            needs=[*Needs(metrics=totals is not None)],  # _HeadFunction adds what autograd needs
            **by_name(rule.options),
        )
    )
    if totals is not None:
        add_to_totals(totals, outputs.metrics, labels != rule.options.ignore_index)
    # As F.cross_entropy, which autocast runs in float32.
    is_autocast = not labels.is_meta and torch.is_autocast_enabled(labels.device.type)
    return outputs if is_autocast else outputs._replace(loss=outputs.loss.to(head.dtype))


def _allocate(head: Head, draws: int, reduction: str, needs: Needs) -> HeadOutputs:
    dtype = torch.promote_types(head.dtype, torch.float32)
    (rows, hidden), classes = head.input.shape, head.weight.shape[0]
    first = min(classes, _aligned((classes + 1) // 2)) if head.weight.itemsize == 2 else classes
    input = head.input.new_zeros((rows if needs.input else 0, hidden), dtype=dtype)
    return HeadOutputs(
        loss=input.new_empty((rows,) if reduction == "none" else ()),
        row_share=input.new_empty(()),
        drawn=input.new_zeros((rows, draws), dtype=torch.int32),
        visits=input.new_zeros(rows, dtype=torch.int32),
        metrics=input.new_zeros(4, rows if needs.metrics else 0),
        input_gradient=input,
        weight_gradient=input.new_empty(first if needs.weight else 0, hidden),
        weight_gradient_rest=input.new_empty(classes - first if needs.weight else 0, hidden),
        bias_gradient=input.new_zeros(classes if needs.bias else 0),
    )


def _aligned(classes: int) -> int:
    return -(-classes // ROW_ALIGNMENT) * ROW_ALIGNMENT


def _run_chunks(
    head: Head,
    labels: Tensor,
    samples: Tensor,
    rows: TableRows,
    rule: Rule,
    record: bool,
    temperature: float,
    upstream: Tensor | None,
    needs: Needs,
) -> HeadOutputs:
    """``upstream`` scales each row's gradient."""
    options, classes = rule.options, len(head.weight)
    outputs = _allocate(head, rows.drawn.shape[1], options.reduction, needs)
    needs_gradient = needs.input or needs.weight or needs.bias
    counted = labels != options.ignore_index
    # Finding the counted rows waits for the device, which a CUDA graph cannot do.
    drops_rows = not is_capturing(labels.device)
    kept = (
        counted.nonzero()[:, 0] if drops_rows else torch.arange(len(labels), device=labels.device)
    )
    limit = CPU_CHUNK_ROWS if labels.is_cpu else GPU_CHUNK_ROWS
    chunks = kept.tensor_split(-(-len(kept) // limit)) if len(kept) else ()

    weight = head.weight.to(head.dtype)
    bias = None if head.bias is None else head.bias.to(head.dtype)
    buffer = weight.new_empty(len(chunks[0]) if chunks else 0, _aligned(classes))
    buffer[:, classes:] = 0
    losses, confidences = outputs.row_share.new_zeros(2, len(labels))
    row_rule = rule._replace(options=options._replace(reduction="none"))
    blocks = outputs.weight_gradient, outputs.weight_gradient_rest
    for number, chunk in enumerate(chunks):
        input = head.input.index_select(0, chunk).to(head.dtype)
        if not drops_rows:
            input.masked_fill_(~counted[chunk, None], 0)
        padded, tanh = _padded_logits(head, input, weight, bias, buffer[: len(chunk)])

        batch = Batch(padded[:, :classes], labels[chunk], samples[chunk])
        chunk_rows = rows._replace(positions=rows.positions[chunk])
        updates = allocate_updates(chunk_rows) if record else None
        scales = None
        if needs_gradient:
            scales = losses.new_ones(len(chunk)) if upstream is None else upstream[chunk].to(losses)
        metrics = losses.new_empty(4, len(chunk)) if needs.metrics else None
        operands = padded, batch, chunk_rows, row_rule, scales, metrics
        if temperature == 1:
            results = _chunk_pass(*operands, updates)
        else:
            results = _tempered_chunk_pass(*operands, temperature)
        # With no reduction, a row's scale is its confidence alone.
        losses[chunk], confidences[chunk] = results.loss, results.factors[0]
        if metrics is not None:
            outputs.metrics[:, chunk] = metrics
        if updates is not None:
            outputs.drawn[chunk], outputs.visits[chunk] = updates.drawn, updates.visits
        if not needs_gradient:
            continue

        gradient = batch.logits
        if tanh is not None:
            torch.ops.aten.tanh_backward.grad_input(padded, tanh, grad_input=padded)
        if needs.input:
            outputs.input_gradient[chunk] = (gradient @ weight).to(losses) * head.logit_scale
        if needs.weight:
            for total, columns in zip(blocks, gradient.split([*map(len, blocks)], 1), strict=True):
                if len(total):
                    _accumulate(total, columns.T, input, head.logit_scale, number == 0)
        if needs.bias:
            outputs.bias_gradient.add_(gradient.sum(0, dtype=losses.dtype), alpha=head.logit_scale)

    for total in () if chunks else blocks:
        total.zero_()
    _reduce(outputs, losses, confidences, labels.where(counted, 0), counted, rule)
    return outputs


def _padded_logits(
    head: Head, input: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor
) -> tuple[Tensor, Tensor | None]:
    """A chunk's logits, and with a soft cap the tanh that its derivative needs."""
    if bias is None:
        torch.mm(input, weight.T, out=out[:, : len(weight)])
    else:
        torch.addmm(bias, input, weight.T, out=out[:, : len(weight)])
    if head.logit_scale != 1:
        out.mul_(head.logit_scale)
    if head.softcap is None:
        return out, None
    tanh = out.div_(head.softcap).tanh_()
    return tanh * head.softcap, tanh


def _chunk_pass(
    padded: Tensor,
    batch: Batch,
    rows: TableRows,
    rule: Rule,
    scales: Tensor | None,
    metrics: Tensor | None = None,
    updates: Updates | None = None,
) -> Outputs:
    """Consumes the logits, a view of ``padded``. With ``scales`` they become their gradient."""
    count, classes = batch.logits.shape
    dtype = gradient_dtype(padded)
    gradient = padded if dtype is padded.dtype else torch.empty_like(padded, dtype=dtype)
    loss = padded.new_empty(count, dtype=arithmetic_dtype(padded))
    outputs = Outputs(loss, gradient[:, :classes], loss.new_empty(2, count), metrics)
    backend = backend_for_pass(batch, rows, rule, loss.dtype, metrics is not None)
    backend.sampled_pass(batch, rows, rule, updates, outputs)
    if scales is not None:
        is_scaled = backend.backward(outputs.gradient, outputs.factors, scales, batch.logits)
        assert is_scaled
    return outputs


def _tempered_chunk_pass(
    padded: Tensor,
    batch: Batch,
    rows: TableRows,
    rule: Rule,
    scales: Tensor | None,
    metrics: Tensor | None,
    temperature: float,
) -> Outputs:
    """The same with a pass for the label and one for the teacher, which share the products."""
    label, teacher = split_terms(batch, rows.visits[rows.positions], rule, temperature)
    label_scales = None if scales is None else label.weighted(scales)
    teacher_scales = None if scales is None else teacher.weighted(scales) / temperature
    copy = tempered(padded, temperature)
    teacher_batch = Batch(copy[:, : batch.logits.shape[1]], teacher.target, batch.samples)
    outputs = _chunk_pass(padded, batch, rows, label.rule, label_scales, metrics)
    taught = _chunk_pass(copy, teacher_batch, rows, teacher.rule, teacher_scales)
    if scales is not None:
        padded.add_(copy)
    return outputs._replace(loss=label.weighted(outputs.loss) + teacher.weighted(taught.loss))


def _accumulate(total: Tensor, left: Tensor, right: Tensor, scale: float, is_first: bool) -> None:
    """``total += scale * left @ right``, with no rounding to a 16-bit type."""
    beta = 0 if is_first else 1  # 0 ignores what the memory holds, and saves zeroing it
    if left.dtype is not total.dtype and _has_float32_result(left.dtype, left.device):
        torch.addmm(total, left, right, total.dtype, beta=beta, alpha=scale, out=total)
    else:
        total.addmm_(left.to(total.dtype), right.to(total.dtype), beta=beta, alpha=scale)


def _has_float32_result(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether torch can multiply 16-bit matrices into a float32 one, with no wider copy of them."""
    if device.type != "cuda":
        return False
    if dtype is torch.float16:
        return not torch.backends.cuda.matmul.allow_fp16_accumulation
    return torch.cuda.get_device_capability(device) >= (8, 0)


def _reduce(
    outputs: HeadOutputs,
    losses: Tensor,
    confidences: Tensor,
    labels: Tensor,
    counted: Tensor,
    rule: Rule,
) -> None:
    reduction = rule.options.reduction
    outputs.loss.copy_(losses if reduction == "none" else losses.sum())
    outputs.row_share.copy_(counted.any())
    if reduction == "mean":
        divisor = (confidences if rule.weight is None else confidences * rule.weight[labels]).sum()
        outputs.loss.div_(divisor)
        outputs.row_share.copy_(divisor.reciprocal().where(counted.any(), 0))


class _HeadFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, keywords: dict[str, Any], *tensors: Any) -> tuple[Tensor, ...]:
        *leaves, labels = tensors[:4]
        ctx.needs = Needs(*(leaf is not None and leaf.requires_grad for leaf in leaves))
        ctx.dtypes = [getattr(leaf, "dtype", None) for leaf in leaves]
        ctx.keywords, ctx.input_count, ctx.is_overwritten = keywords, 1 + len(tensors), False
        ctx.recomputes = keywords["reduction"] == "none" or keywords["dtype"] is torch.float16
        if not ctx.recomputes:
            needs = [a or b for a, b in zip(ctx.needs, keywords["needs"], strict=True)]
            keywords = keywords | {"needs": needs}
        outputs = _below_autograd(*tensors, **keywords)
        ctx.mark_non_differentiable(*outputs[1:])
        ctx.set_materialize_grads(False)  # or backward would be handed a weight's worth of zeros
        saved = tensors if ctx.recomputes else outputs.gradients
        ctx.save_for_backward(outputs.row_share, labels == keywords["ignore_index"], *saved)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
        if ctx.is_overwritten:
            raise second_backward_error()
        row_share, is_ignored, *saved = ctx.saved_tensors
        if torch.is_grad_enabled():
            raise RuntimeError(
                "linear() does not support double backward (create_graph=True): compute the "
                "logits and call the criterion on them"
            )
        results: list[Tensor | None] = [None] * ctx.input_count
        if upstream is None:
            return tuple(results)
        # Upstream is infinite where the loss was divided by its count of 0 labels.
        factor = (upstream * row_share).where(row_share != 0, 0)
        in_place = not _compat.is_intercepted()
        if ctx.recomputes:
            *operands, _no_upstream = saved
            keywords = ctx.keywords | {"needs": [*ctx.needs]}
            outputs = _linear_pass(*operands, factor.expand(is_ignored.shape), **keywords)
            saved = [*HeadOutputs(*outputs).gradients]
            factor = torch.ones_like(row_share)
        else:
            ctx.is_overwritten = in_place = in_place and not _compat.is_graph_retained()
        input, weight, weight_rest, bias = saved
        needs = ctx.needs
        if needs.input:
            scaled = _scaled(input, factor, ctx.dtypes[0], in_place)
            results[1] = scaled.masked_fill_(is_ignored[:, None], 0)
        if needs.weight and weight_rest.numel():
            results[2] = _scaled_blocks(weight, weight_rest, factor, ctx.dtypes[1], in_place)
        elif needs.weight:
            results[2] = _scaled(weight, factor, ctx.dtypes[1], in_place)
        if needs.bias:
            results[3] = _scaled(bias, factor, ctx.dtypes[2], in_place)
        return tuple(results)


def _scaled(gradient: Tensor, factor: Tensor, dtype: torch.dtype, in_place: bool) -> Tensor:
    """``gradient * factor`` in ``dtype``, in one sweep."""
    if not in_place:  # a compiler fuses the two steps
        return (gradient * factor).to(dtype)
    result = gradient if dtype is gradient.dtype else torch.empty_like(gradient, dtype=dtype)
    return torch.mul(gradient, factor, out=result)


def _scaled_blocks(
    first: Tensor, rest: Tensor, factor: Tensor, dtype: torch.dtype, in_place: bool
) -> Tensor:
    """The same for two float32 blocks, which become one 16-bit matrix in the memory of the first.

    A rounded row is half as long, so rows ``[n, 2n)`` land on rows that have been read already.
    """
    if not in_place:
        return torch.cat([_scaled(block, factor, dtype, in_place) for block in (first, rest)])
    result = first.view(dtype).view(2 * len(first), -1)[: len(first) + len(rest)]
    start = min(len(first), -(-ROUNDING_ELEMENTS // first.shape[1]))
    # On a CPU torch rounds through a float32 temporary, which should stay in the cache.
    most = start if first.is_cpu else len(first)
    result[:start] = first[:start] * factor
    while start < len(first):
        stop = min(2 * start, start + most, len(first))
        torch.mul(first[start:stop], factor, out=result[start:stop])
        start = stop
    for block, rounded in zip(rest.split(most), result[len(first) :].split(most), strict=True):
        torch.mul(block, factor, out=rounded)
    return result


def _kernel(
    input: Tensor,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    labels: Tensor,
    samples: Tensor,
    drawn: Tensor,
    visits: Tensor,
    last_labels: Tensor | None,
    positions: Tensor,
    rates: Tensor,
    weight: Tensor | None,
    upstream: Tensor | None,
    *,
    logit_scale: float,
    softcap: float | None,
    dtype: torch.dtype,
    record: bool,
    temperature: float,
    needs: Sequence[bool],
    **options: Any,
) -> tuple[Tensor, ...]:
    head = Head(input, linear_weight, linear_bias, logit_scale, softcap, dtype)
    if input.is_meta or isinstance(input, _compat.FakeTensor):
        return tuple(_allocate(head, drawn.shape[1], options["reduction"], Needs(*needs)))
    rows = TableRows(drawn, visits, last_labels, positions)
    rule = Rule(rates, weight, checked_options(**options))
    with torch.autocast(input.device.type, enabled=False):  # `dtype` has taken it into account
        return tuple(
            _run_chunks(
                head, labels, samples, rows, rule, record, temperature, upstream, Needs(*needs)
            )
        )


def _below_autograd(*tensors: Any, **keywords: Any) -> HeadOutputs:
    with _compat.below_autograd():
        return HeadOutputs(*_linear_pass(*tensors, **keywords))


def _with_autograd(*tensors: Any, **keywords: Any) -> Any:
    if not torch.is_grad_enabled():
        return tuple(_below_autograd(*tensors, **keywords))
    return _HeadFunction.apply(keywords, *tensors)


# `needs` holds the fields of Needs.
_linear_pass = define(
    "linear_pass",
    "(Tensor input, Tensor linear_weight, Tensor? linear_bias, Tensor labels, Tensor samples, "
    "Tensor drawn, Tensor visits, Tensor? last_labels, Tensor positions, Tensor rates, "
    "Tensor? weight, Tensor? upstream, *, float logit_scale, float? softcap, ScalarType dtype, "
    f"bool record, float temperature, bool[] needs, {OPTIONS_SCHEMA})"
    f" -> ({', '.join(['Tensor'] * len(HeadOutputs._fields))})",
    kernel=_kernel,
    fake=_kernel,
    autograd=_with_autograd,
)
