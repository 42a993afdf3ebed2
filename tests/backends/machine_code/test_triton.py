"""The Triton kernels compile for real GPUs, and to good code."""

import importlib.util
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from torch import bfloat16, float16, float32

from tests.backends.machine_code import triton_compiler
from tests.backends.machine_code.sass import read_functions
from tests.backends.machine_code.triton_compiler import Call
from tests.support.requirements import require

# Every tile and every combination of types occurs once. Their full product would take hours, so
# the options that need most registers go with the tiles that have fewest to spare.
CALLS = [
    Call(1, float32, "none", False),
    Call(10, float32, "labels", True),
    Call(16, float16, "labels", True),
    Call(17, bfloat16, "none", True),
    Call(30, bfloat16, "probabilities", False),
    Call(32, float16, "none", True),
    Call(33, float16, "none", False),
    Call(64, bfloat16, "probabilities", True),
    Call(100, float32, "none", True),
    Call(255, float16, "probabilities", False),
    Call(512, bfloat16, "none", False),
    Call(1000, float32, "labels", False),
    Call(2048, float32, "probabilities", False),
    Call(4094, float32, "probabilities", True),
    Call(4096, bfloat16, "labels", False),
    Call(8192, float16, "labels", False),
    Call(21841, float16, "probabilities", True),
    Call(250_000, bfloat16, "labels", True),
]


def call_id(call):
    dtype = str(call.dtype).removeprefix("torch.")
    return f"{call.classes}-{dtype}-{call.target}{'-weight' * call.has_weight}"


every_call = pytest.mark.parametrize("call", CALLS, ids=call_id)


@pytest.fixture(scope="module")
def compiler():
    """Calls a function of ``triton_compiler`` where the interpreter is off."""
    require(importlib.util.find_spec("triton") is not None, "Triton is not installed")
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, triton_compiler.leave_the_interpreter) as process:
        yield lambda function, *arguments: process.submit(function, *arguments).result()


def test_the_calls_cover_every_tile_and_every_combination_of_types(compiler):
    covered = compiler(triton_compiler.tiles_of, [call.classes for call in CALLS])
    assert covered == compiler(triton_compiler.tiles_of, range(1, 40_000))
    assert len({call[1:] for call in CALLS}) == 3 * 3 * 2


def test_a_step_takes_four_launches(compiler):
    kernels = compiler(triton_compiler.launched_kernels, Call(1000, float32, "labels", False))
    assert kernels == ["link_rows", "dense_rows", "reduce_rows", "scale_rows"]


@every_call
@pytest.mark.parametrize("offset", [0, 1])
def test_arguments_are_what_their_kernels_were_built_for(compiler, call, offset):
    assert compiler(triton_compiler.argument_mismatches, call, offset) == []


@pytest.mark.parametrize("target", ["labels", "probabilities"])
def test_mode_batch_size_and_alignment_do_not_change_the_code_that_sums_a_row(compiler, target):
    call = Call(1000, bfloat16, target, True)
    assert compiler(triton_compiler.update_runs_the_code_of_loss, call)


@every_call
@pytest.mark.parametrize("architecture", [80, 90, 100], ids="sm_{}".format)
def test_nvidia_code(compiler, call, architecture, tmp_path):
    builds = compiler(triton_compiler.build, call, ("cuda", architecture, 32))
    functions = {}
    for name, build in builds.items():
        (tmp_path / name).write_bytes(build.cubin)
        (functions[name],) = read_functions(tmp_path / name)
        assert functions[name].stack_bytes == 0, f"{name} spills"

    visit = builds["dense_rows"]
    assert visit.assembly.count("call.uni") >= 1 + (call.target == "labels")
    assert "__assertfail" in visit.assembly
    assert visit.shared_bytes <= 256, "a row passes through shared memory"
    if call.classes % 4 == 0:
        assert 128 in functions["dense_rows"].access_bits("LDG")
        assert 128 in functions["dense_rows"].access_bits("STG")
        check_every_tensor_is_loaded_four_classes_at_a_time(call, visit)
    if call.classes % 4 == 0 and call.target != "none":
        assert 4 * torch.finfo(call.dtype).bits in functions["scale_rows"].access_bits("STG")


def check_every_tensor_is_loaded_four_classes_at_a_time(call, visit):
    tile = visit.constants["TILE"]
    classes, rows, block = tile.classes, tile.rows, tile.block
    tensors = 2 + (call.target == "probabilities") + call.has_weight
    loads_per_chunk = tensors * rows * block // (4 * 32 * visit.warps)
    sweeps = 1 if classes <= block else 2
    assert len(re.findall(r"ld\.global\.v[24]\.", visit.assembly)) == sweeps * loads_per_chunk


@every_call
def test_amd_code(compiler, call):
    builds = compiler(triton_compiler.build, call, ("hip", "gfx942", 64))
    for name, build in builds.items():
        assert re.search(r"\.private_segment_fixed_size: 0\b", build.assembly), f"{name} spills"
    assert "s_trap" in builds["dense_rows"].assembly, "the range assertion is missing"
    if call.classes % 4 == 0 and call.classes > 128:  # shorter rows leave a lane fewer than four
        assert "global_load_dwordx4" in builds["dense_rows"].assembly
