"""A GPT-2 model on WikiText-2, with BANKING77's questions as text of another kind."""

import copy
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import AutoTokenizer, GPT2LMHeadModel

from .banking77 import read_questions
from .setting import Setting
from .task import Examples, Top

LENGTH = 64
_TRAINED_BLOCKS = 2
_SEQUENCES = {"validation": 48, "test": 128, "other": 16}


class WikiText:
    """A seed draws its training text from the first half of ``valid.txt``. The rest validates."""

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
        return tokens.unfold(0, LENGTH + 1, LENGTH + 1)

    def _draw(self, sequences: Tensor, count: int, seed: int) -> Examples:
        order = torch.randperm(len(sequences), generator=torch.Generator().manual_seed(seed))
        tokens, body = sequences[order[:count]], self._model.transformer
        hidden = body.wte(tokens[:, :-1]) + body.wpe.weight[:LENGTH]
        for block in body.h[:-_TRAINED_BLOCKS]:
            hidden = block(hidden)
        return Examples(hidden, torch.full((len(tokens),), LENGTH), tokens[:, 1:])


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
