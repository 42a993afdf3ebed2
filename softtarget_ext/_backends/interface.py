"""What a back end provides."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from .._operands import Batch, DenseTensors, Outputs, Rule, SampledTensors, TableRows, Updates


class Unavailable(NamedTuple):
    """Why a back end cannot run."""

    reason: str
    is_broken: bool = False  # it is installed and suits the device, and still does not work


class Backend(Protocol):
    """Before it writes anything, a back end refuses what ``_checks.py`` refuses.

    In both passes, a batch with no target is observed, and ``outputs`` is written whole. What a
    pass records has the same bits with or without ``outputs`` or their metrics, and whatever a
    row's position in the batch or address in memory.
    """

    # The type of device on which ``auto`` considers it; None for every type.
    device_type: str | None
    # The sizes, as in ``self_check.SIZES``, at which ``auto`` checks the back end before it trusts
    # it, besides the call's own class count. None for no check.
    self_check_sizes: tuple[tuple[int, int], ...] | None

    def why_unavailable(self, device: torch.device) -> Unavailable | None:
        """None if it can run on ``device``."""

    @property
    def visit(self) -> Callable[..., Any] | None:
        """A whole call on a local table in one native call, if the back end has that.

        It takes the arguments of ``TableAccess.visit`` with the table after the batch and with no
        metrics, allocates, and runs the steps below. It gives False, with nothing written, where
        they must be run one by one: to name the cause of a refusal, or to align an operand.
        """

    def dense_pass(
        self, batch: Batch, table: DenseTensors, rule: Rule, record: bool, outputs: Outputs | None
    ) -> None:
        """Visit the rows as if in order. If it records, write the table and check the labels."""

    def sampled_pass(
        self,
        batch: Batch,
        table_rows: TableRows,
        rule: Rule,
        updates: Updates | None,
        outputs: Outputs | None,
    ) -> None:
        """Visit each row independently, and leave ``table_rows`` unchanged.

        It records if there are ``updates`` to write, and hashes the draws from ``batch.samples``.
        ``outputs.gradient`` has the row stride of ``batch.logits``, and may be that very tensor.
        """

    def commit(self, samples: Tensor, updates: Updates, table: SampledTensors) -> None:
        """Write each sample's first update whose visits are not 0, and check every such label.

        Those rows' samples are known to be in range. An update with ``NO_LABEL`` keeps the label.
        """

    def backward(self, gradient: Tensor, factors: Tensor, upstream: Tensor, result: Tensor) -> bool:
        """Write ``upstream * scale * gradient`` to ``result``, which may be ``gradient`` itself.

        ``upstream`` has the shape and type of the loss. Rows of scale 0 come out 0 whatever it is.
        It gives False, with nothing written, for operands that fail ``suits_backward``.
        """
