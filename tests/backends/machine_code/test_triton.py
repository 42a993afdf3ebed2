"""The Triton kernels compile for real GPUs, and to good code."""

import dataclasses
import importlib.util
import itertools
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor

import pytest
from torch import bfloat16, float16, float32

from softtarget_ext._backends.triton.tiles import (
    MAX_ROWS_COMPARED,
    class_boundaries,
    dense_tile,
    sampled_tile,
)
from tests.backends.machine_code import triton_compiler
from tests.backends.machine_code.sass import read_functions
from tests.backends.machine_code.triton_compiler import Case
from tests.support.requirements import require

LONG = MAX_ROWS_COMPARED + 1  # such a batch is linked and committed by other kernels

# Every tile and every combination of types occurs once. Their full product would take hours, so
# the options that need most registers go with the tiles that have fewest to spare.
CASES = [
    Case(1, float32, "none", False, rows=LONG),
    Case(10, float32, "labels", True, rows=LONG),
    Case(16, float16, "labels", True),
    Case(17, bfloat16, "none", True),
    Case(30, bfloat16, "probabilities", False),
    Case(32, float16, "none", True),
    Case(33, float16, "none", False),
    Case(64, bfloat16, "probabilities", True),
    Case(100, float32, "none", True),
    Case(255, float16, "probabilities", False),
    Case(512, bfloat16, "none", False),
    Case(1000, float32, "labels", False),
    Case(2048, float32, "probabilities", False),
    Case(4094, float32, "probabilities", True),
    Case(4096, bfloat16, "labels", False),
    Case(8192, float16, "labels", False),
    Case(21841, float16, "probabilities", True),
    Case(250_000, bfloat16, "labels", True),
]

NVIDIA = {f"sm_{number}": ("cuda", number, 32) for number in (80, 90, 100)}
AMD = {"gfx942": ("hip", "gfx942", 64)}

# A sampled kernel takes several times as long to compile, so only one is built for every
# architecture. The others have the largest and smallest tiles, and the options that cost registers.
LANGUAGE_MODEL = Case(50_257, bfloat16, "labels", False, draws=16)
SAMPLED_BUILDS = [
    *((LANGUAGE_MODEL, architecture) for architecture in NVIDIA),
    (Case(1, float16, "none", False, draws=1, rows=LONG), "sm_90"),
    (Case(1000, float32, "labels", False, draws=16), "sm_80"),
    (Case(1001, bfloat16, "probabilities", False, draws=3), "sm_100"),
    (Case(4096, float32, "probabilities", True, draws=256), "sm_90"),
    (Case(8192, float32, "labels", False, draws=256), "sm_100"),
    (Case(21_841, float16, "labels", True, draws=16), "sm_100"),
    (Case(128_256, float32, "probabilities", True, draws=32), "sm_80"),
    (Case(262_144, bfloat16, "none", False, draws=256), "sm_90"),
]
METRICS_BUILDS = [
    (LANGUAGE_MODEL._replace(with_metrics=True), "sm_90"),
    (Case(10, float32, "labels", False, with_metrics=True), "sm_80"),
    (Case(4096, float32, "probabilities", True, draws=256, with_metrics=True), "sm_100"),
    (Case(21_841, float16, "probabilities", False, with_metrics=True), "sm_90"),
]
SAMPLED_CASES = list(dict.fromkeys(case for case, _ in SAMPLED_BUILDS))


def case_id(case):
    if not isinstance(case, Case):
        return None
    draws = f"-{case.draws}-draws" if case.draws else ""
    dtype = str(case.dtype).removeprefix("torch.")
    options = "-weight" * case.has_weight + "-metrics" * case.with_metrics
    return f"{case.classes}-{dtype}-{case.target}{options}{draws}"


def sweep_except(builds, kept):
    """Parameters for (case, architecture). Only the ``kept`` (classes, architecture) always run."""
    assert kept <= {(case.classes, architecture) for case, architecture in builds}
    return [
        pytest.param(case, each, marks=() if (case.classes, each) in kept else pytest.mark.sweep)
        for case, each in builds
    ]


@pytest.fixture(scope="module")
def compiler():
    """Calls a function of ``triton_compiler`` where the interpreter is off."""
    require(importlib.util.find_spec("triton") is not None, "Triton is not installed")
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, triton_compiler.leave_the_interpreter) as process:
        yield lambda function, *arguments: process.submit(function, *arguments).result()


def test_the_cases_cover_every_tile_and_every_combination_of_types():
    def tiles_of(class_counts):
        return {(tile.rows, tile.block, tile.warps) for tile in map(dense_tile, class_counts)}

    assert tiles_of(case.classes for case in CASES) == tiles_of(range(1, 40_000))
    assert len({(case.dtype, case.target, case.has_weight) for case in CASES}) == 3 * 3 * 2


def test_class_boundaries_are_where_the_code_path_changes():
    def path(classes):
        dense, sampled = (
            dense_tile(classes),
            sampled_tile(classes, classes, 16, 1, only_logits=True),
        )
        return dense.rows > 1, classes <= dense.block, classes <= sampled.block

    # The dense tile also depends on the class count modulo 4, so each step keeps that.
    changes = [classes for classes in range(1, 20_000) if path(classes) != path(classes + 4)]
    last_of_path = {path(classes): classes for classes in changes}
    assert set(last_of_path.values()) <= set(class_boundaries()) <= set(changes)


STEP = Case(10, float32, "labels", False)
LAUNCHES = {
    STEP: "link_rows dense_rows reduce_rows scale_rows",
    STEP._replace(reduction="none"): "link_rows dense_rows scale_rows",
    STEP._replace(rows=LONG): "link_runs join_runs dense_rows reduce_rows scale_rows",
    STEP._replace(with_metrics=True): "link_rows dense_rows finish_metrics reduce_rows scale_rows",
    STEP._replace(draws=4): "count_divisor sampled_rows reduce_rows commit_rows scale_rows",
    STEP._replace(draws=4, reduction="sum"): "sampled_rows reduce_rows commit_rows scale_rows",
    STEP._replace(draws=4, target="probabilities", rows=LONG): (
        "sampled_rows reduce_rows reserve_samples commit_reserved scale_rows"
    ),
}


@pytest.mark.parametrize("case", LAUNCHES, ids=LAUNCHES.values())
def test_the_launches_of_a_step(compiler, case):
    assert compiler(triton_compiler.launched_kernels, case) == LAUNCHES[case].split()


@pytest.mark.parametrize("current_device", [0, 1])
def test_kernels_are_built_once_and_run_on_their_tensors_device(compiler, current_device):
    launches, builds = compiler(triton_compiler.launches_as_on_a_gpu, STEP, current_device)
    assert (launches, builds) == ([(1, "stream of 1", True)] * 8, 4)


def test_no_sample_is_reserved_if_the_kernel_that_commits_it_does_not_load(compiler):
    case = STEP._replace(draws=4, rows=LONG)
    launched = compiler(triton_compiler.launches_if_loading_fails, case, "commit_reserved")
    assert launched == ["count_divisor", "sampled_rows", "reduce_rows"]


@pytest.mark.parametrize("case", [*CASES, *SAMPLED_CASES, *dict(METRICS_BUILDS)], ids=case_id)
@pytest.mark.parametrize("offset", [0, 1])
def test_arguments_are_what_their_kernels_were_built_for(compiler, case, offset):
    assert compiler(triton_compiler.argument_mismatches, case, offset) == []


@pytest.mark.parametrize("target", ["labels", "probabilities"])
@pytest.mark.parametrize("with_metrics", [False, True])
def test_mode_batch_size_and_alignment_do_not_change_the_code_that_sums_a_row(
    compiler, target, with_metrics
):
    case = Case(1000, bfloat16, target, True, with_metrics=with_metrics)
    assert compiler(triton_compiler.update_runs_the_code_of_loss, case)


@pytest.mark.parametrize("case", SAMPLED_CASES, ids=case_id)
def test_batch_size_and_alignment_change_only_the_width_of_sampled_accesses(compiler, case):
    whole = compiler(triton_compiler.sampled_tile_of, case, 0)
    shifted = compiler(triton_compiler.sampled_tile_of, case._replace(rows=5), 1)
    assert dataclasses.replace(shifted, vector=whole.vector) == whole
    if case.target != "none":  # the gradient is a whole tensor, so no shift aligns both
        assert shifted.vector == 1


def read_without_spills(builds, folder):
    functions = {}
    for name, build in builds.items():
        (folder / name).write_bytes(build.cubin)
        (functions[name],) = read_functions(folder / name)
        assert functions[name].stack_bytes == 0, f"{name} spills"
    return functions


@pytest.mark.parametrize(
    ("case", "architecture"),
    sweep_except(
        list(itertools.product(CASES, NVIDIA)),
        {(10, "sm_80"), (1000, "sm_90"), (4094, "sm_100"), (21_841, "sm_90"), (8192, "sm_80")},
    ),
    ids=case_id,
)
def test_nvidia_code(compiler, case, architecture, tmp_path):
    builds = compiler(triton_compiler.build, case, NVIDIA[architecture])
    functions = read_without_spills(builds, tmp_path)

    dense = builds["dense_rows"]
    assert dense.assembly.count("call.uni") >= 1 + (case.target == "labels")
    assert "__assertfail" in dense.assembly
    assert dense.shared_bytes <= 256, "a row passes through shared memory"
    if case.classes % 4 == 0:
        assert 128 in functions["dense_rows"].access_bits("LDG")
        assert 128 in functions["dense_rows"].access_bits("STG")
        check_every_tensor_is_loaded_four_classes_at_a_time(case, dense)
    if case.classes > dense.constants["TILE"].block:
        check_threads_sum_a_long_row_on_their_own(case, dense)
        if case.target == "labels" and not case.has_weight:
            assert functions["dense_rows"].registers <= 128, "four programs must fit at once"
    if case.target != "none" and case.classes > 16:  # shorter rows leave a thread fewer classes
        assert 128 in functions["scale_rows"].access_bits("LDG")
        # A float16 result is written from a float32 gradient, four classes at a time.
        assert (64 if case.dtype is float16 else 128) in functions["scale_rows"].access_bits("STG")


def check_threads_sum_a_long_row_on_their_own(case, dense):
    """The sweeps for the sums, for masked classes and for a probability target's label."""
    _, *blocks = re.split(r"^(\$L__BB\w+):", dense.assembly, flags=re.MULTILINE)
    loops = [
        code[: code.index(f"{label};")]
        for label, code in zip(blocks[::2], blocks[1::2], strict=True)
        if f"{label};" in code
    ]
    sweeps = [code for code in loops if "ld.global" in code and "st.global" not in code]
    assert len(sweeps) == 2 + (case.target == "probabilities")
    assert not any(re.search(r"shfl\.|redux\.|bar\.sync", code) for code in sweeps)


def check_every_tensor_is_loaded_four_classes_at_a_time(case, dense):
    tile = dense.constants["TILE"]
    classes, rows, block = tile.classes, tile.rows, tile.block
    tensors = 2 + (case.target == "probabilities") + case.has_weight
    loads_per_chunk = tensors * rows * block // (4 * 32 * dense.warps)
    sweeps = 1 if classes <= block else 3  # one of them only for a row with a masked class
    assert len(re.findall(r"ld\.global\.v[24]\.", dense.assembly)) == sweeps * loads_per_chunk


@pytest.mark.parametrize(
    ("case", "architecture"),
    sweep_except(
        SAMPLED_BUILDS, {(1, "sm_90"), (1000, "sm_80"), (50_257, "sm_90"), (128_256, "sm_80")}
    ),
    ids=case_id,
)
def test_sampled_nvidia_code(compiler, case, architecture, tmp_path):
    builds = compiler(triton_compiler.build, case, NVIDIA[architecture])
    code = read_without_spills(builds, tmp_path)["sampled_rows"]
    sampled = builds["sampled_rows"]
    tile = sampled.constants["TILE"]

    # The index, the visits, the draws and the label.
    assert sampled.assembly.count("call.uni") >= 3 + (case.target == "labels")
    assert "__assertfail" in sampled.assembly
    assert sampled.shared_bytes <= 4096, "a chunk passes through shared memory"
    if case.classes > tile.block or case.classes % 8 == 0:
        assert (64 if case.dtype is float16 else 128) in code.access_bits("LDG")
        assert case.target == "none" or 128 in code.access_bits("STG")
    if case == LANGUAGE_MODEL:
        check_both_sweeps_are_wide(sampled, code)


def check_both_sweeps_are_wide(sampled, code):
    assert code.registers * 32 * sampled.warps <= 65_536 // 2, "two programs must fit at once"
    # Each sweep loads its first window, and then one in its loop. The second has a copy that masks.
    accesses_per_window = sampled.constants["TILE"].block // (8 * 32 * sampled.warps)
    assert sampled.assembly.count("ld.global.v4.") == 3 * 2 * accesses_per_window
    assert sampled.assembly.count("st.global.cs.v4.") == 2 * accesses_per_window


@pytest.mark.parametrize(
    ("case", "architecture"), sweep_except(METRICS_BUILDS, {(10, "sm_80")}), ids=case_id
)
def test_metrics_take_no_more_registers_than_there_are(compiler, case, architecture, tmp_path):
    builds = compiler(triton_compiler.build, case, NVIDIA[architecture])
    code = read_without_spills(builds, tmp_path)
    assert ("finish_metrics" in code) == (case.draws is None)
    if case.classes == LANGUAGE_MODEL.classes:
        check_both_sweeps_are_wide(builds["sampled_rows"], code["sampled_rows"])


def test_padded_rows_of_an_odd_vocabulary_take_wide_accesses(compiler, tmp_path):
    builds = compiler(
        triton_compiler.build, LANGUAGE_MODEL._replace(stride=50_264), NVIDIA["sm_90"]
    )
    code = read_without_spills(builds, tmp_path)
    check_both_sweeps_are_wide(builds["sampled_rows"], code["sampled_rows"])
    assert 128 in code["scale_rows"].access_bits("LDG") & code["scale_rows"].access_bits("STG")


def test_misaligned_rows_take_no_wide_accesses(compiler, tmp_path):
    case = Case(1000, float32, "labels", False, draws=16)
    builds = compiler(triton_compiler.build, case, NVIDIA["sm_90"], 1)
    code = read_without_spills(builds, tmp_path)["sampled_rows"]
    assert 128 not in code.access_bits("LDG") | code.access_bits("STG")


def check_amd_does_not_spill(builds):
    for name, build in builds.items():
        assert re.search(r"\.private_segment_fixed_size: 0\b", build.assembly), f"{name} spills"


@pytest.mark.parametrize(
    "case",
    [
        LANGUAGE_MODEL,
        pytest.param(
            Case(4096, float32, "probabilities", True, draws=256, rows=LONG),
            marks=pytest.mark.sweep,
        ),
    ],
    ids=case_id,
)
def test_sampled_amd_code(compiler, case):
    builds = compiler(triton_compiler.build, case, AMD["gfx942"])
    check_amd_does_not_spill(builds)
    assembly = builds["sampled_rows"].assembly
    assert "s_trap" in assembly, "the range assertion is missing"
    assert "global_load_dwordx4" in assembly
    assert "global_store_dwordx4" in assembly


@pytest.mark.parametrize(
    ("case", "architecture"),
    sweep_except(list(itertools.product(CASES, AMD)), {(1000, "gfx942")}),
    ids=case_id,
)
def test_amd_code(compiler, case, architecture):
    builds = compiler(triton_compiler.build, case, AMD[architecture])
    check_amd_does_not_spill(builds)
    assert "s_trap" in builds["dense_rows"].assembly, "the range assertion is missing"
    if case.classes % 4 == 0 and case.classes > 128:  # shorter rows leave a lane fewer than four
        assert "global_load_dwordx4" in builds["dense_rows"].assembly
