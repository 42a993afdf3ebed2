"""Connects a computed loss to its logits. Forward has saved the gradient, and backward scales it.

The connection is an operator too, so that a captured graph keeps it.
"""

from typing import Any

import torch
from torch import Tensor

from .. import _compat
from .._backends import BACKENDS, resolve_on_device, select_backend
from .._backends.reference import scale_rows
from .._checks import check_not_freed, is_in_memory
from .._operands import gradient_dtype
from .library import define


class AttachGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, outputs: tuple[Tensor, ...], backend: str) -> Tensor:
        loss, gradient, factors = outputs
        ctx.save_for_backward(logits, gradient, factors)
        ctx.backend = backend
        ctx.is_spent = False
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        if ctx.is_spent:
            refuse_spent_graph(ctx)
        logits, gradient, factors = ctx.saved_tensors
        if _compat.is_eager_without_gradients() and type(logits) is Tensor:
            # A graph that is not retained never reads its gradient again, so the caller gets it.
            ctx.is_spent = may_overwrite = not _compat.is_graph_retained()
            backend = BACKENDS[resolve_on_device(ctx.backend, logits.device)]
            result = backend.usual_backward(logits, gradient, factors, upstream, may_overwrite)
            if result is not None:
                return result, None, None
            ctx.is_spent = False
        suits_kernel = _suits_kernel(logits, gradient, factors, upstream)
        if torch.is_grad_enabled():  # create_graph
            gradient = gradient + _softmax_curvature(logits, factors)
        elif suits_kernel:
            upstream = upstream.contiguous()
            ctx.is_spent = gradient.dtype is logits.dtype and not _compat.is_graph_retained()
            result = gradient if ctx.is_spent else torch.empty_like(gradient, dtype=logits.dtype)
            select_backend(ctx.backend, gradient).backward(gradient, factors, upstream, result)
            return result, None, None
        return scale_rows(gradient, factors, upstream).to(logits.dtype), None, None


def refuse_spent_graph(ctx: Any) -> None:
    """After an interrupted backward pass, autograd may not have freed the saved tensors."""
    if ctx.is_spent:
        raise RuntimeError(
            "Trying to backward through the graph a second time: the first backward pass has "
            "consumed the SoftTarget loss's saved gradient. Compute the loss again with "
            "record=False, or pass retain_graph=True to the first backward pass"
        )


def _suits_kernel(logits: Tensor, gradient: Tensor, factors: Tensor, upstream: Tensor) -> bool:
    """Autograd may bring an upstream with no plain memory, and hooks may repack saved tensors."""
    if _compat.is_intercepted():
        return False
    check_not_freed("the gradient of the loss", upstream)
    return (
        type(upstream) is type(gradient) is type(factors) is Tensor
        and _compat.has_storage(upstream)
        and not _compat.is_zero_tensor(upstream)
        and gradient.dtype is gradient_dtype(logits)
        and factors.dtype is torch.float32
        and gradient.device == factors.device == upstream.device
        and all(each.is_contiguous() and is_in_memory(each) for each in (gradient, factors))
        and not upstream.is_neg()
    )


def _softmax_curvature(logits: Tensor, factors: Tensor) -> Tensor:
    """Zeros, whose derivative is that of the saved gradient, ``mass * softmax(logits)``."""
    scale, mass = factors[0, :, None], factors[1, :, None]
    probabilities = logits.where(scale != 0, 0).softmax(1, dtype=factors.dtype)
    return mass * (probabilities - probabilities.detach())


def _attach(logits: Tensor, loss: Tensor, gradient: Tensor, factors: Tensor, backend: str) -> Any:
    with _compat.below_autograd():
        loss = attach_gradient(logits, loss, gradient, factors, backend)
    return AttachGradient.apply(logits, (loss, gradient, factors), backend)


attach_gradient = define(
    "attach_gradient",
    "(Tensor logits, Tensor loss, Tensor gradient, Tensor factors, str backend) -> Tensor",
    kernel=lambda logits, loss, *_: loss.clone(),
    fake=lambda logits, loss, *_: torch.empty_like(loss),
    autograd=_attach,
)


class _RefuseBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor) -> Any:
        with _compat.below_autograd():
            return refuse_backward(loss)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> None:
        raise RuntimeError(
            "this graph was captured under no_grad, where the SoftTarget loss is plain "
            "cross-entropy and records nothing. To train on it, capture it with gradients enabled"
        )


refuse_backward = define(
    "refuse_backward",
    "(Tensor loss) -> Tensor",
    kernel=lambda loss: loss.clone(),
    fake=lambda loss: torch.empty_like(loss),
    autograd=lambda loss: _RefuseBackward.apply(loss),
)
