"""``python -m softtarget_ext``: what is installed, and whether each back end computes the rule."""

import argparse
import importlib.metadata
import itertools
import platform
import sys
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import SoftTargetLoss, __version__
from ._backends import BACKENDS, native

# Narrower than a vector, and wide with a ragged tail: kernels take different paths for the two.
_CLASS_COUNTS = (10, 1003)
_DRAWS = 64
# Gradients are rounded to the logits' type; the arithmetic and the table are float32 in all.
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def main(arguments: list[str] | None = None) -> int:
    """Print the report. The status is 1 if a back end is wrong, or should load and does not."""
    argparse.ArgumentParser(
        prog="python -m softtarget_ext",
        description="Show versions and the build, and check each back end against the reference.",
    ).parse_args(arguments)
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
    for draws, (dtype, tolerance), classes in itertools.product(
        (None, _DRAWS), _TOLERANCES.items(), _CLASS_COUNTS
    ):
        case = f"{classes} classes in {dtype}{f' with {draws} draws' if draws else ''}"
        try:
            errors = _errors(backend, device, classes, dtype, draws)
        except Exception as error:  # report it, and go on to the other back ends
            return False, f"FAILED with {case}: {type(error).__name__}: {error}"
        for name, error_share in errors.items():
            limit = tolerance if name in ("loss", "gradient") else _TOLERANCES[torch.float32]
            if not error_share <= limit:  # so that NaN fails
                return False, f"MISMATCH with {case}: {name} is off by {error_share:.2%}"
    return True, "ok, matches the float64 reference on dense and sampled tables"


def _errors(
    backend: str, device: torch.device, classes: int, dtype: torch.dtype, draws: int | None
) -> dict[str, Tensor]:
    """The worst relative errors, as four samples go through burn-in and both kinds of visit."""
    generator = torch.Generator().manual_seed(0)
    weight = 0.5 + torch.rand(classes, generator=generator)
    options: dict[str, Any] = {"burn_in": 1, "weight": weight, "label_smoothing": 0.1}
    criterion = SoftTargetLoss(4, classes, draws=draws, backend=backend, **options)
    reference = SoftTargetLoss(4, classes, backend="torch", **options)
    labels = torch.tensor([0, 3, 3, classes - 1, criterion.ignore_index])
    # A dense table visits a repeated sample twice. A sampled one would not, so it has no repeat.
    index = torch.tensor([2, 0, 1 if draws else 0, 3, 1])

    errors: dict[str, Tensor] = {}
    for logits in (3 * torch.randn(4, len(labels), classes, generator=generator)).to(dtype):
        if draws:  # back ends draw differently, so the reference goes on from these draws
            reference.ema.copy_(criterion.averages(torch.arange(4)))
        results = _step(criterion, logits.to(device), labels, index)
        expected = _step(reference, logits.double(), labels, index)
        if draws:  # each class's count must be within 2 of its expectation
            exact, slack = expected["averages"], 2 / draws
            results["averages"] = exact + F.softshrink(results["averages"] - exact, slack)
        for name, result in results.items():
            share = (result - expected[name]).abs().max() / expected[name].abs().max().clamp(1e-30)
            errors[name] = errors.get(name, share).maximum(share)
    return errors


def _step(
    criterion: SoftTargetLoss, logits: Tensor, labels: Tensor, index: Tensor
) -> dict[str, Tensor]:
    logits = logits.detach().requires_grad_()
    loss = criterion(logits, labels, index)
    results = {
        "loss": loss.detach(),
        "gradient": torch.autograd.grad(loss, logits)[0],
        "averages": criterion.averages(torch.arange(criterion.num_samples)),
        "visits": criterion.visits,
    }
    return {name: result.cpu().double() for name, result in results.items()}


if __name__ == "__main__":
    sys.exit(main())
