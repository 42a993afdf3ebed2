"""Tiny random models and data, and the two checks that most token tests make."""

import contextlib
import gc
import os
from unittest import mock

import pytest
import torch
from torch.distributed.tensor import DTensor

from softtarget_ext import SoftTargetLoss
from tests.support.libraries import needs
from tests.support.world import launcher_environment

needs("transformers")

import tokenizers  # noqa: E402
import transformers as hf  # noqa: E402

from softtarget_ext.integrations.transformers import (  # noqa: E402
    SoftTargetMixin,  # noqa: F401
    SoftTargetTrainer,
)

VOCABULARY, TAGS, PAD, END = 24, 5, 0, 1
LENGTHS = [5, 9, 3, 7, 2, 8, 6, 4, 9, 3, 6]  # 11 items: the last batch is short, and ranks pad

_COMMON = {
    "vocab_size": VOCABULARY,
    "pad_token_id": PAD,
    "bos_token_id": END,
    "eos_token_id": END,
}
_DECODER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "initializer_range": 0.3,
}
_BERT = _DECODER | {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
_GPT2 = {"n_embd": 16, "n_layer": 1, "n_head": 2, "initializer_range": 0.3}
_GPT2 |= {f"{part}_pdrop": 0.0 for part in ("attn", "embd", "resid")}
_T5 = {"d_model": 16, "d_ff": 16, "d_kv": 8, "num_layers": 1, "num_heads": 2, "dropout_rate": 0.0}
_T5 |= {"decoder_start_token_id": PAD}
_BART = {"d_model": 16, "dropout": 0.0, "init_std": 0.3}
for _side in ("encoder", "decoder"):
    _BART |= {f"{_side}_layers": 1, f"{_side}_attention_heads": 2, f"{_side}_ffn_dim": 16}
_EXPERTS = {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.5}

# Each is here for what it does to its logits or its loss.
MODELS = {
    "llama": ("LlamaForCausalLM", _DECODER),
    "gpt2": ("GPT2LMHeadModel", _GPT2),  # tied weights
    "phi": ("PhiForCausalLM", _DECODER),  # a bias
    "gemma2": ("Gemma2ForCausalLM", _DECODER | {"head_dim": 8, "final_logit_softcapping": 2.0}),
    "cohere": ("CohereForCausalLM", _DECODER | {"logit_scale": 0.5}),
    "granite": ("GraniteForCausalLM", _DECODER | {"logits_scaling": 3.0}),  # a divisor
    "mixtral": ("MixtralForCausalLM", _DECODER | _EXPERTS),  # the router's loss
    "bart-decoder": ("BartForCausalLM", _BART),  # does not shift its labels
    "t5": ("T5ForConditionalGeneration", _T5),  # scales before the head
    "bart": ("BartForConditionalGeneration", _BART),  # a bias outside the head
    "bert-tags": ("BertForTokenClassification", _BERT | {"num_labels": TAGS}),
    "llama-tags": (
        "LlamaForTokenClassification",
        _DECODER | {"num_labels": TAGS, "classifier_dropout": 0.0},
    ),
    "bert-classes": ("BertForSequenceClassification", _BERT | {"num_labels": TAGS}),
    "llama-classes": ("LlamaForSequenceClassification", _DECODER | {"num_labels": TAGS}),
    "bert-choices": ("BertForMultipleChoice", _BERT),
    "bert-spans": ("BertForQuestionAnswering", _BERT),
    "bert-masks": ("BertForMaskedLM", _BERT),
}


def new_model(name="llama", model_type=None, seed=0, **options):
    class_name, settings = MODELS[name]
    model_type = model_type or getattr(hf, class_name)
    torch.manual_seed(seed)
    model = model_type(model_type.config_class(**_COMMON | settings | options))
    if hasattr(model, "final_logits_bias"):
        model.final_logits_bias.normal_()
    if getattr(getattr(model, "lm_head", None), "bias", None) is not None:
        torch.nn.init.normal_(model.lm_head.bias)
    return model


def new_tokenizer(padding_side="right"):
    """Its words are ``w2``, ``w3`` and so on."""
    words = {"<pad>": PAD, "<end>": END} | {f"w{n}": n for n in range(2, VOCABULARY)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="<end>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="<pad>",
        eos_token="<end>",
        padding_side=padding_side,
        model_input_names=["input_ids", "attention_mask"],
    )


def draw_tokens(seed=0, low=2, high=VOCABULARY, lengths=LENGTHS):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(low, high, (n,), generator=generator).tolist() for n in lengths]


def new_data(name="llama", padding_side="right"):
    """The ``train_dataset`` and ``data_collator`` of a model's task."""
    tokenizer, tokens = new_tokenizer(padding_side), draw_tokens()
    if name in ("t5", "bart"):
        labels = draw_tokens(1, lengths=LENGTHS[::-1])
        collator = hf.DataCollatorForSeq2Seq(tokenizer)
    elif name.endswith("tags"):
        labels = [[tag if tag >= 0 else -100 for tag in tags] for tags in draw_tokens(1, -1, TAGS)]
        collator = hf.DataCollatorForTokenClassification(tokenizer)
    elif name.endswith("classes"):
        labels = [n % TAGS for n in range(len(tokens))]
        collator = hf.DataCollatorWithPadding(tokenizer)
    elif name.endswith("choices"):
        tokens = [[ids, ids[::-1], ids[:1]] for ids in tokens]
        labels = [n % 3 for n in range(len(tokens))]
        collator = hf.DataCollatorForMultipleChoice(tokenizer)
    else:
        collator = hf.DataCollatorForLanguageModeling(tokenizer, mlm=False)
        return {"train_dataset": [{"input_ids": ids} for ids in tokens], "data_collator": collator}
    items = [{"input_ids": ids, "labels": y} for ids, y in zip(tokens, labels, strict=True)]
    return {"train_dataset": items, "data_collator": collator}


def new_arguments(folder, kind=hf.TrainingArguments, **options):
    defaults = {
        "num_train_epochs": 2,
        "per_device_train_batch_size": 4,
        "per_device_eval_batch_size": 4,
        "optim": "sgd",  # whose step, unlike Adam's, shows the scale of the loss
        "learning_rate": 0.05,
        "max_grad_norm": 0,
        "save_strategy": "no",
        "use_cpu": True,
        "disable_tqdm": True,
    }
    return kind(str(folder), **defaults | options)


def trained(trainer, checkpoint=None):
    trainer.train(resume_from_checkpoint=checkpoint)
    return trainer


def new_trainer(arguments, name="llama", kind=SoftTargetTrainer, **options):
    return kind(args=arguments, **{"model": new_model(name), **new_data(name), **options})


def offline():
    """TRL reports each trainer that is built to the Hub."""
    options = {"HF_HUB_OFFLINE": True, "HF_HUB_DISABLE_TELEMETRY": True}
    return mock.patch.multiple("huggingface_hub.constants", **options)


@contextlib.contextmanager
def launched(rank, size):
    """As under torchrun, with what this folder's fixtures do for a single process."""
    gc.freeze()
    try:
        with mock.patch.dict(os.environ, launcher_environment(rank, size)), offline():
            yield
    finally:
        gc.unfreeze()


def sweeps(*cases):
    """Further parameters of a test, which only ``make sweep`` runs."""
    return [pytest.param(case, marks=pytest.mark.sweep) for case in cases]


@contextlib.contextmanager
def counting_fused_calls():
    with mock.patch.object(
        SoftTargetLoss, "linear", autospec=True, side_effect=SoftTargetLoss.linear
    ) as linear:
        yield linear


def assert_trains_as_stock(
    arguments,
    make_model,
    data,
    softtarget=None,
    kinds=(hf.Trainer, SoftTargetTrainer),
    is_fused=False,
    is_all_labelled=True,
):
    """With ``gamma=0``, the weights and the reported loss are the stock trainer's."""
    stock = trained(kinds[0](make_model(), arguments, **data))
    softtarget = {"gamma": 0, **(softtarget or {})}
    with counting_fused_calls() as linear:
        ours = trained(kinds[1](make_model(), arguments, **data, softtarget=softtarget))
    assert linear.called == is_fused
    torch.testing.assert_close(ours.model.state_dict(), stock.model.state_dict())
    losses = (torch.tensor(training_loss(trainer)) for trainer in (ours, stock))
    torch.testing.assert_close(*losses, equal_nan=not is_all_labelled)
    assert ours.criterion.visits.all() if is_all_labelled else ours.criterion.visits.any()
    return stock, ours


def training_loss(trainer):
    return trainer.state.log_history[-1]["train_loss"]


@torch.no_grad()
def predictions(model, items):
    """What each row should hold: each item alone and unpadded, one labelled token after another."""
    rows = []
    for item in items:
        ids, labels = (
            torch.tensor([item.get(k, item["input_ids"])]) for k in ("input_ids", "labels")
        )
        logits = model.eval()(input_ids=ids, labels=labels).logits
        if model.can_generate() and not model.config.is_encoder_decoder:
            logits, labels = logits[:, :-1], labels[:, 1:]
        rows.append(logits[labels != -100])
    return torch.cat(rows).softmax(1)


def assert_holds(criterion, expected):
    """Systematic draws miss each class's share by less than two draws."""
    tolerance = 1e-5 if criterion.draws is None else 2 / criterion.draws
    averages = criterion.averages(torch.arange(criterion.num_samples))
    torch.testing.assert_close(averages, expected, rtol=0, atol=tolerance)


def assert_same_run(trainer, expected):
    for part in ("model", "criterion"):
        actual, wanted = (whole(getattr(t, part).state_dict()) for t in (trainer, expected))
        torch.testing.assert_close(actual, wanted, rtol=0, atol=0)


def whole(state):
    """A sharded table's state as plain tensors."""
    return {key: t.full_tensor() if isinstance(t, DTensor) else t for key, t in state.items()}
