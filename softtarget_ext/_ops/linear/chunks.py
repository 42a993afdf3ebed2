"""The head, the loss and their gradients, a chunk of rows at a time.

A chunk's logits go into one buffer, the fused pass writes their gradient over them, and two more
matrix products take that gradient to the input and the weight.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._backends import select_backend
from ..._checks import check_in_memory, check_operands
from ..._operands import Batch, Outputs, Rule, SampledTensors, Updates, gradient_dtype
from ..inputs import is_capturing
from .inputs import Head

# Enough rows that the products are bound by arithmetic, and not by reading the weight.
CPU_CHUNK_ROWS, GPU_CHUNK_ROWS = 512, 2048
# Matrix products are much slower on rows that do not start at a multiple of 16 bytes or more.
ROW_ALIGNMENT = 16  # in elements


class HeadOutputs(NamedTuple):
    """A gradient that was not asked for is empty. The others are in the type of the arithmetic."""

    loss: Tensor  # [rows] or a scalar
    scale: Tensor  # a scalar: the loss's derivative by a row's loss, which the gradients leave out
    drawn: Tensor  # as in Updates
    visits: Tensor
    input_gradient: Tensor
    # In two blocks of classes. For a 16-bit weight each is about its size, and backward
    # makes its gradient in the first. Otherwise the second is empty.
    weight_gradient: Tensor
    weight_gradient_rest: Tensor
    bias_gradient: Tensor


def allocate(
    head: Head, table: SampledTensors, reduction: str, needs: Sequence[bool]
) -> HeadOutputs:
    dtype = torch.promote_types(head.dtype, torch.float32)
    (rows, hidden), classes = head.input.shape, head.weight.shape[0]
    first = min(classes, _aligned((classes + 1) // 2)) if head.weight.itemsize == 2 else classes
    needs_input, needs_weight, needs_bias = needs
    input = head.input.new_empty((rows if needs_input else 0, hidden), dtype=dtype)
    weight = input.new_empty(first if needs_weight else 0, hidden)
    rest = input.new_empty(classes - first if needs_weight else 0, hidden)
    bias = input.new_zeros(classes if needs_bias else 0)
    loss = input.new_empty(head.input.shape[:1] if reduction == "none" else ())
    drawn, visits = torch.zeros_like(table.drawn), torch.zeros_like(table.visits)
    return HeadOutputs(loss, input.new_empty(()), drawn, visits, input.zero_(), weight, rest, bias)


def _aligned(classes: int) -> int:
    return -(-classes // ROW_ALIGNMENT) * ROW_ALIGNMENT


def run_chunks(
    head: Head,
    labels: Tensor,
    seeds: Tensor,
    table: SampledTensors,
    rule: Rule,
    record: bool,
    upstream: Tensor | None,
    needs: Sequence[bool],
) -> HeadOutputs:
    """``table`` has a row for each row of the batch. ``upstream`` scales each row's gradient."""
    options = rule.options
    outputs = allocate(head, table, options.reduction, needs)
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
    classes = len(weight)
    buffer = weight.new_empty(len(chunks[0]) if chunks else 0, _aligned(classes))
    buffer[:, classes:] = 0
    losses, confidences = outputs.scale.new_zeros(2, len(labels))
    row_rule = rule._replace(options=options._replace(reduction="none"))
    backend = select_backend(options.backend, buffer)
    blocks = outputs.weight_gradient, outputs.weight_gradient_rest
    for number, rows in enumerate(chunks):
        input = head.input.index_select(0, rows).to(head.dtype)
        if not drops_rows:
            input.masked_fill_(~counted[rows, None], 0)
        padded, tanh = _padded_logits(head, input, weight, bias, buffer[: len(rows)])
        logits = padded[:, :classes]

        batch = Batch(logits, labels[rows], rows)
        check_operands(batch._replace(logits=padded), table, row_rule._replace(weight=None))
        check_in_memory(*table, rule.rates, rule.weight)
        chunk = _outputs_over(padded, classes, losses)
        updates = Updates(table.drawn[rows], table.visits[rows], None) if record else None
        backend.sampled_pass(batch, table, row_rule, seeds[rows], updates, chunk)
        losses[rows], confidences[rows] = chunk.loss, chunk.factors[0]
        if updates is not None:
            outputs.drawn[rows], outputs.visits[rows] = updates.drawn, updates.visits
        if not any(needs):
            continue

        scales = torch.ones_like(chunk.loss) if upstream is None else upstream[rows].to(losses)
        backend.backward(chunk.gradient, chunk.factors, scales, logits)
        gradient = logits
        if tanh is not None:
            torch.ops.aten.tanh_backward.grad_input(padded, tanh, grad_input=padded)
        needs_input, needs_weight, needs_bias = needs
        if needs_input:
            outputs.input_gradient[rows] = (gradient @ weight).to(losses) * head.logit_scale
        if needs_weight:
            for total, columns in zip(blocks, gradient.split([*map(len, blocks)], 1), strict=True):
                if len(total):
                    _accumulate(total, columns.T, input, head.logit_scale, number == 0)
        if needs_bias:
            outputs.bias_gradient.add_(gradient.sum(0, dtype=losses.dtype), alpha=head.logit_scale)

    if not chunks:
        for total in blocks:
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


def _outputs_over(padded: Tensor, classes: int, like: Tensor) -> Outputs:
    dtype = gradient_dtype(padded)
    gradient = padded if dtype is padded.dtype else torch.empty_like(padded, dtype=dtype)
    rows = len(padded)
    return Outputs(like.new_empty(rows), gradient[:, :classes], like.new_empty(2, rows))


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
    outputs.scale.copy_(counted.any())
    if reduction == "mean":
        divisor = (confidences if rule.weight is None else confidences * rule.weight[labels]).sum()
        outputs.loss.div_(divisor)
        outputs.scale.copy_(divisor.reciprocal().where(counted.any(), 0))
