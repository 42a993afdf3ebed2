"""What each study compares, and the tables and plot that it makes of the runs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from statistics import mean, stdev
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .. import results
from ..results import Result
from . import distillation, finetuning
from .search import Choice, Grids, Runs, search, search_table

Groups = Mapping[str, Sequence[Result]]  # each row's figures, for each seed

_RATES = {"learning_rate": [0.001 * 2**power for power in range(-8, 8)]}
_GAMMAS = (0.1, 0.25, 0.5, 0.75, 0.9)
_SMOOTHING = (0.0, 0.003, 0.01, 0.03, 0.1, 0.3)
_INTERPOLATION = (0.1, 0.2, 0.35, 0.5, 0.65, 0.8)
# The field that each fine-tuning method searches beside the rate, its first value and its grid.
_RIVALS = {
    "Label smoothing": ("label_smoothing", 0.03, _SMOOTHING),
    "Dropout": ("dropout", 0.2, (0.0, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5)),
    "Weight decay": ("weight_decay", 3.0, (0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0)),
    "Weight average": ("averaged", 4, (2, 4, 8, 16)),
    "Interpolation": ("interpolation", 0.2, _INTERPOLATION),
    "LoRA": ("lora_rank", 16, (1, 4, 16, 64, 256)),
}
_LORA_RATE_FACTOR = 8
_SCHEDULES = ({"epochs": 2}, {"epochs": 4})


class Report(NamedTuple):
    tables: list[str]
    figure: Figure


def distil(runs: Runs, measure: Callable[[dict[str, distillation.Setting]], Result]) -> Report:
    """``measure`` gives the chosen settings' ``costs``, and the ``teacher``'s own figures."""
    start = distillation.Setting("labels", learning_rate=0.004)
    labels = search(runs, start, _RATES | {"label_smoothing": _SMOOTHING})
    taught = replace(start, learning_rate=labels.setting.learning_rate, gamma=0.75)
    starts = {"Live teacher": replace(taught, target="teacher")}
    for draws in (64, 16):
        stored = replace(taught, draws=draws)
        starts[f"{draws} draws"] = replace(stored, target="draws")
        starts[f"Top k, renormalised, as large as {draws}"] = replace(stored, target="top")
        starts[f"Top k and the rest, as large as {draws}"] = replace(stored, target="top and rest")
    gammas = (*_GAMMAS, 1.0)
    choices = {"Labels alone": labels}
    choices |= {name: search(runs, s, _RATES | {"gamma": gammas}) for name, s in starts.items()}

    def figures(setting: distillation.Setting) -> list[Result]:
        def kept(loss: float, alone: float, live: float) -> float:
            return (alone - loss) / (alone - live)

        seeds = zip(*map(runs.tested, (setting, labels.setting, live)), strict=True)
        return [
            seed[0]["test"]
            | {"validation_loss": seed[0]["validation_loss"][0]}
            | {"kept": kept(*(run["test"]["loss"] for run in seed))}
            for seed in seeds
        ]

    live = choices["Live teacher"].setting
    groups = {name: figures(choice.setting) for name, choice in choices.items()}
    curve = {f"{g:g}": figures(replace(choices["64 draws"].setting, gamma=g)) for g in gammas[2:]}
    measured = measure({name: choice.setting for name, choice in choices.items()})
    costs = {name: [cost] for name, cost in measured["costs"].items()}

    figure = Figure(figsize=(10, 3.2), layout="constrained")
    left, right = figure.subplots(1, 2)
    _dots(left, groups, "loss", "test loss")
    means, spreads = _summary(curve, "loss")
    right.errorbar(gammas[2:], means, spreads, marker="o", capsize=2, label="64 draws")
    for name, style in (("Labels alone", ":"), ("Live teacher", "--")):
        level = mean(seed["loss"] for seed in groups[name])
        right.axhline(level, color="grey", linestyle=style, label=name)
    right.set(xlabel="gamma", ylabel="test loss")
    right.legend(frameon=False)
    columns = {
        "Loss": ("loss", ".3f"),
        "Gain kept": ("kept", ".1%"),
        "ECE": ("calibration_error", ".3f"),
        "KL from the teacher": ("divergence", ".3f"),
    }
    cost_columns = {
        "Classes a token": ("entries", ".0f"),
        "Bytes a token": ("bytes", ".1f"),
        "Step, ms": ("step_ms", ".1f"),
    }
    tables = [
        _table({**groups, "The teacher itself": [measured["teacher"]]}, columns),
        _table(costs, cost_columns),
        _table(
            {f"γ {gamma}": group for gamma, group in curve.items()},
            {"Validation loss": ("validation_loss", ".3f"), **columns},
        ),
        search_table(choices),
    ]
    return Report(tables, figure)


def little_text(runs: Runs) -> Report:
    """Each method starts from cross-entropy's choice, and first tries both schedules."""

    def choose(start: finetuning.Setting, grids: Grids) -> Choice:
        choice = search(runs, start, grids, first=_SCHEDULES)
        runs.tested(choice.setting)  # while the first seed's checkpoints are still in memory
        return choice

    plain = _cross_entropy(runs)
    choices = {"Cross-entropy": plain}
    for name, (field, value, grid) in _RIVALS.items():
        rate = plain.setting.learning_rate * (_LORA_RATE_FACTOR if name == "LoRA" else 1)
        start = replace(plain.setting, learning_rate=rate, **{field: value})
        choices[name] = choose(start, _RATES | {field: grid})
    best, *others = sorted(choices.values(), key=_loss)
    choices["Rivals combined"] = combined = _combine(runs, best, others)
    for name, below in (("SoftTarget", plain), ("Rivals combined and SoftTarget", combined)):
        choices[name] = choose(replace(below.setting, gamma=0.5), _RATES | {"gamma": _GAMMAS})

    def figures(setting: finetuning.Setting) -> list[Result]:
        seeds = zip(runs.tested(setting), runs.tested(plain.setting), strict=True)
        return [
            run["test"]
            | {"change": run["test"]["loss"] - reference["test"]["loss"]}
            | {"epoch": str(run["epoch"])}
            | {"rise": run["validation_loss"][-1] - min(run["validation_loss"])}
            for run, reference in seeds
        ]

    groups = {name: figures(choice.setting) for name, choice in choices.items()}
    figure = Figure(figsize=(7, 3.4), layout="constrained")
    _dots(figure.subplots(), groups, "change", "test loss, less cross-entropy's on the same seed")
    columns = {
        "Loss": ("loss", ".3f"),
        "Against cross-entropy": ("change", ".3f"),
        "Scaled": ("scaled_loss", ".3f"),
        "ECE": ("calibration_error", ".3f"),
        "Other text": ("other_loss", ".2f"),
        "Best epoch": ("epoch", ""),
        "Rise by the last": ("rise", ".3f"),
    }
    table = _table({"Not fine-tuned": [_untuned(runs)], **groups}, columns)
    return Report([table, search_table(choices)], figure)


def near_the_base(runs: Runs) -> Report:
    """Each curve moves one field of the setting that cross-entropy's search chose."""
    plain, base = _cross_entropy(runs).setting, _untuned(runs)
    curves = {
        "Interpolation": ("interpolation", (0.2, 0.5, 0.8)),
        "Lower rate": ("learning_rate", [plain.learning_rate / 2**n for n in (1, 2, 3)]),
        "Base model's draws": ("base_gamma", (0.25, 0.5, 0.75)),
    }

    def figures(setting: finetuning.Setting) -> list[Result]:
        seeds = (run["test"] for run in runs.tested(setting))
        return [seed | {"forgetting": seed["other_loss"] - base["other_loss"]} for seed in seeds]

    first = {"Cross-entropy": figures(plain)}
    rows = {"Not fine-tuned": [base], **first}
    figure = Figure(figsize=(6.4, 3.8), layout="constrained")
    axes = figure.subplots()
    for name, (field, values) in curves.items():
        points = {f"{name} {v:g}": figures(replace(plain, **{field: v})) for v in values}
        rows |= points
        (x, x_spread), (y, y_spread) = (_summary(first | points, k) for k in ("forgetting", "loss"))
        axes.errorbar(
            x, y, y_spread, x_spread, marker="o", markersize=4, elinewidth=0.7, label=name
        )
    axes.plot(0, base["loss"], "k*", label="Not fine-tuned")
    axes.set(
        xlabel="forgetting: rise of the loss on other text", ylabel="test loss on the new text"
    )
    axes.grid(alpha=0.3)
    axes.legend(frameon=False)
    columns = {
        "New text": ("loss", ".3f"),
        "Other text": ("other_loss", ".3f"),
        "Forgetting": ("forgetting", ".3f"),
    }
    return Report([_table(rows, columns)], figure)


def _cross_entropy(runs: Runs) -> Choice:
    """Its second field is the schedule: a run that is stopped early never reaches low rates."""
    start = finetuning.Setting(learning_rate=0.001, epochs=2)
    return search(runs, start, _RATES | {"epochs": (1, 2, 4, 8)})


def _untuned(runs: Runs) -> Result:
    return runs[finetuning.Setting(learning_rate=0.0, epochs=0, tested=True)]["test"]


def _combine(runs: Runs, best: Choice, others: Sequence[Choice]) -> Choice:
    """Try each other rival at its chosen strength, on top of all that has helped so far."""

    def change(rival: Choice) -> dict[str, float]:
        # LoRA alone needs a rate of its own.
        names = [name for name in rival.grids if name not in _RATES or rival.setting.lora_rank]
        return {name: getattr(rival.setting, name) for name in names}

    return search(runs, best.setting, best.grids, first=map(change, others))


def _loss(choice: Choice) -> float:
    return choice.losses[choice.setting]


def _table(groups: Groups, columns: Mapping[str, tuple[str, str]]) -> str:
    rows = {
        name: [
            results.cell([seed[key] for seed in group], style) if key in group[0] else ""
            for key, style in columns.values()
        ]
        for name, group in groups.items()
    }
    return results.table(columns, rows)


def _summary(groups: Groups, key: str) -> tuple[list[float], list[float]]:
    values = [[seed[key] for seed in group] for group in groups.values()]
    return [*map(mean, values)], [*map(stdev, values)]


def _dots(axes: Axes, groups: Groups, key: str, label: str) -> None:
    means, spreads = _summary(groups, key)
    axes.errorbar(means, list(groups), xerr=spreads, fmt="o", capsize=2)
    axes.invert_yaxis()
    axes.set(xlabel=label)
    axes.grid(alpha=0.3)
