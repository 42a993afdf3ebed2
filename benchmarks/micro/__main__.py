"""Runs the microbenchmarks, and writes their JSON, tables and plot to a folder."""

import argparse
import importlib.metadata
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import pytest
import torch

from .report import write_report


class Selection:
    """A pytest plug-in that keeps one device's benchmarks."""

    def __init__(self, device: str) -> None:
        self.device = device

    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        items[:] = [item for item in items if item.callspec.params["device"] == self.device]


_BENCHMARKS = [
    *(str(Path(__file__).with_name(f"bench_{name}.py")) for name in ("sampled", "linear", "dense")),
    "-o",
    "python_functions=bench_*",
    "-q",
]


def fill_gpu_compile_caches() -> None:
    """Compile in several processes at once: one by one, it takes longer than all the timing."""
    selection = "(eager and cuda and -0- and compiled) or (replay and triton)"
    # Each worker holds a whole table, and the longest rows would need 20 GB more to check.
    selection = f"({selection}) and not x32768"
    workers = ["-n", "logical", "--maxprocesses=6", "--dist=worksteal"]
    command = [sys.executable, "-m", "pytest", *_BENCHMARKS, *workers, "--benchmark-disable"]
    one_each = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    subprocess.run([*command, "-k", selection, "--tb=line"], env=os.environ | one_each, check=False)


def run(device: str, folder: Path, pytest_arguments: list[str]) -> int:
    if device == "cuda" and importlib.util.find_spec("xdist") and not pytest_arguments:
        fill_gpu_compile_caches()
    raw = folder / "pytest-benchmark.json"
    arguments = [*_BENCHMARKS, "--benchmark-quiet", f"--benchmark-json={raw}", *pytest_arguments]
    status = pytest.main(arguments, plugins=[Selection(device)])
    results = folder / f"{device}.json"
    results.write_text(_summary(json.loads(raw.read_text()), device))
    raw.unlink()
    print(write_report(results, folder))
    return status


def _summary(raw: dict[str, Any], device: str) -> str:
    """pytest-benchmark's JSON without its single timings, one benchmark to a line."""
    setup = {
        "device": torch.cuda.get_device_name() if device == "cuda" else "CPU",
        "processor": raw["machine_info"]["cpu"].get("brand_raw"),
        "threads": torch.get_num_threads(),
        "python": raw["machine_info"]["python_version"],
        "torch": torch.__version__,
    }
    if device == "cuda":
        setup["triton"] = importlib.metadata.version("triton")
    lines = [
        json.dumps(
            {
                "benchmark": result["name"].partition("[")[0].removeprefix("bench_"),
                **result["params"],
                "seconds": result["stats"]["median"],
                **result["extra_info"],
            }
        )
        for result in raw["benchmarks"]
    ]
    return f'{{"setup": {json.dumps(setup)}, "results": [\n' + ",\n".join(lines) + "\n]}\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to pytest.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: each that is present")
    options, pytest_arguments = parser.parse_known_args()
    present = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
    if options.device not in (None, *present):
        parser.error("torch sees no GPU")
    options.folder.mkdir(parents=True, exist_ok=True)
    devices = [options.device] if options.device else present
    return max(run(device, options.folder, pytest_arguments) for device in devices)


sys.exit(main())
