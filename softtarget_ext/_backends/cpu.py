"""The ``cpu`` back end: the vectorised kernels in ``csrc/cpu``, on torch's threads."""

import ctypes
import functools
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .. import _compat
from .._operands import Batch, DenseTensors, Outputs, Rule
from . import native
from .interface import Unavailable
from .native_backend import NativeBackend

if TYPE_CHECKING:
    from .._native import CpuKernels


class CpuBackend(NativeBackend):
    device_type: str | None = "cpu"

    def __init__(self, instruction_set: str | None = None, tiles_short_rows: bool = True) -> None:
        """Use one of ``_native.instruction_sets()``; by default the first, which is the best."""
        self._instruction_set = instruction_set
        self._tiles_short_rows = tiles_short_rows

    def why_unavailable(self, device: torch.device) -> Unavailable | None:
        if device.type != "cpu":
            return Unavailable("it takes CPU tensors")
        if native.unavailable:
            return native.unavailable
        try:
            _torch_parallel_for()
        except (OSError, AttributeError) as error:
            return Unavailable(f"torch's thread pool cannot be reached: {error}", is_broken=True)
        return None

    def dense_pass(
        self, batch: Batch, table: DenseTensors, rule: Rule, record: bool, outputs: Outputs | None
    ) -> None:
        self._kernels.dense_pass(batch, table, rule, record, outputs)

    def transpose(self, source: Tensor, result: Tensor) -> None:
        """Write ``source.mT`` to ``result``. The other back ends leave this to torch."""
        self._kernels.transpose(source, result)

    @functools.cached_property
    def _kernels(self) -> "CpuKernels":
        instruction_set = self._instruction_set or native.module.instruction_sets()[0]
        return native.module.CpuKernels(
            instruction_set, _torch_parallel_for(), self._tiles_short_rows
        )


def _torch_parallel_for() -> int:
    """The address of torch's stable C entry to its thread pool, found without linking to torch."""
    function = ctypes.CDLL(_compat.extension_path).torch_parallel_for
    return ctypes.cast(function, ctypes.c_void_p).value or 0
