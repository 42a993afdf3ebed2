"""The checks that stand between a caller and the kernels' raw pointers."""

from typing import Any

import torch
from torch import Tensor

from . import _compat
from ._operands import (
    MAX_DRAWS,
    Batch,
    DenseTensors,
    GatheredTensors,
    Rule,
    SampledTensors,
    TableTensors,
    Updates,
    arithmetic_dtype,
)

_LOGIT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def check_is_tensor(name: str, value: Any) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.layout is not torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got {value.layout}")


def check_logit_dtype(logits: Tensor) -> None:
    if logits.dtype not in _LOGIT_DTYPES:
        raise TypeError(
            f"input must hold float32, bfloat16, float16 or float64 logits, got {logits.dtype}"
        )


def check_class_count(given: int, classes: int) -> None:
    if given != classes:
        raise ValueError(
            f"input has {given} classes but the table has num_classes={classes}: "
            "set num_classes to the model's number of outputs, and put classes in dimension 1"
        )


def check_weight(weight: Tensor, classes: int) -> None:
    """Class weights, as a criterion takes them. Waits for the device."""
    check_is_tensor("weight", weight)
    if weight.shape != (classes,):
        raise ValueError(f"weight must have shape [{classes}], got {list(weight.shape)}")
    if weight.is_meta or isinstance(weight, _compat.FakeTensor) or torch.compiler.is_compiling():
        return
    # F.cross_entropy never reads the weight of an absent class, but a soft target gives it mass.
    for label in (~weight.isfinite()).nonzero()[:1, 0].tolist():
        raise ValueError(
            f"weight must be finite, got {weight[label].item()} for class {label}: "
            "give a class with no samples a finite weight, such as 0"
        )


def check_operands(batch: Batch, table: TableTensors, rule: Rule) -> None:
    """Refuse any shape, type, device or strides that a kernel could not take. Reads no values."""
    logits, target, samples = batch
    check_logit_dtype(logits)
    if logits.dim() != 2 or not logits.is_contiguous():
        raise ValueError(f"logits must be contiguous [rows, classes], got {list(logits.shape)}")
    rows, classes = logits.shape
    # Kernels number rows and classes in 32 bits, with room to step past the end.
    if rows > 2**30 or classes > 2**30:
        raise ValueError(f"input may have at most 2**30 rows and classes, got {[rows, classes]}")

    device = logits.device
    if isinstance(table, DenseTensors):
        num_samples = _check_ema(table.ema, classes, device)
    else:
        num_samples = _check_drawn(table.drawn, device)
        if classes == 0:
            raise ValueError("input has 0 classes, and must have at least 1")
    _check_counts(table, num_samples, device)
    if isinstance(table, GatheredTensors):
        _check_tensor("seeds", table.seeds, torch.int64, (num_samples,), device)
    _check_tensor("index", samples, torch.int64, (rows,), device)
    _check_tensor("rates", rule.rates, torch.float32, (2,), device)
    if target is not None and target.is_floating_point():
        _check_tensor("target", target, arithmetic_dtype(logits), (rows, classes), device)
    elif target is not None:
        _check_tensor("target", target, torch.int64, (rows,), device)
    if rule.weight is not None:
        _check_tensor("weight", rule.weight, arithmetic_dtype(logits), (classes,), device)


def check_updates(samples: Tensor, updates: Updates, table: SampledTensors) -> None:
    """The same for a commit."""
    device, rows = samples.device, samples.numel()
    _check_counts(table, _check_drawn(table.drawn, device), device)
    _check_tensor("index", samples, torch.int64, (rows,), device)
    _check_tensor("new_drawn", updates.drawn, torch.int32, (rows, table.drawn.shape[1]), device)
    _check_tensor("new_visits", updates.visits, torch.int32, (rows,), device)
    if updates.labels is not None:
        _check_tensor("new_labels", updates.labels, torch.int32, (rows,), device)


def _check_counts(table: TableTensors, num_samples: int, device: torch.device) -> None:
    _check_tensor("visits", table.visits, torch.int32, (num_samples,), device)
    if table.labels is not None or table.label_changes is not None:
        _check_tensor("labels", table.labels, torch.int32, (num_samples,), device)
        _check_tensor("label_changes", table.label_changes, torch.int64, (4,), device)


def _check_ema(ema: Tensor, classes: int, device: torch.device) -> int:
    shape = ema.shape
    if len(shape) != 2 or 0 in shape:
        raise ValueError(f"ema must have shape [num_samples, num_classes], got {list(shape)}")
    check_class_count(classes, shape[1])
    _check_tensor("ema", ema, torch.float32, shape, device)
    if ema.requires_grad:
        raise ValueError("ema must not require a gradient: the averages are constants of the loss")
    return shape[0]


def _check_drawn(drawn: Tensor, device: torch.device) -> int:
    shape = drawn.shape
    if len(shape) != 2 or 0 in shape or shape[1] > MAX_DRAWS:
        raise ValueError(
            f"drawn must have shape [num_samples, draws] with 1 to {MAX_DRAWS} draws, "
            f"got {list(shape)}"
        )
    _check_tensor("drawn", drawn, torch.int32, shape, device)
    return shape[0]


def _check_tensor(
    name: str,
    tensor: Tensor | None,
    dtype: torch.dtype,
    shape: tuple[int, ...],
    device: torch.device,
) -> None:
    if tensor is None or tensor.dtype is not dtype:
        raise TypeError(f"{name} must be {dtype}, got {getattr(tensor, 'dtype', None)}")
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, got {list(tensor.shape)}")
    if tensor.device != device:
        raise ValueError(f"{name} must be on the input's device, {device}, got {tensor.device}")
    if not tensor.is_contiguous():
        raise ValueError(f"{name} must be contiguous, got strides {tensor.stride()}")


def check_in_memory(*tensors: Tensor | None) -> None:
    """Refuse contiguous tensors whose values are not the bytes at their address."""
    for tensor in tensors:
        if tensor is not None and not is_in_memory(tensor):
            raise TypeError(
                "every operand must be a plain tensor with its values in memory, got a "
                f"{type(tensor).__name__} of shape {list(tensor.shape)} that is a wrapper, "
                "is negated lazily, or has had its storage freed"
            )


def is_in_memory(tensor: Tensor) -> bool:
    """Whether a kernel can read a contiguous tensor through its address."""
    size = tensor.nbytes
    storage = tensor.untyped_storage()
    start = tensor.data_ptr()
    fits = start and tensor.storage_offset() * tensor.itemsize + size <= storage.nbytes()
    return not size or (bool(fits) and not tensor.is_neg())


def check_not_freed(name: str, tensor: Tensor) -> None:
    """Refuse a view of any strides into freed storage, on which torch's own copy would crash."""
    if torch.compiler.is_compiling() or isinstance(tensor, _compat.FakeTensor):
        return
    if tensor.is_meta or not tensor.numel() or not _compat.has_storage(tensor):
        return
    spans = zip(tensor.shape, tensor.stride(), strict=True)
    last = tensor.storage_offset() + sum((size - 1) * stride for size, stride in spans)
    if (last + 1) * tensor.itemsize > tensor.untyped_storage().nbytes():
        raise TypeError(f"{name} must have its values in memory, but its storage has been freed")


def counted_rows(batch: Batch, ignore_index: int) -> Tensor:
    """Which rows are not ignored."""
    if batch.target is None or batch.target.is_floating_point():
        return torch.ones_like(batch.samples, dtype=torch.bool)
    return batch.target != ignore_index


def check_ranges(batch: Batch, num_samples: int, ignore_index: int) -> None:
    """Raise what the CPU kernel raises for a label or index out of range. Waits for the device."""
    counted = counted_rows(batch, ignore_index)
    if batch.target is not None and not batch.target.is_floating_point():
        check_labels(batch.target[counted], batch.logits.shape[1], ignore_index)
    check_samples(batch.samples[counted], num_samples)


def check_labels(labels: Tensor, classes: int, ignore_index: int) -> None:
    for label in _first_outside(labels, classes):
        raise IndexError(
            f"target {label} is out of range for num_classes={classes} "
            f"and is not ignore_index={ignore_index}"
        )


def check_samples(samples: Tensor, num_samples: int) -> None:
    for sample in _first_outside(samples, num_samples):
        raise IndexError(
            f"index {sample} is out of range for num_samples={num_samples}: number the samples "
            "from 0, and wrap a data set in IndexedDataset after splitting it"
        )


def check_old_rows(rows: Tensor, num_samples: int) -> None:
    """The argument of ``reindex``. Waits for the device."""
    if rows.dim() != 1 or not len(rows):
        raise ValueError(
            f"rows must have one entry for each sample of the new set, got {list(rows.shape)}"
        )
    for row in rows[(rows < -1) | (rows >= num_samples)][:1].tolist():
        raise IndexError(
            f"rows must hold old sample numbers below num_samples={num_samples}, "
            f"or -1 for a new sample, got {row}"
        )


def check_draws(
    table: SampledTensors, samples: Tensor, classes: int, burn_in: int, seeds: Tensor | None = None
) -> None:
    """Raise what the CPU kernel raises if these samples' rows are damaged. Waits for the device.

    ``seeds`` are their numbers, where ``table`` holds rows gathered from a larger one.
    """
    numbers = samples if seeds is None else seeds
    drawn, visits = table.drawn[samples], table.visits[samples]
    is_outside = ((drawn < 0) | (drawn >= classes)).any(1)
    for sample in numbers[(visits < 0) | (is_outside & (visits > burn_in))][:1].tolist():
        raise IndexError(
            f"the table is damaged: sample {sample} has negative visits, or a draw that is out of "
            f"range for num_classes={classes}. Load a checkpoint, or call reset()"
        )


def _first_outside(values: Tensor, size: int) -> list[int]:
    return values[(values < 0) | (values >= size)][:1].tolist()
