"""Run the named studies on a CPU, then print their tables and save their plots.

Runs that are already saved are not repeated, and need neither the data nor the model.
"""

import argparse
import functools
import json
from collections.abc import Sequence
from pathlib import Path

import torch

from ..results import Result
from . import distillation, finetuning, studies
from .search import Runs

_TIMED_STEPS = 40


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parse(arguments)
    for name in options.studies:
        report = STUDIES[name](options)
        print(f"## {name}", *report.tables, sep="\n\n", end="\n\n")
        options.plots.mkdir(parents=True, exist_ok=True)
        report.figure.savefig(options.plots / f"{name}.png", dpi=110)


def _distillation(options: argparse.Namespace) -> studies.Report:
    folder = options.results / "distillation"
    task = functools.cache(
        lambda: distillation.Task(options.data, options.model, folder / "teacher.pt")
    )

    def measure(settings: dict[str, distillation.Setting]) -> Result:
        file = folder / "measured.json"
        if not file.exists():
            teacher = task().score(task().teacher["test"].log())
            measured = {"teacher": teacher, "costs": task().costs(settings, _TIMED_STEPS)}
            file.write_text(json.dumps(measured) + "\n")
        return json.loads(file.read_text())

    return studies.distil(Runs(folder, distillation.Setting, lambda s: task().run(s)), measure)


def _finetuning_runs(options: argparse.Namespace) -> Runs:
    task = functools.cache(lambda: finetuning.Task(options.data, options.model))
    return Runs(options.results / "finetuning", finetuning.Setting, lambda s: task().run(s))


STUDIES = {
    "distillation": _distillation,
    "little-text": lambda options: studies.little_text(_finetuning_runs(options)),
    "near-the-base": lambda options: studies.near_the_base(_finetuning_runs(options)),
}


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.language", description=__doc__)
    add = parser.add_argument
    add("studies", nargs="+", choices=STUDIES, metavar="STUDY", help="%(choices)s")
    add(
        "--data",
        type=Path,
        default="data",
        help="a folder with wikitext-2/valid.txt and test.txt, and banking77/test.csv "
        "(default: %(default)s)",
    )
    add("--results", type=Path, default="out/language", help="default: %(default)s")
    add("--plots", type=Path, default="out/language", help="default: %(default)s")
    add("--model", default="distilbert/distilgpt2", help="a GPT-2 model (default: %(default)s)")
    return parser.parse_args(arguments)


if __name__ == "__main__":
    torch.set_flush_denormal(True)  # a large vocabulary's softmax is full of slow subnormal numbers
    main()
