"""The list of back ends, and the choice among them."""

import functools
import warnings

import torch
from torch import Tensor

from .._checks import check_operands, is_capturing
from .._operands import Batch, DenseTensors, Rule, TableRows, TableTensors
from .interface import Backend, Unavailable
from .native import CpuBackend, CudaBackend
from .reference import ReferenceBackend
from .self_check import case_of, find_fault
from .triton import TritonBackend

# Best first.
BACKENDS: dict[str, Backend] = {
    "cuda": CudaBackend(),
    "cpu": CpuBackend(),
    "triton": TritonBackend(),
    "torch": ReferenceBackend(),
}
# What the self-check has found, for a back end on a device. It passes for one type of logits and
# one kind of table, or number of draws, at a time, with metrics or without. It fails for all.
_PASSED: set[tuple[str, torch.device, torch.dtype, torch.Size | None, bool]] = set()
_FAILED: dict[tuple[str, torch.device], Unavailable] = {}


def available_backends(device: torch.device | str | int) -> list[str]:
    """The names of the back ends that can run on ``device``, best first."""
    device = torch.device(device)
    return [name for name, backend in BACKENDS.items() if not backend.why_unavailable(device)]


def backend_for_pass(
    batch: Batch,
    table: TableTensors | TableRows,
    rule: Rule,
    loss_dtype: torch.dtype | None,
    with_metrics: bool = False,
) -> Backend:
    """The back end for these operands. One that ``auto`` picks must pass its self-check first."""
    logits, asked = batch.logits, rule.options.backend
    name = resolve_backend(asked, logits)
    backend = BACKENDS[name]
    if name == "torch" and is_capturing(logits.device):
        raise RuntimeError(
            f"the 'torch' back end, which backend={asked!r} means for {logits.dtype} on "
            f"{logits.device}, waits for the device, so no CUDA graph can hold it"
        )
    if asked != "auto" or backend.self_check_sizes is None:
        return backend
    device, is_dense = logits.device, isinstance(table, DenseTensors)
    key = name, device, logits.dtype, None if is_dense else table[0].shape[1:], with_metrics
    # The check waits for the device, which a capture forbids, so it is left to the next eager call.
    if key in _PASSED or is_capturing(device):
        return backend
    check_operands(batch, table, rule)  # a caller's mistake is not the back end's fault
    case = case_of(batch, table, rule, loss_dtype)._replace(with_metrics=with_metrics)
    for classes, copies in dict.fromkeys([*backend.self_check_sizes, (case.classes, 1)]):
        if fault := find_fault(backend, case._replace(classes=classes, copies=copies)):
            _FAILED[name, device] = Unavailable(f"it failed its self-check {fault}", is_broken=True)
            resolve_on_device.cache_clear()
            return backend_for_pass(batch, table, rule, loss_dtype, with_metrics)
    _PASSED.add(key)
    return backend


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
            unavailable = _FAILED.get((name, device)) or backend.why_unavailable(device)
            if unavailable is None:
                break
            skipped[name] = unavailable
    reasons = [
        f"{other!r} cannot run: {unavailable.reason}"
        for other, unavailable in skipped.items()
        if unavailable.is_broken or name == "torch"
    ]
    if reasons:
        _warn_once(f"softtarget_ext uses its {name!r} back end on {device}. {'; '.join(reasons)}")
    return name


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
