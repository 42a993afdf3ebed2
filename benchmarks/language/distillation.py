"""A small student learns for one epoch from labels, a teacher, its draws, or its top classes."""

import functools
import itertools
import math
import time
from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import Literal

import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GPT2Config, GPT2Model

from softtarget_ext import DistillationLoss
from softtarget_ext.functional import draw_classes

from ..finetuning.optimizer import Optimizer
from ..paper.training import calibration_error
from ..results import Result
from .text import IGNORED, LENGTH, Corpus, Examples, as_prose

SEQUENCES = {"train": 1536, "validation": 128, "test": 256}
WIDTH = 64
_BATCH_SIZE = 4
_ROWS_PER_CHUNK = 512

Loss = Callable[[Tensor, Examples, Tensor], Tensor]  # of logits, their batch and its places


@dataclass(frozen=True)
class Setting:
    target: Literal["labels", "teacher", "draws", "top", "top and rest"]
    learning_rate: float
    gamma: float = 0.0
    label_smoothing: float = 0.0
    draws: int = 0  # the top classes take as many bytes as these would
    seed: int = 0
    tested: bool = False

    dataset = "wikitext"


class Student(nn.Module):
    """A GPT-2 of two blocks, whose embeddings start as the teacher's principal components."""

    def __init__(self, class_of: Tensor, embeddings: Tensor) -> None:
        super().__init__()
        classes, width = embeddings.shape
        self._ids = class_of.where(class_of != IGNORED, classes)  # rarer tokens share one input
        no_dropout = dict.fromkeys(("embd_pdrop", "attn_pdrop", "resid_pdrop"), 0.0)
        config = GPT2Config(
            vocab_size=classes + 1,
            n_positions=LENGTH,
            n_embd=width,
            n_layer=2,
            n_head=2,
            activation_function="gelu_pytorch_tanh",
            bos_token_id=None,
            eos_token_id=None,
            use_cache=False,
            **no_dropout,
        )
        self.body = GPT2Model(config)
        self.body.wte.weight.data[:-1] = embeddings

    def forward(self, batch: Examples) -> Tensor:
        hidden = self.body(self._ids[batch.inputs]).last_hidden_state
        return F.linear(hidden[batch.labels != IGNORED], self.body.wte.weight[:-1])


class Task:
    """The teacher runs once over the text, and ``cache`` keeps its hidden states."""

    def __init__(self, root: Path, model: str, cache: Path) -> None:
        self._corpus = corpus = Corpus(root, model, as_prose)
        self.splits = {name: corpus.sample(name, count) for name, count in SEQUENCES.items()}
        if not cache.exists():
            hidden = {
                name: torch.cat([*map(self._teacher_hidden, self.splits[name].batches())])
                for name in ("train", "test")
            }
            cache.parent.mkdir(parents=True, exist_ok=True)
            torch.save(hidden, cache.with_suffix(".part"))
            cache.with_suffix(".part").rename(cache)
        self.teacher = {
            name: F.linear(hidden, corpus.head).softmax(1)
            for name, hidden in torch.load(cache).items()
        }
        centred = corpus.head - corpus.head.mean(0)
        components = centred @ torch.linalg.svd(centred, full_matrices=False).Vh[:WIDTH].T
        self._embeddings = components * (0.1 / components.std())
        self.drawn, self.top = functools.cache(self._drawn), functools.cache(self._top)
        self._trained = functools.cache(self._train)

    def run(self, setting: Setting) -> Result:
        student = self._trained(replace(setting, tested=False))
        validation = self.splits["validation"]
        loss = F.nll_loss(predict(student, validation), validation.targets).item()
        if not setting.tested:
            return {"validation_loss": [loss]}
        return {
            "validation_loss": [loss],
            "test": self.score(predict(student, self.splits["test"])),
        }

    def score(self, log_probabilities: Tensor) -> dict[str, float]:
        labels = self.splits["test"].targets
        confidence, predicted = log_probabilities.max(1)
        correct = (predicted == labels).float()
        divergence = F.kl_div(log_probabilities, self.teacher["test"], reduction="batchmean")
        return {
            "loss": F.nll_loss(log_probabilities, labels).item(),
            "calibration_error": calibration_error(confidence.exp(), correct).item(),
            "divergence": divergence.item(),
        }

    def costs(self, settings: dict[str, Setting], steps: int) -> dict[str, Result]:
        """What each setting stores, and its median step. The settings take their steps in turn."""
        trainings = {
            name: self._steps(self._new_student(s), s, self._loss(s, is_live=True))
            for name, s in settings.items()
        }
        seconds: dict[str, list[float]] = {name: [] for name in settings}
        for _, name in itertools.product(range(steps), settings):
            start = time.process_time()
            next(trainings[name])
            seconds[name].append(time.process_time() - start)
        return {
            name: {"step_ms": round(1000 * median(seconds[name]), 1), **self._storage(setting)}
            for name, setting in settings.items()
        }

    def _storage(self, setting: Setting) -> Result:
        if not setting.draws:
            return {}
        is_drawn = setting.target == "draws"
        columns = [self.drawn(setting.draws, 0)] if is_drawn else self.top(setting.draws)
        return {"entries": columns[0].shape[1], "bytes": round(bytes_per_row(*columns), 1)}

    def _teacher_hidden(self, batch: Examples) -> Tensor:
        hidden = self._corpus.model.transformer(batch.inputs, use_cache=False).last_hidden_state
        return hidden[batch.labels != IGNORED]

    def _drawn(self, draws: int, seed: int) -> Tensor:
        generator = torch.Generator().manual_seed(seed)
        chunks = self.teacher["train"].split(_ROWS_PER_CHUNK)
        return torch.cat([draw_classes(p.log(), draws, generator=generator) for p in chunks])

    def _top(self, draws: int) -> tuple[Tensor, Tensor]:
        """The fewest top classes, with float16 probabilities, that take the bytes of ``draws``."""
        values, classes = self.teacher["train"].topk(min(draws, len(self._embeddings)))

        def first(count: int) -> tuple[Tensor, Tensor]:
            return classes[:, :count].int(), values[:, :count].half()

        size = bytes_per_row(self.drawn(draws, 0))
        counts = range(classes.shape[1])
        return first(bisect_left(counts, size, lo=1, key=lambda k: bytes_per_row(*first(k))))

    def _loss(self, setting: Setting, is_live: bool = False) -> Loss:
        gamma = setting.gamma
        if setting.target == "labels":
            smoothing = setting.label_smoothing
            return lambda z, batch, _: F.cross_entropy(z, batch.targets, label_smoothing=smoothing)
        if setting.target == "draws":
            criterion, drawn = (
                DistillationLoss(gamma=gamma),
                self.drawn(setting.draws, setting.seed),
            )
            return lambda z, batch, places: criterion(z, batch.targets, drawn[places])
        top = self.top(setting.draws) if setting.draws else None

        def blended(logits: Tensor, batch: Examples, places: Tensor) -> Tensor:
            log_student = logits.log_softmax(1)
            if top:
                has_rest = setting.target == "top and rest"
                taught = top_loss(log_student, top[0][places], top[1][places], has_rest)
            elif is_live:
                teacher = F.linear(self._teacher_hidden(batch), self._corpus.head).softmax(1)
                taught = -(teacher * log_student).sum(1)
            else:
                taught = -(self.teacher["train"][places] * log_student).sum(1)
            return (1 - gamma) * F.nll_loss(log_student, batch.targets) + gamma * taught.mean()

        return blended

    def _new_student(self, setting: Setting) -> Student:
        torch.manual_seed(setting.seed)
        return Student(self._corpus.class_of, self._embeddings)

    def _train(self, setting: Setting) -> Student:
        student = self._new_student(setting)
        for _ in self._steps(student, setting, self._loss(setting)):
            pass
        return student

    def _steps(self, student: Student, setting: Setting, loss: Loss) -> Iterator[None]:
        train = self.splits["train"]
        steps = math.ceil(len(train.labels) / _BATCH_SIZE)
        optimizer = Optimizer(student, setting.learning_rate, steps, warm_up=steps // 10)
        for batch, places in train.shuffled(
            _BATCH_SIZE, torch.Generator().manual_seed(setting.seed)
        ):
            optimizer.descend(loss(student(batch), batch, places))
            yield


@torch.no_grad()
def predict(student: Student, examples: Examples) -> Tensor:
    return torch.cat([student(batch).log_softmax(1) for batch in examples.batches()])


def top_loss(log_student: Tensor, classes: Tensor, teacher: Tensor, has_rest: bool) -> Tensor:
    """Each row's cross-entropy against the top classes: renormalised, or with the rest as one."""
    log_top, teacher = log_student.gather(1, classes.long()), teacher.float()
    loss, mass = -(teacher * log_top).sum(1), teacher.sum(1)
    if not has_rest:
        return loss / mass
    student_rest = (1 - log_top.exp().sum(1)).clamp(min=1e-6)
    return loss - (1 - mass).clamp(min=0) * student_rest.log()


def bytes_per_row(*columns: Tensor) -> float:
    """In Parquet with zstd, as ``softtarget capture`` writes it."""
    lists = {
        str(number): pa.FixedSizeListArray.from_arrays(column.flatten().numpy(), column.shape[1])
        for number, column in enumerate(columns)
    }
    file = pa.BufferOutputStream()
    pq.write_table(pa.table(lists), file, compression="zstd")
    return file.tell() / len(columns[0])
