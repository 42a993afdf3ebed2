"""The folder that ``capture`` writes and ``sft`` reads::

    softtarget.json      the manifest: how the data was made, and each file's rows
    .huggingface.yaml    the list of files, so that ``load_dataset`` fails if one is missing
    data/                the Parquet files; ``.unfinished/`` until the last is written

Each file gets its name in one rename, once it is on the disk, and so does ``data/``.
"""

import contextlib
import glob
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import datasets
import filelock
import pyarrow as pa
import pyarrow.parquet as pq
import yaml

from ..integrations.transformers._capture import PARQUET_OPTIONS
from ..integrations.transformers._column import COLUMNS
from .tokens import digest

FORMAT = 1
Manifest = Mapping[str, Any]

_MANIFEST, _CARD, _LOCK = "softtarget.json", ".huggingface.yaml", ".softtarget.lock"
_FINISHED, _UNFINISHED = "data", ".unfinished"
_STAMP = b"softtarget"  # in a file's metadata: the digest of the manifest's part that made it


def is_captured(path: Path) -> bool:
    return (path / _MANIFEST).is_file()


class Folder:
    def __init__(self, path: str) -> None:
        self.path = Path(path).expanduser()

    def read_manifest(self) -> Manifest:
        file = self.path / _MANIFEST
        try:
            manifest: Manifest = json.loads(file.read_bytes())
            number = manifest["format"]
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{file} is damaged") from error
        if number != FORMAT:
            raise ValueError(f"{file} has format {number}, and this release reads {FORMAT}")
        return manifest

    def load(self, split: str, streaming: bool) -> Any:
        """One split, with its own columns alone. Raises unless all its files are whole."""
        manifest, data = self.read_manifest(), self.path / _FINISHED
        if not data.is_dir():
            raise ValueError(f"{self.path} is unfinished: run its `softtarget capture` again")
        if split not in manifest["data"]:
            raise ValueError(
                f"{self.path} was captured with no evaluation split: set eval_strategy to 'no', "
                "or capture with this run's"
            )
        files = manifest["data"][split]["files"]
        for file in files:
            if fault := _fault(data, file, manifest):
                raise ValueError(f"{fault}: run its `softtarget capture` again to restore it")
        columns = manifest["data"][split]["columns"]
        return datasets.load_dataset(
            "parquet",
            data_files=[glob.escape(str(data.absolute() / file["name"])) for file in files],
            columns=[*columns, *COLUMNS] if split == "train" else columns,
            split="train",
            streaming=streaming,
        )

    def check_is_ours(self) -> None:
        """Refuse a folder that holds anything but a capture."""
        if self.path.exists() and not is_captured(self.path):
            if not self.path.is_dir():
                raise ValueError(f"{self.path} is a file: give a new folder")
            if others := set(os.listdir(self.path)) - {_LOCK, _temporary(Path(_MANIFEST)).name}:
                raise ValueError(
                    f"{self.path} holds other files, such as {min(others)}: give a new folder"
                )

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        self.path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.path / _LOCK)
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise ValueError(f"another `softtarget capture` is writing {self.path}") from None
        try:
            yield
        finally:
            lock.release()

    def begin(self, manifest: Manifest) -> None:
        """Make the folder ready for the files that it lacks. One rank calls this."""
        if is_captured(self.path):
            self.check_made_with(manifest)
        else:
            with _written(self.path / _MANIFEST) as file:
                file.write(json.dumps(manifest, indent=1).encode() + b"\n")
        if not (self.path / _CARD).exists():
            splits = [
                {"split": split, "path": [f"{_FINISHED}/{file['name']}" for file in data["files"]]}
                for split, data in manifest["data"].items()
            ]
            card = {"configs": [{"config_name": "default", "data_files": splits}]}
            with _written(self.path / _CARD) as file:
                file.write(yaml.safe_dump(card).encode())
        if not (self.path / _FINISHED).is_dir():
            (self.path / _UNFINISHED).mkdir(exist_ok=True)
        elif self.files_to_write(manifest):
            (self.path / _FINISHED).rename(self.path / _UNFINISHED)

    def check_made_with(self, manifest: Manifest) -> None:
        if not is_captured(self.path):
            raise ValueError(f"{self.path} must be on a file system that all ranks share")
        old, differences = self.read_manifest(), []
        for name, value in manifest["settings"].items():
            if old["settings"][name] != value:
                differences.append(f"{name}={old['settings'][name]!r} (now {value!r})")
        if old["teacher"]["digest"] != manifest["teacher"]["digest"]:
            differences.append(f"another teacher ({old['teacher']['name']} as it was then)")
        if old["tokenizer"] != manifest["tokenizer"]:
            differences.append("another tokeniser or chat template")
        if differences or old["data"] != manifest["data"]:
            raise ValueError(
                f"{self.path} was captured with {', '.join(differences) or 'other data'}: "
                "give a new folder"
            )

    def files_to_write(self, manifest: Manifest) -> list[str]:
        is_finished = (self.path / _FINISHED).is_dir()
        data = self.path / (_FINISHED if is_finished else _UNFINISHED)
        files = (file for split in manifest["data"].values() for file in split["files"])
        return [file["name"] for file in files if _fault(data, file, manifest)]

    def write(self, table: pa.Table, file: Mapping[str, Any], manifest: Manifest) -> None:
        # load_dataset refuses a column that the first split lacks, as with eval_packing alone.
        for name in (name for data in manifest["data"].values() for name in data["columns"]):
            if name not in table.column_names:
                table = table.append_column(name, pa.nulls(len(table), table["input_ids"].type))
        table = table.replace_schema_metadata({_STAMP: _stamp(file, manifest)})
        with _written(self.path / _UNFINISHED / file["name"]) as sink:
            pq.write_table(table, sink, **PARQUET_OPTIONS)

    def finish(self, manifest: Manifest) -> None:
        """One rank calls this, after all have written their files."""
        if missing := self.files_to_write(manifest):
            raise ValueError(f"{self.path / _UNFINISHED / missing[0]} has gone: run this again")
        if not (self.path / _FINISHED).is_dir():
            (self.path / _UNFINISHED).rename(self.path / _FINISHED)


def _stamp(file: Mapping[str, Any], manifest: Manifest) -> bytes:
    return digest([file, manifest["settings"], manifest["teacher"]["digest"]]).encode()


def _fault(data: Path, file: Mapping[str, Any], manifest: Manifest) -> str | None:
    path = data / file["name"]
    try:
        with path.open("rb") as source:
            metadata = pq.read_metadata(source).metadata or {}
    except FileNotFoundError:
        return f"{path} is missing"
    except pa.ArrowInvalid:
        return f"{path} is truncated or damaged"
    if metadata.get(_STAMP) != _stamp(file, manifest):
        return f"{path} is not the file that was captured"
    return None


def _temporary(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


@contextlib.contextmanager
def _written(path: Path) -> Iterator[BinaryIO]:
    with _temporary(path).open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
    _temporary(path).replace(path)
