"""What distillation from stored draws costs: python -m benchmarks.distillation book.txt

Contenders take turns, so that a noisy machine hits them all alike. A ratio is the median of the
turns' own ratios.
"""

import argparse
import contextlib
import functools
import io
import itertools
import json
import multiprocessing
import platform
import re
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow.parquet as pq
import torch
import torch.nn.functional as F
import transformers as hf
import trl
from datasets import Dataset
from torch import Tensor, nn
from torch.utils.data import DataLoader
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

from softtarget_ext import DistillationLoss
from softtarget_ext.integrations.transformers import add_teacher_draws
from softtarget_ext.integrations.transformers._capture import PARQUET_OPTIONS
from softtarget_ext.integrations.transformers._draws import DrawsCollator, without_draws
from softtarget_ext.integrations.transformers._tasks import Task
from softtarget_ext.integrations.trl import SoftTargetSFTTrainer

from .results import table

DRAWS, GAMMA = 64, 0.5
CAPTURE_BATCH, TRAINING_BATCH, READING_BATCH = 2, 4, 8  # in sequences
READING_LENGTH = 1024
TINY_CLASSES, TINY_LENGTH, TINY_BATCH = 512, 128, 32  # of the model whose memory is measured

Figures = dict[str, list[float]]  # each contender's, turn by turn


class Workload:
    """The models and the text. Each is made once, for the first part that needs it."""

    def __init__(self, options: argparse.Namespace, folder: Path) -> None:
        self.options, self.folder = options, folder

    @functools.cached_property
    def teacher(self) -> nn.Module:
        return self.load(self.options.teacher)

    @functools.cached_property
    def tokenizer(self) -> Any:
        return hf.AutoTokenizer.from_pretrained(self.options.teacher)

    @functools.cached_property
    def items(self) -> Dataset:
        count, length = self.options.sequences, self.options.length
        text = self.options.text.read_text(encoding="utf-8")
        tokens = self.tokenizer(text, truncation=True, max_length=count * length)["input_ids"]
        if len(tokens) < count * length:
            sys.exit(f"{self.options.text} must have {count * length} tokens, got {len(tokens)}")
        sequences = np.reshape(tokens, (count, length)).tolist()
        return Dataset.from_dict({"input_ids": sequences, "labels": sequences})

    @functools.cached_property
    def with_draws(self) -> Dataset:
        return self.capture()

    def capture(self) -> Dataset:
        return add_teacher_draws(self.items, self.teacher, draws=DRAWS, batch_size=CAPTURE_BATCH)

    def load(self, name: str) -> nn.Module:
        return hf.AutoModelForCausalLM.from_pretrained(name).to(self.options.device)

    def seconds(self, contenders: dict[str, Callable[[], Any]], turns: int) -> Figures:
        device, times = torch.get_device_module(self.options.device), {n: [] for n in contenders}
        for turn in range(turns):
            for name in list(contenders)[:: -1 if turn % 2 else 1]:  # none always goes first
                device.synchronize()
                start = time.perf_counter()
                contenders[name]()
                device.synchronize()
                times[name].append(time.perf_counter() - start)
        return times


# ---- A training step -----------------------------------------------------------------------------


class ChunkedLabelsTrainer(trl.SFTTrainer):
    """The labels alone, through this package's fused head."""

    def compute_loss(self, model: Any, inputs: dict[str, Tensor], **_: Any) -> Tensor:
        labels, head = inputs.pop("labels")[:, 1:], model.get_output_embeddings()
        hidden = model.base_model(**inputs, use_cache=False).last_hidden_state[:, :-1]
        return DistillationLoss().linear(hidden, head.weight, labels, None, linear_bias=head.bias)


class LiveTeacherTrainer(trl.SFTTrainer):
    """The same blend as with draws, from both models' whole logits."""

    teacher: nn.Module

    def compute_loss(self, model: Any, inputs: dict[str, Tensor], **_: Any) -> Tensor:
        labels = inputs.pop("labels")[:, 1:].flatten()

        def log_probabilities(model: nn.Module) -> Tensor:
            return model(**inputs, use_cache=False).logits[:, :-1].log_softmax(2).flatten(0, 1)

        with torch.no_grad():
            target = log_probabilities(self.teacher).exp_()
        own = log_probabilities(model)
        return (1 - GAMMA) * F.nll_loss(own, labels) - GAMMA * (target * own).sum(1).mean()


def new_trainer(kind: type, model: nn.Module, data: Dataset, tokenizer: Any, **options: Any) -> Any:
    config = trl.SFTConfig(
        use_cpu=next(model.parameters()).is_cpu,
        bf16=False,
        gradient_checkpointing=False,
        lr_scheduler_type="constant",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **options,
    )
    trainer = kind(model, config, train_dataset=data, processing_class=tokenizer)
    trainer.remove_callback(hf.PrinterCallback)
    return trainer


def stepper(trainer: Any) -> Callable[[], None]:
    """One step of the trainer's loop at a time: it reads a batch, and updates the weights."""
    trainer.train()  # sets everything up, and warms it
    batches = itertools.chain.from_iterable(itertools.repeat(trainer.get_train_dataloader()))

    def step() -> None:
        trainer.training_step(trainer.model, next(batches))
        nn.utils.clip_grad_norm_(trainer.model.parameters(), trainer.args.max_grad_norm)
        trainer.optimizer.step()
        trainer.model.zero_grad()

    return step


def measure_step(work: Workload) -> Figures:
    contenders = {
        f"{DRAWS} stored draws": (SoftTargetSFTTrainer, work.with_draws),
        "Labels alone, TRL's chunked head": (trl.SFTTrainer, work.items),
        "Labels alone, our chunked head": (ChunkedLabelsTrainer, work.items),
        "Live teacher": (LiveTeacherTrainer, work.items),
    }
    options = {"max_steps": 1, "per_device_train_batch_size": TRAINING_BATCH}
    steps = {}
    for name, (kind, data) in contenders.items():
        student = work.load(work.options.student)
        trainer = new_trainer(
            kind, student, data, work.tokenizer, output_dir=str(work.folder), **options
        )
        if kind is LiveTeacherTrainer:
            trainer.teacher = work.teacher
        steps[name] = stepper(trainer)
    return work.seconds(steps, work.options.turns)


# ---- Capture, and its result ---------------------------------------------------------------------


def measure_capture(work: Workload) -> Figures:
    batches = torch.tensor(work.items["input_ids"][:], device=work.options.device)

    @torch.no_grad()
    def forward(tokens: Tensor = batches) -> None:
        for batch in tokens.split(CAPTURE_BATCH):
            work.teacher(batch, use_cache=False)

    def capture() -> None:
        work.with_draws = work.capture()

    forward(batches[:CAPTURE_BATCH])
    contenders = {"`add_teacher_draws`": capture, "The teacher's forward pass": forward}
    return work.seconds(contenders, (work.options.turns + 1) // 2)  # each turn is many batches


def measure_disk(work: Workload) -> Figures:
    data, ours, default = work.with_draws, io.BytesIO(), io.BytesIO()
    pq.write_table(data.data.table, ours, **PARQUET_OPTIONS)
    data.to_parquet(default)
    sizes = {
        "Parquet, as `softtarget capture` writes it": ours.tell(),
        "Parquet, by `to_parquet`": default.tell(),
        "Arrow, as by `save_to_disk`": Path(data.cache_files[0]["filename"]).stat().st_size,
    }
    return {name: [size / (len(data) * work.options.length)] for name, size in sizes.items()}


def measure_reading(work: Workload) -> Figures:
    """The real draws are repeated, and joined into long sequences."""
    tokens = len(work.items) * work.options.length
    copies = -(-work.options.reading_tokens // tokens)
    data = datasets.concatenate_datasets([work.with_draws] * copies)
    data = trl.pack_dataset(data, READING_LENGTH, "wrapped")
    data.save_to_disk(work.folder / "arrow")
    file = work.folder / "draws.parquet"
    pq.write_table(data.data.table, file, row_group_size=256, **PARQUET_OPTIONS)
    stored = datasets.load_from_disk(work.folder / "arrow").shuffle(seed=0)
    stream = datasets.IterableDataset.from_parquet(str(file))
    collator, classes = DataCollatorForLanguageModeling(0), work.teacher.config.vocab_size

    def loader(dataset: Any) -> DataLoader:
        ours = DrawsCollator(dataset, collator, Task.CAUSAL, classes, None)
        return DataLoader(ours.loader_dataset(), READING_BATCH, collate_fn=ours)

    def read(batches: Iterable[Any]) -> None:
        assert sum(int(batch["attention_mask"].sum()) for batch in batches) == copies * tokens

    loaders = {
        "Draws, from Arrow, shuffled": loader(stored),
        "Draws, streamed from Parquet": loader(stream),
        "Labels alone, from Arrow, shuffled": DataLoader(
            without_draws(stored), READING_BATCH, collate_fn=collator
        ),
    }
    contenders = {name: functools.partial(read, each) for name, each in loaders.items()}
    contenders["The check before the first step"] = lambda: loader(stored)
    times = work.seconds(contenders, work.options.turns)
    return {name: [copies * tokens / 1e6 / each for each in own] for name, own in times.items()}


# ---- Memory --------------------------------------------------------------------------------------


def measure_memory(work: Workload) -> Figures:
    """With a tiny model, so that whatever grows with the data shows."""
    folders = []
    for times in (1, 10):
        folder, count = work.folder / f"{times}x", times * work.options.memory_tokens // TINY_LENGTH
        tokens = np.random.default_rng(0).integers(TINY_CLASSES, size=(count, TINY_LENGTH))
        Dataset.from_dict({"input_ids": tokens, "labels": tokens}).save_to_disk(folder / "tokens")
        folders.append(folder)
    train = functools.partial(peak_of_training, tokenizer=work.tokenizer)
    return {
        "Capture": in_new_processes(peak_of_capture, folders),
        "Training": in_new_processes(train, folders),
    }


def in_new_processes(job: Callable[[Path], float], folders: list[Path]) -> list[float]:
    """One for each folder. They run side by side, since they are not timed."""
    context = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        pools = [stack.enter_context(ProcessPoolExecutor(1, context, start_job)) for _ in folders]
        jobs = [pool.submit(job, folder) for pool, folder in zip(pools, folders, strict=True)]
        return [each.result() for each in jobs]


def start_job() -> None:
    quieten()
    torch.set_num_threads(1)


def peak_of_capture(folder: Path) -> float:
    with own_memory() as samples:
        data = datasets.load_from_disk(folder / "tokens")
        data = add_teacher_draws(data, tiny_model(), draws=DRAWS, batch_size=TINY_BATCH)
    data.save_to_disk(folder / "draws")
    return max(samples)


def peak_of_training(folder: Path, tokenizer: Any) -> float:
    options = {"output_dir": str(folder), "per_device_train_batch_size": TINY_BATCH}
    with own_memory() as samples:
        data = datasets.load_from_disk(folder / "draws")
        kind = SoftTargetSFTTrainer
        new_trainer(kind, tiny_model(), data, tokenizer, num_train_epochs=1, **options).train()
    return max(samples)


def tiny_model() -> nn.Module:
    torch.manual_seed(0)
    config = hf.GPT2Config(vocab_size=TINY_CLASSES, n_embd=16, n_layer=1, n_head=1, attn_pdrop=0.0)
    return hf.GPT2LMHeadModel(config)


@contextlib.contextmanager
def own_memory() -> Iterator[list[float]]:
    """Samples in MiB, on Linux. They leave out mapped files, whose pages the system takes back."""
    samples: list[float] = []
    is_done = threading.Event()

    def sample() -> None:
        while not samples or not is_done.wait(0.005):
            status = Path("/proc/self/status").read_text()
            samples.append(int(re.findall(r"RssAnon:\s*(\d+)", status)[0]) / 1024)

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield samples
    finally:
        is_done.set()
        thread.join()


# ---- The report ----------------------------------------------------------------------------------


def times_table(figures: Figures) -> str:
    """The first contender is ours."""
    name, ours = next(iter(figures.items()))
    rows = {}
    for contender, times in figures.items():
        ratios = [own / other for own, other in zip(ours, times, strict=True)]
        ratio = f"{statistics.median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})"
        rows[contender] = [f"{statistics.median(times):.3f}", "" if contender == name else ratio]
    return table(["Seconds", "The first row's time over this"], rows)


def medians_table(unit: str, figures: Figures) -> str:
    return table([unit], {name: [f"{statistics.median(f):.1f}"] for name, f in figures.items()})


def memory_table(figures: Figures) -> str:
    rows = {name: [f"{a:.0f}", f"{b:.0f}", f"{b / a:.2f}×"] for name, (a, b) in figures.items()}
    return table(["Peak MiB", "At ten times the data", "Ratio"], rows)


# Capture comes first, since the next parts use its result.
PARTS = {
    "capture": (measure_capture, times_table, "Capture: at most 1.15× the forward pass"),
    "disk": (
        measure_disk,
        functools.partial(medians_table, "Bytes a token"),
        "On disk, with the tokens and labels: at most 100 bytes a token",
    ),
    "reading": (
        measure_reading,
        functools.partial(medians_table, "Million tokens a second"),
        "Reading and collating: at least 2 million tokens a second",
    ),
    "step": (measure_step, times_table, "A training step: at most 1.05× that with labels alone"),
    "memory": (measure_memory, memory_table, "Memory: the same at ten times the data"),
}


def setup_of(options: argparse.Namespace) -> dict[str, Any]:
    is_gpu = options.device == "cuda"
    processors = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "processor": next(iter(processors), platform.machine()),
        **({"gpu": torch.cuda.get_device_name()} if is_gpu else {}),
        "threads": torch.get_num_threads(),
        **{name: version(name) for name in ("torch", "transformers", "trl", "datasets")},
        **{
            name: value for name, value in vars(options).items() if name not in ("parts", "results")
        },
        "text": options.text.name,
    }


def quieten() -> None:
    datasets.disable_progress_bars()
    hf.logging.disable_progress_bar()
    hf.logging.set_verbosity_error()


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS, help="default: all")
    parser.add_argument(
        "--results",
        type=Path,
        default=Path("out/bench/distillation.json"),
        help="a run replaces only its own parts of this file",
    )
    parser.add_argument("--teacher", default="openai-community/gpt2", help="a name or a folder")
    parser.add_argument("--student", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="of those two")
    parser.add_argument("--sequences", type=int, default=32, help="how many the teacher reads")
    parser.add_argument("--length", type=int, default=128, help="tokens in a sequence")
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--reading-tokens", type=int, default=2**19)
    parser.add_argument("--memory-tokens", type=int, default=2**16, help="and ten times as many")
    options = parser.parse_args(arguments)

    saved = json.loads(options.results.read_text()) if options.results.exists() else {}
    options.results.parent.mkdir(parents=True, exist_ok=True)
    setup = setup_of(options)
    print(*(f"{name}: {value}" for name, value in setup.items()), sep=", ")
    with tempfile.TemporaryDirectory() as folder:
        work = Workload(options, Path(folder))
        for name, (measure, to_table, title) in PARTS.items():
            if name in options.parts:
                figures = measure(work)
                print(f"\n## {title}\n\n{to_table(figures)}", flush=True)
                saved[name] = {"setup": setup, "figures": figures}
                options.results.write_text(json.dumps(saved, indent=1) + "\n")


if __name__ == "__main__":
    quieten()
    main()
