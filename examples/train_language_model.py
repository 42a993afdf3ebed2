"""A word model in plain PyTorch, with the fused head: python examples/train_language_model.py a.txt

The end of the text is held out. Run it again with --gamma 0 to compare with cross-entropy.
"""

import argparse
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from softtarget_ext import SoftTargetLoss

LENGTH, WIDTH = 32, 128

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path, help="a UTF-8 text file")
parser.add_argument("--words", type=int, default=20_000, help="how much of the text to use")
parser.add_argument("--epochs", type=int, default=8)
parser.add_argument("--gamma", type=float, default=0.5)
options = parser.parse_args()

words = options.text.read_text(encoding="utf-8").split()[: options.words]
if len(words) <= 5 * LENGTH:
    parser.error(f"five sequences need {5 * LENGTH + 1} words, got {len(words)}")
vocabulary = {word: number for number, word in enumerate(dict.fromkeys(words))}
tokens = torch.tensor([vocabulary[word] for word in words])
sequences = tokens.unfold(0, LENGTH + 1, LENGTH)
split = len(sequences) - len(sequences) // 5
train, held_out = sequences[:split], sequences[split:]
# Each predicted token is a sample, with a row of its own in the table.
index = torch.arange(split * LENGTH).view(split, LENGTH)


class WordModel(nn.Module):
    """It returns hidden states. The head shares the embedding's weight, and runs in the loss."""

    def __init__(self, num_words: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(num_words, WIDTH)
        self.gru = nn.GRU(WIDTH, WIDTH, batch_first=True)
        nn.init.normal_(self.embedding.weight, std=0.1)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.gru(self.embedding(tokens))[0]


torch.manual_seed(0)
model = WordModel(len(vocabulary))
weight = model.embedding.weight
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
criterion = SoftTargetLoss(
    index.numel(), len(vocabulary), draws=16, gamma=options.gamma, burn_in=1, update_every=1
)
loader = DataLoader(TensorDataset(train, index), batch_size=16, shuffle=True)

for epoch in range(1, options.epochs + 1):
    for batch, rows in loader:
        optimizer.zero_grad()
        criterion.linear(model(batch[:, :-1]), weight, batch[:, 1:], rows).backward()
        optimizer.step()
    with torch.no_grad():  # plain cross-entropy, and no index
        loss = criterion.linear(model(held_out[:, :-1]), weight, held_out[:, 1:])
    print(f"epoch {epoch}: held-out loss {loss:.3f}")
