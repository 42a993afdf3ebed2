"""Turns input as people bring it into the contiguous rows that kernels take."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .. import _compat
from .._backends import BACKENDS, native, resolve_on_device
from .._backends.native import CpuBackend
from .._checks import check_is_tensor, check_logit_dtype, check_not_freed, is_capturing
from .._operands import Batch, arithmetic_dtype

Index = Tensor | NDArray[Any] | Sequence[Any] | int

# Below this, the transposing kernel's autograd function costs more than it saves.
MIN_TRANSPOSED_ELEMENTS = 1 << 15

# Whether there is nothing to convert. At small batches, asking in Python takes a tenth of a step.
_is_batch = (lambda *_: False) if native.unavailable else native.module.is_batch


def to_batch(input: Tensor, target: Tensor | None, index: Index) -> Batch:
    """Flatten any shape that ``F.cross_entropy`` takes to ``[rows, classes]``."""
    if not _compat.is_dynamo_compiling() and _is_batch(input, target, index):
        return Batch(input, target, index)  # type: ignore[arg-type]
    check_is_tensor("input", input)
    shape = row_shape(input)
    if target is not None:
        check_is_tensor("target", target)
        target = to_target(target, input, shape)
        if target.dtype is torch.int64:
            target = flatten("target", target)
        elif target.requires_grad:
            raise ValueError(
                "target requires a gradient, but the loss treats it as a constant: "
                "pass target.detach()"
            )
        else:
            target = classes_last("target", target.to(arithmetic_dtype(input)))
    samples = to_int64("index", index, input.device)
    if samples.shape != shape:
        raise wrong_rows("index", samples, "input", input, shape)
    return Batch(classes_last("input", input), target, flatten("index", samples))


def row_shape(input: Tensor) -> tuple[int, ...]:
    """The shape of ``input`` without its class dimension."""
    check_logit_dtype(input)
    shape = input.shape
    if len(shape) == 2:
        return (shape[0],)
    if not shape:
        raise ValueError("input must have shape [C], [B, C] or [B, C, d1, ...], got a scalar")
    return (shape[0], *shape[2:]) if len(shape) > 2 else ()


def to_target(target: Tensor, input: Tensor, shape: tuple[int, ...]) -> Tensor:
    """``target`` on the input's device: probabilities, or int64 labels of the given row shape."""
    if target.is_floating_point():
        if target.shape != input.shape:
            raise ValueError(
                f"a {target.dtype} target holds probabilities and must have the input's shape "
                f"{list(input.shape)}, got {list(target.shape)}; class labels must be integers"
            )
        return _to_device("target", target, input.device)
    labels = to_int64("target", target, input.device)
    if labels.shape == shape:
        return labels
    if not shape and labels.shape == (1,):  # F.cross_entropy allows this beside an input of [C]
        return labels[0]
    raise wrong_rows("target", labels, "input", input, shape)


def to_weight(weight: Tensor | None, input: Tensor) -> Tensor | None:
    """Class weights as kernels take them."""
    if weight is None:
        return None
    check_is_tensor("weight", weight)
    if weight.requires_grad:
        raise ValueError(
            "weight requires a gradient, but the loss treats it as a constant: pass weight.detach()"
        )
    if weight.device != input.device or weight.dtype is not arithmetic_dtype(input):
        weight = _to_device("weight", weight, input.device).to(arithmetic_dtype(input))
    return _contiguous("weight", weight)


def to_int64(name: str, values: Index, device: torch.device) -> Tensor:
    """``values`` as an int64 tensor of the same shape on ``device``."""
    if not isinstance(values, Tensor):
        values = _to_tensor(name, values)
    check_is_tensor(name, values)
    dtype = values.dtype
    if dtype is torch.int64 and values.device == device:
        return values
    check_not_freed(name, values)
    if dtype.is_floating_point or dtype.is_complex or dtype is torch.bool:
        raise TypeError(f"{name} must hold integers, got {dtype}")
    if device.type != "cuda" or not values.is_cpu or torch.compiler.is_compiling():
        return values.to(device, torch.int64)
    _refuse_copy_during_capture(name, values, device)
    # Through a pinned copy of our own: the host does not wait, and the caller may reuse theirs.
    staged = torch.empty_like(values, dtype=torch.int64, pin_memory=True).copy_(values)
    return staged.to(device, non_blocking=True)


def to_rows(name: str, values: Index, owner: str, like: Tensor, shape: tuple[int, ...]) -> Tensor:
    """int64 ``[rows]`` on the device of ``like``, from an integer for each of its rows."""
    integers = to_int64(name, values, like.device)
    if integers.shape != shape:
        raise wrong_rows(name, integers, owner, like, shape)
    check_not_freed(name, integers)
    return flatten(name, integers)


def wrong_rows(
    name: str, values: Tensor, owner: str, like: Tensor, shape: tuple[int, ...]
) -> ValueError:
    return ValueError(
        f"{name} must have one entry for each row of {owner} {list(like.shape)}, "
        f"that is shape {list(shape)}, got {list(values.shape)}"
    )


def flatten(name: str, values: Tensor) -> Tensor:
    values = _contiguous(name, values)
    return values if values.dim() == 1 else values.view(-1)


def classes_last(name: str, scores: Tensor) -> Tensor:
    """Contiguous ``[rows, classes]``."""
    dimensions = scores.dim()
    if dimensions == 2:
        return _contiguous(name, scores)
    check_not_freed(name, scores)
    if dimensions > 2 and scores.is_cpu and scores.is_contiguous():
        return _transposed(scores.flatten(2)).flatten(0, 1)
    rows = scores[None] if dimensions == 1 else scores.movedim(1, -1).flatten(0, -2)
    return _contiguous(name, rows)


def result_dtype(input: Tensor, target: Tensor) -> torch.dtype:
    """The type that ``F.cross_entropy(input, target)`` has."""
    dtype = input.dtype
    if target.dtype.is_floating_point:
        dtype = torch.promote_types(dtype, target.dtype)
    if dtype.itemsize == 2 and not input.is_meta and torch.is_autocast_enabled(input.device.type):
        return torch.float32
    return dtype


def _contiguous(name: str, tensor: Tensor) -> Tensor:
    if not tensor.is_contiguous():
        check_not_freed(name, tensor)
        tensor = tensor.contiguous()
    return tensor.resolve_neg()


def _to_tensor(name: str, index: Index) -> Tensor:
    try:
        # The copy accepts read-only and reversed arrays, which torch does not.
        samples = torch.as_tensor(index.copy() if isinstance(index, np.ndarray) else index)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(
            f"{name} must be a tensor, array or list of integers, got {index!r:.80}"
        ) from error
    return samples if samples.numel() else samples.long()  # an empty list has no type of its own


def _to_device(name: str, values: Tensor, device: torch.device) -> Tensor:
    check_not_freed(name, values)
    _refuse_copy_during_capture(name, values, device)
    return values.to(device)


def _refuse_copy_during_capture(name: str, values: Tensor, device: torch.device) -> None:
    if values.is_cpu and is_capturing(device):
        raise RuntimeError(
            f"{name} is on the CPU during CUDA graph capture, so every replay would use this "
            f"batch's values. Pass a tensor on {device}, and copy each batch's {name} into it"
        )


def _transposed(matrices: Tensor) -> Tensor:
    """A contiguous ``matrices.mT``. With few classes, torch's copy takes longer than the loss."""
    is_plain = type(matrices) is Tensor and not (
        _compat.is_intercepted() or _compat.is_functorch_active()
    )
    if is_plain and matrices.numel() >= MIN_TRANSPOSED_ELEMENTS:
        result: Tensor = _Transpose.apply(matrices)
        return result
    return matrices.mT.contiguous().resolve_neg()


class _Transpose(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matrices: Tensor) -> Tensor:
        result = matrices.new_empty(matrices.mT.shape)
        backend = BACKENDS[resolve_on_device("auto", matrices.device)]
        if isinstance(backend, CpuBackend) and backend.transpose(matrices, result):
            return result
        return result.copy_(matrices.mT)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        return _transposed(upstream)
