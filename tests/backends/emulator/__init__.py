"""The ``cuda`` back end on CPU tensors: the shipped Python, bindings, launch shapes and kernels.

Only ``csrc/cuda/api.cu`` is replaced. A label or index out of range aborts the process, much as a
device-side assertion would end its use of a GPU.
"""

import contextlib
import ctypes
import functools
import importlib.util
import sysconfig
import threading
from types import SimpleNamespace
from unittest import mock

from softtarget_ext._backends import cuda, native
from tests.backends.emulator.build import compile_object, compile_on_emulator, link
from tests.support.requirements import require

# Order in scheduler.h.
ORDERS = ("ascending", "descending", "shuffled")

_one_grid_at_a_time = threading.Lock()


def emulated_backend(order):
    """A back end that runs blocks and threads in one of ``ORDERS``. The first call builds it."""
    return _EmulatedBackend(ORDERS.index(order), _load_module())


def take_launches():
    """How many blocks each launch has had since the last call."""
    return list(iter(ctypes.CDLL(_load_module().__file__).take_launch, 0))


class _EmulatedBackend(cuda.CudaBackend):
    device_type = "cpu"

    def __init__(self, order, module):
        self._order = order
        self._native = SimpleNamespace(**{**vars(native), "module": module})

    def why_unavailable(self, device):
        return None

    def dense_pass(self, *operands):
        with self._emulating():
            super().dense_pass(*operands)

    def sampled_pass(self, *operands):
        with self._emulating():
            super().sampled_pass(*operands)

    def commit(self, *operands):
        with self._emulating():
            super().commit(*operands)

    def backward(self, *operands):
        with self._emulating():
            super().backward(*operands)

    def _stream(self, tensor):
        return self._order, 0

    @contextlib.contextmanager
    def _emulating(self):
        with _one_grid_at_a_time, mock.patch.object(cuda, "native", self._native):
            yield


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
