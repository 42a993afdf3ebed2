from torch import Tensor

from ._backends.interface import UsualResult
from ._operands import Batch, DenseTensors, Outputs, Rule, SampledTensors, Updates

compiler: str
cuda_architectures: str  # empty in a build without nvcc, which lacks the cuda_ functions too

def instruction_sets() -> list[str]: ...
def is_usual_transposition(tensor: Tensor, /) -> bool: ...

class CpuKernels:
    def __init__(
        self, instruction_set: str, parallel_for: int, tiles_short_rows: bool, /
    ) -> None: ...
    def usual_forward(self, *operands: object) -> UsualResult | None: ...
    def usual_backward(self, *operands: object) -> Tensor | None: ...
    def dense_pass(
        self,
        batch: Batch,
        table: DenseTensors,
        rule: Rule,
        record: bool,
        outputs: Outputs | None,
        /,
    ) -> None: ...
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
    def transpose(self, source: Tensor, result: Tensor, /) -> None: ...
    def commit(self, samples: Tensor, updates: Updates, table: SampledTensors, /) -> None: ...
    def backward(
        self, gradient: Tensor, factors: Tensor, upstream: Tensor, result: Tensor, /
    ) -> None: ...

def cuda_probe(device: int, /) -> str: ...
def cuda_dense_pass(
    batch: Batch,
    table: DenseTensors,
    rule: Rule,
    record: bool,
    outputs: Outputs | None,
    workspace: Tensor,
    is_linked: bool,
    device: int,
    stream: int,
    /,
) -> None: ...
def cuda_sampled_pass(
    batch: Batch,
    table: SampledTensors,
    rule: Rule,
    seeds: Tensor,
    updates: Updates | None,
    outputs: Outputs | None,
    workspace: Tensor | None,
    device: int,
    stream: int,
    /,
) -> None: ...
def cuda_commit(
    samples: Tensor, updates: Updates, table: SampledTensors, device: int, stream: int, /
) -> None: ...
def cuda_backward(
    gradient: Tensor, factors: Tensor, upstream: Tensor, result: Tensor, device: int, stream: int, /
) -> None: ...
