"""Turns input as people bring it into the contiguous rows that kernels take."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._checks import check_is_tensor, check_logit_dtype, check_not_freed
from .._operands import Batch, arithmetic_dtype
from .transposition import transposed

Index = Tensor | NDArray[Any] | Sequence[Any] | int


def to_batch(input: Tensor, target: Tensor | None, index: Index) -> Batch:
    """Flatten any shape that ``F.cross_entropy`` takes to ``[rows, classes]``."""
    if target is not None and isinstance(index, Tensor) and _is_ready(input, target, index):
        return Batch(input, target, index)
    shape = row_shape(input)
    if target is not None:
        target = to_target(target, input, shape)
        if target.requires_grad:
            raise ValueError(
                "target requires a gradient, but the loss treats it as a constant: "
                "pass target.detach()"
            )
        if target.is_floating_point():
            target = classes_last(target.to(arithmetic_dtype(input)))
        else:
            target = flatten(target)
    samples = to_samples(index, input.device)
    if samples.shape != shape:
        raise ValueError(
            f"index must have one entry for each row of input {list(input.shape)}, "
            f"that is shape {list(shape)}, got {list(samples.shape)}"
        )
    check_not_freed("input", input)
    return Batch(classes_last(input), target, flatten(samples))


def to_samples(index: Index, device: torch.device, name: str = "index") -> Tensor:
    """``index`` as an int64 tensor of the same shape on ``device``."""
    samples = index if isinstance(index, Tensor) else _to_tensor(name, index)
    check_is_tensor(name, samples)
    return to_int64(name, samples, device)


def _is_ready(input: Tensor, target: Tensor, index: Tensor) -> bool:
    """The usual case, recognised quickly: at small batches Python's time is most of the step's."""
    return (
        not torch.compiler.is_compiling()  # the compiler cannot trace is_neg
        and input.dim() == 2
        and target.dtype is index.dtype is torch.int64
        and target.shape == index.shape == (input.shape[0],)
        and target.device == index.device == input.device
        and index.layout is torch.strided
        and input.is_contiguous()
        and target.is_contiguous()
        and index.is_contiguous()
        and not (input.is_neg() or target.is_neg() or index.is_neg())
    )


def row_shape(input: Tensor) -> tuple[int, ...]:
    """The shape of ``input`` without its class dimension."""
    check_is_tensor("input", input)
    check_logit_dtype(input)
    shape = input.shape
    if len(shape) == 2:
        return (shape[0],)
    if not shape:
        raise ValueError("input must have shape [C], [B, C] or [B, C, d1, ...], got a scalar")
    return (shape[0], *shape[2:]) if len(shape) > 2 else ()


def to_target(target: Tensor, input: Tensor, shape: tuple[int, ...]) -> Tensor:
    """``target`` on the input's device: probabilities, or int64 labels of the given row shape."""
    check_is_tensor("target", target)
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
    raise ValueError(
        f"target must have one label for each row of input {list(input.shape)}, "
        f"that is shape {list(shape)}, got {list(labels.shape)}"
    )


def to_weight(weight: Tensor | None, input: Tensor) -> Tensor | None:
    """Class weights as kernels take them."""
    if weight is None:
        return None
    check_is_tensor("weight", weight)
    if weight.requires_grad:
        raise ValueError(
            "weight requires a gradient, but the loss treats it as a constant: pass weight.detach()"
        )
    weight = _to_device("weight", weight, input.device)
    return weight.to(arithmetic_dtype(input)).contiguous().resolve_neg()


def _to_tensor(name: str, index: Index) -> Tensor:
    try:
        # The copy accepts read-only and reversed arrays, which torch does not.
        samples = torch.as_tensor(index.copy() if isinstance(index, np.ndarray) else index)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(
            f"{name} must be a tensor, array or list of integers, got {index!r:.80}"
        ) from error
    return samples if samples.numel() else samples.long()  # an empty list has no type of its own


def to_int64(name: str, values: Tensor, device: torch.device) -> Tensor:
    check_not_freed(name, values)
    dtype = values.dtype
    if dtype is torch.int64 and values.device == device:
        return values
    if dtype.is_floating_point or dtype.is_complex or dtype is torch.bool:
        raise TypeError(f"{name} must hold integers, got {dtype}")
    if device.type != "cuda" or not values.is_cpu or torch.compiler.is_compiling():
        return values.to(device, torch.int64)
    _refuse_copy_during_capture(name, values, device)
    # Through a pinned copy of our own: the host does not wait, and the caller may reuse theirs.
    staged = torch.empty_like(values, dtype=torch.int64, pin_memory=True).copy_(values)
    return staged.to(device, non_blocking=True)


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


def is_capturing(device: torch.device) -> bool:
    """Whether work on ``device`` is being captured in a CUDA graph."""
    if device.type != "cuda" or torch.compiler.is_compiling():
        return False
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def flatten(values: Tensor) -> Tensor:
    return (values if values.dim() == 1 else values.reshape(-1)).contiguous().resolve_neg()


def classes_last(scores: Tensor) -> Tensor:
    if scores.dim() == 2:
        return scores.contiguous().resolve_neg()
    if scores.dim() > 2 and scores.is_cpu and scores.is_contiguous():
        return transposed(scores.flatten(2)).flatten(0, 1)
    rows = scores[None] if scores.dim() == 1 else scores.movedim(1, -1).flatten(0, -2)
    return rows.contiguous().resolve_neg()
