"""The ``cuda`` back end: the kernels in ``csrc/cuda``, on the current stream."""

import functools
from typing import TYPE_CHECKING

import torch

from .. import _compat
from .._operands import Batch, DenseTensors, Outputs, Rule
from . import native
from .alignment import aligned
from .interface import Unavailable
from .native_backend import NativeBackend

if TYPE_CHECKING:
    from .._native import CudaKernels


class CudaBackend(NativeBackend):
    device_type: str | None = "cuda"

    def why_unavailable(self, device: torch.device) -> Unavailable | None:
        if device.type != "cuda" or torch.version.hip:
            return Unavailable("it takes tensors on an NVIDIA GPU")
        if native.unavailable:
            return native.unavailable
        if not native.module.cuda_architectures:
            return Unavailable("the native module was built without nvcc")
        if not torch.cuda.is_available():
            return Unavailable("torch sees no GPU")
        number = torch.cuda.current_device() if device.index is None else device.index
        if reason := native.module.cuda_probe(number):
            return Unavailable(f"its kernels do not load: {reason}", is_broken=True)
        return None

    def dense_pass(
        self, batch: Batch, table: DenseTensors, rule: Rule, record: bool, outputs: Outputs | None
    ) -> None:
        if self._kernels.dense_pass(batch, table, rule, record, outputs):
            return
        batch, aligned_table, rule = aligned(batch, table, rule)
        if not self._kernels.dense_pass(batch, aligned_table, rule, record, outputs):
            raise RuntimeError("the allocator returned memory that is not aligned to 16 bytes")
        if record and aligned_table.ema is not table.ema:
            table.ema.copy_(aligned_table.ema)

    @functools.cached_property
    def _kernels(self) -> "CudaKernels":
        return native.module.CudaKernels(_compat.current_raw_stream)
