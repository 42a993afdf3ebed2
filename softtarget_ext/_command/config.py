"""``trl sft``'s YAML file and flags, and the ``softtarget`` mapping beside them."""

import contextlib
import difflib
import inspect
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import yaml

from .. import DistillationLoss, SoftTargetLoss

# Keys that are right in another place. `trl sft` hands the launcher's to one that it starts.
_LAUNCHER_KEYS = {
    "accelerate_config",
    "config_file",
    "nnodes",
    "nproc_per_node",
    "num_machines",
    "num_processes",
}
_CAPTURE_KEYS = {"teacher", "output", "draws", "temperature", "batch_size"}


class Config(NamedTuple):
    script: Any  # trl.ScriptArguments
    training: Any  # trl.SFTConfig
    model: Any  # trl.ModelConfig
    mixture: Any  # trl.DatasetMixtureConfig
    softtarget: dict[str, Any]


def read_file(path: str | None) -> dict[str, Any]:
    if path is None:
        return {}
    with Path(path).expanduser().open("rb") as file:  # as bytes, YAML heeds a byte-order mark
        try:
            return _mapping(yaml.safe_load(file), path)
        except yaml.YAMLError as error:
            raise ValueError(f"{path} is not valid YAML") from error


def pop_environment(keys: dict[str, Any]) -> dict[str, str]:
    return {name: str(value) for name, value in _mapping(keys.pop("env", None), "env").items()}


def parse(
    keys: Mapping[str, Any], flags: list[str], softtarget: str | None, **overrides: Any
) -> Config:
    """The settings of the file's ``keys``, under ``flags``, under ``overrides``."""
    import trl  # only now that the environment is set

    class Parser(trl.TrlParser):
        def error(self, message: str) -> NoReturn:  # without several screens of usage
            raise ValueError(message)

        # This runs before the dataclasses are made, whose errors would hide a misspelling.
        def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
            given, unknown = super().parse_known_args(args, namespace)
            names = [flag.lstrip("-").split("=")[0] for flag in unknown[:1]]
            _refuse_unknown_settings([*keys, *names], [*vars(given), "softtarget", "env"])
            _check_mixture(given.datasets, trl.scripts.utils.DatasetConfig)
            vars(given).update(overrides)
            return given, unknown

    options = _mapping(keys.get("softtarget"), "softtarget")
    options |= _mapping(yaml.safe_load(softtarget or ""), "--softtarget")
    losses = (DistillationLoss, SoftTargetLoss)
    known = {name for loss in losses for name in inspect.signature(loss).parameters}
    _refuse_unknown("softtarget option", options, known)
    options = {name: _number_if_any(value) for name, value in options.items()}

    kinds: Any = trl.ScriptArguments, trl.SFTConfig, trl.ModelConfig, trl.DatasetMixtureConfig
    parser = Parser(kinds, allow_abbrev=False)
    parser.set_defaults_with_config(**keys)
    script, training, model, mixture = parser.parse_args_into_dataclasses(
        flags, look_for_args_file=False
    )
    if model.model_name_or_path is None:
        raise ValueError("model_name_or_path must name the model to train")
    training.model_init_kwargs = {
        "revision": model.model_revision,
        "trust_remote_code": training.trust_remote_code,
        "attn_implementation": model.attn_implementation,
        "dtype": model.dtype,
    } | (training.model_init_kwargs or {})
    return Config(script, training, model, mixture, options)


def _mapping(value: Any, name: str) -> dict[str, Any]:
    if not isinstance(value, dict | None):
        raise ValueError(f"{name} must be a mapping of `key: value`, got a {type(value).__name__}")
    return {str(key): entry for key, entry in (value or {}).items()}


def _number_if_any(value: Any) -> Any:
    """YAML reads ``1e-2`` as text, which TRL's parser converts for its own settings."""
    for kind in (int, float) if isinstance(value, str) else ():
        with contextlib.suppress(ValueError):
            return kind(value)
    return value


def _check_mixture(datasets: Any, entry_type: type) -> None:
    if not isinstance(datasets, list):
        raise ValueError("datasets must be a list, each of whose entries has a path")
    for entry in datasets:
        keys = _mapping(entry, "an entry of datasets")
        _refuse_unknown("key of datasets", keys, inspect.signature(entry_type).parameters)


def _refuse_unknown_settings(names: list[str], known: Collection[str]) -> None:
    for name in (name.replace("-", "_") for name in names):
        if name in _LAUNCHER_KEYS:
            raise ValueError(
                f"{name} is for a launcher: start the ranks with `torchrun --nproc_per_node N "
                "-m softtarget_ext ...` or `accelerate launch -m softtarget_ext ...`"
            )
        if name in _CAPTURE_KEYS:
            raise ValueError(f"{name} can be given only as a flag: `softtarget capture --{name}`")
    _refuse_unknown("setting", names, known)


def _refuse_unknown(kind: str, names: Iterable[str], known: Collection[str]) -> None:
    """Names the key alone, since its value may be an access token."""
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1)
            hint = f": did you mean {close[0]!r}?" if close else ""
            raise ValueError(f"unknown {kind} {name!r}{hint}")
