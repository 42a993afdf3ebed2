"""Selects a run's benchmarks, and saves each one's parameters and figures as soon as it ends."""

import importlib.metadata
import json
import math
import os
import platform
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest
import torch

from .contenders import forget_steps
from .measure import IS_GLIBC, keep_allocator_warm
from .workload import IS_REHEARSAL

_END = b"\n]}\n"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--device", default="cpu")
    parser.addoption("--turns", type=int, default=math.inf, help="the most turns to take")
    parser.addoption("--results", type=Path, help="the JSON file to add to")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("python_functions", "bench_*")
    keep_allocator_warm()


def pytest_collection_modifyitems(config: pytest.Config, items: list[Any]) -> None:
    def is_wanted(params: dict[str, Any]) -> bool:
        is_on_device = params["device"] == config.option.device
        return is_on_device and params.get("turn", 0) < config.option.turns

    items[:] = [item for item in items if is_wanted(item.callspec.params)]


def pytest_runtest_teardown(item: Any, nextitem: Any) -> None:
    if nextitem is None or _comparison(nextitem) != _comparison(item):
        forget_steps()


def _comparison(item: Any) -> tuple[str | None, ...]:
    """The contenders of a comparison take turns, so their steps stay in memory together."""
    return item.originalname, *map(item.callspec.params.get, ("table", "shape", "model_name"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: Any, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
    report = yield
    path = item.config.option.results
    if path and call.when == "call":
        if call.excinfo is None:
            benchmark = item.funcargs["benchmark"]
            figures = {"seconds": benchmark.stats.stats.median, **benchmark.extra_info}
        else:
            reason = call.excinfo.value if report.skipped else call.excinfo.exconly()
            figures = {"not_timed": str(reason).partition("\n")[0]}
        if not path.exists():
            start_results(path, _setup(item.config))
        name = item.originalname.removeprefix("bench_")
        add_result(path, {"benchmark": name, **item.callspec.params, **figures})
    return report


def start_results(path: Path, setup: dict[str, Any]) -> None:
    path.write_bytes(f'{{"setup": {json.dumps(setup)}, "results": ['.encode() + _END)


def add_result(path: Path, row: dict[str, Any]) -> None:
    """The file is whole JSON after each addition, so a run that is killed keeps its timings."""
    with path.open("r+b") as file:
        file.seek(-len(_END) - 1, os.SEEK_END)
        separator = "\n" if file.read(1) == b"[" else ",\n"
        file.write((separator + json.dumps(row)).encode() + _END)


def _setup(config: pytest.Config) -> dict[str, Any]:
    machine = config.hook.pytest_benchmark_generate_machine_info(config=config)
    setup = {
        "device": "CPU",
        "processor": machine["cpu"].get("brand_raw"),
        "threads": torch.get_num_threads(),
        "python": platform.python_version(),
        "torch": torch.__version__,
    }
    if IS_REHEARSAL:
        return setup | {"device": "none (a rehearsal, whose figures mean nothing)"}
    if config.option.device == "cpu":
        return setup | {"allocator": "warm" if IS_GLIBC else "the system's default"}
    installed = {each.name: each.version for each in importlib.metadata.distributions()}
    kernels = {name: installed.get(name) for name in ("triton", "liger_kernel", "quack-kernels")}
    return setup | {"device": torch.cuda.get_device_name(), **kernels}
