"""Sequence classification with Transformers: python examples/train_transformers.py out/bert"""

import sys

from toy import CLASSES, EPOCHS, FEATURES, make_dataset, report
from transformers import BertConfig, BertForSequenceClassification, TrainingArguments, set_seed

from softtarget_ext.integrations.transformers import SoftTargetTrainer

set_seed(0)
config = BertConfig(
    vocab_size=FEATURES + 1,
    hidden_size=32,
    intermediate_size=32,
    num_hidden_layers=1,
    num_attention_heads=2,
    num_labels=CLASSES,
)
model = BertForSequenceClassification(config)
# A sentence names a point's three largest coordinates. Token 0 is for padding.
train_set = [{"input_ids": x.topk(3).indices + 1, "label": int(y)} for x, y in make_dataset()]

args = TrainingArguments(
    sys.argv[1], num_train_epochs=EPOCHS, learning_rate=5e-3, gradient_accumulation_steps=2
)
trainer = SoftTargetTrainer(model, args, train_dataset=train_set, softtarget={})
trainer.train()
trainer.save_model()  # for plain from_pretrained
if trainer.is_world_process_zero():
    report(trainer.criterion)
