"""The list of back ends, and the choice among them."""

import functools
import warnings

import torch
from torch import Tensor

from .cpu import CpuBackend
from .cuda import CudaBackend
from .interface import Backend
from .reference import ReferenceBackend
from .triton import TritonBackend

# Best first.
BACKENDS: dict[str, Backend] = {
    "cuda": CudaBackend(),
    "cpu": CpuBackend(),
    "triton": TritonBackend(),
    "torch": ReferenceBackend(),
}


def available_backends(device: torch.device | str | int) -> list[str]:
    """The names of the back ends that can run on ``device``, best first."""
    device = torch.device(device)
    return [name for name, backend in BACKENDS.items() if not backend.why_unavailable(device)]


def select_backend(name: str, logits: Tensor) -> Backend:
    return BACKENDS[resolve_backend(name, logits)]


def resolve_backend(name: str, logits: Tensor) -> str:
    """The back end that ``backend=name`` means for tensors of this type and device."""
    if logits.dtype is not torch.float64:
        return resolve_on_device(name, logits.device)
    if name not in ("auto", "torch"):
        raise TypeError(
            f"backend={name!r} takes float32, bfloat16 or float16 input, got torch.float64: "
            "use backend='torch' or 'auto'"
        )
    return "torch"


@functools.cache
def resolve_on_device(name: str, device: torch.device) -> str:
    """The back end that ``backend=name`` means for 32-bit and 16-bit logits."""
    if name == "auto":
        return _best_on(device)
    if unavailable := BACKENDS[name].why_unavailable(device):
        raise RuntimeError(f"backend={name!r} cannot run on {device}: {unavailable.reason}")
    return name


def _best_on(device: torch.device) -> str:
    skipped = {}
    for name, backend in BACKENDS.items():
        if backend.device_type in (device.type, None):
            unavailable = backend.why_unavailable(device)
            if unavailable is None:
                break
            skipped[name] = unavailable
    reasons = [
        f"{other!r} cannot run: {unavailable.reason}"
        for other, unavailable in skipped.items()
        if unavailable.is_broken or name == "torch"
    ]
    if reasons:  # once, since the choice is cached
        message = f"softtarget_ext uses its {name!r} back end on {device}. {'; '.join(reasons)}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return name
