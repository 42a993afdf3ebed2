"""The usual eager call, with little Python, since at small batches that is most of its time.

It gives what ``fused_loss`` gives, for operands that the native module recognises as ready.
"""

from typing import Any

import torch
from torch import Tensor

from .. import _compat
from .._backends import native
from .._operands import Batch, Rule, TableTensors
from .._options import Options
from .autograd import AttachGradient
from .cross_entropy import result_dtype
from .visits import allocate_outputs, visit_checked


def usual_loss(
    input: Tensor,
    target: Tensor,
    index: Any,
    table: TableTensors,
    rates: Tensor,
    weight: Tensor | None,
    options: Options,
    classes: int,
) -> Tensor | None:
    """The loss of a recording call, or None, with nothing written, if it is not the usual one."""
    if native.unavailable or _compat.is_functorch_active():
        return None
    if not native.module.is_usual_forward(input, target, index, table, rates, weight, classes):
        return None
    batch, rule = Batch(input, target, index), Rule(rates, weight, options)
    dtype = torch.float32 if input.dtype is torch.float32 else result_dtype(input, target)
    outputs = allocate_outputs(batch, rule, dtype)
    visit_checked(batch, table, rule, True, outputs)
    loss: Tensor = AttachGradient.apply(input, outputs, options.backend)
    return loss
