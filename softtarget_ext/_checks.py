"""Refusals of operands and of situations that the kernels cannot take, each with its cause."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from . import _compat
from ._operands import (
    MAX_DRAWS,
    Batch,
    DenseTensors,
    Outputs,
    Rule,
    SampledTensors,
    TableRows,
    TableTensors,
    Updates,
    arithmetic_dtype,
    gradient_dtype,
)
from ._options import Options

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


def check_totals(totals: Tensor, device: torch.device) -> None:
    """Refuse what a call could not add its metrics to, before the call writes the table."""
    check_is_tensor("totals", totals)
    # A 16-bit count would stop growing after a few hundred rows.
    if totals.dtype not in (torch.float32, torch.float64):
        raise TypeError(f"totals must be float32 or float64, got {totals.dtype}")
    if totals.shape != (5,):
        raise ValueError(f"totals must have shape [5], got {list(totals.shape)}")
    if totals.device != device:
        raise ValueError(f"totals must be on the input's device, {device}, got {totals.device}")
    if totals.requires_grad:
        raise ValueError("totals must not require a gradient: the call adds to it in place")
    if totals.stride(0) == 0:
        raise ValueError("totals must have five elements of its own, got one that is expanded")
    if not torch.compiler.is_compiling():
        if totals.is_inference() and not torch.is_inference_mode_enabled():
            raise ValueError("totals was made under inference_mode, and cannot be added to outside")
        check_not_freed("totals", totals)


def check_operands(
    batch: Batch, table: TableTensors | TableRows, rule: Rule, outputs: Outputs | None = None
) -> None:
    """Refuse any shape, type, device, strides or memory that a pass could not take.

    It reads no values. ``csrc/from_python.h`` accepts the same operands in a fraction of the time.
    """
    logits, target, samples = batch
    check_logit_dtype(logits)
    is_matrix = logits.dim() == 2 and (logits.is_contiguous() or isinstance(table, TableRows))
    if not (is_matrix and _have_same_rows(logits, logits if outputs is None else outputs.gradient)):
        raise ValueError(f"logits must be contiguous [rows, classes], got {list(logits.shape)}")
    rows, classes = logits.shape
    # Kernels number rows and classes in 32 bits, with room to step past the end.
    if rows > 2**30 or classes > 2**30:
        raise ValueError(f"input may have at most 2**30 rows and classes, got {[rows, classes]}")

    device = logits.device
    if isinstance(table, DenseTensors):
        num_samples = _check_ema(table.ema, classes, device)
        _check_dense_counts(table, num_samples, rule.options, device)
    else:
        num_samples = _check_drawn(table.drawn, rows, device)
        if classes == 0:
            raise ValueError("input has 0 classes, and must have at least 1")
        _check_counts(table, num_samples, device)
    _check_tensor("index", samples, torch.int64, (rows,), device)
    if isinstance(table, TableRows):
        _check_tensor("positions", table.positions, torch.int64, (rows,), device)
    _check_tensor("rates", rule.rates, torch.float32, (2,), device)
    if target is not None and target.is_floating_point():
        _check_tensor("target", target, arithmetic_dtype(logits), (rows, classes), device)
    elif target is not None:
        _check_tensor("target", target, torch.int64, (rows,), device)
    if rule.weight is not None:
        _check_tensor("weight", rule.weight, arithmetic_dtype(logits), (classes,), device)
    if outputs is not None and outputs.metrics is not None:
        _check_tensor("metrics", outputs.metrics, arithmetic_dtype(logits), (4, rows), device)
        if target is None:
            raise TypeError("metrics need a target, got None")
    _check_in_memory("input", logits)


def check_updates(samples: Tensor, updates: Updates, table: SampledTensors) -> None:
    """The same for a commit."""
    device, rows = samples.device, samples.numel()
    _check_counts(table, _check_drawn(table.drawn, rows, device), device)
    _check_tensor("index", samples, torch.int64, (rows,), device)
    _check_tensor("new_drawn", updates.drawn, torch.int32, (rows, table.drawn.shape[1]), device)
    _check_tensor("new_visits", updates.visits, torch.int32, (rows,), device)
    if updates.labels is not None:
        _check_tensor("new_labels", updates.labels, torch.int32, (rows,), device)


def suits_backward(gradient: Tensor, factors: Tensor, upstream: Tensor, result: Tensor) -> bool:
    """Autograd may bring an upstream with no plain memory, and hooks may repack saved tensors."""
    return (
        all(_is_in_memory(each) for each in (gradient, factors, upstream, result))
        and gradient.dtype is gradient_dtype(result)
        and factors.dtype is arithmetic_dtype(result)
        and upstream.dtype in (*_LOGIT_DTYPES[:3], factors.dtype)
        and gradient.device == factors.device == upstream.device
        and gradient.dim() == 2
        and gradient.shape == result.shape
        and _have_same_rows(gradient, result)
        and factors.shape == (2, len(gradient))
        and upstream.shape in ((), gradient.shape[:1])
        and factors.is_contiguous()
        and upstream.is_contiguous()
    )


def _have_same_rows(first: Tensor, second: Tensor) -> bool:
    """Whether two matrices have contiguous rows that do not overlap, equally far apart."""
    if first.is_contiguous() and second.is_contiguous():
        return True
    stride, step = first.stride()
    classes = first.shape[1]
    return second.stride() == (stride, step) and (step == 1 or classes == 1) and stride >= classes


def _check_dense_counts(
    table: DenseTensors, num_samples: int, options: Options, device: torch.device
) -> None:
    visits = table.visits
    dtype = torch.int64 if visits.dtype is torch.int64 else torch.int32
    is_of_words = (
        dtype is torch.int32 and visits.layout is torch.strided and visits.stride() == (2,)
    )
    _check_tensor("visits", visits, dtype, (num_samples,), device, is_strided=is_of_words)
    if table.label_changes is not None:
        _check_tensor("label_changes", table.label_changes, torch.int64, (4,), device)
        if not table.checks_labels(options):
            raise ValueError("label_changes must be None without check_labels and int64 visits")


def _check_counts(
    table: SampledTensors | TableRows, num_samples: int, device: torch.device
) -> None:
    _check_tensor("visits", table.visits, torch.int32, (num_samples,), device)
    changes = None if isinstance(table, TableRows) else table.label_changes
    if table.labels is not None or changes is not None:
        _check_tensor("labels", table.labels, torch.int32, (num_samples,), device)
    if changes is not None:
        _check_tensor("label_changes", changes, torch.int64, (4,), device)


def _check_ema(ema: Tensor, classes: int, device: torch.device) -> int:
    shape = ema.shape
    if len(shape) != 2 or 0 in shape:
        raise ValueError(f"ema must have shape [num_samples, num_classes], got {list(shape)}")
    check_class_count(classes, shape[1])
    _check_tensor("ema", ema, torch.float32, shape, device)
    if ema.requires_grad:
        raise ValueError("ema must not require a gradient: the averages are constants of the loss")
    return shape[0]


def _check_drawn(drawn: Tensor, rows: int, device: torch.device) -> int:
    shape = drawn.shape
    if len(shape) != 2 or (rows and not shape[0]) or not 1 <= shape[1] <= MAX_DRAWS:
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
    is_strided: bool = False,
) -> None:
    if tensor is None or tensor.dtype is not dtype:
        raise TypeError(f"{name} must be {dtype}, got {getattr(tensor, 'dtype', None)}")
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, got {list(tensor.shape)}")
    if tensor.device != device:
        raise ValueError(f"{name} must be on the input's device, {device}, got {tensor.device}")
    if not (is_strided or tensor.is_contiguous()):
        raise ValueError(f"{name} must be contiguous, got strides {tensor.stride()}")
    _check_in_memory(name, tensor)


def _check_in_memory(name: str, tensor: Tensor) -> None:
    if not (tensor.is_meta or isinstance(tensor, _compat.FakeTensor) or _is_in_memory(tensor)):
        raise TypeError(
            f"{name} must be a plain tensor with its values in memory, got a "
            f"{type(tensor).__name__} of shape {list(tensor.shape)} that is a wrapper, "
            "is negated lazily, or has had its storage freed"
        )


def _is_in_memory(tensor: Tensor) -> bool:
    """Whether a kernel can read the tensor through its address."""
    if tensor.layout is not torch.strided or not _compat.has_storage(tensor):
        return False
    if not tensor.numel():
        return True
    return bool(tensor.data_ptr()) and _fits_storage(tensor) and not tensor.is_neg()


def check_not_freed(name: str, tensor: Tensor) -> None:
    """Refuse a view of any strides into freed storage, on which torch's own copy would crash."""
    if torch.compiler.is_compiling() or isinstance(tensor, _compat.FakeTensor):
        return
    if tensor.is_meta or not tensor.numel() or not _compat.has_storage(tensor):
        return
    if not _fits_storage(tensor):
        raise TypeError(f"{name} must have its values in memory, but its storage has been freed")


def _fits_storage(tensor: Tensor) -> bool:
    last = tensor.numel() - 1
    if not tensor.is_contiguous():
        spans = zip(tensor.shape, tensor.stride(), strict=True)
        last = sum((size - 1) * stride for size, stride in spans)
    size = (tensor.storage_offset() + last + 1) * tensor.itemsize
    return bool(size <= tensor.untyped_storage().nbytes())


def is_capturing(device: torch.device) -> bool:
    """Whether work on ``device`` is being captured in a CUDA graph."""
    if device.type != "cuda" or torch.compiler.is_compiling():
        return False
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def refuse_recomputation() -> None:
    """Call it inside an operator: in traced Python it would break the graph."""
    if _compat.is_in_backward():
        raise RuntimeError(
            "the SoftTarget loss was run again during backward, when its table has moved on. "
            "Keep the loss outside activation checkpointing, and outside a region compiled with "
            "an activation_memory_budget below 1."
        )


def refuse_other_differentiation(*inputs: Tensor | None) -> None:
    """The loss has a backward pass alone, and autograd would find that out only after a visit."""
    if _compat.is_functorch_active():
        raise RuntimeError(
            "the fused losses cannot run under torch.func (functorch) transforms such as grad and "
            "vmap. Use torch.autograd, or pass SoftTargetLoss.targets(...) to F.cross_entropy"
        )
    if _compat.is_in_dual_level() and any(
        input is not None and forward_ad.unpack_dual(input).tangent is not None for input in inputs
    ):
        raise NotImplementedError(
            "the fused losses have no forward-mode derivative (jvp). Use backward, or pass "
            "SoftTargetLoss.targets(...) to F.cross_entropy"
        )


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


def check_table_rows(batch: Batch, rows: TableRows, options: Options) -> None:
    """Raise what the CPU kernel raises for rows out of range or damaged. Waits for the device."""
    check_ranges(batch._replace(samples=rows.positions), len(rows.visits), options.ignore_index)
    counted, classes = counted_rows(batch, options.ignore_index), batch.logits.shape[1]
    drawn, visits = rows.drawn[rows.positions[counted]], rows.visits[rows.positions[counted]]
    is_outside = ((drawn < 0) | (drawn >= classes)).any(1)
    is_damaged = (visits < 0) | (is_outside & (visits > options.burn_in))
    for sample in batch.samples[counted][is_damaged][:1].tolist():
        raise IndexError(
            f"the table is damaged: sample {sample} has negative visits, or a draw that is out of "
            f"range for num_classes={classes}. Load a checkpoint, or call reset()"
        )


def _first_outside(values: Tensor, size: int) -> list[int]:
    return values[(values < 0) | (values >= size)][:1].tolist()
