"""Sends every rank's logits, targets and sample numbers to all in one all-gather of bytes."""

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._operands import Batch
from .collectives import Collectives

_DTYPES = (None, torch.int64, torch.float64, torch.float32, torch.bfloat16, torch.float16)


class BatchFormat(NamedTuple):
    """What a rank must know to read another's batch. Types are positions in ``_DTYPES``."""

    rows: int = 0
    target_dtype: int = 0
    logit_dtype: int = 0


class _Field(NamedTuple):
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    start: int  # in bytes
    stop: int


def format_of(batch: Batch) -> BatchFormat:
    logits, target, samples = batch
    target_dtype = None if target is None else target.dtype
    return BatchFormat(len(samples), _DTYPES.index(target_dtype), _DTYPES.index(logits.dtype))


def exchange_rows(
    batch: Batch | None, formats: list[BatchFormat], ema: Tensor, collectives: Collectives
) -> tuple[list[Batch], list[Batch]]:
    """The batches of the ranks before this one, and of those after it, on the device of ``ema``."""
    classes = ema.shape[1]
    sizes = [
        _fields(batch_format, classes)[-1].stop
        for batch_format in set(formats)
        if batch_format.rows
    ]
    if not sizes:
        return [], []
    rank = collectives.rank
    # Whole 8-byte words, so that every rank's part is aligned.
    own = ema.new_empty(8 * math.ceil(max(sizes) / 8), dtype=torch.uint8)
    if batch is not None:
        for name, dtype, shape, start, stop in _fields(formats[rank], classes):
            own[start:stop].view(dtype).view(shape).copy_(getattr(batch, name).detach())
    gathered = collectives.all_gather(own)
    return (
        _unpack(gathered[:rank], formats[:rank], classes),
        _unpack(gathered[rank + 1 :], formats[rank + 1 :], classes),
    )


def _unpack(gathered: Tensor, formats: list[BatchFormat], classes: int) -> list[Batch]:
    """Neighbours of one format make one batch, so the usual cost does not grow with the ranks."""
    runs = [(batch_format, len(list(run))) for batch_format, run in itertools.groupby(formats)]
    batches = []
    for (batch_format, _), block in zip(runs, gathered.split([n for _, n in runs]), strict=True):
        if batch_format.rows:
            parts = {
                name: block[:, start:stop].view(dtype).contiguous().view(-1, *shape[1:])
                for name, dtype, shape, start, stop in _fields(batch_format, classes)
            }
            batches.append(Batch(parts["logits"], parts.get("target"), parts["samples"]))
    return batches


def _fields(batch_format: BatchFormat, classes: int) -> list[_Field]:
    """Each tensor's range of bytes. Wider types come first, which keeps each one aligned."""
    rows, target_dtype = batch_format.rows, _DTYPES[batch_format.target_dtype]
    fields, start = [], 0
    for name, dtype in (
        ("samples", torch.int64),
        ("target", target_dtype),
        ("logits", _DTYPES[batch_format.logit_dtype]),
    ):
        if dtype is not None:
            shape = (rows, classes) if dtype.is_floating_point else (rows,)
            stop = start + math.prod(shape) * dtype.itemsize
            fields.append(_Field(name, dtype, shape, start, stop))
            start = stop
    return fields
