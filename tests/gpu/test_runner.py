"""scripts/gpu_check.py, on tests with planted faults. This file needs no GPU."""

import itertools
import os
import subprocess
import sys
import threading
import time

import pytest

from scripts.gpu_check import ROOT, Check, Lane, importance, kernels_of

PLANTED = """
import os, sys, time, types
from pathlib import Path
import pytest

def test_passes(): pass
def test_fails(): assert 1 + 1 == 3
def test_passes_after_a_failure(): pass
def test_crashes(): os.abort()
def test_exits(): os._exit(0)
def test_skips(): pytest.skip("no quack")

def test_hangs():
    Path("hanging").touch()
    time.sleep(600)

def test_spoils_the_device():
    def synchronize(): raise RuntimeError("an illegal memory access")
    cuda = types.SimpleNamespace(is_initialized=lambda: True, synchronize=synchronize)
    sys.modules["torch"] = types.SimpleNamespace(cuda=cuda)

def test_needs_the_device(): assert "torch" not in sys.modules

@pytest.mark.parametrize("backend", ["triton0", "triton1", "triton2", "cuda"])
def test_kernels(backend): assert backend == "cuda" or os.abort()
"""


@pytest.fixture
def new_check(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")  # so that each process starts quickly
    monkeypatch.delenv("PYTEST_ADDOPTS", raising=False)
    (tmp_path / "test_planted.py").write_text(PLANTED)
    return lambda test_seconds=60: Check(tmp_path / "log", 600, test_seconds, tmp_path)


def planted(*names):
    return [f"test_planted.py::test_{name}" for name in names]


def outcomes(check):
    return [(result.name.split("::test_")[-1], result.outcome) for result in check.results]


def test_a_fault_costs_only_its_own_test(new_check):
    expected = {
        "fails": "failed",
        "passes_after_a_failure": "passed",
        "crashes": "crashed",
        "exits": "crashed",
        "spoils_the_device": "crashed",
        "needs_the_device": "passed",
        "skips": "skipped",
    }
    check = new_check()
    check.run([Lane(planted(*expected))])
    assert outcomes(check) == list(expected.items())
    assert not check.has_passed
    for cause in ("assert (1 + 1) == 3", "Aborted", "an illegal memory access"):
        assert cause in check.report()
    assert "1 skipped: no quack" in check.summary()


def test_a_hang_has_a_limit_of_its_own(new_check):
    check = new_check(test_seconds=8)
    check.run([Lane(planted("hangs", "passes"))])
    assert outcomes(check) == [("hangs", "crashed"), ("passes", "passed")]
    assert "in test_hangs" in check.report()
    assert "No progress for 8 s" in check.report()


def test_a_cut_off_keeps_the_results_and_names_the_rest(new_check, tmp_path):
    check = new_check()
    lanes = [Lane(planted("passes", "hangs", "fails"))]
    running = threading.Thread(target=check.run, args=(lanes,))
    running.start()
    while running.is_alive() and not (tmp_path / "hanging").exists():
        time.sleep(0.05)
    check.deadline = 0
    running.join()
    assert outcomes(check) == [("passes", "passed"), ("hangs", "not run"), ("fails", "not run")]
    assert not check.has_passed


def test_kernels_that_keep_crashing_go_last(new_check):
    check = new_check()
    check.run([Lane([test for test in check.collect([]) if kernels_of(test)])])
    order = [name.removeprefix("kernels") for name, _ in outcomes(check)]
    assert order == ["[triton0]", "[triton1]", "[cuda]", "[triton2]"]


@pytest.mark.parametrize(
    ("prefix", "expected"),
    [
        ([], {"passes": "passed"}),
        (["sh", "-c", '"$@"; exit 1', "-"], {"passes": "passed", "the process": "crashed"}),
        (["no-such-sanitizer"], {"passes": "not run", "the process": "crashed"}),
    ],
    ids=["clean", "finding", "missing"],
)
def test_a_sanitizers_status_counts(new_check, prefix, expected):
    check = new_check()
    check.run([Lane(planted("passes"), prefix)])
    assert dict(outcomes(check)) == expected
    assert check.has_passed == (not prefix)


def test_a_file_that_does_not_import_fails_and_spares_the_others(new_check, tmp_path):
    (tmp_path / "test_broken.py").write_text("import no_such_module")
    check = new_check()
    assert planted("passes")[0] in check.collect([])
    assert outcomes(check) == [("test_broken.py", "failed")]


def test_the_fused_head_and_the_sampled_table_come_first():
    tests = [
        "tests/gpu/test_linear.py::test_a[cuda]",
        "tests/gpu/test_graphs.py::test_a[cuda-sampled]",
        "tests/backends/contract/test_sizes.py::test_a[sampled-gpu-triton]",
        "tests/gpu/test_graphs.py::test_a[cuda-dense]",
        "tests/backends/contract/test_sizes.py::test_a[sampled-gpu-torch]",
    ]
    assert all(importance(a) < importance(b) for a, b in itertools.pairwise(tests))


def test_without_a_gpu_the_command_fails(tmp_path):
    command = [sys.executable, ROOT / "scripts/gpu_check.py", tmp_path]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 1
    assert "failed: finding a GPU" in run.stdout
