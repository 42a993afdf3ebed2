"""The data set, and the pretrained model that is fine-tuned on it.

The model's lower layers are frozen, so their output is computed once. Only the top is trained.
"""

import copy
import csv
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoTokenizer, BertModel

from ..paper.training import flip_labels
from .studies import Setting

QUESTION_LENGTH = 32
_VALIDATION_QUESTIONS = 768


class Examples(NamedTuple):
    hidden: Tensor  # the frozen layers' output, [examples, positions, width]
    lengths: Tensor  # the positions of each example that are not padding
    labels: Tensor  # [examples]

    def select(self, index: Tensor) -> "Examples":
        lengths = self.lengths[index]
        return Examples(self.hidden[index, : int(lengths.max())], lengths, self.labels[index])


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

    def top(self) -> "Top":
        return Top(self._top_layer, len(self._classes))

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


class Top(nn.Module):
    """BERT's last layer at the first position alone, which is all that the head reads."""

    bfloat16 = False

    def __init__(self, layer: nn.Module, classes: int) -> None:
        super().__init__()
        self.layer = copy.deepcopy(layer).requires_grad_()
        self.dropout = nn.Dropout()
        self.head = nn.Linear(layer.output.dense.out_features, classes)

    def autocast(self) -> torch.autocast:
        return torch.autocast("cpu", torch.bfloat16, enabled=self.bfloat16)

    def forward(self, examples: Examples) -> Tensor:
        """The input of ``head``."""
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
