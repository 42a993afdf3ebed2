from collections.abc import Callable
from typing import Literal, type_check_only

from torch import Tensor

from ._operands import Batch, DenseTensors, Outputs, Rule, SampledTensors, TableRows, Updates

compiler: str
cuda_architectures: str  # empty in a build without nvcc, which lacks cuda_probe and CudaKernels too

def instruction_sets() -> list[str]: ...
def is_batch(logits: object, labels: object, samples: object, /) -> bool: ...
def ask_for_huge_pages(address: int, nbytes: int, /) -> None: ...

# Each method gives False, with nothing written, if it cannot take its operands.
@type_check_only
class _Kernels:
    def visit(self, *operands: object) -> tuple[Tensor, Tensor, Tensor] | Literal[False] | None: ...
    def dense_pass(
        self,
        batch: Batch,
        table: DenseTensors,
        rule: Rule,
        record: bool,
        outputs: Outputs | None,
        /,
    ) -> bool: ...
    def sampled_pass(
        self,
        batch: Batch,
        table_rows: TableRows,
        rule: Rule,
        updates: Updates | None,
        outputs: Outputs | None,
        /,
    ) -> bool: ...
    def commit(self, samples: Tensor, updates: Updates, table: SampledTensors, /) -> bool: ...
    def backward(
        self, gradient: Tensor, factors: Tensor, upstream: Tensor, result: Tensor, /
    ) -> bool: ...

class CpuKernels(_Kernels):
    def __init__(
        self, instruction_set: str, parallel_for: int, tiles_short_rows: bool, /
    ) -> None: ...
    def transpose(self, source: Tensor, result: Tensor, /) -> bool: ...

def cuda_probe(device: int, /) -> str: ...

class CudaKernels(_Kernels):
    def __init__(self, current_stream: Callable[[int], int], /) -> None: ...
