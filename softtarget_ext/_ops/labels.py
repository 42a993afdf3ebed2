"""The label check in plain PyTorch, for the calls in which no kernel makes it."""

import torch
from torch import Tensor

from .._operands import NO_LABEL
from .._options import Options


def labels_of(target: Tensor, options: Options) -> Tensor:
    """int32 ``[rows]``. Of probabilities, the first largest class; of an ignored row, none."""
    if target.is_floating_point():
        return target.argmax(1).int()
    return target.where(target != options.ignore_index, NO_LABEL).int()


def is_relabelled(before: Tensor, now: Tensor) -> Tensor:
    return (before != now) & (torch.minimum(before, now) != NO_LABEL)


def count_label_changes(changes: Tensor, samples: Tensor, before: Tensor, now: Tensor) -> None:
    """Add to ``label_changes`` as a kernel would, with no wait for the device."""
    is_changed = is_relabelled(before, now)
    can_look = is_changed.is_cpu and not torch.compiler.is_compiling()
    if not len(samples) or (can_look and not is_changed.any()):
        return
    first = is_changed.int().argmax(0, keepdim=True)
    found = torch.stack([samples, before, now]).index_select(1, first)[:, 0]
    changes[1:] = changes[1:].where(changes[0] > 0, found)
    changes[0] += is_changed.sum()
