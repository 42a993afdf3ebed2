import subprocess

import pytest

from softtarget_ext._backends import native
from tests.backends.emulator import ORDERS
from tests.backends.emulator.build import compile_object, compile_on_emulator, link
from tests.support.tables import each_table

# Unoptimised, because that builds far sooner and keeps every access that the source makes.
FLAGS = (
    "-fsanitize=address,undefined,float-cast-overflow",
    "-fno-sanitize-recover=all",
    "-g1",
    "-D_GLIBCXX_ASSERTIONS",
    "-D_GLIBCXX_SANITIZE_VECTOR",
)
SWEEP = pytest.mark.sweep
# As in CMakeLists.txt.
AVX2 = ("-mavx2", "-mfma", "-mf16c")
X86_KERNELS = {
    "kAvx2": AVX2,
    "kAvx512": (*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"),
}


def cpu_program(instruction_set):
    is_x86 = instruction_set != "baseline"
    kernels = {"kBaseline": (), **(X86_KERNELS if is_x86 else {})}
    return build_program(
        "cpu",
        FLAGS,
        compile_object("csrc/cpu/driver.cpp", *FLAGS, *(["-DSOFTTARGET_X86"] if is_x86 else [])),
        *(
            compile_object("csrc/cpu/kernel.cpp", *FLAGS, f"-DSOFTTARGET_KERNEL={name}", *features)
            for name, features in kernels.items()
        ),
    )


# The sanitized kernels take a minute to build. The plain ones are those of the emulated back end,
# and still show the assertions and a miscounted visit.
@pytest.fixture(
    scope="module",
    params=[pytest.param(("-O2",), id="plain"), pytest.param(FLAGS, id="sanitized", marks=SWEEP)],
)
def cuda_program(request):
    kernels = compile_on_emulator("tests/backends/emulator/api.cpp", *request.param)
    return build_program("cuda", request.param, *kernels)


def build_program(name, flags, *objects):
    main = compile_object(f"tests/backends/sanitizers/{name}.cpp", *flags)
    # At a fixed address: older sanitizers crash under the wider randomisation of newer kernels.
    return link(name, [main, *objects], *flags, "-no-pie")


def run(program, *arguments):
    # The leak check needs ptrace, which containers often forbid. Fake stacks do not suit fibers.
    environment = {"ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0"}
    command = [program, *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    "instruction_set",
    [
        pytest.param(each, marks=[] if each == "baseline" else [SWEEP])
        for each in ([] if native.unavailable else native.module.instruction_sets())
    ],
)
def test_the_cpu_kernel_is_clean(instruction_set):
    result = run(cpu_program(instruction_set), instruction_set)
    assert result.returncode == 0, result.stderr


def test_the_cuda_kernels_are_clean(cuda_program):
    result = run(cuda_program, ORDERS.index("shuffled"))
    assert result.returncode == 0, result.stderr


def record(program, order, draws, *, label=0, sample=3, draw=0, visits=1, beta=0.5):
    """One row with these values: see cuda.cpp."""
    return run(program, ORDERS.index(order), draws or 0, label, sample, draw, visits, beta)


@each_table
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    ("culprit", "label", "sample"),
    [
        *(("index", 0, sample) for sample in (4, -1, 2**32, 2**63 - 1, -(2**63))),
        *(("target", label, 1) for label in (10, -1, 2**32, -(2**63))),
        ("target", 10, 0),  # in a sample's second row
    ],
)
def test_cuda_asserts_before_a_value_out_of_range_is_used(
    cuda_program, order, draws, culprit, label, sample
):
    result = record(cuda_program, order, draws, label=label, sample=sample)
    assert result.returncode != 0
    assert f"SoftTarget: {culprit} must be in" in result.stderr


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("draws", [1, 256])
@pytest.mark.parametrize(
    ("culprit", "damage"),
    [
        *(("draws", {"draw": draw}) for draw in (10, -1, 2**31 - 1, -(2**31))),
        *(("visits", {"visits": visits}) for visits in (-1, -(2**31))),
    ],
    ids=str,
)
def test_cuda_asserts_before_a_damaged_table_is_used(cuda_program, order, draws, culprit, damage):
    result = record(cuda_program, order, draws, **damage)
    assert result.returncode != 0
    assert f"SoftTarget: the table is damaged: {culprit} must" in result.stderr


@each_table
@pytest.mark.parametrize(
    "values",
    [
        {"label": 9, "draw": 9, "visits": 2**31 - 1},  # the last in range
        {"label": -100, "sample": 2**63 - 1},  # an ignored row's index is not read
        {"label": -100, "draw": 10, "visits": -1},  # nor is its sample
        {"draw": 2**31 - 1, "visits": 0},  # nor the draws of a sample with no average
        {"beta": -3},  # the functional form cannot check a rate that is a tensor
        {"beta": 3},
    ],
    ids=str,
)
def test_cuda_stays_in_bounds_where_it_does_not_assert(cuda_program, draws, values):
    result = record(cuda_program, "ascending", draws, **values)
    assert result.returncode == 0, result.stderr
