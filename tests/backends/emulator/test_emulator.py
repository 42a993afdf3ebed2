"""The emulator's verdict on the real kernels counts only if it condemns faulty ones."""

import subprocess

import pytest

from tests.backends.emulator import ORDERS
from tests.backends.emulator.build import compile_on_emulator, link


@pytest.fixture(scope="module")
def program():
    return link("faulty_kernels", compile_on_emulator("tests/backends/emulator/faulty_kernels.cpp"))


@pytest.fixture(params=range(len(ORDERS)), ids=ORDERS)
def verdict(program, request):
    return lambda kernel: subprocess.check_output([program, kernel, str(request.param)], text=True)


def test_a_sound_kernel_passes(verdict):
    assert verdict("sound") == ""


@pytest.mark.parametrize(
    ("kernel", "fault"),
    [
        ("missing_barrier", "wrong value"),
        ("barrier_that_one_skips", "divergent barrier: not every thread reaches it"),
        ("barrier_in_each_branch", "divergent barrier: met"),
        ("mask_without_caller", "wrong mask: it leaves out the caller's lane"),
        ("mask_without_source", "wrong mask: it leaves out the lane that is read"),
        ("mask_with_absent_lane", "wrong mask: it names a lane that never arrives"),
        ("masks_that_differ", "wrong mask"),
    ],
)
def test_a_faulty_kernel_is_caught(verdict, kernel, fault):
    assert fault in verdict(kernel)
