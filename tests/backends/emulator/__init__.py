"""The ``cuda`` back end on CPU tensors: the shipped Python, bindings, launch shapes and kernels.

Only ``csrc/cuda/api.cu`` is replaced. A label or index out of range aborts the process, much as a
device-side assertion would end its use of a GPU.
"""

import ctypes
import functools
import importlib.util
import sysconfig
from typing import NamedTuple

from softtarget_ext._backends.native import CudaBackend
from tests.backends.emulator.build import compile_object, compile_on_emulator, link
from tests.support.requirements import require

# Order in scheduler.h.
ORDERS = ("ascending", "descending", "shuffled")


def emulated_backend(order):
    """A back end that runs blocks and threads in one of ``ORDERS``. The first call builds it."""
    stream = ORDERS.index(order)
    return EmulatedBackend(lambda device: stream)


class Launch(NamedTuple):
    blocks: int
    stream: int


def take_launches():
    """The launches since the last call."""
    take, fields = ctypes.CDLL(_load_module().__file__).take_launch, (ctypes.c_int * 2)()
    return [Launch(*fields) for _ in iter(lambda: take(fields), 0)]


class EmulatedBackend(CudaBackend):
    device_type = "cpu"

    def __init__(self, current_stream):
        """A stream's handle is an index into ``ORDERS``."""
        self._kernels = _load_module().CudaKernels(current_stream)

    def why_unavailable(self, device):
        return None


@functools.cache
def _load_module():
    require(importlib.util.find_spec("pybind11"), "the emulator needs pybind11")
    import pybind11

    objects = [
        *compile_on_emulator("tests/backends/emulator/api.cpp", "-O2"),
        compile_object(
            "csrc/bindings.cpp",
            f"-I{pybind11.get_include()}",
            f"-I{sysconfig.get_path('include')}",
            '-DSOFTTARGET_COMPILER="host"',
            '-DSOFTTARGET_CUDA_ARCHITECTURES="emulated"',
        ),
        # The bindings refer to these, though nothing here calls them.
        compile_object("csrc/cpu/driver.cpp"),
        compile_object("csrc/cpu/kernel.cpp", "-DSOFTTARGET_KERNEL=kBaseline"),
    ]
    spec = importlib.util.spec_from_file_location(
        f"{__name__}._native", link("native.so", objects, "-shared")
    )
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
