"""Every way in which this machine can run a back end."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch

from softtarget_ext import _backends
from softtarget_ext._backends import native
from softtarget_ext._backends.interface import Backend
from softtarget_ext._backends.native import CpuBackend
from tests.backends.emulator import ORDERS, emulated_backend
from tests.support.requirements import require

CPU = torch.device("cpu")
GPU = torch.device("cuda", 0)


class BackendUnderTest(NamedTuple):
    name: str  # what to pass as backend=
    device: torch.device
    # Makes what stands in for the registered back end, if anything does.
    substitute: Callable[[], Backend] | None = None

    def install(self, monkeypatch):
        """Make ``name`` mean this variant. One that cannot run is never passed over quietly."""
        if self.substitute is not None:
            monkeypatch.setitem(_backends.BACKENDS, self.name, self.substitute())
        if unavailable := _backends.BACKENDS[self.name].why_unavailable(self.device):
            reason = f"backend={self.name!r} cannot run on {self.device}: {unavailable.reason}"
            if self.device == GPU or unavailable.is_broken:
                pytest.fail(reason, pytrace=False)
            require(False, reason)


def backend_parameters(*names):
    """Parameters for the ``backend`` fixture: these back ends, or all, on each device."""
    parameters = []
    for name in names or _backends.BACKENDS:
        backend = _backends.BACKENDS[name]
        for label, substitute in _cpu_variants(name).items():
            marks = [pytest.mark.sweep] if label in _left_to_the_sweep() else []
            on_cpu = BackendUnderTest(name, CPU, substitute)
            parameters.append(pytest.param(on_cpu, id=label, marks=marks))
        if backend.device_type != "cpu":
            on_gpu = BackendUnderTest(name, GPU)
            parameters.append(pytest.param(on_gpu, id=f"gpu-{name}", marks=pytest.mark.gpu))
    return parameters


def _left_to_the_sweep():
    """All instruction sets but the best, and all of the emulator's orders but the shuffled one."""
    lesser = [] if native.unavailable else native.module.instruction_sets()[1:]
    return [f"cpu-{each}" for each in lesser] + ["emulated-ascending", "emulated-descending"]


def _cpu_variants(name):
    if name == "cpu" and not native.unavailable:
        instruction_sets = native.module.instruction_sets()
        variants = {f"cpu-{each}": functools.partial(CpuBackend, each) for each in instruction_sets}
        # Most tests have few classes, which would otherwise reach only the kernel for short rows.
        return variants | {"cpu-untiled": functools.partial(CpuBackend, tiles_short_rows=False)}
    if name == "cuda":
        return {f"emulated-{order}": functools.partial(emulated_backend, order) for order in ORDERS}
    if name == "triton":  # one process cannot both interpret kernels and compile them
        return {} if torch.cuda.is_available() else {"triton-interpreted": None}
    return {name: None}


# For tests of values out of range. On a GPU, and in its emulator, kernels assert instead.
backends_that_raise_index_error = pytest.mark.parametrize(
    "backend",
    [
        parameter
        for parameter in backend_parameters()
        if not parameter.id.startswith(("emulated", "gpu")) or parameter.id == "gpu-torch"
    ],
    indirect=True,
)
