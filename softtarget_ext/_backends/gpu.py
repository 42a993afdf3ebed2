"""What the ``cuda`` and ``triton`` back ends do around a dense pass."""

from abc import ABC, abstractmethod

from torch import Tensor

from .._operands import Batch, DenseTensors, Outputs, Rule
from .alignment import aligned
from .interface import decline
from .links import link_by_sorting


class GpuBackend(ABC):
    device_type: str | None = "cuda"
    usual_forward = usual_backward = staticmethod(decline)
    # A link kernel's work grows as rows². Past this many rows a sort is quicker.
    max_rows_linked_in_kernel: int

    def dense_pass(
        self, batch: Batch, table: DenseTensors, rule: Rule, record: bool, outputs: Outputs | None
    ) -> None:
        rows = batch.samples.numel()
        workspace = table.visits.new_empty(4, rows)
        is_linked = record and rows > self.max_rows_linked_in_kernel
        if is_linked:
            link_by_sorting(batch, rule.options.ignore_index, workspace[:2])
        batch, aligned_table, rule = aligned(batch, table, rule)
        self._launch_dense(batch, aligned_table, rule, record, outputs, workspace, is_linked)
        if record and aligned_table.ema is not table.ema:
            table.ema.copy_(aligned_table.ema)

    @abstractmethod
    def _launch_dense(
        self,
        batch: Batch,
        table: DenseTensors,
        rule: Rule,
        record: bool,
        outputs: Outputs | None,
        workspace: Tensor,
        is_linked: bool,
    ) -> None:
        """Link the rows unless ``is_linked``, visit them, and reduce the loss.

        ``workspace`` is ``[4, rows]``: each row's previous and next row of its sample as int32,
        then its loss and its share of the mean's divisor as float32.
        """
