"""The sampled table: a few random draws from each sample's average."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from .._backends.reference import average_of_draws, draw_systematically
from .._operands import NO_LABEL, SampledTensors
from .chunks import row_chunks
from .dense import DenseTable
from .memory import zero_rows
from .table import Table, in_gigabytes


class SampledTable(Table):
    format_version = 2
    saved_fields: ClassVar = {"drawn": "drawn", "visits": "visits", "_labels": "labels"}
    draws: int

    def __init__(
        self, num_samples: int, num_classes: int, burn_in: int, device: torch.device, draws: int
    ) -> None:
        self.draws = draws
        super().__init__(num_samples, num_classes, burn_in, device)

    @property
    def width(self) -> int:
        return self.draws

    @property
    def first_sample(self) -> int:
        """The sample that the first row of ``tensors`` belongs to."""
        return 0

    def keys_to_load(self, present: set[str]) -> list[str]:
        if "ema" in present:
            return [*DenseTable.saved_fields, *self._dense_scalars()]
        return super().keys_to_load(present)

    def check_state(self, saved: Mapping[str, Any]) -> None:
        if "ema" in saved:
            keys = list(DenseTable.saved_fields)
            self._check_format(saved, keys, self._dense_scalars(), self.num_classes)
        else:
            super().check_state(saved)

    def load(self, saved: Mapping[str, Tensor]) -> None:
        super().load(self._drawn_from(saved["ema"], saved["visits"]) if "ema" in saved else saved)

    def _drawn_from(self, ema: Tensor, visits: Tensor) -> dict[str, Tensor]:
        """A dense table's state as this table's."""
        visits = visits.to(ema.device, torch.int32, copy=True)
        drawn = zero_rows(visits, self.width, torch.int32)
        for chunk in () if ema.is_meta else row_chunks(*ema.shape):
            averages, counts = ema[chunk].detach().float(), visits[chunk]
            has_mass = (averages > 0).any(1)
            # An average with no mass cannot be drawn from, so that sample starts a new one.
            counts.copy_(counts.where(has_mass, counts.clamp(max=self.burn_in)))
            rows = (counts > self.burn_in).nonzero()[:, 0]
            samples = rows + chunk.start
            seeds = samples + self.first_sample
            drawn[samples] = draw_systematically(averages[rows], seeds, counts[rows], self.draws)
        return {"drawn": drawn, "visits": visits, "_labels": torch.full_like(visits, NO_LABEL)}

    def _scalars(self) -> dict[str, int]:
        return super()._scalars() | {"_num_classes": self.num_classes}

    def _dense_scalars(self) -> dict[str, int]:
        return super()._scalars() | {"_format_version": DenseTable.format_version}

    def _new_tensors(self, visits: Tensor, **rest: Tensor) -> SampledTensors:
        return SampledTensors(zero_rows(visits, self.width, torch.int32), visits, **rest)

    def _expand(self, rows: Tensor) -> Tensor:
        return average_of_draws(rows, self.num_classes)

    def _describe_size(self, num_samples: int) -> tuple[str, str]:
        size = in_gigabytes(4 * num_samples * (self.draws + 2))
        return f"a table of num_samples={num_samples} with draws={self.draws} needs {size}", ""
