"""Finds memory that a kernel writes and should not, or should write and does not."""

import math

import torch


class Fenced:
    """Tensors full of a poison, between margins that must still hold it afterwards."""

    MARGIN = 64
    POISON = -(2**14)  # exact in every type, and far from any right value

    def __init__(self, device):
        self.device = device
        self.buffers = []

    def empty(self, shape, dtype):
        size = math.prod(shape) + 2 * self.MARGIN
        self.buffers.append(torch.full([size], self.POISON, dtype=dtype, device=self.device))
        return self.buffers[-1][self.MARGIN : -self.MARGIN].view(shape)

    def copy(self, tensor):
        return self.empty(tensor.shape, tensor.dtype).copy_(tensor)

    def assert_written_inside_only(self):
        for buffer in self.buffers:
            is_poison = (buffer == self.POISON).cpu()
            assert is_poison[: self.MARGIN].all()
            assert is_poison[-self.MARGIN :].all()
            assert not is_poison[self.MARGIN : -self.MARGIN].any()
