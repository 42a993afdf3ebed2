"""The ``cpu`` and ``cuda`` back ends: the kernels in ``csrc``, through the compiled module.

That module checks the operands as it reads them, since at small batches checks in Python would
take longer than the kernel. Where it refuses them, those checks name the cause.
"""

import ctypes
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor

from .. import _compat
from .._checks import check_operands, check_updates
from .._operands import Batch, DenseTensors, Outputs, Rule, SampledTensors, TableRows, Updates
from .alignment import aligned
from .interface import Unavailable
from .self_check import SIZES

if TYPE_CHECKING:
    from .._native import CpuKernels, CudaKernels, _Kernels

try:
    import softtarget_ext._native as module

    unavailable = None
except ModuleNotFoundError:
    unavailable = Unavailable(
        "the native module was not built; reinstall with a C++ compiler, "
        "or use `pip install -e .` in a source checkout"
    )
except ImportError as error:
    unavailable = Unavailable(f"the native module failed to load: {error}", is_broken=True)

__all__ = ["CpuBackend", "CudaBackend", "module", "unavailable"]


class _NativeBackend(ABC):
    @functools.cached_property
    def visit(self) -> Callable[..., Any]:
        return self._kernels.visit

    def dense_pass(
        self, batch: Batch, table: DenseTensors, rule: Rule, record: bool, outputs: Outputs | None
    ) -> None:
        if self._kernels.dense_pass(batch, table, rule, record, outputs):
            return
        check_operands(batch, table, rule, outputs)
        # The operands are sound, so one of them starts where a GPU cannot load it whole.
        batch, aligned_table, rule = aligned(batch, table, rule)
        if not self._kernels.dense_pass(batch, aligned_table, rule, record, outputs):
            _fail_without_a_cause()
        if record and aligned_table.ema is not table.ema:
            table.ema.copy_(aligned_table.ema)

    def sampled_pass(
        self,
        batch: Batch,
        table_rows: TableRows,
        rule: Rule,
        updates: Updates | None,
        outputs: Outputs | None,
    ) -> None:
        if not self._kernels.sampled_pass(batch, table_rows, rule, updates, outputs):
            check_operands(batch, table_rows, rule, outputs)
            _fail_without_a_cause()

    def commit(self, samples: Tensor, updates: Updates, table: SampledTensors) -> None:
        if not self._kernels.commit(samples, updates, table):
            check_updates(samples, updates, table)
            _fail_without_a_cause()

    def backward(self, gradient: Tensor, factors: Tensor, upstream: Tensor, result: Tensor) -> bool:
        return self._kernels.backward(gradient, factors, upstream, result)

    @functools.cached_property
    @abstractmethod
    def _kernels(self) -> "_Kernels":
        """Made at first use, since the native module may be missing."""


class CpuBackend(_NativeBackend):
    """Vectorised kernels, on torch's threads."""

    device_type: str | None = "cpu"
    self_check_sizes: tuple[tuple[int, int], ...] | None = None

    def __init__(self, instruction_set: str | None = None, tiles_short_rows: bool = True) -> None:
        """Use one of ``_native.instruction_sets()``; by default the first, which is the best."""
        self._instruction_set = instruction_set
        self._tiles_short_rows = tiles_short_rows

    def why_unavailable(self, device: torch.device) -> Unavailable | None:
        if device.type != "cpu":
            return Unavailable("it takes CPU tensors")
        if unavailable:
            return unavailable
        try:
            _torch_parallel_for()
        except (OSError, AttributeError) as error:
            return Unavailable(f"torch's thread pool cannot be reached: {error}", is_broken=True)
        return None

    def transpose(self, source: Tensor, result: Tensor) -> bool:
        """Write ``source.mT`` to ``result``, or give False if the kernel cannot take it."""
        return self._kernels.transpose(source, result)

    @functools.cached_property
    def _kernels(self) -> "CpuKernels":
        instruction_set = self._instruction_set or module.instruction_sets()[0]
        return module.CpuKernels(instruction_set, _torch_parallel_for(), self._tiles_short_rows)


class CudaBackend(_NativeBackend):
    """CUDA kernels, on the current stream."""

    device_type: str | None = "cuda"
    self_check_sizes: tuple[tuple[int, int], ...] | None = SIZES

    def why_unavailable(self, device: torch.device) -> Unavailable | None:
        if device.type != "cuda" or torch.version.hip:
            return Unavailable("it takes tensors on an NVIDIA GPU")
        if unavailable:
            return unavailable
        if not module.cuda_architectures:
            return Unavailable("the native module was built without nvcc")
        if not torch.cuda.is_available():
            return Unavailable("torch sees no GPU")
        number = torch.cuda.current_device() if device.index is None else device.index
        if reason := module.cuda_probe(number):
            return Unavailable(f"its kernels do not load: {reason}", is_broken=True)
        return None

    @functools.cached_property
    def _kernels(self) -> "CudaKernels":
        return module.CudaKernels(_compat.current_raw_stream)


def _torch_parallel_for() -> int:
    """The address of torch's stable C entry to its thread pool, found without linking to torch."""
    function = ctypes.CDLL(_compat.extension_path).torch_parallel_for
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _fail_without_a_cause() -> NoReturn:
    raise TypeError(
        "the native module cannot read an operand: pass plain tensors, or use backend='torch'"
    )
