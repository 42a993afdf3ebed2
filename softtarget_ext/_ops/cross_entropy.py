"""The calls that the module and the functional form are made of."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _compat
from .._checks import check_not_freed
from .._operands import Batch, Rule, TableTensors, arithmetic_dtype
from .._options import Options
from .autograd import AttachGradient, attach_gradient, refuse_backward
from .inputs import row_shape, to_target
from .library import needs_dispatcher
from .operators import dispatch_loss, dispatch_update
from .visits import run_loss, run_update


def fused_loss(
    batch: Batch, table: TableTensors, rule: Rule, record: bool, dtype: torch.dtype
) -> Tensor:
    """The differentiable loss of ``batch``: a scalar, or one for each row."""
    refuse_function_transforms()
    logits, backend = batch.logits, rule.options.backend
    loss_dtype = kernel_loss_dtype(logits, dtype)
    if needs_dispatcher(logits):
        outputs = dispatch_loss(batch, table, rule, record, loss_dtype)
        loss: Tensor = attach_gradient(logits, *outputs, backend)
    else:
        outputs = run_loss(batch, table, rule, record, loss_dtype)
        loss = AttachGradient.apply(logits, outputs, backend)
    return loss if dtype is loss_dtype else loss.to(dtype)


def update_table(batch: Batch, table: TableTensors, rule: Rule) -> None:
    """Record ``batch`` with no loss. With no target, observe."""
    (dispatch_update if needs_dispatcher(batch.logits) else run_update)(batch, table, rule)


def plain_cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None, options: Options
) -> Tensor:
    """``F.cross_entropy`` on every kind of input that the fused loss takes."""
    target = to_target(target, input, row_shape(input))
    check_not_freed("input", input)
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


def only_for_evaluation(loss: Tensor) -> Tensor:
    """Keep a graph that is traced under ``no_grad`` from later training as plain cross-entropy."""
    is_traced = not torch.is_grad_enabled() and _compat.is_traced_without_guards()
    return refuse_backward(loss) if is_traced else loss


def shaped_as_rows(loss: Tensor, input: Tensor) -> Tensor:
    """A loss for each flattened row gets back the shape that the rows had in ``input``."""
    return loss if input.dim() == 2 or loss.dim() == 0 else loss.view(row_shape(input))


def result_dtype(input: Tensor, target: Tensor) -> torch.dtype:
    """The type that ``F.cross_entropy(input, target)`` has."""
    dtype = input.dtype
    if target.is_floating_point():
        dtype = torch.promote_types(dtype, target.dtype)
    if dtype.itemsize == 2 and not input.is_meta and torch.is_autocast_enabled(input.device.type):
        return torch.float32
    return dtype


def kernel_loss_dtype(logits: Tensor, dtype: torch.dtype) -> torch.dtype:
    """Kernels write the loss in the logits' type or in that of their arithmetic."""
    return dtype if dtype is logits.dtype else arithmetic_dtype(logits)


def refuse_function_transforms() -> None:
    if _compat.is_functorch_active():
        raise RuntimeError(
            "the SoftTarget loss updates its table, so it cannot run under torch.func (functorch) "
            "transforms such as grad and vmap. Use torch.autograd, or pass criterion.targets(...) "
            "to F.cross_entropy"
        )
