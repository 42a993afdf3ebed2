"""Fine-tune the settings of the named studies on a CPU. Runs that are already saved are skipped."""

import argparse
import functools
import math
from collections.abc import Sequence
from pathlib import Path

import torch

from .. import results
from .studies import DEFAULT_FOLDER, STUDIES, Setting, losses_by_rate, next_run
from .tasks import Banking77
from .training import run


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parse(arguments)

    load_task = functools.cache(lambda: Banking77(options.data, options.model))
    precision = "bfloat16 autocast" if options.bfloat16 else "float32"
    machine = {"torch": torch.__version__, "precision": precision}
    studies = [STUDIES[name] for name in options.studies]
    while setting := next_run(studies, saved := results.read(options.results, Setting)):
        loss_to_beat = min(losses_by_rate(setting, saved).values(), default=math.inf)
        result = run(load_task(), setting, loss_to_beat, options.bfloat16)
        results.append(options.results, setting, {**machine, **result})
        losses = " ".join(f"{loss:.3f}" for loss in result["validation_loss"])
        print(f"{results.changes(setting)}: validation loss {losses}", flush=True)


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.finetuning", description=__doc__)
    add = parser.add_argument
    add("studies", nargs="+", choices=STUDIES, metavar="STUDY", help="%(choices)s")
    add(
        "--data",
        type=Path,
        default="data",
        help="a folder with banking77/train.csv and test.csv (default: %(default)s)",
    )
    add("--results", type=Path, default=DEFAULT_FOLDER, help="default: %(default)s")
    model = "sentence-transformers/all-MiniLM-L6-v2"
    add("--model", default=model, help="a BERT model (default: %(default)s)")
    add("--bfloat16", action="store_true", help="run the trained layers under autocast")
    return parser.parse_args(arguments)


if __name__ == "__main__":
    main()
