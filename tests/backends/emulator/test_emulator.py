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


@pytest.mark.parametrize("kernel", ["sound", "sound_copy"])
def test_a_sound_kernel_passes(verdict, kernel):
    assert verdict(kernel) == ""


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
        ("misaligned_copy", "misaligned asynchronous copy"),
        ("copy_without_commit", "wrong value"),
        ("copy_without_wait", "wrong value"),
    ],
)
def test_a_faulty_kernel_is_caught(verdict, kernel, fault):
    assert fault in verdict(kernel)
