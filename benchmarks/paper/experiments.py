"""The experiments, each a table of named settings, and the paper's figures for them."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

DEFAULT_FOLDER = Path("out/paper")

Method = Literal["plain", "single-pass", "algorithm-1", "selc", "self-adaptive", "ps-kd"]


@dataclass(frozen=True)
class Setting:
    """A network, its data and its loss. The defaults are the paper's 3×256 perceptron."""

    dataset: str = "mnist"
    depth: int = 3  # hidden layers of the perceptron; the other networks have a fixed depth
    width: int = 256
    dropout: float = 0.0
    batch_norm: bool = False
    method: Method = "plain"
    gamma: float = 0.5  # the relatives bring their own
    burn_in: int = 2
    label_smoothing: float = 0.0
    loss_scale: float = 1.0
    epsilon: float = 1e-8  # Adadelta's; a larger one gives longer steps
    weight_decay: float = 0.0
    flipped: float = 0.0  # the share of training labels that is replaced by another class
    held_out: float = 0.0  # the share of the training set that is kept for validation
    epochs: int = 100
    goal: float | None = None  # a test accuracy that ends the run early
    batch_size: int = 128
    seed: int = 0

    def as_algorithm_1(self) -> "Setting":
        """The same, with the single-pass update replaced by the paper's."""
        return replace(self, method="algorithm-1") if self.method == "single-pass" else self


Experiment = dict[str, Setting]

PLAIN = Setting()
SOFT = Setting(method="single-pass")
SEEDS = (0, 1, 2)
PAST_PLATEAU = 0.92  # out of reach for a network that takes two digits for one


def _table1(depth: int, width: int) -> Experiment:
    plain, soft = (replace(base, depth=depth, width=width) for base in (PLAIN, SOFT))
    return {
        "Cross-entropy": plain,
        "SoftTarget": soft,
        **{f"SoftTarget, dropout {p}": replace(soft, dropout=p) for p in (0.2, 0.5)},
        **{f"Dropout {p}": replace(plain, dropout=p) for p in (0.2, 0.5)},
    }


def _with_batch_norm(plain: Setting, suffix: str = "") -> Experiment:
    soft = replace(plain, method="single-pass")
    return {
        f"Cross-entropy{suffix}": plain,
        f"SoftTarget{suffix}": soft,
        f"Batch norm{suffix}": replace(plain, batch_norm=True),
        f"SoftTarget, batch norm{suffix}": replace(soft, batch_norm=True),
    }


def _table2() -> Experiment:
    table: Experiment = {}
    for p in (0.0, 0.2, 0.4, 0.6, 0.8):
        table |= _with_batch_norm(Setting("cifar10", dropout=p, epochs=60), f", dropout {p:g}")
    return table


def _seeds(settings: Experiment) -> Experiment:
    return {
        f"{name}, seed {seed}": replace(setting, seed=seed)
        for seed in SEEDS
        for name, setting in settings.items()
    }


def _plateau() -> Experiment:
    plain = Setting(depth=7, dropout=0.5, epochs=30, goal=PAST_PLATEAU)
    soft = replace(plain, method="single-pass")
    methods = {
        "cross-entropy": plain,
        "SoftTarget": soft,
        "SoftTarget, ε 1e-6": replace(soft, epsilon=1e-6),
    }
    return {
        **{
            f"Seed {seed}, {name}": replace(setting, seed=seed)
            for name, setting in methods.items()
            for seed in SEEDS
        },
        "Seed 0, SoftTarget, ε 1e-6": replace(soft, epsilon=1e-6, epochs=85, goal=None),
        "Seed 0, SoftTarget, γ 0.25": replace(soft, gamma=0.25),
    }


def _all(settings: Experiment, **changes: float) -> Experiment:
    return {name: replace(setting, **changes) for name, setting in settings.items()}


UPDATES = {
    "Cross-entropy": PLAIN,
    "Single pass": SOFT,
    "Algorithm 1": Setting(method="algorithm-1"),
}
CONTROLS = {
    "Cross-entropy": PLAIN,
    "SoftTarget": SOFT,
    "Loss halved": Setting(loss_scale=0.5),
    "Label smoothing 0.1": Setting(label_smoothing=0.1),
    "SoftTarget, label smoothing 0.1": replace(SOFT, label_smoothing=0.1),
    "Weight decay 0.0001": Setting(weight_decay=1e-4),
    "SoftTarget, weight decay 0.0001": replace(SOFT, weight_decay=1e-4),
}
NOISE = {
    "Cross-entropy": PLAIN,
    "SoftTarget": SOFT,
    "SELC": Setting(method="selc", burn_in=5),
    "Self-adaptive": Setting(method="self-adaptive", burn_in=5),
    "PS-KD": Setting(method="ps-kd"),
    "SoftTarget, γ 0.9": replace(SOFT, gamma=0.9),
}
VALIDATED = {
    "Cross-entropy": PLAIN,
    "SoftTarget": SOFT,
    "SoftTarget, γ 0.8": replace(SOFT, gamma=0.8),
    **_seeds(
        {
            "Label smoothing 0.1": Setting(label_smoothing=0.1),
            "Label smoothing 0.01": Setting(label_smoothing=0.01),
            "SoftTarget, label smoothing 0.01": replace(SOFT, label_smoothing=0.01),
            "SoftTarget, dropout 0.2": replace(SOFT, dropout=0.2),
        }
    ),
}
HEAVY_DROPOUT = {
    "Cross-entropy": PLAIN,
    "Single pass": SOFT,
    "Single pass, burn-in 40": replace(SOFT, burn_in=40),
    "Algorithm 1": SOFT.as_algorithm_1(),
}
_HALF_WIDTH = Setting("cifar10", width=128)
_TABLE1_NETWORKS = [(depth, 256) for depth in (3, 4, 6, 7)]
_TABLE1_NETWORKS += [(5, 512), (6, 512), (7, 512), (3, 1024), (3, 2048)]

EXPERIMENTS: dict[str, Experiment] = {
    **{f"table1-{depth}x{width}": _table1(depth, width) for depth, width in _TABLE1_NETWORKS},
    "table2": _table2(),
    "table3": _with_batch_norm(Setting("svhn", width=64, epochs=60)),
    "colabels": {
        "Early stop": replace(_HALF_WIDTH, epochs=10),
        "Over-fitted": _HALF_WIDTH,
        "Dropout 0.2": replace(_HALF_WIDTH, dropout=0.2),
        "SoftTarget": replace(_HALF_WIDTH, method="single-pass"),
    },
    "updates": _seeds(UPDATES),
    "controls": CONTROLS,
    "validated": _all(VALIDATED, held_out=1 / 6),
    "heavy-dropout": _all(HEAVY_DROPOUT, depth=7, dropout=0.5),
    "plateau": _plateau(),
    "noise": _all(NOISE, flipped=0.4, epochs=40),
}


# Minimum test loss, last test loss and best accuracy, in the order of the experiment's settings.
PUBLISHED: dict[str, list[tuple[float, float, float]]] = {
    "table1-3x256": [
        (0.074, 0.197, 0.981), (0.064, 0.105, 0.985), (0.068, 0.092, 0.990),
        (0.109, 0.145, 0.975), (0.079, 0.121, 0.985), (0.118, 0.155, 0.980),
    ],
    "table1-7x256": [
        (0.092, 0.246, 0.981), (0.065, 0.079, 0.985), (0.083, 0.100, 0.983),
        (0.207, 0.222, 0.978), (0.108, 0.215, 0.977), (0.216, 0.232, 0.968),
    ],
    "table2": [
        (0.595, 1.120, 0.831), (0.511, 0.592, 0.838), (0.731, 1.876, 0.821), (0.502, 0.540, 0.840),
        (0.518, 0.706, 0.848), (0.450, 0.501, 0.854), (0.517, 0.855, 0.866), (0.408, 0.410, 0.872),
        (0.463, 0.543, 0.851), (0.434, 0.478, 0.865), (0.452, 0.596, 0.865), (0.403, 0.432, 0.871),
        (0.480, 0.550, 0.835), (0.474, 0.488, 0.845), (0.487, 0.560, 0.855), (0.489, 0.526, 0.870),
        (0.620, 0.714, 0.737), (0.672, 0.695, 0.774), (0.677, 0.741, 0.772), (0.721, 0.777, 0.756),
    ],
    "table3": [
        (0.254, 0.347, 0.929), (0.244, 0.244, 0.931), (0.298, 0.404, 0.921), (0.237, 0.249, 0.932),
    ],
}  # fmt: skip
