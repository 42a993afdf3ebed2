"""With ``gamma=0``, tiny models of many architectures train as under the stock trainer."""

import pytest
import torch

from tests.support.libraries import needs

from .tiny import (
    END,
    PAD,
    VOCABULARY,
    SoftTargetTrainer,
    counting_fused_calls,
    draw_tokens,
    hf,
    new_arguments,
    new_tokenizer,
    trained,
)

needs("trl")

from datasets import Dataset  # noqa: E402
from trl import SFTConfig, SFTTrainer  # noqa: E402

from softtarget_ext.integrations.trl import SoftTargetSFTTrainer  # noqa: E402

pytestmark = pytest.mark.sweep

CAUSAL = """
    apertus arcee bart bert big_bird bigbird_pegasus biogpt bitnet blenderbot bloom codegen cohere
    cohere2 ctrl deepseek_v3 diffllama doge electra ernie4_5 exaone4 falcon falcon_h1 falcon_mamba
    gemma gemma2 gemma3_text glm glm4 glm4_moe gpt2 gpt_bigcode gpt_neox gpt_oss gptj granite
    granitemoe helium hunyuan_v1_dense jetmoe lfm2 llama mamba marian mbart ministral mistral
    mixtral mpt nanochat nemotron olmo olmo2 olmo3 olmoe opt pegasus persimmon phi phi3 phimoe
    qwen2 qwen2_moe qwen3 qwen3_moe roberta rwkv seed_oss smollm3 stablelm starcoder2 trocr
    vaultgemma xglm
""".split()  # noqa: SIM905
SEQ2SEQ = """
    bart blenderbot longt5 m2m_100 marian mbart mt5 mvp pegasus switch_transformers t5 umt5
""".split()  # noqa: SIM905
# The settings that each size is given to, where an architecture has them.
SIZES = {
    16: """
        hidden_size d_model n_embd intermediate_size moe_intermediate_size ffn_dim d_ff n_inner
        shared_expert_intermediate_size encoder_ffn_dim decoder_ffn_dim word_embed_proj_dim dff
        embedding_size attention_hidden_size kv_lora_rank q_lora_rank mamba_d_ssm
    """,
    8: """
        head_dim d_kv kv_channels v_head_dim mamba_d_head mamba_d_state mamba_chunk_size
    """,
    4: """
        num_experts num_local_experts n_routed_experts rotary_dim qk_rope_head_dim
        qk_nope_head_dim
    """,
    2: """
        num_attention_heads num_key_value_heads n_head n_heads num_heads attention_heads
        encoder_attention_heads decoder_attention_heads num_experts_per_tok mamba_n_heads
        num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers
        num_decoder_layers
    """,
    1: "n_group topk_group first_k_dense_replace",
    64: "max_position_embeddings n_positions",
    VOCABULARY: "vocab_size decoder_vocab_size",
    PAD: "pad_token_id",
    END: "bos_token_id eos_token_id decoder_start_token_id",
}
OWN_SETTINGS = {
    "codegen": {"n_head": 4},
    "deepseek_v3": {"head_dim": 4},
    "bigbird_pegasus": {"attention_type": "original_full"},
    "big_bird": {"attention_type": "original_full"},
}


def new_model(name, auto):
    default = hf.AutoConfig.for_model(name).to_dict()
    settings = {key: size for size, keys in SIZES.items() for key in keys.split() if key in default}
    if auto is hf.AutoModelForCausalLM and "is_decoder" in default:
        settings["is_decoder"] = True
    if auto is hf.AutoModelForSeq2SeqLM:
        settings["decoder_start_token_id"] = END
    torch.manual_seed(0)
    return auto.from_config(hf.AutoConfig.for_model(name, **settings | OWN_SETTINGS.get(name, {})))


def assert_same_steps_with_a_fused_head(kinds, make_model, arguments, **data):
    items = [{"input_ids": ids, "labels": ids} for ids in draw_tokens(lengths=[5, 9, 3, 7])]
    data["train_dataset"] = Dataset.from_list(items)
    start, stock = make_model(), trained(kinds[0](make_model(), arguments, **data)).model
    with counting_fused_calls() as linear:
        ours = trained(
            kinds[1](make_model(), arguments, **data, softtarget={"gamma": 0, "draws": 8})
        )
    assert ours.criterion.visits.all()
    # The steps, which may be far smaller than the weights.
    start, expected, actual = (
        torch.nn.utils.parameters_to_vector(model.parameters()).double()
        for model in (start, stock, ours.model)
    )
    assert (actual - expected).norm() < 1e-3 * (expected - start).norm()
    assert linear.called


OPTIONS = {
    "num_train_epochs": 1,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
}


@pytest.mark.parametrize(
    ("name", "auto"),
    [
        *[pytest.param(name, hf.AutoModelForCausalLM, id=name) for name in CAUSAL],
        *[pytest.param(name, hf.AutoModelForSeq2SeqLM, id=f"{name}-seq2seq") for name in SEQ2SEQ],
    ],
)
def test_under_trainer(tmp_path, name, auto):
    assert_same_steps_with_a_fused_head(
        (hf.Trainer, SoftTargetTrainer),
        lambda: new_model(name, auto),
        new_arguments(tmp_path, **OPTIONS),
        data_collator=hf.DataCollatorForSeq2Seq(new_tokenizer()),
    )


@pytest.mark.parametrize("name", CAUSAL)
def test_under_sft_trainer(tmp_path, name):
    assert_same_steps_with_a_fused_head(
        (SFTTrainer, SoftTargetSFTTrainer),
        lambda: new_model(name, hf.AutoModelForCausalLM),
        new_arguments(tmp_path, SFTConfig, bf16=False, gradient_checkpointing=False, **OPTIONS),
        processing_class=new_tokenizer(),
    )
