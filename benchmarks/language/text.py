"""WikiText-2 as sequences, and a GPT-2 model that predicts only its commonest tokens.

A position whose label is a rarer token is ignored, and the softmax is over the kept classes.
"""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import AutoTokenizer, GPT2LMHeadModel

CLASSES = 4096
LENGTH = 64
IGNORED = -100
_SEQUENCES_PER_BATCH = 8


class Examples(NamedTuple):
    inputs: Tensor  # tokens, or the frozen layers' output
    labels: Tensor  # [sequences, LENGTH]

    @property
    def targets(self) -> Tensor:
        """The labels that count, as one row. Hidden states and draws are kept for these alone."""
        return self.labels[self.labels != IGNORED]

    def select(self, index: Tensor) -> "Examples":
        return Examples(self.inputs[index], self.labels[index])

    def batches(self) -> Iterator["Examples"]:
        return map(self.select, torch.arange(len(self.labels)).split(_SEQUENCES_PER_BATCH))

    def shuffled(
        self, size: int, generator: torch.Generator
    ) -> Iterator[tuple["Examples", Tensor]]:
        """An epoch's batches, each with the places of its targets in ``self.targets``."""
        counts = self.labels != IGNORED
        places = counts.flatten().cumsum(0).view_as(counts) - 1
        for index in torch.randperm(len(counts), generator=generator).split(size):
            yield self.select(index), places[index][counts[index]]


class Corpus:
    """``valid.txt`` trains. The first half of ``test.txt`` validates, and the second tests."""

    def __init__(self, root: Path, model: str, clean: Callable[[str], str] = str) -> None:
        self._tokenizer = AutoTokenizer.from_pretrained(model)
        self.model = GPT2LMHeadModel.from_pretrained(
            model, attn_implementation="sdpa", activation_function="gelu_pytorch_tanh"
        ).requires_grad_(False)
        train, held_out = (
            self.cut(clean((root / "wikitext-2" / name).read_text("utf-8")))
            for name in ("valid.txt", "test.txt")
        )
        validation, test = held_out.chunk(2)
        self.sequences = {"train": train, "validation": validation, "test": test}
        counts = train.flatten().bincount(minlength=self.model.config.vocab_size)
        kept = counts.argsort(descending=True, stable=True)[:CLASSES]
        self.class_of = torch.full_like(counts, IGNORED).index_put_(
            (kept,), torch.arange(len(kept))
        )
        self.head = self.model.lm_head.weight[kept]

    def cut(self, text: str) -> Tensor:
        tokens = torch.tensor(self._tokenizer(text, verbose=False)["input_ids"])
        return tokens.unfold(0, LENGTH + 1, LENGTH + 1)

    def sample(self, split: str, count: int, seed: int = 0) -> Examples:
        sequences = self.sequences[split]
        order = torch.randperm(len(sequences), generator=torch.Generator().manual_seed(seed))
        tokens = sequences[order[:count]]
        return Examples(tokens[:, :-1], self.class_of[tokens[:, 1:]])


def as_prose(text: str) -> str:
    """WikiText without its headings, its ``<unk>`` and the spaces around its punctuation."""
    text = re.sub(r"(?m)^ =.*$| <unk>", "", text)
    text = re.sub(r" @(.)@ ", r"\1", text)
    text = re.sub(r'" ([^"\n]*) "', r'"\1"', text)
    text = re.sub(r" (?=[.,;:!?%)\]'])|(?<=[(\[$]) ", "", text)
    return re.sub(r"\s*\n\s*", "\n", text)
