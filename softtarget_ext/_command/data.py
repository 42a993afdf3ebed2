"""The data that ``trl sft`` would load, and local files."""

import glob
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
import pyarrow.compute as pc
import trl
from datasets import load_dataset
from datasets.arrow_writer import SchemaInferenceError
from datasets.exceptions import DatasetGenerationError
from transformers import set_seed

from ..integrations.transformers._loss import assigned
from .config import Config
from .folder import is_captured

Splits = dict[str, Any]  # "train", and "test" if the run evaluates: data sets or streams

_BUILDERS = {
    ".arrow": "arrow",
    ".csv": "csv",
    ".json": "json",
    ".jsonl": "json",
    ".ndjson": "json",
    ".parquet": "parquet",
    ".txt": "text",
}


def split_names(config: Config) -> list[str]:
    return ["train"] if config.training.eval_strategy == "no" else ["train", "test"]


def load_splits(config: Config) -> Splits:
    script, mixture = config.script, config.mixture
    if mixture.datasets and script.dataset_name:
        # TRL would ignore the name, so a mistyped folder of draws would train with no teacher.
        raise ValueError(
            f"give datasets or dataset_name, not both: {script.dataset_name} is not a folder "
            "from `softtarget capture`, which alone takes the place of datasets"
        )
    if mixture.datasets:
        if mixture.streaming and mixture.test_split_size is not None:
            raise ValueError("test_split_size cannot split a stream: turn streaming off")
        set_seed(config.training.seed)  # or each rank, and each run, holds out other samples
        with assigned(datasets, load_dataset=_load):  # so that its entries are read alike
            loaded = trl.get_dataset(mixture)
    elif script.dataset_name:
        loaded = _load(
            script.dataset_name, name=script.dataset_config, streaming=script.dataset_streaming
        )
    else:
        raise ValueError("dataset_name or datasets must name the data")

    splits = {}
    for split in split_names(config):
        name = getattr(script, f"dataset_{split}_split")
        if name not in loaded:
            raise ValueError(
                f"the data has no split {name!r}, only {list(map(str, loaded))}: set "
                f"dataset_{split}_split" + ", or datasets with test_split_size" * (split == "test")
            )
        _check_columns(loaded[name], name, config.training.dataset_text_field)
        splits[split] = loaded[name]
    return splits


def _load(path: str, data_files: Any = None, split: str | None = None, **options: Any) -> Any:
    """As ``datasets.load_dataset``, where ``path`` may also be a file."""
    source, streaming = data_files or path, options.pop("streaming")
    options["data_files"] = _literal(data_files)
    local = Path(path).expanduser()
    # A part of such a folder, or a mixture with it, would be prepared again and not checked.
    for folder in (local, *local.parents[:2]) if local.exists() else ():
        if is_captured(folder):
            raise ValueError(
                f"{folder} is a folder from `softtarget capture`, which only sft reads, "
                "whole and as dataset_name"
            )
    if local.is_file():
        path, options["data_files"] = _builder_for(path, [local]), _literal(str(local))
    elif local.is_dir() and path not in _BUILDERS.values():
        path = str(local)
        if glob.has_magic(str(local.resolve())):  # datasets would read it as a pattern
            options["data_dir"] = _literal(str(local / (options.get("data_dir") or "")))
            path = _builder_for(path, sorted(local.rglob("*")))
    elif "://" not in path and (path.startswith((".", "/", "~")) or local.suffix in _BUILDERS):
        raise FileNotFoundError(f"there is no file or folder {path}")

    is_text = path == "text" or (
        local.is_dir() and datasets.load_dataset_builder(path, **options).name == "text"
    )
    if is_text:
        options["encoding"] = "utf-8-sig"
    try:
        loaded = load_dataset(path, split=split, streaming=streaming, **options)
    except (DatasetGenerationError, pa.ArrowInvalid) as error:
        if isinstance(error.__cause__, SchemaInferenceError):
            raise ValueError(f"{source} has no samples") from None
        raise ValueError(f"cannot read {source}") from error
    except StopIteration:  # from an empty JSON file
        raise ValueError(f"{source} has no samples") from None
    return loaded.filter(_has_text) if is_text else loaded


def _has_text(sample: dict[str, str]) -> bool:
    return any(text.strip() for text in sample.values())


def _literal(files: Any) -> Any:
    """``data_files``, in which the name of something that exists is not read as a pattern."""
    if isinstance(files, dict):
        return {split: _literal(entry) for split, entry in files.items()}
    if isinstance(files, list):
        return [_literal(entry) for entry in files]
    if isinstance(files, str) and (local := Path(files).expanduser()).exists():
        return glob.escape(str(local.absolute()))
    return files


def _builder_for(path: str, files: list[Path]) -> str:
    # Not only the last suffix, since datasets opens compressed files.
    for suffix in (suffix.lower() for file in files for suffix in reversed(file.suffixes)):
        if suffix in _BUILDERS:
            return _BUILDERS[suffix]
    raise ValueError(f"cannot tell the format of {path}: names must end in {', '.join(_BUILDERS)}")


def _check_columns(dataset: Any, name: str, text_field: str) -> None:
    """TRL would fail on these with a bare ``KeyError`` or the like."""
    sample = next(iter(dataset), None)
    if sample is None:
        raise ValueError(f"the split {name!r} has no samples")
    layouts = ["input_ids"], ["prompt", "completion"], ["messages"], ["conversations"], [text_field]
    columns = next((layout for layout in layouts if set(layout) <= set(sample)), None)
    if columns is None:
        raise ValueError(
            f"the split {name!r} has the columns {list(sample)}, and needs {text_field!r}, "
            "'messages', or 'prompt' and 'completion': name its text with dataset_text_field"
        )
    for column in columns:
        if not isinstance(sample[column], str | list):
            raise ValueError(
                f"the {column!r} of the split {name!r} must be text, but reads as "
                f"{sample[column]!r}"
            )
    if isinstance(dataset, datasets.Dataset):
        start = 0
        for batch in dataset.select_columns(columns).with_format("arrow").iter(1000):
            for column in columns:
                if batch[column].null_count:
                    row = start + pc.index(batch[column].is_null(), True).as_py()
                    raise ValueError(f"sample {row + 1} of the split {name!r} has no {column!r}")
            start += len(batch)
