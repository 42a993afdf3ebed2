"""Runs the microbenchmarks, and writes their JSON, tables and plot to a folder."""

import argparse
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from .report import write_report

# The most important come first, for a run that is cut short.
BENCHMARKS = [
    *("dense", "replay", "training", "segmentation", "dear_cases", "allocator"),
    *("sampled", "linear", "label_check", "growth"),
]


def pytest_arguments(device: str) -> list[str]:
    files = [str(Path(__file__).with_name(f"bench_{name}.py")) for name in BENCHMARKS]
    return [*files, f"--device={device}", "-o", "python_functions=bench_*", "-q", "--tb=short"]


def fill_gpu_compile_caches() -> None:
    """Compile in several processes at once: one by one, it takes longer than all the timing.

    Each holds a whole table. If one runs out of memory, the timed run compiles what it left.
    """
    selection = "compiled or (triton and not linear)"
    workers = ["-n", "logical", "--maxprocesses=6", "--dist=worksteal"]
    command = [sys.executable, "-m", "pytest", *pytest_arguments("cuda"), *workers]
    command += ["--benchmark-disable", "--turns=1", "-k", selection, "--tb=line"]
    one_each = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    subprocess.run(command, env=os.environ | one_each, check=False)


def run(device: str, folder: Path, options: list[str]) -> int:
    if device == "cuda" and importlib.util.find_spec("xdist") and not options:
        fill_gpu_compile_caches()
    results = folder / f"{device}.json"
    results.unlink(missing_ok=True)  # or a run that times nothing would report the last one
    status = pytest.main(
        [*pytest_arguments(device), "--benchmark-quiet", f"--results={results}", *options]
    )
    if results.exists():
        print(write_report(results, folder))
    return status


def main() -> int:
    epilog = "Other options go to pytest: -k selects benchmarks, and --turns=N keeps N turns."
    parser = argparse.ArgumentParser(description=__doc__, epilog=epilog)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: each that is present")
    options, others = parser.parse_known_args()
    present = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
    if options.device not in (None, *present):
        parser.error("torch sees no GPU")
    options.folder.mkdir(parents=True, exist_ok=True)
    worst = 0
    for device in [options.device] if options.device else present:
        status = run(device, options.folder, others)
        if status == pytest.ExitCode.INTERRUPTED:
            return status
        worst = max(worst, status)
    return worst


sys.exit(main())
