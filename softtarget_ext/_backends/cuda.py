"""The ``cuda`` back end: the kernels in ``csrc/cuda``, on the current stream."""

import torch
from torch import Tensor

from .. import _compat
from .._operands import Batch, DenseTensors, Outputs, Rule, SampledTensors, Updates
from . import native
from .alignment import aligned
from .interface import Unavailable


class CudaBackend:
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
        words = native.module.cuda_workspace_words(batch.samples.numel(), True)
        workspace = table.visits.new_empty(words)
        launch, stream = native.module.cuda_dense_pass, self._stream(workspace)
        if launch(batch, table, rule, record, outputs, workspace, *stream):
            return
        batch, aligned_table, rule = aligned(batch, table, rule)
        if not launch(batch, aligned_table, rule, record, outputs, workspace, *stream):
            raise RuntimeError("the allocator returned memory that is not aligned to 16 bytes")
        if record and aligned_table.ema is not table.ema:
            table.ema.copy_(aligned_table.ema)

    def sampled_pass(
        self,
        batch: Batch,
        table: SampledTensors,
        rule: Rule,
        seeds: Tensor,
        updates: Updates | None,
        outputs: Outputs | None,
    ) -> None:
        words = native.module.cuda_workspace_words(seeds.numel(), False)
        workspace = None if outputs is None else table.visits.new_empty(words)
        native.module.cuda_sampled_pass(
            batch, table, rule, seeds, updates, outputs, workspace, *self._stream(seeds)
        )

    def commit(self, samples: Tensor, updates: Updates, table: SampledTensors) -> None:
        native.module.cuda_commit(samples, updates, table, *self._stream(samples))

    def backward(self, gradient: Tensor, factors: Tensor, upstream: Tensor, result: Tensor) -> None:
        native.module.cuda_backward(gradient, factors, upstream, result, *self._stream(gradient))

    def _stream(self, tensor: Tensor) -> tuple[int, int]:
        """The tensor's device and that device's current stream, which differs between threads."""
        device = tensor.get_device()
        return device, _compat.current_raw_stream(device)
