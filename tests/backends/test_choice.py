"""Which back end runs, and what is said when the best one cannot."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from unittest import mock

import pytest
import torch

import softtarget_ext
from softtarget_ext import _backends, available_backends
from softtarget_ext._backends import BACKENDS, native
from softtarget_ext._backends.interface import Unavailable
from tests.support.backends import GPU
from tests.support.batches import random_rows
from tests.support.requirements import require
from tests.support.tables import filled_criterion, table_unchanged

pytestmark = [
    pytest.mark.filterwarnings("error::RuntimeWarning"),
    pytest.mark.usefixtures("fresh_choice"),
]
FAULT = Unavailable("a library is missing", is_broken=True)
ABSENT = Unavailable("it is not installed")


def obstruct(monkeypatch, **reasons):
    for name, unavailable in reasons.items():
        monkeypatch.setattr(BACKENDS[name], "why_unavailable", mock.Mock(return_value=unavailable))


def test_available_backends_lists_the_best_first(monkeypatch):
    require(not native.unavailable, "the native module is not built")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    assert available_backends("cpu") == available_backends(torch.device("cpu")) == ["cpu", "torch"]
    assert available_backends("meta") == ["torch"]


def test_a_build_made_with_nvcc_holds_the_cuda_kernels():
    require(shutil.which("nvcc"), "nvcc is not installed")
    require(not native.unavailable, "the native module is not built")
    require(native.module.cuda_architectures, "the native module was built without nvcc")
    assert callable(native.module.CudaKernels)


@pytest.mark.parametrize(("name", "expected"), [("auto", "cpu"), ("torch", "torch")])
def test_every_pass_runs_on_the_chosen_back_end(monkeypatch, name, expected):
    require(not native.unavailable, "the native module is not built")
    backend = BACKENDS[expected]
    spy = mock.Mock(wraps=backend, device_type=backend.device_type, self_check_sizes=None)
    if backend.visit is None:
        spy.visit = None
    monkeypatch.setitem(BACKENDS, expected, spy)
    criterion = filled_criterion(backend=name)
    logits, target, index = random_rows([4])
    criterion(logits.requires_grad_(), target, index).backward()
    criterion.observe(logits, index)
    passes = spy.dense_pass if backend.visit is None else spy.visit
    assert (passes.call_count, spy.backward.call_count) == (2, 1)


def test_a_named_back_end_that_cannot_run_gives_the_cause():
    criterion = filled_criterion(backend="cuda")
    message = "backend='cuda' cannot run on cpu: .*NVIDIA GPU"
    with table_unchanged(criterion), pytest.raises(RuntimeError, match=message):
        criterion(*random_rows([4]))


def test_auto_warns_once_with_the_cause_and_carries_on(monkeypatch):
    obstruct(monkeypatch, cpu=FAULT)
    criterion = filled_criterion()
    with pytest.warns(RuntimeWarning, match="'torch' .*'cpu' .*a library is missing") as warnings:
        criterion(*random_rows([0]))
    assert len(warnings) == 1
    criterion(*random_rows([0]))
    filled_criterion()(*random_rows([0]))
    assert criterion.visits[0] == 2


@pytest.mark.parametrize(
    ("cuda", "triton", "expected"), [(None, FAULT, "cuda"), (ABSENT, None, "triton")]
)
def test_on_a_gpu_auto_is_quiet_when_nothing_is_amiss(monkeypatch, cuda, triton, expected):
    obstruct(monkeypatch, cuda=cuda, triton=triton)
    assert _backends.resolve_on_device("auto", GPU) == expected


@pytest.mark.parametrize(
    ("cuda", "triton", "expected"), [(FAULT, None, "triton"), (ABSENT, ABSENT, "torch")]
)
def test_on_a_gpu_auto_warns_of_a_fault_or_of_no_fused_kernel(monkeypatch, cuda, triton, expected):
    obstruct(monkeypatch, cuda=cuda, triton=triton)
    with pytest.warns(RuntimeWarning, match=f"'cuda' cannot run: {cuda.reason}"):
        assert _backends.resolve_on_device("auto", GPU) == expected


TRAIN_THEN_INSIST = """
import sys, torch
# An editable install would find the real native module for this copy of the package.
sys.meta_path[:] = [f for f in sys.meta_path if "editable" not in repr(f).lower()]
from softtarget_ext import SoftTargetLoss
rows = torch.zeros(1, 2), torch.tensor([0]), [0]
print(f"{SoftTargetLoss(1, 2)(*rows):.4f}")
SoftTargetLoss(1, 2, backend="cpu")(*rows)
"""


@pytest.mark.parametrize(
    ("is_present", "cause"),
    [(True, "the native module failed to load: .*_native"), (False, "was not built; reinstall")],
    ids=["damaged", "missing"],
)
def test_the_package_works_without_its_native_module(tmp_path, is_present, cause):
    package = tmp_path / "softtarget_ext"
    source = Path(softtarget_ext.__file__).parent
    shutil.copytree(source, package, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    if is_present:
        (package / f"_native{sysconfig.get_config_var('EXT_SUFFIX')}").write_text("not a library")
    command = [sys.executable, "-c", TRAIN_THEN_INSIST]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout == "0.6931\n", result.stderr
    pytest.LineMatcher(result.stderr.splitlines()).re_match_lines(
        [f".*RuntimeWarning: .*{cause}", f"RuntimeError: backend='cpu' cannot run .*{cause}"]
    )
