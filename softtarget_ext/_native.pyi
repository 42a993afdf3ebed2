from collections.abc import Callable
from typing import type_check_only

from torch import Tensor

from ._backends.interface import UsualResult
from ._operands import Batch, DenseTensors, Outputs, Rule, SampledTensors, Updates

compiler: str
cuda_architectures: str  # empty in a build without nvcc, which lacks cuda_probe and CudaKernels too

def instruction_sets() -> list[str]: ...
def ask_for_huge_pages(address: int, nbytes: int, /) -> None: ...
def is_usual_transposition(tensor: Tensor, /) -> bool: ...

# The methods that both classes of kernels have.
@type_check_only
class _Kernels:
    def usual_forward(self, *operands: object) -> UsualResult | None: ...
    def usual_backward(self, *operands: object) -> Tensor | None: ...
    def sampled_pass(
        self,
        batch: Batch,
        table: SampledTensors,
        rule: Rule,
        seeds: Tensor,
        updates: Updates | None,
        outputs: Outputs | None,
        /,
    ) -> None: ...
    def commit(self, samples: Tensor, updates: Updates, table: SampledTensors, /) -> None: ...
    def backward(
        self, gradient: Tensor, factors: Tensor, upstream: Tensor, result: Tensor, /
    ) -> None: ...

class CpuKernels(_Kernels):
    def __init__(
        self, instruction_set: str, parallel_for: int, tiles_short_rows: bool, /
    ) -> None: ...
    def dense_pass(
        self,
        batch: Batch,
        table: DenseTensors,
        rule: Rule,
        record: bool,
        outputs: Outputs | None,
        /,
    ) -> None: ...
    def transpose(self, source: Tensor, result: Tensor, /) -> None: ...

def cuda_probe(device: int, /) -> str: ...

class CudaKernels(_Kernels):
    def __init__(self, current_stream: Callable[[int], int], /) -> None: ...
    def dense_pass(
        self,
        batch: Batch,
        table: DenseTensors,
        rule: Rule,
        record: bool,
        outputs: Outputs | None,
        /,
    ) -> bool: ...  # False, with nothing launched, if an input starts inside a pack
