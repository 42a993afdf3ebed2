"""``softtarget check``: what is installed, and whether each back end computes the rule."""

import importlib.metadata
import itertools
import platform
from collections.abc import Iterator

import torch

from .. import __version__
from .._backends import BACKENDS, native
from .._backends.self_check import SIZES, TOLERANCES, Case, find_fault

_DRAWS = 64


def check_installation() -> int:
    """Print the report. The status is 1 if a back end is wrong, or should load and does not."""
    for name, value in _installation():
        print(f"{name:<20}{value}")
    is_healthy = True
    for device, title in _devices():
        print(f"\nBack ends on {title}")
        for name in BACKENDS:
            has_passed, verdict = _verdict(name, device)
            is_healthy &= has_passed
            print(f"  {name:<8}{verdict}", flush=True)
    return 0 if is_healthy else 1


def _installation() -> Iterator[tuple[str, str]]:
    yield "softtarget_ext", __version__
    yield "Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    yield "torch", torch.__version__
    # torch's ROCm and nightly builds bring Triton under other names.
    tritons = importlib.metadata.packages_distributions().get("triton")
    yield "Triton", importlib.metadata.version(tritons[0]) if tritons else "not installed"
    if native.unavailable:
        yield "Build", native.unavailable.reason
        return
    yield "Compiler", native.module.compiler
    yield "CUDA architectures", native.module.cuda_architectures or "none (built without nvcc)"
    yield "Instruction sets", ", ".join(native.module.instruction_sets())


def _devices() -> Iterator[tuple[torch.device, str]]:
    yield torch.device("cpu"), "cpu"
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    for number in range(torch.accelerator.device_count()) if accelerator else ():
        device = torch.device(str(accelerator), number)
        model = f" ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else ""
        yield device, f"{device}{model}"


def _verdict(backend: str, device: torch.device) -> tuple[bool, str]:
    if unavailable := BACKENDS[backend].why_unavailable(device):
        label = "FAILED" if unavailable.is_broken else "cannot run"
        return not unavailable.is_broken, f"{label}: {unavailable.reason}"
    # Triton's interpreter would take many minutes for the larger sizes.
    sizes = SIZES[:2] if (backend, device.type) == ("triton", "cpu") else SIZES
    for draws, dtype, (classes, copies) in itertools.product((None, _DRAWS), TOLERANCES, sizes):
        case = Case(device, dtype, classes, copies, draws, has_weight=classes % 2 == 1)
        if fault := find_fault(BACKENDS[backend], case):
            return False, f"FAILED {fault}"
    return True, "ok, matches the float64 reference on dense and sampled tables"
