"""The GPU kernels read several neighbouring classes in one access."""

import math

from torch import Tensor

from .._operands import Batch, DenseTensors, Rule


def pack_width(classes: int) -> int:
    """The most classes that every row can be cut into: up to four, or 16 bytes of float32.

    Narrower types take no more, so that a thread has the same classes of every tensor.
    """
    return math.gcd(4, classes)


def aligned(batch: Batch, table: DenseTensors, rule: Rule) -> tuple[Batch, DenseTensors, Rule]:
    """The operands, with a copy in place of any that starts inside a pack.

    Narrower reads would reorder a row's sums. A whole tensor, and any slice of its rows, needs no
    copy. The caller writes a copied ``ema`` back.
    """
    logits, target, samples = batch
    if target is not None and target.dim() == 2:
        target = _on_pack(target)
    if rule.weight is not None:
        rule = rule._replace(weight=_on_pack(rule.weight))
    return Batch(_on_pack(logits), target, samples), table._replace(ema=_on_pack(table.ema)), rule


def _on_pack(tensor: Tensor) -> Tensor:
    address = tensor.data_ptr()
    if address % 16 and address % (pack_width(tensor.shape[-1]) * tensor.itemsize):
        return tensor.clone()
    return tensor
