"""Fine-tune distilgpt2 on a text file: python examples/finetune_gpt2.py book.txt

The end of the text is held out. Run it again with --gamma 0 to compare with cross-entropy.
"""

import argparse
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer, DefaultDataCollator, TrainingArguments

from softtarget_ext.integrations.transformers import SoftTargetTrainer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path, help="a UTF-8 text file")
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
parser.add_argument("--output", default="out/gpt2", help="where the model is saved")
parser.add_argument("--tokens", type=int, default=4096, help="how much of the text to use")
parser.add_argument("--length", type=int, default=64, help="tokens in a sequence")
parser.add_argument("--epochs", type=int, default=4)
parser.add_argument("--gamma", type=float, default=0.7)
options = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(options.model)
text = options.text.read_text(encoding="utf-8")
tokens = tokenizer(text, truncation=True, max_length=options.tokens)["input_ids"]
starts = range(0, len(tokens) - options.length + 1, options.length)
sequences = [tokens[start : start + options.length] for start in starts]
if len(sequences) < 5:
    parser.error(f"five sequences need {5 * options.length} tokens, got {len(tokens)}")
items = [{"input_ids": sequence, "labels": sequence} for sequence in sequences]
split = len(items) - len(items) // 5

args = TrainingArguments(
    options.output,
    num_train_epochs=options.epochs,
    per_device_train_batch_size=4,
    learning_rate=1e-4,
    eval_strategy="epoch",
    save_strategy="no",
)
trainer = SoftTargetTrainer(
    AutoModelForCausalLM.from_pretrained(options.model),
    args,
    train_dataset=items[:split],
    eval_dataset=items[split:],
    data_collator=DefaultDataCollator(),
    processing_class=tokenizer,
    softtarget={"gamma": options.gamma, "draws": 16},
)
trainer.train()
trainer.save_model()
losses = [log["eval_loss"] for log in trainer.state.log_history if "eval_loss" in log]
print("held-out loss by epoch:", *(f"{loss:.3f}" for loss in losses))
