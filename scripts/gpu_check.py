"""Run every check that needs an NVIDIA GPU, offline and within ten minutes.

It builds the native module in place, for the GPU present only. A failure does not stop it, so one
run shows every fault. Each step writes STEP.log to the folder. To narrow the tests, set
PYTEST_ADDOPTS, for example to "-k graph".
"""

import argparse
import asyncio
import importlib.util
import os
import shlex
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
PYTHON = sys.executable

# The steps of a stage run at once, within its limit in seconds. The benchmarks need an idle GPU.
STAGES = [(("build",), 105), (("report", "tests", "sanitizer"), 195), (("benchmarks",), 290)]
STEPS = [step for steps, _ in STAGES for step in steps]
SHOWN_CHARACTERS = 9000  # of all failures together


class Job(NamedTuple):
    step: str
    name: str
    command: list[str]
    environment: dict[str, str]


class Outcome(NamedTuple):
    job: Job
    failure: str | None
    seconds: float
    output: str

    def __str__(self) -> str:
        return f"{self.job.name:<28}{self.seconds:5.0f} s  {self.failure or 'passed'}"


def all_jobs(folder: Path) -> list[Job]:
    build = [PYTHON, "setup.py", "build_ext", "--inplace"]
    for_this_gpu = {"SOFTTARGET_CUDA": "on", "CMAKE_CUDA_ARCHITECTURES": "native"}
    # With no GPU the tests would skip, and that must not pass.
    find_gpu = [PYTHON, "-c", "import torch; print(torch.cuda.get_device_name())"]
    benchmarks = [PYTHON, "-m", "benchmarks.micro", str(folder), "--device", "cuda"]
    return [
        Job("build", "gpu present", find_gpu, {}),
        Job("build", "build", build, for_this_gpu),
        Job("report", "report", [PYTHON, "-m", "softtarget_ext"], {}),
        tests_job(),
        *(
            sanitizer_job(tool, backend)
            for backend in ("cuda", "triton")
            for tool in ("memcheck", "racecheck", "synccheck", "initcheck")
        ),
        Job("benchmarks", "benchmarks", benchmarks, {}),
    ]


def tests_job() -> Job:
    command = [PYTHON, "-m", "pytest", "-m", "gpu", "-q", "--tb=short", "--durations=15"]
    command += ["--continue-on-collection-errors", "-p", "no:benchmark"]  # it warns in each worker
    if importlib.util.find_spec("xdist"):
        command += ["-n", "logical", "--maxprocesses=14", "--dist=worksteal"]
    # Each worker would otherwise start a thread and a compiler for every core.
    environment = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1", "COLUMNS": "160"}
    return Job("tests", "tests", command, environment)


def sanitizer_job(tool: str, backend: str) -> Job:
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", "--print-limit", "10"]
    command += ["--show-backtrace", "device"]
    command += ["--max-connections", "64", "--launch-timeout", "0"]  # many start at once, slowly
    if tool == "memcheck":  # torch makes API calls that it expects to fail
        command += ["--padding", "64", "--report-api-errors", "no"]
    if tool != "initcheck":  # which must see what torch's kernels write
        command += ["--kernel-name-exclude", "kns=2at6native"]
    command += [PYTHON, "-m", "tests.gpu.workload", backend]
    # In the caching allocator's large blocks, an access past a tensor's end would look valid.
    environment = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "OMP_NUM_THREADS": "1"}
    return Job("sanitizer", f"{tool} on {backend}", command, environment)


async def run(job: Job, limit: int) -> Outcome:
    # An interrupt comes first, on which pytest reports the failures that it has seen.
    limited = ["timeout", "--signal=INT", "--kill-after=5", str(limit), *job.command]
    environment = {**os.environ, "PYTHONUNBUFFERED": "1", **job.environment}
    start = time.monotonic()
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = await asyncio.create_subprocess_exec(
            *limited, cwd=ROOT, env=environment, stdout=log, stderr=log
        )
        try:
            status = await process.wait()
        except asyncio.CancelledError:  # Ctrl-C, which does not reach timeout's process group
            process.terminate()
            raise
        log.seek(0)
        output = log.read()
    seconds = time.monotonic() - start
    failure = "FAILED: out of time" if seconds >= limit else f"FAILED with status {status}"
    return Outcome(job, failure if status else None, seconds, output)


async def run_stage(jobs: list[Job], limit: int, folder: Path) -> list[Outcome]:
    outcomes = await asyncio.gather(*(run(job, limit) for job in jobs))
    for step in {job.step for job in jobs}:
        sections = [
            f"$ {shlex.join(outcome.job.command)}\n{outcome.output}{outcome}\n"
            for outcome in outcomes
            if outcome.job.step == step
        ]
        (folder / f"{step}.log").write_text("\n".join(sections))
    print(*outcomes, sep="\n", flush=True)
    return outcomes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the logs and the benchmarks' results go")
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=STEPS, help="default: all")
    arguments = parser.parse_args()
    folder = arguments.folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)

    chosen = [job for job in all_jobs(folder) if job.step in arguments.steps]
    outcomes = []
    for steps, limit in STAGES:
        if jobs := [job for job in chosen if job.step in steps]:
            outcomes += asyncio.run(run_stage(jobs, limit, folder))

    failed = [outcome for outcome in outcomes if outcome.failure]
    for outcome in failed:
        print(f"\n{outcome}\n{outcome.output[-SHOWN_CHARACTERS // len(failed) :].rstrip()}")
    print(f"\n{len(outcomes) - len(failed)} of {len(outcomes)} passed. The logs are in {folder}")
    if failed:
        print("Failed:", ", ".join(outcome.job.name for outcome in failed))
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
