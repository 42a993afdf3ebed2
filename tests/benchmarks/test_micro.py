"""The microbenchmarks: one turn of a few of them, their check of each answer, and the report."""

import itertools
import json
import math
import os
import subprocess
import sys

import pytest
import torch

from benchmarks.micro.conftest import add_result, start_results
from benchmarks.micro.contenders import Step, check_head, check_step, check_student, head_operands
from benchmarks.micro.measure import IS_GLIBC
from benchmarks.micro.report import Results, write_report
from benchmarks.micro.workload import GAMMA, trained_criterion, workload
from softtarget_ext import DistillationLoss
from tests.support.docs import ROOT

SAVED = ROOT / "benchmarks/micro/results"
SMALL = (
    "(eager and cpu-8x10 and not compiled) or perceptron or (dear and 128x10)"
    " or (allocator and 512x8192) or (linear and 512x256 and not head)"
    " or (distillation and 128x8192) or (totals and 512x256)"
)


@pytest.fixture(scope="module")
def short_run(tmp_path_factory):
    """In a process of its own, because it changes malloc's settings."""
    folder = tmp_path_factory.mktemp("micro")
    command = [sys.executable, "-m", "benchmarks.micro", str(folder), "--device=cpu", "--turns=1"]
    command += ["-k", SMALL, "-p", "no:cacheprovider"]
    # pytest-benchmark times nothing in what it takes for a worker of pytest-xdist.
    env = {name: value for name, value in os.environ.items() if "XDIST" not in name}
    run = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout + run.stderr
    return folder, Results(json.loads((folder / "cpu.json").read_text())["results"])


def test_a_short_run_reports_what_it_timed_and_counts_faults_in_both_allocator_states(short_run):
    folder, results = short_run
    report = (folder / "cpu.md").read_text(encoding="utf-8")
    eager = results.where(benchmark="eager", dtype="bfloat16")
    assert f"| {eager.share('cpu'):.2f} | {eager.share('by-hand'):.2f} |" in report
    for text in ("Share of float32", "With `track`", "Class weights", "`GradScaler`"):
        assert text in report
    head = results.where(benchmark="linear")
    assert f"| {head.share('cpu', of='products'):.2f} |" in report.partition("bare products")[2]
    student = results.where(benchmark="distillation", dtype="float32")
    assert f"| {student.share('cpu'):.2f} | {student.share('cpu', of='kl-div'):.2f} |" in report
    assert f"| {results.where(benchmark='totals').share('totals', of='auto'):.3f} |" in report
    assert (folder / "cpu.png").stat().st_size > 0
    training = results.where(benchmark="training_step")
    assert len(training.having("loss_seconds").rows) == 3

    if IS_GLIBC:
        huge_pages = 512 * 8192 * 4 // 2**21  # the fewest faults that can map one gradient
        for name in ("cpu", "plain"):
            warm, cold = (results.where(contender=name, state=state) for state in ("warm", "cold"))
            assert warm.median("page_faults") < huge_pages <= cold.median("page_faults")


def check(work, make_loss):
    criterion = work.criterion()
    with work.autocast():
        check_step(Step(make_loss(criterion), work.logits, work.batches), work, criterion, GAMMA)


def small_workload(shape="32x5", table="dense", case=None):
    return workload.__wrapped__("cpu", shape, "float32", table, case, 96)


@pytest.mark.parametrize("case", [None, "ignored", "weighted"])
@pytest.mark.parametrize("table", ["dense", "sampled"])
@pytest.mark.parametrize("shape", ["32x5", "2x3x4x4"])
def test_the_check_accepts_the_loss(shape, table, case):
    check(small_workload(shape, table, case), lambda criterion: criterion)


def with_another_value(criterion):
    return lambda *batch: criterion(*batch) + 0.01


def with_another_gradient(criterion):
    return lambda z, *rest: criterion(z + 0.01 * (z - z.detach()), *rest)


def with_another_table(criterion):
    def loss(logits, labels, index):
        value = criterion(logits, labels, index)
        criterion.ema[index[0]] = 0.2
        return value

    return loss


@pytest.mark.parametrize(
    ("make_loss", "message"),
    [
        (with_another_value, "wrong loss"),
        (with_another_gradient, "wrong gradient"),
        (with_another_table, "wrong averages"),
    ],
)
def test_the_check_refuses_a_wrong_answer(make_loss, message):
    with pytest.raises(AssertionError, match=message):
        check(small_workload(), make_loss)


def test_no_sample_returns_until_all_have_had_a_turn():
    batches = small_workload("2x3x4x4").batches
    seen = torch.cat([next(batches)[1].flatten() for _ in range(3)])
    assert sorted(seen.tolist()) == list(range(96))


@pytest.mark.parametrize("source", ["memory", "loader"])
def test_a_sample_keeps_its_label(source):
    work = small_workload()
    batches = work.batches if source == "memory" else work.loaded_batches()
    for labels, index in itertools.islice(batches, 7):  # into the third epoch
        assert torch.equal(labels, work.labels[index])


def test_the_heads_check_tells_softtarget_from_cross_entropy():
    input, weight = head_operands.__wrapped__("8x4x11", "cpu")
    criterion, index = trained_criterion("sampled", 8, 11, "cpu"), torch.arange(8)
    operands = criterion.linear, weight, input, index, index, criterion
    check_head(*operands, GAMMA)
    with pytest.raises(AssertionError, match="wrong loss"):
        check_head(*operands, 0)


def test_the_students_check_tells_one_temperature_from_another():
    operands = (
        torch.randn(8, 11, requires_grad=True),
        torch.arange(8),
        None,
        torch.randint(11, (8, 4)),
    )

    def loss(logits, labels, _, drawn):
        return DistillationLoss(gamma=GAMMA)(logits, labels, drawn)

    check_student("cpu", loss, *operands)
    with pytest.raises(AssertionError, match="wrong loss"):
        check_student("tempered", loss, *operands)


def test_each_gpu_target_has_a_line_and_a_missing_contender_has_its_reason(tmp_path):
    sampled = {"benchmark": "sampled", "shape": "8192x50257", "dtype": "bfloat16"}
    head = {"benchmark": "linear", "shape": "8192x768x50257"}
    rows = [
        {"benchmark": "copy", "seconds": 1, "bytes": 4 * 8192 * 50257},
        {**sampled, "contender": "cuda", "seconds": 3, "pass_seconds": 1.1},
        {**sampled, "contender": "triton", "seconds": 5, "pass_seconds": 2},
        {**sampled, "contender": "plain-liger", "seconds": 4},
        {**sampled, "contender": "plain-quack", "not_timed": "No module named 'quack'"},
        {**head, "contender": "cuda", "seconds": 6},
        {**head, "contender": "products", "seconds": 5},
    ]
    path = tmp_path / "cuda.json"
    rows = [{"device": "cuda", "turn": 0, **row} for row in rows]
    path.write_text(json.dumps({"setup": {}, "results": rows}))
    report = write_report(path, tmp_path)
    assert "50257, of copy bandwidth | at least 0.80 | 0.91, met | 0.50, MISSED |" in report
    assert "50257, share of Liger's | at most 1.00 | 0.75, met | 1.25, MISSED |" in report
    assert "50257, share of its products | at most 1.10 | 1.20, MISSED | not measured |" in report
    assert report.count("| not measured | not measured |") == 6
    assert "| `plain-quack` | sampled | No module named 'quack' |" in report


def timings(contender, seconds):
    return [{"contender": contender, "turn": turn, "seconds": s} for turn, s in enumerate(seconds)]


def test_a_share_is_the_median_over_the_turns_that_both_took():
    results = Results(timings("cpu", [1, 30, 8, 99]) + timings("plain", [2, 10, 32]))
    assert results.share("cpu") == 0.5
    assert math.isnan(results.share("by-hand"))


def test_the_results_file_is_whole_after_each_timing(tmp_path):
    path, rows = tmp_path / "cpu.json", timings("cpu", [1, 2, 3])
    start_results(path, {"device": "CPU"})
    for count, row in enumerate(rows):
        assert json.loads(path.read_text()) == {"setup": {"device": "CPU"}, "results": rows[:count]}
        add_result(path, row)


@pytest.mark.parametrize("path", sorted(SAVED.glob("*.json")), ids=lambda path: path.name)
def test_the_published_results_are_reported(path, tmp_path):
    report = write_report(path, tmp_path)
    is_distillation = path.stem.endswith("distillation")
    assert ("share of `F.kl_div`" if is_distillation else "share of cross-entropy's time") in report
    assert "nan" not in report


@pytest.mark.parametrize("count", [0, 2])
def test_a_run_cut_short_is_reported(count, tmp_path):
    saved = json.loads((SAVED / "cpu.json").read_text())
    eager = Results(saved["results"]).where(benchmark="eager", shape="128x10", dtype="float32")
    rows = [saved["results"][0], *eager.rows]  # the copy comes first
    path = tmp_path / "cpu.json"
    path.write_text(json.dumps(saved | {"results": rows[:count]}))
    report = write_report(path, tmp_path)
    assert ("128x10 float32" in report) == bool(count)
    assert "nan" not in report


def test_a_replay_is_reported_for_one_step(tmp_path):
    replay = {"benchmark": "replay", "device": "cuda", "shape": "128x10", "dtype": "float32"}
    rows = [
        {**replay, "contender": name, "steps": 10, "seconds": seconds}
        for name, seconds in [("plain", 4e-3), ("cuda", 2e-3), ("triton", 3e-3)]
    ]
    path = tmp_path / "cuda.json"
    path.write_text(json.dumps({"setup": {}, "results": rows}))
    report = write_report(path, tmp_path)
    assert "| 128x10 float32 | 400 | 200 | 300 | 0.50 | 0.75 | 1.50 |" in report
