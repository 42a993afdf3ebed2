"""Run the checks that need an NVIDIA GPU, offline. Each of the three ends within nine minutes.

It first builds the native module in place, for the GPU present only. A test that crashes, hangs or
leaves the GPU unusable costs only its own result: a new process takes the tests after it. Each
check writes CHECK.txt, with every failure and every test that did not run, and CHECK.log.
To narrow the tests, set PYTEST_ADDOPTS, for example to "-k graph".
"""

import argparse
import contextlib
import itertools
import json
import os
import re
import resource
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
PYTHON = sys.executable

CHECK_SECONDS = 510  # for the build and one check
TEST_SECONDS = 120  # for one test, or for pytest to start or end, before it is taken to hang
WARM_UP_SECONDS, REPORT_SECONDS = 120, 20  # the benchmarks' first and last steps
MOST_WORKERS = 14

SANITIZERS = ("memcheck", "racecheck", "synccheck", "initcheck")
# In the names of torch's and cuBLAS's kernels, which need no checking.
LIBRARY_KERNELS = ("2at6native", "at_cuda_detail", "cublas", "cutlass", "gemm", "gemv", "nvjet")
# The words in a test's name that say whose kernels it runs.
KERNELS = {"cuda", "triton", "dense", "sampled", "linear", "liger", "quack"}
SANITIZER_FINDING = re.compile(r"(?<!=)={9} (Invalid|Uninitialized|Error|Warning|Barrier)")
OUT_OF_TIME = "Out of time"
PROFILED = r"bench_(sampled|replay)\["
PROBLEMS = ("crashed", "failed", "not run")
SHOWN_CHARACTERS = 5000

# Each of many workers would otherwise start a thread and a compiler for every core.
ONE_THREAD = ("env", "OMP_NUM_THREADS=1", "TORCHINDUCTOR_COMPILE_THREADS=1")


class Result(NamedTuple):
    name: str
    outcome: str  # passed, skipped, or one of PROBLEMS
    text: str = ""


class Lane(NamedTuple):
    """Tests that run one after another."""

    tests: list[str]
    prefix: Sequence[str] = ()  # of pytest's command
    label: str = ""  # goes before the names of its results


class Check:
    """Runs commands and tests until a deadline, and gathers their results."""

    def __init__(
        self, log: Path, seconds: float, test_seconds: float = TEST_SECONDS, root: Path = ROOT
    ) -> None:
        self.results: list[Result] = []
        self.deadline = time.monotonic() + seconds
        self.log, self._test_seconds, self._root = log, test_seconds, root
        self._lock = threading.Lock()

    @property
    def has_passed(self) -> bool:
        outcomes = {result.outcome for result in self.results}
        return "passed" in outcomes and outcomes.isdisjoint(PROBLEMS)

    def command(self, name: str, command: Sequence[str]) -> bool:
        """Run a command that is not pytest. Returns whether it passed."""
        failure, output = self._execute(command)
        text = f"{output}\n{failure}" if failure else ""
        self.results.append(Result(name, "failed" if failure else "passed", text))
        return not failure

    def collect(self, arguments: Sequence[str]) -> list[str]:
        options = ["--collect-only", "-qq", "--continue-on-collection-errors"]
        events, failure, output = self._pytest((), [*arguments, *options])
        self.results += [event for event in events if event.outcome != "collected"]
        if failure:
            self.results.append(Result("collection", "failed", f"{output}\n{failure}"))
        return [event.name for event in events if event.outcome == "collected"]

    def run(self, lanes: Sequence[Lane], options: Sequence[str] = (), workers: int = 0) -> None:
        """Run the lanes side by side, or only ``workers`` of them at a time."""
        crashes: Counter[frozenset[str]] = Counter()
        with ThreadPoolExecutor(workers or len(lanes)) as pool:
            try:
                list(pool.map(lambda lane: self._run_lane(lane, options, crashes), lanes))
            except KeyboardInterrupt:
                self.deadline = 0  # so that every lane stops, and lists what did not run
                raise

    def _run_lane(self, lane: Lane, options: Sequence[str], crashes: Counter) -> None:
        left = list(lane.tests)
        while left and time.monotonic() < self.deadline:
            # A new process takes seconds, so kernels that crash again and again wait for the rest.
            left.sort(key=lambda test: crashes[kernels_of(test)] > 1)
            files = dict.fromkeys(test.partition("::")[0] for test in left)
            events, failure, output = self._pytest(lane.prefix, [*files, *options], left)
            results = {event.name: event for event in events}  # each test's last event
            ended = {name: r for name, r in results.items() if r.outcome != "started"}
            running = results.keys() - ended.keys()
            if failure == OUT_OF_TIME:
                # A sanitizer gives its verdict as it ends, so look for what it has printed.
                failure, running = SANITIZER_FINDING.search(output) and failure, set()
            if failure or running:
                name = running.pop() if running else "the process"
                text = f"{output}\n{failure or 'Ended before its test'}"
                ended[name] = Result(name, "crashed", text)
            self.results += [r._replace(name=lane.label + r.name) for r in ended.values()]
            crashes.update(kernels_of(r.name) for r in ended.values() if r.outcome == "crashed")
            if ended.keys().isdisjoint(left):
                break  # another process would get no further
            left = [test for test in left if test not in ended]
        self.results += [Result(lane.label + test, "not run") for test in left]

    def _pytest(
        self, prefix: Sequence[str], arguments: Sequence[str], plan: list[str] | None = None
    ) -> tuple[list[Result], str | None, str]:
        """The journal's events, and what :meth:`_execute` returns."""
        with tempfile.TemporaryDirectory() as folder:
            journal, plan_file = Path(folder, "journal"), Path(folder, "plan")
            journal.touch()
            command = [*prefix, PYTHON, "-m", "pytest", *arguments, "-q", "--tb=short"]
            command += ["-p", "gpu_check_plugin", f"--journal={journal}", "-p", "no:cacheprovider"]
            if plan is not None:
                plan_file.write_text(json.dumps(plan))
                command.append(f"--plan={plan_file}")
            failure, output = self._execute(command, journal)
            *lines, _ = journal.read_text().split("\n")  # a kill may cut the last line short
        return [Result(*json.loads(line)) for line in lines], failure, output

    def _execute(
        self, command: Sequence[str], journal: Path | None = None
    ) -> tuple[str | None, str]:
        """Why the command failed, if it did, and its output."""
        paths = filter(None, [str(ROOT / "scripts"), os.environ.get("PYTHONPATH")])
        environment = os.environ | {"PYTHONUNBUFFERED": "1", "PYTHONPATH": os.pathsep.join(paths)}
        with tempfile.TemporaryFile("w+", errors="replace") as file:
            # Through env, so that a missing program is a failure like any other.
            process = subprocess.Popen(
                ["env", *command],
                cwd=self._root,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
            try:
                failure = self._wait(process, journal)
            finally:
                _signal_group(process, signal.SIGKILL)  # a test's children may outlive it
                with contextlib.suppress(subprocess.TimeoutExpired):  # stuck in the driver
                    process.wait(5)
            file.seek(0)
            output = file.read()
        with self._lock, self.log.open("a") as log:
            print(f"$ {shlex.join(command)}\n{output}{failure or ''}\n", file=log)
        return failure, output

    def _wait(self, process: subprocess.Popen, journal: Path | None) -> str | None:
        while (status := process.poll()) is None:
            if time.monotonic() >= self.deadline:
                return OUT_OF_TIME
            if journal and time.time() - journal.stat().st_mtime > self._test_seconds:
                _signal_group(process, signal.SIGABRT)  # on which pytest prints where it is
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(2)
                return f"No progress for {self._test_seconds} s"
            time.sleep(0.1)
        return f"Ended with status {status}" if status else None

    def report(self) -> str:
        """Every problem, with what it printed."""
        problems = [r for outcome in PROBLEMS for r in self.results if r.outcome == outcome]
        return "\n".join(f"==== {r.outcome}: {r.name}\n{r.text}".rstrip() for r in problems)

    def summary(self) -> str:
        """A line for each test function with a problem, and for each reason to skip."""
        groups = Counter(
            f"{r.outcome}: {r.text if r.outcome == 'skipped' else r.name.partition('[')[0]}"
            for r in self.results
            if r.outcome != "passed"
        )
        totals = Counter(result.outcome for result in self.results)
        lines = [f"{count:5} {group}" for group, count in sorted(groups.items())]
        return "\n".join([*lines, ", ".join(f"{n} {outcome}" for outcome, n in totals.items())])


def _signal_group(process: subprocess.Popen, number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, number)


def kernels_of(test: str) -> frozenset[str]:
    return frozenset(KERNELS.intersection(re.findall("[a-z]+", test)))


def importance(test: str) -> tuple[bool, ...]:
    """Least first: the fused head, then the sampled table, and the torch back end last."""
    kernels = kernels_of(test)
    is_sampled = bool(kernels & {"sampled", "linear"}) or bool(
        re.search("sharded|distillation", test)
    )
    return "gpu-torch" in test, "linear" not in kernels, not is_sampled, "tests/gpu/" not in test


def dealt(tests: list[str], workers: int) -> list[Lane]:
    return [Lane(tests[start::workers], ONE_THREAD) for start in range(workers)]


def run_tests(check: Check, options: argparse.Namespace) -> None:
    arguments = ["-m", "gpu", "-p", "no:benchmark"]
    tests = sorted(check.collect(arguments), key=importance)
    with ThreadPoolExecutor(1) as pool:  # beside the tests, since it compiles many kernels
        pool.submit(check.command, "self-check", [*ONE_THREAD, PYTHON, "-m", "softtarget_ext"])
        check.run(dealt(tests, options.workers), [*arguments, "--durations=3"])


def run_sanitizers(check: Check, options: argparse.Namespace) -> None:
    tests = sorted(check.collect(["tests/gpu/test_launches.py"]), key=importance)
    lanes = [
        Lane([test for test in tests if name in kernels_of(test)], sanitized(tool), f"{tool}: ")
        for tool in SANITIZERS
        for name in ("cuda", "triton")
    ]
    if options.rehearse:  # compute-sanitizer needs a GPU
        lanes = [Lane(lane.tests, ONE_THREAD) for lane in lanes[:2]]
    # With their output shown, a finding comes right after the name of its test in the log.
    check.run(lanes, ["-p", "no:benchmark", "-s", "-vv"], options.workers)


def sanitized(tool: str) -> list[str]:
    # In the caching allocator's large blocks, an access past a tensor's end would look valid.
    command = [*ONE_THREAD, "PYTORCH_NO_CUDA_MEMORY_CACHING=1", "compute-sanitizer", "--tool", tool]
    command += ["--error-exitcode", "1", "--print-limit", "10", "--show-backtrace", "device"]
    command += ["--max-connections", "64", "--launch-timeout", "0"]  # many start at once, slowly
    if tool == "memcheck":  # torch makes API calls that it expects to fail
        command += ["--padding", "64", "--report-api-errors", "no"]
    if tool != "initcheck":  # which must see what other kernels write
        for name in LIBRARY_KERNELS:
            command += ["--kernel-name-exclude", f"kns={name}"]
    return command


def run_benchmarks(check: Check, options: argparse.Namespace) -> None:
    results = options.folder / "cuda.json"
    results.unlink(missing_ok=True)  # each process adds to it
    arguments = ["--device=cuda", "--benchmark-quiet", *["--turns=1"] * options.rehearse]
    benchmarks = check.collect(["benchmarks/micro/groups.py", *arguments])

    # One by one, compiling takes longer than all the timing. What fails here fails again below.
    compiling = [name for name in benchmarks if re.search(r"(-0-|replay).*(triton|compiled)", name)]
    warm_up = Check(check.log, min(WARM_UP_SECONDS, (check.deadline - time.monotonic()) / 3))
    workers = min(options.workers, 6)  # each holds a whole table
    warm_up.run(dealt(compiling, workers), [*arguments, "--benchmark-disable"])

    check.deadline -= REPORT_SECONDS
    # The profiler slows a process's later launches, so the groups that use it have their own.
    runs = itertools.groupby(benchmarks, lambda name: bool(re.search(PROFILED, name)))
    lanes = [Lane(list(names)) for _, names in runs]
    check.run(lanes, [*arguments, f"--results={results}"], workers=1)
    check.deadline += REPORT_SECONDS
    report = [PYTHON, "-m", "benchmarks.micro.report", str(results), str(options.folder)]
    if check.command("report", report):
        print(results.with_suffix(".md").read_text(encoding="utf-8")[:SHOWN_CHARACTERS])


CHECKS = {"tests": run_tests, "sanitizers": run_sanitizers, "benchmarks": run_benchmarks}


def build(check: Check) -> bool:
    # With no GPU the tests would skip, and that must not pass.
    find_gpu = [PYTHON, "-c", "import torch; print(torch.cuda.get_device_name())"]
    if not check.command("finding a GPU", find_gpu):
        return False
    for_this_gpu = ["SOFTTARGET_CUDA=on", "CMAKE_CUDA_ARCHITECTURES=native"]
    check.command("build", [*for_this_gpu, PYTHON, "setup.py", "build_ext", "--inplace"])
    return True  # Triton's faults show even if the build fails


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("folder", type=Path, help="where the reports, logs and benchmarks' results go")
    add("--checks", nargs="+", choices=CHECKS, default=list(CHECKS), help="default: all")
    add("--seconds", type=float, default=CHECK_SECONDS, help="for each (default: %(default)s)")
    add("--test-seconds", type=float, default=TEST_SECONDS, help="default: %(default)s")
    add("--workers", type=int, default=min(len(os.sched_getaffinity(0)), MOST_WORKERS))
    add(
        "--rehearse",
        action="store_true",
        help="with no GPU and no build: tiny sizes, the CUDA emulator and Triton's interpreter",
    )
    options = parser.parse_args()
    options.folder = options.folder.resolve()
    options.folder.mkdir(parents=True, exist_ok=True)
    os.environ["GPU_CHECK_REHEARSAL"] = str(int(options.rehearse))
    if options.rehearse:
        os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a process that hangs is aborted
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    failed = []
    for name in options.checks:
        log, report = (options.folder / f"{name}.{suffix}" for suffix in ("log", "txt"))
        log.unlink(missing_ok=True)
        check = Check(log, options.seconds, options.test_seconds)
        try:
            if name == options.checks[0] and not options.rehearse and not build(check):
                return 1
            CHECKS[name](check, options)
        finally:
            report.write_text(f"{check.report()}\n\n{check.summary()}\n")
            shown = check.report()[:SHOWN_CHARACTERS]
            print(f"{shown}\n\n{check.summary()}\nThe whole report is {report}\n", flush=True)
        failed += [name] * (not check.has_passed)
    verdict = f"FAILED: {', '.join(failed)}" if failed else f"Passed: {', '.join(options.checks)}"
    print(verdict + " (a rehearsal, in which nothing ran on a GPU)" * options.rehearse)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
