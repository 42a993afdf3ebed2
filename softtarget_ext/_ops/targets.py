"""Averages and blended targets as tensors, for losses and mixers outside the fused kernels."""

import torch
from torch import Tensor

from .._backends.reference import average_of_draws, smoothed_labels
from .._checks import check_labels, check_not_freed
from .._operands import Rule
from .._options import Options
from .inputs import classes_last, flatten, row_shape, to_int64
from .labels import is_relabelled, labels_of
from .loss import TableAccess


def target_rows(target: Tensor, classes: int) -> tuple[Tensor, tuple[int, ...]]:
    """``target`` as int64 ``[rows]`` or float32 ``[rows, classes]``, and the shape of its rows."""
    check_not_freed("target", target)
    if not target.is_floating_point():
        return flatten("target", to_int64("target", target, target.device)), tuple(target.shape)
    if target.dim() == 0 or target.shape[min(1, target.dim() - 1)] != classes:
        raise ValueError(
            f"a {target.dtype} target holds probabilities and must have num_classes={classes} in "
            f"dimension 1, got {list(target.shape)}; class labels must be integers"
        )
    return classes_last("target", target.detach().float()), row_shape(target)


def read_averages(
    table: TableAccess, samples: Tensor, target: Tensor | None, classes: int, options: Options
) -> tuple[Tensor, Tensor]:
    """float32 ``[rows, classes]``, zero where there is no average, and which rows have one."""
    stored, visits = table.read(samples, target, options)
    has_average = visits[:, None] > options.burn_in
    averages = stored.masked_fill_(~has_average, 0)
    if not stored.is_floating_point():
        averages = average_of_draws(stored, classes).masked_fill_(~has_average, 0)
    return averages, has_average


def blended_targets(
    table: TableAccess, samples: Tensor, target: Tensor, classes: int, rule: Rule
) -> Tensor:
    """``[rows, classes]``, for a ``target`` from :func:`target_rows`."""
    options = rule.options
    averages, has_average = read_averages(table, samples, target, classes, options)
    if options.check_labels:
        before = table.last_labels(samples, target, options)
        has_average = has_average & ~is_relabelled(before, labels_of(target, options))[:, None]
    counted = torch.ones_like(samples, dtype=torch.bool)
    if not target.is_floating_point():
        counted = target != options.ignore_index
        labels = target.where(counted, 0)
        # Elsewhere this would wait for the device, whose own indexing asserts the range.
        if labels.is_cpu and not torch.compiler.is_compiling():
            check_labels(labels, classes, options.ignore_index)
        target = torch.zeros_like(averages).scatter_(1, labels[:, None], 1)
    y = smoothed_labels(target, averages, options.label_smoothing)
    share = rule.rates[1] * has_average
    return (share * averages + (1 - share) * y).where(counted[:, None], 0)
