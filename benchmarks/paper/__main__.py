"""Train the settings of the named experiments. Runs that are already saved are skipped."""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from tqdm import tqdm

from .. import results
from .experiments import DEFAULT_FOLDER, EXPERIMENTS, Setting
from .training import Execution, Run, interleave, load_data


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parse(arguments)
    execution = Execution(
        torch.device(options.device), options.bfloat16, options.compile, options.backend
    )
    wanted = dict.fromkeys(
        _adjust(setting, options)
        for name in options.experiments
        for setting in EXPERIMENTS[name].values()
    )
    saved = results.read(options.results, Setting)
    pending = [setting for setting in wanted if setting not in saved]
    print(f"{len(pending)} of {len(wanted)} runs to do; results go to {options.results}")
    loaded = {
        name: load_data(name, options.data, execution.device)
        for name in {setting.dataset for setting in pending}
    }
    for start in range(0, len(pending), options.together):
        group = pending[start : start + options.together]
        runs = [Run(setting, loaded[setting.dataset], execution) for setting in group]
        _train(runs, execution, f"run {start + len(group)} of {len(pending)}")
        for run in runs:
            result = run.result()
            results.append(options.results, run.setting, {**_machine(execution), **result})
            loss, accuracy = result["test"]["loss"], result["test"]["accuracy"]
            print(
                f"{results.changes(run.setting)}: test loss {min(loss):.3f} at best, "
                f"{loss[-1]:.3f} at last; best accuracy {max(accuracy):.4f}",
                flush=True,
            )


def _train(runs: list[Run], execution: Execution, title: str) -> None:
    if execution.compile:
        torch.compiler.reset()  # or earlier runs would use up the limit on recompilations
    steps = interleave([run.steps() for run in runs], execution.device)
    for _ in tqdm(steps, title, total=sum(map(len, runs)), unit="step", disable=None):
        pass
    torch.get_device_module(execution.device).synchronize()


def _adjust(setting: Setting, options: argparse.Namespace) -> Setting:
    if options.algorithm_1:
        setting = setting.as_algorithm_1()
    epochs = min(setting.epochs, options.max_epochs or setting.epochs)
    return replace(setting, epochs=epochs, batch_size=options.batch_size)


def _machine(execution: Execution) -> dict[str, str]:
    is_cuda = execution.device.type == "cuda"
    return {
        "device": torch.cuda.get_device_name() if is_cuda else "CPU",
        "torch": torch.__version__,
        "precision": "bfloat16 autocast" if execution.bfloat16 else "float32",
    }


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, got {text}")
    return int(text)


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.paper", description=__doc__)
    add = parser.add_argument
    add("experiments", nargs="+", choices=EXPERIMENTS, metavar="EXPERIMENT", help="%(choices)s")
    add(
        "--data",
        type=Path,
        default="data",
        help="a folder with the image folders train/ and test/, or else torchvision's root, "
        "where a missing data set is downloaded (default: %(default)s)",
    )
    add("--results", type=Path, default=DEFAULT_FOLDER, help="default: %(default)s")
    add("--algorithm-1", action="store_true", help="update the averages in a pass of their own")
    add("--max-epochs", type=_positive, help="cut longer runs to this length")
    add("--batch-size", type=_positive, default=Setting.batch_size, help="default: %(default)s")
    add("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    add("--together", type=_positive, default=1, help="runs that share the GPU at one time")
    add("--bfloat16", action="store_true", help="run the networks under autocast")
    add("--compile", action="store_true", help="compile the optimiser, a CPU step's slowest part")
    add("--backend", default="auto", help="the loss's back end (default: %(default)s)")
    return parser.parse_args(arguments)


if __name__ == "__main__":
    torch.set_flush_denormal(True)  # Adadelta's accumulators decay into slow subnormal numbers
    torch.backends.cudnn.benchmark = True
    main()
