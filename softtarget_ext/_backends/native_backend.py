"""What the ``cpu`` and ``cuda`` back ends hand straight to their kernels in the native module."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING

from torch import Tensor

from .._operands import Batch, Outputs, Rule, SampledTensors, Updates
from .interface import UsualResult

if TYPE_CHECKING:
    from .._native import _Kernels


class NativeBackend(ABC):
    def sampled_pass(
        self,
        batch: Batch,
        table: SampledTensors,
        rule: Rule,
        seeds: Tensor,
        updates: Updates | None,
        outputs: Outputs | None,
    ) -> None:
        self._kernels.sampled_pass(batch, table, rule, seeds, updates, outputs)

    def commit(self, samples: Tensor, updates: Updates, table: SampledTensors) -> None:
        self._kernels.commit(samples, updates, table)

    def backward(self, gradient: Tensor, factors: Tensor, upstream: Tensor, result: Tensor) -> None:
        self._kernels.backward(gradient, factors, upstream, result)

    @functools.cached_property
    def usual_forward(self) -> Callable[..., UsualResult | None]:
        return self._kernels.usual_forward

    @functools.cached_property
    def usual_backward(self) -> Callable[..., Tensor | None]:
        return self._kernels.usual_backward

    @functools.cached_property
    @abstractmethod
    def _kernels(self) -> "_Kernels":
        """Made at first use, since the native module may be missing."""
