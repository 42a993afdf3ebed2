"""Print the tables of every study that has saved runs."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from ..paper import results
from .setting import Setting
from .studies import DEFAULT_FOLDER, STUDIES
from .tables import tables

_CAPTIONS = {
    "best": "At the epoch with the least validation loss",
    "last": "At the last epoch",
    "search": "The least validation loss at each learning rate",
}


def main(arguments: Sequence[str] | None = None) -> None:
    prog = "python -m benchmarks.finetuning.report"
    parser = argparse.ArgumentParser(prog=prog, description=__doc__)
    parser.add_argument("--results", type=Path, default=DEFAULT_FOLDER, help="default: %(default)s")
    folder = parser.parse_args(arguments).results
    if not (saved := results.read(folder, Setting)):
        parser.error(f"{folder} holds no runs: train some with python -m benchmarks.finetuning")
    for name, study in STUDIES.items():
        for kind, table in tables(study, saved).items():
            print(f"## {name}: {_CAPTIONS[kind]}\n\n{table}\n")


if __name__ == "__main__":
    main()
