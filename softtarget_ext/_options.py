"""The options of the loss, each declared once with its check and its default.

The module, the functional form, the operators' schemas, the comparison between ranks and the back
ends all read this declaration by name.
"""

import math
from collections.abc import Callable
from functools import partial
from numbers import Integral, Real
from typing import Annotated, Any, NamedTuple, get_type_hints

import numpy as np
import torch
from torch import Tensor

INT32_MAX = 2**31 - 1
BACKEND_NAMES = ("auto", "cuda", "cpu", "triton", "torch")


def checked_count(name: str, value: Any, least: int, most: int = INT32_MAX) -> int:
    """``value`` as a Python integer within the given bounds."""
    if isinstance(value, Tensor) and value.dim() == 0:  # such as labels.max() + 1
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, (int, Integral)):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    count = int(value)
    if not least <= count <= most:
        raise ValueError(f"{name} must be between {least} and {most}, got {count}")
    return count


def checked_fraction(name: str, value: Any) -> float:
    """``value`` as a Python float in [0, 1]."""
    if isinstance(value, Tensor) and value.dim() == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, (float, int, Real)):
        raise TypeError(f"{name} must be a number between 0 and 1, got {value!r}")
    fraction = float(value)
    if not 0 <= fraction <= 1:
        raise ValueError(f"{name} must be between 0 and 1, got {value!r}")
    return fraction


def checked_temperature(value: Any) -> float:
    """``value`` as a positive Python float."""
    if isinstance(value, Tensor) and value.dim() == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, (float, int, Real)):
        raise TypeError(f"temperature must be a positive number, got {value!r}")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"temperature must be positive and finite, got {value!r}")
    return float(value)


def _checked_choice(name: str, value: Any, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
    return value


def checked_flag(name: str, value: Any) -> bool:
    """``value`` as a Python bool. Python would take a string such as "no" for true."""
    if isinstance(value, bool):  # first, for the compiler
        return value
    if isinstance(value, (Tensor, np.generic, np.ndarray)) and value.ndim == 0:
        value = value.item()
    if not isinstance(value, int):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    if value not in (0, 1):
        raise ValueError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def _between(least: int, most: int) -> Callable[[str, Any], int]:
    return partial(checked_count, least=least, most=most)


def _one_of(*choices: str) -> Callable[[str, Any], str]:
    return partial(_checked_choice, choices=choices)


# Marks an option that decides what is written to the table, so ranks that share one must agree.
_SHARED = object()


class Options(NamedTuple):
    """``SoftTargetLoss`` describes each. Make one with :func:`make_options`, which checks them.

    ``beta`` and ``gamma`` are not here: they are :class:`Rates`.
    """

    burn_in: Annotated[int, _between(0, INT32_MAX - 1), _SHARED] = 2
    update_every: Annotated[int, _between(1, INT32_MAX), _SHARED] = 2
    ignore_index: Annotated[int, _between(-(2**63), 2**63 - 1), _SHARED] = -100
    label_smoothing: Annotated[float, checked_fraction, _SHARED] = 0.0
    init: Annotated[str, _one_of("prediction", "label"), _SHARED] = "prediction"
    lagged: Annotated[bool, checked_flag, _SHARED] = False
    check_labels: Annotated[bool, checked_flag, _SHARED] = True
    weighs_by_confidence: Annotated[bool, checked_flag] = False
    reduction: Annotated[str, _one_of("mean", "sum", "none")] = "mean"
    online: Annotated[bool, checked_flag] = True
    backend: Annotated[str, _one_of(*BACKEND_NAMES)] = "auto"
    sync: Annotated[bool, checked_flag] = True


_DECLARATIONS = get_type_hints(Options, include_extras=True)
_CHECKS = {name: hint.__metadata__[0] for name, hint in _DECLARATIONS.items()}
SHARED_OPTIONS = tuple(name for name, hint in _DECLARATIONS.items() if _SHARED in hint.__metadata__)


def make_options(**values: Any) -> Options:
    """Checked options, with the default for each that is left out."""
    return Options(**{name: _CHECKS[name](name, value) for name, value in values.items()})


def with_option(options: Options, name: str, value: Any) -> Options:
    return options._replace(**{name: _CHECKS[name](name, value)})


class Rates:
    """``beta`` and ``gamma``, as Python numbers and as a tensor, which a graph does not freeze."""

    tensor: Tensor
    device: torch.device

    def __init__(self, beta: float, gamma: float, device: torch.device) -> None:
        self.values = {
            "beta": checked_fraction("beta", beta),
            "gamma": checked_fraction("gamma", gamma),
        }
        self._place(device)

    def assign(self, name: str, value: float) -> None:
        """In place, so that compiled and captured graphs see the new value."""
        self.values[name] = checked_fraction(name, value)
        self.tensor[list(self.values).index(name)].fill_(self.values[name])

    def move_to(self, device: torch.device) -> None:
        if self.tensor.is_meta:
            self._place(device)
        else:  # a compiler would take a new tensor for a constant, and share it between criteria
            self.tensor = moved(self.tensor, device)
            self.device = self.tensor.device

    def _place(self, device: torch.device) -> None:
        with torch.inference_mode(False):
            self.tensor = torch.tensor([*self.values.values()], dtype=torch.float32, device=device)
        self.device = self.tensor.device


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """``tensor`` on ``device``, fit for training even if it moves during inference."""
    if torch.compiler.is_compiling():
        return tensor.to(device)
    with torch.inference_mode(False):
        return tensor.to(device)
