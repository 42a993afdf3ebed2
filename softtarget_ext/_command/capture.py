"""``softtarget capture``: the data as ``sft`` would prepare it, with a teacher's draws.

A first pass over the samples cuts them into files, and the second runs the teacher. A file's
content depends on its own samples alone, so any rank of any run can write it.
"""

import argparse
import contextlib
import hashlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
import transformers
from tqdm.auto import tqdm

from .. import DistillationLoss
from ..integrations.transformers._capture import Capture
from . import tokens
from .config import Config, parse
from .folder import FORMAT, Folder, Manifest
from .preparation import Prepared, prepare

_COLUMNS = ("input_ids", "labels", "seq_lengths")  # all that TRL's collator reads
_INTEGERS = pa.list_(pa.int32())
_BATCHES_AT_ONCE = 8  # Capture sorts so many by length
# They are the student's. Each rank holds the whole teacher, in its own type.
_UNUSED_SETTINGS = {"bf16": False, "fp16": False, "deepspeed": None, "fsdp": None}


def capture(options: argparse.Namespace, keys: Mapping[str, Any], flags: list[str]) -> None:
    os.environ.update(ACCELERATE_USE_DEEPSPEED="false", ACCELERATE_USE_FSDP="false")
    config = parse(keys, flags, options.softtarget, **_UNUSED_SETTINGS)
    state, folder = config.training.distributed_state, Folder(options.output)
    folder.check_is_ours()
    _check_outside_data(folder, config.script.dataset_name)
    temperature = _temperature(options, config)

    source = {
        "revision": options.teacher_revision,
        "trust_remote_code": config.training.trust_remote_code,
    }
    teacher_tokenizer = transformers.AutoTokenizer.from_pretrained(options.teacher, **source)
    if teacher_tokenizer.vocab_size <= len(teacher_tokenizer.all_special_ids):
        raise ValueError(f"{options.teacher} has no tokeniser, so its tokens cannot be checked")
    prepared = prepare(config)
    num_tokens = tokens.count_shared_tokens(
        teacher_tokenizer, tokens.tokenizer_of(prepared.processing_class)
    )
    teacher = _load_teacher(options, config, source)
    # With no padding among the classes, the folder serves any student that has these tokens.
    num_classes = min(num_tokens, prepared.num_classes, teacher.config.get_text_config().vocab_size)
    add_draws = Capture(
        teacher,
        draws=options.draws,
        temperature=temperature,
        num_classes=num_classes,
        batch_size=options.batch_size,
    )
    settings = {name: getattr(config.training, name) for name in tokens.PREPARATION}
    settings |= {name: getattr(options, name) for name in ("max_samples", "tokens_per_file")}
    settings |= {"draws": options.draws, "temperature": temperature, "num_classes": num_classes}
    manifest: Manifest = {
        "format": FORMAT,
        "settings": settings,
        "teacher": _describe_teacher(teacher, options.teacher),
        "tokenizer": tokens.describe_tokenizer(
            prepared.processing_class, num_tokens, prepared.is_chat
        ),
        "stop_tokens": prepared.stop_tokens,
        "data": {split: _survey(prepared, split, settings) for split in prepared.splits},
    }

    with folder.locked() if state.is_main_process else contextlib.nullcontext():
        if state.is_main_process:
            folder.begin(manifest)
        state.wait_for_everyone()
        folder.check_made_with(manifest)
        missing = folder.files_to_write(manifest)
        state.wait_for_everyone()  # so that all ranks divide the same list
        if own := set(missing[state.process_index :: state.num_processes]):
            _write_files(own, folder, manifest, prepared, add_draws, options.batch_size, state)
        state.wait_for_everyone()
        if state.is_main_process:
            folder.finish(manifest)
    files = manifest["data"]["train"]["files"]
    state.print(
        f"{folder.path} holds draws for {sum(file['tokens'] for file in files):,} tokens in "
        f"{sum(file['rows'] for file in files):,} samples. Files written now: {len(missing)}"
    )
    state.wait_for_everyone()
    state.destroy_process_group()


def _check_outside_data(folder: Folder, dataset_name: str | None) -> None:
    if dataset_name and folder.path.resolve().is_relative_to(
        Path(dataset_name).expanduser().resolve()
    ):
        raise ValueError(f"--output must be outside {dataset_name}, or it would be read as data")


def _temperature(options: argparse.Namespace, config: Config) -> float:
    """That of the loss that ``sft`` will make of the same file, so that it cannot refuse later."""
    of_loss = config.softtarget.get("temperature", options.temperature)
    if options.temperature not in (None, of_loss):
        raise ValueError(f"--temperature is {options.temperature}, but softtarget's is {of_loss}")
    given = {} if of_loss is None else {"temperature": of_loss}
    return float(DistillationLoss(**config.softtarget | given).temperature)


def _load_teacher(options: argparse.Namespace, config: Config, source: dict[str, Any]) -> Any:
    state = config.training.distributed_state
    may_spread = state.num_processes == 1 and state.device.type == "cuda"
    loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
        options.teacher,
        dtype=options.teacher_dtype,
        device_map="auto" if may_spread else state.device,
        output_loading_info=True,
        **source,
    )
    teacher, report = loaded
    if missing := report["missing_keys"]:
        raise ValueError(
            f"{options.teacher} is not a whole causal language model: it lacks {min(missing)}"
        )
    if any(weight.is_meta for weight in teacher.parameters()):
        raise ValueError(f"{options.teacher} does not fit in the memory of the GPUs")
    return teacher


def _describe_teacher(teacher: Any, name: str) -> dict[str, str]:
    """It is known by its content, since a model may be moved, or trained further in its place."""
    settings = teacher.config.to_diff_dict()
    settings.pop("transformers_version", None)
    digest = hashlib.sha256(tokens.digest(settings).encode())
    for _, weight in sorted(teacher.state_dict().items()):
        digest.update(weight.contiguous().flatten().view(torch.uint8).cpu().numpy())
    is_local = Path(name).is_dir()
    return {"name": Path(name).resolve().name if is_local else name, "digest": digest.hexdigest()}


def _survey(prepared: Prepared, split: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The manifest's entry for a split."""
    files, columns = [], []
    for name, samples in _cut_into_files(prepared, split, settings):
        files.append(_describe_file(name, samples))
        columns = samples.column_names
        largest = pc.max(pc.list_flatten(samples["input_ids"])).as_py() or 0
        if split == "train" and largest >= settings["num_classes"]:
            token = tokens.tokenizer_of(prepared.processing_class).convert_ids_to_tokens(largest)
            raise ValueError(
                f"the data has token {largest} ({token!r}), but the teacher and the student share "
                f"only the first {settings['num_classes']}"
            )
    if not files:
        raise ValueError(f"no sample of the {split} split has a label within max_length")
    return {"columns": columns, "files": files}


def _cut_into_files(
    prepared: Prepared, split: str, settings: Mapping[str, Any]
) -> Iterator[tuple[str, pa.Table]]:
    """Each file ends with the sample that brings it to ``tokens_per_file``."""
    held: list[pa.Table] = []
    number, room = 0, settings["tokens_per_file"]
    for batch in _batches(prepared.splits[split], settings["max_samples"]):
        while len(batch):
            ends = pc.list_value_length(batch["input_ids"]).to_numpy().cumsum(dtype=np.int64)
            count = min(int(ends.searchsorted(room)) + 1, len(batch))
            held.append(batch.slice(0, count))
            batch, room = batch.slice(count), room - int(ends[count - 1])
            if room <= 0:
                yield f"{split}-{number:05}.parquet", pa.concat_tables(held).combine_chunks()
                held, number, room = [], number + 1, settings["tokens_per_file"]
    if held:
        yield f"{split}-{number:05}.parquet", pa.concat_tables(held).combine_chunks()


def _batches(dataset: Any, max_samples: int | None) -> Iterator[pa.Table]:
    count = 0
    for batch in dataset.with_format("arrow").iter(256):
        if max_samples is not None:
            batch = batch.slice(0, max_samples - count)
        names = [name for name in _COLUMNS if name in batch.column_names]
        if "input_ids" not in names:
            raise ValueError("with skip_prepare_dataset, the data must have input_ids")
        yield pa.table({name: batch[name].cast(_INTEGERS) for name in names})
        count += len(batch)
        if count == max_samples:
            return


def _describe_file(name: str, samples: pa.Table) -> dict[str, Any]:
    digest = hashlib.sha256()
    for column in samples.columns:
        digest.update(pc.list_value_length(column).to_numpy())
        digest.update(pc.list_flatten(column).to_numpy())
    size = {"rows": len(samples), "tokens": _count_tokens(samples)}
    return {"name": name, **size, "digest": digest.hexdigest()}


def _count_tokens(samples: pa.Table) -> int:
    return len(pc.list_flatten(samples["input_ids"]))


def _write_files(
    names: set[str],
    folder: Folder,
    manifest: Manifest,
    prepared: Prepared,
    add_draws: Capture,
    batch_size: int,
    state: Any,
) -> None:
    files = manifest["data"]["train"]["files"]
    progress = tqdm(
        desc="Drawing from the teacher" + f", rank {state.process_index}" * state.use_distributed,
        total=sum(file["tokens"] for file in files if file["name"] in names),
        unit=" tokens",
        unit_scale=True,
        position=state.local_process_index,
    )
    with progress:
        for split, data in manifest["data"].items():
            first_row = 0
            cut = _cut_into_files(prepared, split, manifest["settings"])
            for file, (name, samples) in zip(data["files"], cut, strict=False):
                if name in names:
                    if _describe_file(name, samples) != file:
                        raise ValueError("the data changed while it was being captured")
                    if split == "train":  # evaluation needs no draws
                        step, parts = _BATCHES_AT_ONCE * batch_size, []
                        for start in range(0, len(samples), step):
                            parts.append(add_draws(samples.slice(start, step), first_row + start))
                            progress.update(_count_tokens(parts[-1]))
                        samples = pa.concat_tables(parts)
                    folder.write(samples, file, manifest)
                first_row += file["rows"]
