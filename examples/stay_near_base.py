"""Fine-tune distilgpt2 and keep it near its base: python examples/stay_near_base.py new.txt old.txt

The model is its own teacher: its draws on the new text are stored before it trains, so no second
copy is needed. The old text is never trained on, and shows what is forgotten. Run it again with
--gamma 0 to compare with plain fine-tuning.
"""

import argparse
from pathlib import Path

from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, DefaultDataCollator, TrainingArguments

from softtarget_ext.integrations.transformers import SoftTargetTrainer, add_teacher_draws

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("new", type=Path, help="a UTF-8 text file to learn; its end is held out")
parser.add_argument("old", type=Path, help="one of a kind that the model knows already")
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
parser.add_argument("--output", default="out/near-base", help="where the model is saved")
parser.add_argument("--tokens", type=int, default=5120, help="how much of the new text to use")
parser.add_argument("--length", type=int, default=128, help="tokens in a sequence")
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--gamma", type=float, default=0.5, help="the base's share of the loss")
options = parser.parse_args()
tokenizer = AutoTokenizer.from_pretrained(options.model)


def read(path: Path, most_tokens: int) -> Dataset:
    text = path.read_text(encoding="utf-8")
    tokens = tokenizer(text, truncation=True, max_length=most_tokens)["input_ids"]
    starts = range(0, len(tokens) - options.length + 1, options.length)
    sequences = [tokens[start : start + options.length] for start in starts]
    if len(sequences) < 5:
        parser.error(
            f"five sequences of {path} need {5 * options.length} tokens, got {len(tokens)}"
        )
    return Dataset.from_dict({"input_ids": sequences, "labels": sequences})


new = read(options.new, options.tokens).train_test_split(0.2, shuffle=False)
held_out = {"new": new["test"], "old": read(options.old, 16 * options.length)}

args = TrainingArguments(
    options.output,
    num_train_epochs=options.epochs,
    per_device_train_batch_size=4,
    learning_rate=1e-4,
    save_strategy="no",
)
model = AutoModelForCausalLM.from_pretrained(options.model).to(args.device)
trainer = SoftTargetTrainer(
    model,
    args,
    train_dataset=add_teacher_draws(new["train"], model),
    eval_dataset=held_out,
    data_collator=DefaultDataCollator(),
    processing_class=tokenizer,
    softtarget={"gamma": options.gamma},
)
before = trainer.evaluate()
trainer.train()
trainer.save_model()
after = trainer.evaluate()
for name in held_out:
    key = f"eval_{name}_loss"
    print(f"held-out loss on the {name} text: {before[key]:.3f} before, {after[key]:.3f} after")
