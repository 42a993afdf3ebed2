"""The runs that wrote ``trainer_checkpoints/``. Like those files, they must never change.

Each folder there is the checkpoint at the end of the second of four epochs, less the weights and
the optimiser's state. ``expected.json`` has the table as its criterion then held it.
"""

import torch
import transformers as hf

from softtarget_ext import SoftTargetLoss

CLASSES = 5
TOKENS = [[1, 2, 3], [4, 0, 2], [3, 3, 1], [2, 4, 0]]
TEXTS = [{"input_ids": ids, "labels": ids} for ids in TOKENS]
LABELLED = [{"input_ids": ids, "label": n} for n, ids in enumerate(TOKENS)]
INDEXED = [item | {"index": index} for item, index in zip(LABELLED, [5, 0, 3, 1], strict=True)]


def own(num_samples, **options):
    return {"criterion": SoftTargetLoss(num_samples, CLASSES, burn_in=1, **options)}


# Each gives the training set, and the trainer's further arguments.
RUNS = {
    "c974a85_positions": lambda: (LABELLED, own(4, weight=torch.linspace(1, 2, CLASSES))),
    "c974a85_index": lambda: (INDEXED, own(6)),
    "36056dc_criterion_positions": lambda: (LABELLED, own(4)),
    "36056dc_criterion_index": lambda: (INDEXED, own(6, draws=4)),
    "36056dc_classifier": lambda: (INDEXED, {"softtarget": {}}),  # numbered by position
    "36056dc_tokens_dense": lambda: (TEXTS, {"softtarget": {}}),
    "36056dc_tokens_sampled": lambda: (TEXTS, {"softtarget": {"draws": 4}}),
    "36056dc_tokens_sharded": lambda: (TEXTS, {"softtarget": {"draws": 4, "shard": True}}),
}


def new_trainer(trainer_type, name, folder, ranks=1, **changes):
    """The sharded run had two ranks, and the others one."""
    items, options = RUNS[name]()
    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 1}
    config = hf.LlamaConfig(
        vocab_size=CLASSES,
        num_labels=CLASSES,
        num_hidden_layers=1,
        pad_token_id=0,
        initializer_range=0.5,
        **sizes,
    )
    torch.manual_seed(0)
    model = (hf.LlamaForCausalLM if items is TEXTS else hf.LlamaForSequenceClassification)(config)
    arguments = hf.TrainingArguments(
        str(folder),
        num_train_epochs=4,
        per_device_train_batch_size=4 // ranks,
        learning_rate=0.05,
        save_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
        ddp_backend="gloo" if ranks > 1 else None,
    )
    return trainer_type(model, arguments, **{"train_dataset": items} | options | changes)
