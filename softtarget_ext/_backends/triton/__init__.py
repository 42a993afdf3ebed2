"""The ``triton`` back end. Triton is slow to import, so the kernels are imported at first use.

Each kernel's file ends with the Python that launches it. At ordinary batch sizes the GPU waits for
the host, so that code slices and views no tensor, and builds its named tuples by position.
"""

import os

import torch
from torch import Tensor

from ..._checks import check_operands, check_updates, suits_backward
from ..._operands import Batch, DenseTensors, Outputs, Rule, SampledTensors, TableRows, Updates
from ..interface import Unavailable


class TritonBackend:
    """Compiles a variant of each kernel at its first use. A variant depends on these alone:

    - The dense pass: the class count, the logits' type, the kind of target (labels, probabilities
      or none), and whether there are class weights.
    - The sampled pass: the same four, the number of draws, the logits' row stride, and whether
      logits, gradient and probabilities start equally far past a 16-byte boundary (up to 8,192
      classes, on one). Tensors that start where their allocations do always agree.
    - Linking a dense pass's repeated samples: whether the target is labels.
    - Committing: the number of draws.
    - Reducing the loss: its type.
    - Backward: the class count, the row stride, the three types, and the alignment, up to 16
      bytes, that gradient and result share.

    The row count only chooses: over 4,096 rows are linked and committed by other kernels, and a
    single row's stride is the class count. The table's size, the other options, the label check,
    recording and whether outputs are wanted are run-time arguments.
    """

    device_type: str | None = "cuda"
    # Any other size would be compiled just for the check.
    self_check_sizes: tuple[tuple[int, int], ...] | None = ()
    visit = None

    def why_unavailable(self, device: torch.device) -> Unavailable | None:
        is_interpreted = device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
        if device.type != "cuda" and not is_interpreted:
            return Unavailable("it takes tensors on a GPU, or on the CPU under TRITON_INTERPRET=1")
        if device.type == "cuda" and not torch.cuda.is_available():
            return Unavailable("torch sees no GPU")
        try:
            from .repeats import probe

            probe(device)
        except Exception as error:  # Triton raises many kinds, as when it finds no C compiler
            if isinstance(error, ModuleNotFoundError) and error.name == "triton":
                return Unavailable("Triton is not installed")
            return Unavailable(f"Triton does not start: {error}", is_broken=True)
        return None

    def dense_pass(
        self, batch: Batch, table: DenseTensors, rule: Rule, record: bool, outputs: Outputs | None
    ) -> None:
        from .dense import dense_pass

        check_operands(batch, table, rule, outputs)
        dense_pass(batch, table, rule, record, outputs)

    def sampled_pass(
        self,
        batch: Batch,
        table_rows: TableRows,
        rule: Rule,
        updates: Updates | None,
        outputs: Outputs | None,
    ) -> None:
        from .sampled import sampled_pass

        check_operands(batch, table_rows, rule, outputs)
        sampled_pass(batch, table_rows, rule, updates, outputs)

    def commit(self, samples: Tensor, updates: Updates, table: SampledTensors) -> None:
        from .repeats import commit

        check_updates(samples, updates, table)
        commit(samples, updates, table)

    def backward(self, gradient: Tensor, factors: Tensor, upstream: Tensor, result: Tensor) -> bool:
        from .reduction import backward

        if not suits_backward(gradient, factors, upstream, result):
            return False
        backward(gradient, factors, upstream, result)
        return True
