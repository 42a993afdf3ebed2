"""Runs the microbenchmarks, and writes their JSON, tables and plot to a folder."""

import argparse
import re
import sys
from pathlib import Path

import pytest
import torch

from .report import write_report

BENCHMARKS = Path(__file__).with_name("groups.py")
GROUPS = re.findall(r"^def bench_(\w+)", BENCHMARKS.read_text(), re.MULTILINE)


def run(device: str, folder: Path, groups: list[str], options: list[str]) -> int:
    results = folder / f"{device}.json"
    results.unlink(missing_ok=True)  # a run adds to the file
    chosen = [f"{BENCHMARKS}::bench_{group}" for group in dict.fromkeys(["copy", *groups])]
    settings = [f"--device={device}", f"--results={results}", "--benchmark-quiet"]
    status = pytest.main([*chosen, *settings, "-q", "--tb=short", *options])
    if results.exists():
        print(write_report(results, folder))
    return status


def main() -> int:
    epilog = "Other options go to pytest: -k selects benchmarks, and --turns=N keeps N turns."
    parser = argparse.ArgumentParser(description=__doc__, epilog=epilog)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: each that is present")
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=GROUPS, help="default: all")
    options, others = parser.parse_known_args()
    present = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
    if options.device not in (None, *present):
        parser.error("torch sees no GPU")
    options.folder.mkdir(parents=True, exist_ok=True)
    worst = 0
    for device in [options.device] if options.device else present:
        status = run(device, options.folder, options.groups, others)
        if status == pytest.ExitCode.INTERRUPTED:
            return status
        worst = max(worst, status)
    return worst


sys.exit(main())
