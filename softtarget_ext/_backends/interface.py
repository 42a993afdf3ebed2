"""What a back end provides. Its operands have been checked, except for the values they hold."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .._operands import Batch, DenseTensors, Outputs, Rule, SampledTensors, Updates

# The fields of Outputs, and whether the label check may have counted a change.
UsualResult = tuple[tuple[Tensor, Tensor, Tensor], bool]


class Unavailable(NamedTuple):
    """Why a back end cannot run."""

    reason: str
    is_broken: bool = False  # it is installed and suits the device, and still does not load


class Backend(Protocol):
    """In both passes, a batch with no target is observed, and ``outputs`` is written whole.

    What a pass records has the same bits with or without ``outputs``, and whatever a row's
    position in the batch or address in memory.
    """

    # The type of device on which ``auto`` considers it; None for every type.
    device_type: str | None

    def why_unavailable(self, device: torch.device) -> Unavailable | None:
        """None if it can run on ``device``."""

    def dense_pass(
        self, batch: Batch, table: DenseTensors, rule: Rule, record: bool, outputs: Outputs | None
    ) -> None:
        """Visit the rows as if in order. If it records, write the table and check the labels."""

    def sampled_pass(
        self,
        batch: Batch,
        table: SampledTensors,
        rule: Rule,
        seeds: Tensor,
        updates: Updates | None,
        outputs: Outputs | None,
    ) -> None:
        """Visit each row independently, and leave the table unchanged.

        It records if there are ``updates`` to write. ``seeds``, int64 ``[rows]``, are the sample
        numbers that the draws are hashed from; they differ from ``batch.samples`` where ``table``
        holds rows gathered from a larger one. ``outputs.gradient`` may be ``batch.logits`` itself.
        """

    def commit(self, samples: Tensor, updates: Updates, table: SampledTensors) -> None:
        """Write each sample's first update whose visits are not 0, and check every such label.

        Those rows' samples are known to be in range. An update with ``NO_LABEL`` keeps the label.
        """

    def backward(self, gradient: Tensor, factors: Tensor, upstream: Tensor, result: Tensor) -> None:
        """Write ``upstream * scale * gradient`` to ``result``, which may be ``gradient`` itself.

        ``upstream`` has the shape and type of the loss. Rows of scale 0 come out 0 whatever it is.
        """

    # Two shortcuts that check, allocate and run in one native call (``csrc/usual_call.h``). Their
    # operands are unchecked. They may always decline, by returning None with nothing written.

    @property
    def usual_forward(self) -> Callable[..., UsualResult | None]:
        """Takes logits, labels, samples, table, rates, weight, options and classes, and records."""

    @property
    def usual_backward(self) -> Callable[..., Tensor | None]:
        """Takes logits, gradient, factors, upstream, and whether it may overwrite the gradient."""


def decline(*operands: object) -> None:
    """The shortcuts of a back end that has none."""
