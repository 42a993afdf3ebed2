"""The data sets, and the pretrained model that each one fine-tunes.

A model's lower layers are frozen, so a task computes their output once. Only the top is trained.
"""

import copy
import csv
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoTokenizer, BertModel, GPT2LMHeadModel

from ..paper.training import flip_labels
from .studies import Setting

QUESTION_LENGTH = 32
SEQUENCE_LENGTH = 64
_VALIDATION_QUESTIONS = 768
_SEQUENCES = {"validation": 48, "test": 128, "other": 16}
_TRAINED_BLOCKS = 2


class Examples(NamedTuple):
    hidden: Tensor  # the frozen layers' output, [examples, positions, width]
    lengths: Tensor  # the positions of each example that are not padding
    labels: Tensor  # [examples], or [examples, positions]

    def select(self, index: Tensor) -> "Examples":
        lengths = self.lengths[index]
        return Examples(self.hidden[index, : int(lengths.max())], lengths, self.labels[index])


class Top(nn.Module):
    """The trained part of a model. A call on ``Examples`` returns the input of ``head``."""

    head: nn.Linear
    bfloat16 = False

    def use_bfloat16(self) -> None:
        self.bfloat16 = True
        if not self.head.weight.requires_grad:  # autocast would convert it again at every step
            self.head.bfloat16()

    def autocast(self) -> torch.autocast:
        return torch.autocast("cpu", torch.bfloat16, enabled=self.bfloat16)


class Task(Protocol):
    def splits(self, setting: Setting) -> dict[str, Examples]:
        """``train``, ``validation``, and the splits that are only scored."""

    def top(self) -> Top:
        """A new copy of the pretrained top."""


def read_questions(root: Path, split: str) -> list[dict[str, str]]:
    """Each row's ``text`` and ``category``."""
    with (root / "banking77" / f"{split}.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


class Banking77:
    """A BERT encoder that classifies BANKING77's questions by its first token.

    It trains on the start of the shuffled training split, and validates on its end.
    """

    def __init__(self, root: Path, model: str) -> None:
        self._tokenizer = AutoTokenizer.from_pretrained(model)
        self._model = BertModel.from_pretrained(model).requires_grad_(False)
        self._top_layer = self._model.encoder.layer.pop(-1)
        questions = read_questions(root, "train")
        self._classes = sorted({question["category"] for question in questions})
        order = torch.randperm(len(questions), generator=torch.Generator().manual_seed(0))
        shuffled = [questions[number] for number in order]
        self._pool = shuffled[:-_VALIDATION_QUESTIONS]
        self._train: dict[int, Examples] = {}
        self._held_out = {
            "validation": self._encode(shuffled[-_VALIDATION_QUESTIONS:]),
            "test": self._encode(read_questions(root, "test")),
        }

    def splits(self, setting: Setting) -> dict[str, Examples]:
        if setting.samples not in self._train:
            self._train[setting.samples] = self._encode(self._pool[: setting.samples])
        train, generator = self._train[setting.samples], torch.Generator().manual_seed(setting.seed)
        labels = flip_labels(train.labels, setting.flipped, generator, len(self._classes))
        return {"train": train._replace(labels=labels), **self._held_out}

    def top(self) -> Top:
        return _TopLayer(self._top_layer, len(self._classes))

    def _encode(self, questions: list[dict[str, str]]) -> Examples:
        texts = [question["text"] for question in questions]
        tokens = self._tokenizer(texts, truncation=True, max_length=QUESTION_LENGTH)["input_ids"]
        lengths = torch.tensor([len(row) for row in tokens])
        hidden = torch.zeros(len(texts), QUESTION_LENGTH, self._model.config.hidden_size)
        for length in lengths.unique():  # a batch of one length needs no padding
            rows = (lengths == length).nonzero()[:, 0]
            batch = torch.tensor([tokens[row] for row in rows])
            hidden[rows, :length] = self._model(batch).last_hidden_state
        labels = [self._classes.index(question["category"]) for question in questions]
        return Examples(hidden, lengths, torch.tensor(labels))


class _TopLayer(Top):
    """BERT's last layer at the first position alone, which is all that the head reads."""

    def __init__(self, layer: nn.Module, classes: int) -> None:
        super().__init__()
        self.layer = copy.deepcopy(layer).requires_grad_()
        self.dropout = nn.Dropout()
        self.head = nn.Linear(layer.output.dense.out_features, classes)

    def forward(self, examples: Examples) -> Tensor:
        hidden, first = examples.hidden, examples.hidden[:, :1]
        attention = self.layer.attention.self
        query, key, value = (
            part.unflatten(2, (attention.num_attention_heads, -1)).transpose(1, 2)
            for part in (attention.query(first), attention.key(hidden), attention.value(hidden))
        )
        is_token = torch.arange(hidden.shape[1]) < examples.lengths[:, None, None, None]
        dropout = attention.dropout.p if self.training else 0.0
        attended = F.scaled_dot_product_attention(query, key, value, is_token, dropout)
        attended = self.layer.attention.output(attended.transpose(1, 2).flatten(2), first)
        return self.dropout(self.layer.feed_forward_chunk(attended)[:, 0])


class WikiText:
    """A GPT-2 model on WikiText-2, with BANKING77's questions as text of another kind.

    A seed draws its training text from the first half of ``valid.txt``. The rest validates.
    """

    def __init__(self, root: Path, model: str) -> None:
        self._tokenizer = AutoTokenizer.from_pretrained(model)
        self._model = GPT2LMHeadModel.from_pretrained(model, attn_implementation="sdpa")
        self._model.requires_grad_(False)
        folder = root / "wikitext-2"
        self._pool, validation = self._cut((folder / "valid.txt").read_text("utf-8")).chunk(2)
        questions = "\n".join(question["text"] for question in read_questions(root, "test"))
        held_out = {
            "validation": validation,
            "test": self._cut((folder / "test.txt").read_text("utf-8")),
            "other": self._cut(questions),
        }
        self._held_out = {
            name: self._draw(sequences, _SEQUENCES[name], seed=0)
            for name, sequences in held_out.items()
        }

    def splits(self, setting: Setting) -> dict[str, Examples]:
        return {"train": self._draw(self._pool, setting.samples, setting.seed), **self._held_out}

    def top(self) -> Top:
        return _TopBlocks(self._model)

    def _cut(self, text: str) -> Tensor:
        tokens = torch.tensor(self._tokenizer(text, verbose=False)["input_ids"])
        return tokens.unfold(0, SEQUENCE_LENGTH + 1, SEQUENCE_LENGTH + 1)

    def _draw(self, sequences: Tensor, count: int, seed: int) -> Examples:
        order = torch.randperm(len(sequences), generator=torch.Generator().manual_seed(seed))
        tokens, body = sequences[order[:count]], self._model.transformer
        hidden = body.wte(tokens[:, :-1]) + body.wpe.weight[:SEQUENCE_LENGTH]
        for block in body.h[:-_TRAINED_BLOCKS]:
            hidden = block(hidden)
        return Examples(hidden, torch.full((len(tokens),), SEQUENCE_LENGTH), tokens[:, 1:])


class _TopBlocks(Top):
    def __init__(self, model: GPT2LMHeadModel) -> None:
        super().__init__()
        body = model.transformer
        # With no mask, "sdpa" attention is causal.
        self.blocks = copy.deepcopy(nn.Sequential(*body.h[-_TRAINED_BLOCKS:], body.ln_f))
        self.blocks.requires_grad_()
        # The head is tied to the embeddings, so frozen with them. GPT-2's logits lie far below 0,
        # where bfloat16 is coarse. Centring them leaves the softmax as it is.
        self.head = copy.deepcopy(model.lm_head)
        self.head.weight -= self.head.weight.mean(0)

    def forward(self, examples: Examples) -> Tensor:
        return self.blocks(examples.hidden)


TASKS: dict[str, tuple[Callable[[Path, str], Task], str]] = {
    "wikitext": (WikiText, "distilbert/distilgpt2"),
    "banking77": (Banking77, "sentence-transformers/all-MiniLM-L6-v2"),
}
