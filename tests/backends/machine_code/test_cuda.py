"""The installed module's CUDA machine code, for each architecture that it was built for."""

import re

import pytest

from softtarget_ext._backends import native
from tests.backends.emulator.boundaries import constant
from tests.backends.machine_code.sass import cuobjdump, read_functions
from tests.support.requirements import require

KERNELS = (
    "prepare_spans",
    "join_spans",
    "dense_rows",
    "sampled_rows",
    "elect_rows",
    "write_updates",
    "commit_few_rows",
    "reduce_rows",
    "scale_rows",
)


@pytest.fixture(scope="module")
def cubins(tmp_path_factory):
    is_built = not native.unavailable and native.module.cuda_architectures
    require(is_built, "the native module was built without nvcc")
    folder = tmp_path_factory.mktemp("cubins")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        cuobjdump("--extract-elf", "all", native.module.__file__)
    return {path.suffixes[-2][1:]: path for path in folder.iterdir()}


@pytest.fixture(scope="module", params=["one", pytest.param("all", marks=pytest.mark.sweep)])
def architectures(request, cubins):
    """Those whose code is read, which is slow. The one is the H100's, where it was built."""
    if request.param == "all":
        return list(cubins)
    return ["sm_90" if "sm_90" in cubins else min(cubins)]


@pytest.fixture(scope="module")
def functions(cubins, architectures):
    """Each kernel, under its architecture and name."""
    return {
        f"{architecture} {function.name}": function
        for architecture in architectures
        for function in read_functions(cubins[architecture])
    }


def select(functions, pattern):
    chosen = {name: function for name, function in functions.items() if re.search(pattern, name)}
    assert chosen, f"no kernel's mangled name matches {pattern}"
    return chosen


def test_every_architecture_has_every_kernel(cubins, architectures, functions):
    listed = re.findall(r"(\d+\w*)(?:-real)?(?: |$)", native.module.cuda_architectures)
    assert cubins.keys() >= {f"sm_{number}" for number in listed}
    for architecture in architectures:
        for kernel in KERNELS:
            assert select(functions, f"^{architecture} .*{kernel}")


def test_no_kernel_spills(functions):
    assert {name: f.stack_bytes for name, f in functions.items() if f.stack_bytes} == {}


# In mangled names, `If` opens a float32 variant and `EEELi4E` ends a Tiling of wide packs.
@pytest.mark.parametrize(
    ("pattern", "bits"),
    [
        ("dense_rows.*EEELi4E", 128),
        ("scale_rowsIfLi4E", 128),
        ("scale_rowsI13__nv_bfloat16Li8E", 128),
        ("scale_rowsI6__halfLi4E", 64),  # from float32
    ],
)
@pytest.mark.parametrize("operation", ["LDG", "STG"])
def test_a_pack_of_classes_moves_in_one_access(functions, pattern, bits, operation):
    wide = select(functions, pattern)
    assert [name for name, f in wide.items() if max(f.access_bits(operation)) < bits] == []


def copies_16_bytes_to_shared_memory(name, function):
    # By an asynchronous copy, which sm_75 makes through registers.
    copy = ("LDG", "STS") if name.startswith("sm_75 ") else ("LDGSTS",)
    return all(128 in function.access_bits(operation) for operation in copy)


@pytest.mark.parametrize("mangled_type", ["13__nv_bfloat16", "6__half"])
def test_the_dense_pass_moves_16_bit_rows_16_bytes_at_a_time(functions, mangled_type):
    for name, function in select(functions, f"dense_rowsI{mangled_type}.*Staged").items():
        assert copies_16_bytes_to_shared_memory(name, function), name
        if "bfloat16" in mangled_type:  # a float32 gradient does not go through shared memory
            assert 128 in function.access_bits("LDS"), name


def test_24_warps_of_a_16_bit_dense_pass_fit_on_a_multiprocessor(functions):
    one_chunk = select(functions, r"dense_rows.*StagedINS0_10TileConfigI(Li\d+E)+Lb1E")
    assert {name: f.registers for name, f in one_chunk.items() if f.registers > 80} == {}


@pytest.mark.parametrize("mangled_type", ["f", "13__nv_bfloat16", "6__half"])
def test_the_sampled_pass_moves_16_bytes_in_one_access(functions, mangled_type):
    for name, function in select(functions, f"sampled_rowsI{mangled_type}").items():
        assert copies_16_bytes_to_shared_memory(name, function), name
        # Evict-first tells the gradient's stores from those that zero an ignored row.
        assert any(re.match(r"STG\.E\.EF\.128", opcode) for opcode in function.opcodes), name


def test_each_pass_keeps_to_its_allowance_of_static_shared_memory(functions):
    allowed = constant("kMaxStaticSharedBytes")
    used = {name: f.shared_bytes for name, f in select(functions, "Staged|sampled_rows").items()}
    assert {name: size for name, size in used.items() if not 0 < size <= allowed} == {}


def test_the_reduction_fences_the_sums_that_its_blocks_exchange(functions):
    # The emulator runs one block at a time, so it cannot miss a fence.
    for name, function in select(functions, "reduce_rows").items():
        assert any(re.match(r"MEMBAR\..*GPU", opcode) for opcode in function.opcodes), name


def test_every_fused_pass_can_raise_the_range_assertions(cubins, functions):
    # __assertfail is the only function outside the module, and so the only absolute call.
    for cubin in cubins.values():
        assert "__assertfail" in cuobjdump("--dump-elf-symbols", cubin)
    for name, function in select(functions, "dense_rows|sampled_rows").items():
        assert any(opcode.startswith("CALL.ABS") for opcode in function.opcodes), name


@pytest.mark.parametrize(
    "message",
    ["index must be in", "target must be in", "damaged: draws must be in", "damaged: visits must"],
)
def test_every_architecture_has_each_assertions_message(cubins, message):
    assert [
        name for name, path in cubins.items() if message.encode() not in path.read_bytes()
    ] == []
