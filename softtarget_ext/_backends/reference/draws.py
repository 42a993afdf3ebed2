"""Between an average and its draws, in plain PyTorch."""

import torch
from torch import Tensor

_LOW_32_BITS = 2**32 - 1


def average_of_draws(drawn: Tensor, classes: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """How often each class occurs in each row of ``drawn``, as a share of the draws."""
    counts = drawn.new_zeros((len(drawn), classes), dtype=dtype)
    counts.scatter_add_(1, drawn.long(), counts.new_ones(()).expand(drawn.shape))
    return counts.div_(drawn.shape[1])


def draw_systematically(averages: Tensor, seeds: Tensor, visits: Tensor, draws: int) -> Tensor:
    """The classes under ``draws`` evenly spaced points on each row's cumulative mass.

    Every row must have some mass. ``visits`` is the count after the visit that draws.
    """
    mass = averages.clamp(min=0)
    # Integer sums are exact in any order, and a class with no mass adds exactly nothing.
    fraction_bits = 62 - 9 - mass.shape[1].bit_length()
    units = (mass / mass.amax(1, keepdim=True) * 2.0**fraction_bits).long()
    ends = units.cumsum(1)
    total = ends[:, -1:]
    # total * offset, in two parts that cannot overflow.
    offset = _hash(seeds, visits)[:, None] >> 9
    start = (total >> 23) * offset + ((total & (2**23 - 1)) * offset >> 23)
    points = (torch.arange(draws, device=mass.device) * total + start) // draws
    return torch.searchsorted(ends, points, right=True, out_int32=True)


def _hash(seeds: Tensor, visits: Tensor) -> Tensor:
    """The 32 bits of ``draw_offset`` in ``csrc/draws.h``."""
    bits = _mix_bits(seeds + 0x9E3779B9)
    bits = _mix_bits(bits ^ (seeds >> 32))
    return _mix_bits(bits + visits)


def _mix_bits(bits: Tensor) -> Tensor:
    bits = bits & _LOW_32_BITS
    bits = (bits ^ bits >> 16) * 0x85EBCA6B & _LOW_32_BITS
    bits = (bits ^ bits >> 13) * 0xC2B2AE35 & _LOW_32_BITS
    return bits ^ bits >> 16
