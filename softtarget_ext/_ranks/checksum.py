"""Compares tensors between ranks without sending them."""

import zlib

import torch
from torch import Tensor


def checksum(tensor: Tensor) -> int:
    """A hash of the bits, computed on the tensor's device and a few megabytes at a time."""
    chunks = tensor.contiguous().view(-1).view(torch.int32).split(2**20)
    generator = torch.Generator().manual_seed(0)
    factors = torch.randint(2**62, chunks[0].shape, generator=generator, device="cpu")
    factors = (2 * factors + 1).to(tensor.device)  # odd, so that no bit is multiplied away
    sums = torch.stack([(chunk * factors[: len(chunk)]).sum() for chunk in chunks])
    return zlib.crc32(repr(sums.tolist()).encode())
