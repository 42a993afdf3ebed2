"""The experiments, each a table of named settings."""

from dataclasses import replace

from .setting import Setting

Experiment = dict[str, Setting]

PLAIN = Setting()
SOFT = Setting(method="single-pass")
SEEDS = (0, 1, 2)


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
    "noise": _all(NOISE, flipped=0.4, epochs=40),
}
