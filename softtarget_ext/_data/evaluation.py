"""Runs a model for its predictions alone, and leaves it as it was."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

from .. import _compat

_Result = TypeVar("_Result")


def in_evaluation_mode(model: nn.Module, run: Callable[[], _Result]) -> _Result:
    """``run()``, with ``model`` in evaluation mode and gradients off."""
    modes = [(module, module.training) for module in model.modules()]
    is_grad_enabled = torch.is_grad_enabled()

    def restore() -> None:
        torch.set_grad_enabled(is_grad_enabled)
        for module, mode in modes:  # through train(), where adapters undo what eval() merged
            if module.training != mode:
                module.train(mode)
        for module, mode in modes:  # a second parent may have changed a shared child again
            module.training = mode

    # An interrupt can land in the clean-up too, which `finally` or `with` would leave half done.
    try:
        model.eval()
        torch.set_grad_enabled(False)
        result = run()
        restore()
    except BaseException:
        restore()
        raise
    return result


def batch_to_device(batch: Any, device: torch.device) -> Any:
    def can_move(part: Any) -> bool:  # tensors, packed sequences, a tokeniser's output
        return hasattr(part, "to")

    return _compat.tree_map(
        lambda part: part.to(device) if can_move(part) else part, batch, is_leaf=can_move
    )
