"""Valid arguments for ``torch.ops.softtarget_ext``, by name, for a test to use or to spoil."""

import torch

from softtarget_ext._operands import Rule


def operator_of(criterion, name):
    """``loss``, ``read`` or ``update`` for the criterion's kind of table."""
    kind = "dense" if criterion.draws is None else "sampled"
    return getattr(torch.ops.softtarget_ext, f"{kind}_{name}").default


def rule_of(criterion):
    device = criterion.visits.device
    weight = None if criterion.weight is None else criterion.weight.to(device)
    rates = torch.tensor([criterion.beta, criterion.gamma], device=device)
    return Rule(rates, weight, criterion._options)


def update_arguments(criterion, rows):
    """What ``update`` takes to visit ``rows`` as ``criterion`` would, on the criterion's table."""
    logits, target, index = rows.to(criterion.visits.device)
    rates, weight, options = rule_of(criterion)
    tensors = {"logits": logits, "target": target, "index": index, "rates": rates, "weight": weight}
    return tensors | criterion._table.tensors._asdict() | options._asdict()


def loss_arguments(criterion, rows):
    return update_arguments(criterion, rows) | {"loss_dtype": torch.float32}
