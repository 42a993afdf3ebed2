"""Moves the classes of ``[B, C, d1, ...]`` input last, and their gradient back, on a CPU.

With few classes, torch's strided copies would take longer than the whole loss.
"""

from typing import Any

import torch
from torch import Tensor

from .. import _compat
from .._backends import native, resolve_on_device
from .._backends.cpu import CpuBackend

# Below this, the autograd function costs more than it saves.
MIN_ELEMENTS = 1 << 15
_CPU = CpuBackend()


def transposed(matrices: Tensor) -> Tensor:
    """A contiguous copy of ``matrices.mT``."""
    if _suits_kernel(matrices):
        result: Tensor = _Transpose.apply(matrices)
        return result
    return matrices.mT.contiguous().resolve_neg()


def _suits_kernel(matrices: Tensor) -> bool:
    return (
        not (_compat.is_intercepted() or _compat.is_functorch_active())
        and matrices.numel() >= MIN_ELEMENTS
        and resolve_on_device("auto", matrices.device) == "cpu"
        and native.module.is_usual_transposition(matrices)
    )


class _Transpose(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matrices: Tensor) -> Tensor:
        result = matrices.new_empty(matrices.mT.shape)
        _CPU.transpose(matrices, result)
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        return transposed(upstream)
