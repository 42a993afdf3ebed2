"""The blended targets as a tensor, for losses and mixers outside the fused kernels."""

from typing import Protocol

import torch
from torch import Tensor

from .._backends.reference import smoothed_labels
from .._checks import check_is_tensor, check_labels, check_samples
from .._operands import StoredTensors
from .._options import Options
from .inputs import Index, classes_last, flatten, row_shape, to_int64, to_samples


class _Table(Protocol):
    num_samples: int
    num_classes: int
    device: torch.device
    tensors: StoredTensors

    def averages(self, samples: Tensor) -> Tensor: ...


def target_rows(target: Tensor, classes: int) -> tuple[Tensor, tuple[int, ...]]:
    """``target`` as int64 ``[rows]`` or float32 ``[rows, classes]``, and the shape of its rows."""
    check_is_tensor("target", target)
    if not target.is_floating_point():
        return flatten(to_int64("target", target, target.device)), tuple(target.shape)
    if target.dim() == 0 or target.shape[min(1, target.dim() - 1)] != classes:
        raise ValueError(
            f"a {target.dtype} target holds probabilities and must have num_classes={classes} in "
            f"dimension 1, got {list(target.shape)}; class labels must be integers"
        )
    return classes_last(target.detach().float()), row_shape(target)


def samples_for(index: Index, shape: tuple[int, ...], device: torch.device) -> Tensor:
    """``index`` as int64 ``[rows]``, for a target whose rows have this shape."""
    samples = to_samples(index, device)
    if samples.shape != shape:
        raise ValueError(
            f"index must have one entry for each row of target, that is shape {list(shape)}, "
            f"got {list(samples.shape)}"
        )
    return samples.reshape(-1)


def blended_targets(
    rows: Tensor,
    shape: tuple[int, ...],
    index: Index,
    table: _Table,
    gamma: Tensor,
    options: Options,
) -> Tensor:
    """``[*shape, classes]``, on the device of ``rows``, which come from :func:`target_rows`."""
    samples = samples_for(index, shape, table.device)
    target, has_labels = rows.to(table.device), not rows.is_floating_point()
    counted = torch.ones_like(samples, dtype=torch.bool)
    if has_labels:
        counted = target != options.ignore_index
        samples, target = samples.where(counted, 0), target.where(counted, 0)
    # Elsewhere this would wait for the device, whose own indexing asserts the range.
    if samples.is_cpu and not torch.compiler.is_compiling():
        check_samples(samples, table.num_samples)
        if has_labels:
            check_labels(target, table.num_classes, options.ignore_index)

    averages = table.averages(samples)
    if has_labels:
        target = torch.zeros_like(averages).scatter_(1, target[:, None], 1)
    y = smoothed_labels(target, averages, options.label_smoothing)
    share = gamma.to(table.device) * (table.tensors.visits[samples, None] > options.burn_in)
    blended = (share * averages + (1 - share) * y).where(counted[:, None], 0)
    return blended.view(*shape, table.num_classes).to(rows.device)
