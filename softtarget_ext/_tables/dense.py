"""The dense table: each sample's whole average."""

from typing import ClassVar

import torch
from torch import Tensor

from .._operands import DenseTensors
from .memory import zero_rows
from .table import Table, in_gigabytes

SUGGESTED_DRAWS = 16


class DenseTable(Table):
    format_version = 1
    # Not the labels: a distributed checkpoint of format 1 would fail to load for lack of them.
    saved_fields: ClassVar = {"ema": "ema", "visits": "visits"}

    @property
    def width(self) -> int:
        return self.num_classes

    def _new_tensors(self, visits: Tensor, **rest: Tensor) -> DenseTensors:
        return DenseTensors(zero_rows(visits, self.width, torch.float32), visits, **rest)

    def _expand(self, rows: Tensor) -> Tensor:
        return rows

    def _describe_size(self, num_samples: int) -> tuple[str, str]:
        size, sampled = (4 * num_samples * n for n in (self.width + 1, SUGGESTED_DRAWS + 2))
        needs = (
            f"a table of num_samples={num_samples} by num_classes={self.num_classes} needs "
            f"{in_gigabytes(size)}"
        )
        advice = f". With draws={SUGGESTED_DRAWS}, a sampled table needs {in_gigabytes(sampled)}"
        return needs, advice if sampled < size else ""
