"""The pytest plugin through which gpu_check.py picks a process's tests and follows them.

It writes a line of JSON to the journal as each test starts and ends, so a crash loses nothing.
"""

import json
import os
import sys
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--journal", type=Path, help="the file to add events to")
    parser.addoption("--plan", type=Path, help="a JSON list of the tests to run, in order")


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(Journal(config.option.journal, config.option.plan))


class Journal:
    def __init__(self, path: Path, plan: Path | None) -> None:
        self._path, self._plan = path, plan
        self._outcome, self._text = "passed", ""

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._write(report.nodeid, report.outcome, _cause(report))

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        by_name = {item.nodeid: item for item in items}
        if self._plan is None:
            for name in by_name:
                self._write(name, "collected")
        else:
            items[:] = [by_name[n] for n in json.loads(self._plan.read_text()) if n in by_name]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, Any]:
        self._write(item.nodeid, "started")
        self._outcome, self._text = "passed", ""
        result = yield
        if fault := device_fault():
            self._write(item.nodeid, "crashed", f"{self._text}\nThe GPU is left unusable: {fault}")
            os._exit(0)  # fixtures and exit handlers might wait for the device
        self._write(item.nodeid, self._outcome, self._text)
        return result

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if self._outcome == "failed" or report.passed or hasattr(report, "wasxfail"):
            return
        self._outcome, self._text = report.outcome, _cause(report)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        # The journal has the failures, which leaves the status for a sanitizer's verdict.
        if session.exitstatus == pytest.ExitCode.TESTS_FAILED:
            session.exitstatus = pytest.ExitCode.OK

    def _write(self, test: str, outcome: str, text: str = "") -> None:
        with self._path.open("a") as file:
            print(json.dumps([test, outcome, text]), file=file)


def _cause(report: pytest.CollectReport | pytest.TestReport) -> str:
    if report.skipped:
        return report.longrepr[2].removeprefix("Skipped: ")
    # A device-side assertion prints its message to the standard error.
    return f"{report.capstderr[-2000:]}{report.longreprtext}"


def device_fault() -> str | None:
    """Why this process can no longer use its GPU, if it cannot."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return None
    try:
        torch.cuda.synchronize()
        torch.rand(1, device="cuda").item()  # a failed capture can leave the generator unusable
    except RuntimeError as error:
        return str(error).partition("\n")[0]
    return None
