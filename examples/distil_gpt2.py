"""Distil gpt2 into distilgpt2 on a text file: python examples/distil_gpt2.py book.txt

The teacher runs once, and is gone before the student is loaded. The end of the text is held out.
Run it again with --gamma 0 to compare with the labels alone.
"""

import argparse
from pathlib import Path

from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, DefaultDataCollator, TrainingArguments

from softtarget_ext.integrations.transformers import SoftTargetTrainer, add_teacher_draws

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path, help="a UTF-8 text file")
parser.add_argument("--teacher", default="openai-community/gpt2", help="a name or a folder")
parser.add_argument("--student", default="distilbert/distilgpt2", help="with the same tokeniser")
parser.add_argument("--output", default="out/distilled", help="where the student is saved")
parser.add_argument("--tokens", type=int, default=10240, help="how much of the text to use")
parser.add_argument("--length", type=int, default=128, help="tokens in a sequence")
parser.add_argument("--epochs", type=int, default=1)
parser.add_argument("--gamma", type=float, default=0.75, help="the teacher's share of the loss")
options = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(options.student)
text = options.text.read_text(encoding="utf-8")
tokens = tokenizer(text, truncation=True, max_length=options.tokens)["input_ids"]
starts = range(0, len(tokens) - options.length + 1, options.length)
sequences = [tokens[start : start + options.length] for start in starts]
if len(sequences) < 5:
    parser.error(f"five sequences need {5 * options.length} tokens, got {len(tokens)}")
items = Dataset.from_dict({"input_ids": sequences, "labels": sequences})
items = items.train_test_split(0.2, shuffle=False)

args = TrainingArguments(
    options.output,
    num_train_epochs=options.epochs,
    per_device_train_batch_size=4,
    learning_rate=1e-4,
    save_strategy="no",
)
teacher = AutoModelForCausalLM.from_pretrained(options.teacher).to(args.device)
with_draws = add_teacher_draws(items["train"], teacher, draws=64)
del teacher

trainer = SoftTargetTrainer(
    AutoModelForCausalLM.from_pretrained(options.student),
    args,
    train_dataset=with_draws,
    eval_dataset=items["test"],
    data_collator=DefaultDataCollator(),
    processing_class=tokenizer,
    softtarget={"gamma": options.gamma},
)
before = trainer.evaluate()["eval_loss"]
trainer.train()
trainer.save_model()
after = trainer.evaluate()["eval_loss"]
print(f"held-out loss: {before:.3f} before, {after:.3f} after")
