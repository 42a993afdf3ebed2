"""The fused head as a differentiable operator that changes none of its operands.

Under ``mean`` and ``sum`` the forward pass makes every gradient, and backward multiplies each by
one number. That cannot serve ``reduction="none"``, whose rows have factors of their own, or
float16, whose gradient must be scaled before it is rounded. There backward runs the chunks again.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ... import _compat
from ..._operands import Rule, SampledTensors
from ..autograd import refuse_spent_graph
from ..library import OPTIONS_SCHEMA, checked_options, define
from .chunks import HeadOutputs, allocate, run_chunks
from .inputs import Head

ROUNDING_ELEMENTS = 2**18

# `needs` says which of the three gradients to make.
_SIGNATURE = (
    "(Tensor input, Tensor linear_weight, Tensor? linear_bias, Tensor labels, Tensor seeds, "
    "Tensor drawn, Tensor visits, Tensor rates, Tensor? weight, Tensor? upstream, *, "
    "float logit_scale, float? softcap, ScalarType dtype, bool record, bool[] needs, "
    f"{OPTIONS_SCHEMA}) -> ({', '.join(['Tensor'] * len(HeadOutputs._fields))})"
)


def _kernel(
    input: Tensor,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    labels: Tensor,
    seeds: Tensor,
    drawn: Tensor,
    visits: Tensor,
    rates: Tensor,
    weight: Tensor | None,
    upstream: Tensor | None,
    *,
    logit_scale: float,
    softcap: float | None,
    dtype: torch.dtype,
    record: bool,
    needs: Sequence[bool],
    **options: Any,
) -> tuple[Tensor, ...]:
    head = Head(input, linear_weight, linear_bias, logit_scale, softcap, dtype)
    table = SampledTensors(drawn, visits)
    if input.is_meta or isinstance(input, _compat.FakeTensor):
        return tuple(allocate(head, table, options["reduction"], needs))
    rule = Rule(rates, weight, checked_options(**options))
    with torch.autocast(input.device.type, enabled=False):  # `dtype` has taken it into account
        return tuple(run_chunks(head, labels, seeds.long(), table, rule, record, upstream, needs))


class _HeadFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, keywords: dict[str, Any], *tensors: Any) -> tuple[Tensor, ...]:
        ctx.needs = [tensor is not None and tensor.requires_grad for tensor in _head_of(*tensors)]
        ctx.dtypes = [getattr(tensor, "dtype", None) for tensor in _head_of(*tensors)]
        ctx.keywords, ctx.input_count, ctx.is_spent = keywords, 1 + len(tensors), False
        ctx.recomputes = keywords["reduction"] == "none" or keywords["dtype"] is torch.float16
        if not ctx.recomputes:
            needs = [a or b for a, b in zip(ctx.needs, keywords["needs"], strict=True)]
            keywords = keywords | {"needs": needs}
        outputs = _below_autograd(*tensors, **keywords)
        _, *constants = outputs
        ctx.mark_non_differentiable(*constants)
        ctx.set_materialize_grads(False)  # or backward would be handed a weight's worth of zeros
        labels = tensors[3]
        is_ignored = labels == keywords["ignore_index"]
        saved = tensors if ctx.recomputes else _gradients(outputs)
        ctx.save_for_backward(outputs.scale, is_ignored, *saved)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
        refuse_spent_graph(ctx)
        scale, is_ignored, *saved = ctx.saved_tensors
        if torch.is_grad_enabled():
            raise RuntimeError(
                "linear() does not support double backward (create_graph=True): compute the "
                "logits and call the criterion on them"
            )
        if upstream is None:
            return (None,) * int(ctx.input_count)
        # Upstream is infinite where the loss was divided by its count of 0 labels.
        factor = (upstream * scale).where(scale != 0, 0)
        may_overwrite = not _compat.is_intercepted()
        if ctx.recomputes:
            *operands, _no_upstream = saved
            factors = factor.expand(len(operands[0]))
            keywords = ctx.keywords | {"needs": ctx.needs}
            saved = _gradients(HeadOutputs(*linear_pass(*operands, factors, **keywords)))
            factor = torch.ones_like(scale)
        else:
            ctx.is_spent = may_overwrite = may_overwrite and not _compat.is_graph_retained()
        input, weight, weight_rest, bias = saved
        results = [
            _scaled(*blocks, factor, dtype, may_overwrite) if is_needed else None
            for blocks, dtype, is_needed in zip(
                [(input, None), (weight, weight_rest), (bias, None)],
                ctx.dtypes,
                ctx.needs,
                strict=True,
            )
        ]
        if results[0] is not None:
            results[0].masked_fill_(is_ignored[:, None], 0)
        return None, *results, *[None] * (ctx.input_count - 1 - len(results))


def _scaled(
    first: Tensor, rest: Tensor | None, factor: Tensor, dtype: torch.dtype, may_overwrite: bool
) -> Tensor:
    """A gradient times ``factor``, in its operand's type, in one sweep."""
    if rest is not None and rest.numel():
        if may_overwrite:
            return _round_in_place(first, rest, factor, dtype)
        return torch.cat([(block * factor).to(dtype) for block in (first, rest)])
    if not may_overwrite:
        return (first * factor).to(dtype)
    result = first if dtype is first.dtype else torch.empty_like(first, dtype=dtype)
    return torch.mul(first, factor, out=result)


def _round_in_place(first: Tensor, rest: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """Both float32 blocks as one 16-bit matrix, in the memory of the first.

    A rounded row is half as long, so rows ``[n, 2n)`` land on rows that have been read already.
    """
    result = first.view(dtype).view(2 * len(first), -1)[: len(first) + len(rest)]
    start = min(len(first), -(-ROUNDING_ELEMENTS // first.shape[1]))
    # On a CPU torch rounds through a float32 copy, which should stay in the cache.
    most = start if first.is_cpu else len(first)
    result[:start] = first[:start] * factor
    while start < len(first):
        stop = min(2 * start, start + most, len(first))
        torch.mul(first[start:stop], factor, out=result[start:stop])
        start = stop
    for rows, rounded in zip(rest.split(most), result[len(first) :].split(most), strict=True):
        torch.mul(rows, factor, out=rounded)
    return result


def _head_of(input: Tensor, weight: Tensor, bias: Tensor | None, *_: Any) -> list[Tensor | None]:
    return [input, weight, bias]


def _gradients(outputs: HeadOutputs) -> list[Tensor]:
    return [
        outputs.input_gradient,
        outputs.weight_gradient,
        outputs.weight_gradient_rest,
        outputs.bias_gradient,
    ]


def _below_autograd(*tensors: Any, **keywords: Any) -> HeadOutputs:
    with _compat.below_autograd():
        return HeadOutputs(*linear_pass(*tensors, **keywords))


def _with_autograd(*tensors: Any, **keywords: Any) -> Any:
    if not torch.is_grad_enabled():
        return tuple(_below_autograd(*tensors, **keywords))
    return _HeadFunction.apply(keywords, *tensors)


linear_pass = define("linear_pass", _SIGNATURE, _kernel, _kernel, _with_autograd)
