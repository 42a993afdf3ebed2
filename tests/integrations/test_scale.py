"""Two ranks under the real FSDP2, DeepSpeed ZeRO 2 and 3, and ``torch_compile``."""

import contextlib
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from softtarget_ext import DistillationLoss, SoftTargetLoss
from tests.support.libraries import needs
from tests.support.world import World, on_every_rank

from .tiny import (
    SoftTargetTrainer,
    assert_holds,
    draw_tokens,
    hf,
    launched,
    new_arguments,
    new_model,
    new_tokenizer,
    predictions,
    trained,
)

needs("trl")
needs("deepspeed")

import peft  # noqa: E402
from datasets import Dataset  # noqa: E402
from trl import SFTConfig, SFTTrainer  # noqa: E402

from benchmarks import sharding  # noqa: E402
from softtarget_ext.integrations.transformers import add_teacher_draws  # noqa: E402
from softtarget_ext.integrations.trl import SoftTargetSFTTrainer  # noqa: E402

pytestmark = pytest.mark.sweep

# Of one length, which is compiled once. Eight make two steps of two ranks and two micro-batches.
ITEMS = [
    {"input_ids": ids, "labels": [-100] * (1 + n % 3) + ids[1 + n % 3 :]}
    for n, ids in enumerate(draw_tokens(lengths=[7] * 8))
]
SETUPS = [*sharding.SETUPS, "fsdp2-head-apart"]
MODELS = ["untied", "tied", "lora"]
CLOSE = {"rtol": 1e-4, "atol": 1e-5}  # ranks add their gradients in another order


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    """Of its own, since DeepSpeed leaves patches in torch."""
    world = World(2, tmp_path_factory)
    yield world
    world.stop()


class Run:
    """Builds the trainers of one test."""

    def __init__(self, folder, rank, size, kind, is_sft):
        self.folder, self.rank, self.size, self.kind, self.is_sft = folder, rank, size, kind, is_sft
        if rank == 0:
            tied = new_model(
                "phi" if kind == "untied" else "llama", tie_word_embeddings=kind == "tied"
            )
            tied.save_pretrained(folder / "student")
        dist.barrier()
        torch.compiler.reset()
        self.plain = Dataset.from_list(ITEMS)
        self.with_draws = add_teacher_draws(self.plain, new_model(seed=1), draws=8)

    def model(self):
        model = hf.AutoModelForCausalLM.from_pretrained(self.folder / "student")
        if self.kind != "lora":
            return model
        torch.manual_seed(0)
        return peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "v_proj"]))

    @contextlib.contextmanager
    def trainer(self, setup, dataset=None, is_stock=False, arguments=None, **options):
        """With no ``setup``, each rank alone trains on the two ranks' batches."""
        settings = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
        settings |= {"train_sampling_strategy": "sequential", "bf16": False, **(arguments or {})}
        with contextlib.ExitStack() as stack:
            stack.enter_context(sharding.on_cpu_ranks())
            if setup is None:
                stack.enter_context(launched(0, 1))
                settings["per_device_train_batch_size"] = 2
                stack.enter_context(mock.patch.object(dist, "is_initialized", return_value=False))
                stack.enter_context(mock.patch.dict(os.environ, LOCAL_RANK="-1"))
            else:
                stack.enter_context(launched(self.rank, self.size))
                settings |= sharding.arguments_for(setup.partition("-")[0])
                settings["ddp_backend"] = "gloo"
            if setup == "compile":
                settings["torch_compile_backend"] = "eager"  # what can go wrong is in the tracing
            if setup == "fsdp2-head-apart":
                settings["fsdp_config"]["transformer_layer_cls_to_wrap"] = ["Linear"]
            kinds = (
                (SFTTrainer, SoftTargetSFTTrainer)
                if self.is_sft
                else (hf.Trainer, SoftTargetTrainer)
            )
            args = new_arguments(
                self.folder / "out", SFTConfig if self.is_sft else hf.TrainingArguments, **settings
            )
            if self.is_sft:
                options["processing_class"] = new_tokenizer()
            else:
                options["data_collator"] = hf.DataCollatorForSeq2Seq(new_tokenizer())
            yield kinds[not is_stock](
                self.model(), args, train_dataset=dataset or self.plain, **options
            )

    def weights(self, *args, fuses=None, checkpoint=None, **options):
        """After training."""
        loss = fuses or SoftTargetLoss
        with (
            self.trainer(*args, **options) as trainer,
            mock.patch.object(loss, "linear", autospec=True, side_effect=loss.linear) as linear,
        ):
            trained(trainer, checkpoint)
            assert linear.called == bool(fuses)
            return weights_of(trainer)


def weights_of(trainer):
    weights = {}
    for name, parameter in trainer.model.named_parameters():
        if hasattr(parameter, "ds_id"):
            from deepspeed import zero

            with zero.GatheredParameters([parameter]):
                parameter = parameter.detach().clone()
        name = name.replace("_orig_mod.", "").replace("_checkpoint_wrapped_module.", "")
        weights[name] = (
            (parameter.full_tensor() if isinstance(parameter, DTensor) else parameter)
            .detach()
            .clone()
        )
    return weights


def cases(*chosen):
    return pytest.mark.parametrize(("setup", "kind", "is_sft"), chosen)


@cases(
    *[
        (setup, kind, is_sft)
        for setup in ("fsdp2", "zero3")
        for kind in MODELS
        for is_sft in (False, True)
    ],
    *[("zero2", "untied", False), ("zero2", "tied", True), ("zero2", "lora", False)],
    *[("compile", "tied", False), ("compile", "lora", True)],
    ("fsdp2-head-apart", "untied", False),
)
@on_every_rank
def test_weights_are_the_stock_trainers_or_one_processs(rank, size, tmp_path, setup, kind, is_sft):
    run = Run(tmp_path, rank, size, kind, is_sft)
    stock = run.weights(setup, is_stock=True)
    for dataset, loss, options in [
        (run.plain, SoftTargetLoss, {"draws": 8}),
        (run.with_draws, DistillationLoss, {}),
    ]:
        idle = run.weights(setup, dataset, fuses=loss, softtarget=options | {"gamma": 0})
        torch.testing.assert_close(idle, stock)
        acting, alone = (
            run.weights(each, dataset, fuses=loss, softtarget=options | {"gamma": 0.5})
            for each in (setup, None)
        )
        torch.testing.assert_close(acting, alone, **CLOSE)
        with pytest.raises(AssertionError):
            torch.testing.assert_close(acting, stock, **CLOSE)


@cases(
    *[(setup, "tied", False) for setup in sharding.SETUPS],
    *[(setup, "lora", True) for setup in ("fsdp2", "zero3")],
)
@on_every_rank
def test_resuming_is_bit_for_bit(rank, size, tmp_path, setup, kind, is_sft):
    run = Run(tmp_path, rank, size, kind, is_sft)
    saving = {
        "save_strategy": "steps",
        "save_steps": 3,
        "optim": "adamw_torch",
        "num_train_epochs": 3,
    }
    for dataset, loss, options in [
        (run.plain, SoftTargetLoss, {"draws": 8, "shard": is_sft}),
        (run.with_draws, DistillationLoss, {}),
    ]:
        first = run.weights(
            setup, dataset, fuses=loss, arguments=saving, softtarget=options | {"gamma": 0.9}
        )
        checkpoint = str(tmp_path / "out" / "checkpoint-3")
        resumed = run.weights(setup, dataset, fuses=loss, arguments=saving, checkpoint=checkpoint)
        torch.testing.assert_close(resumed, first, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("setup", "kind", "is_sft", "when"),
    [
        *[(setup, "untied", False, "before") for setup in sharding.SETUPS],
        *[(setup, "untied", False, "on_train_begin") for setup in SETUPS if setup != "compile"],
        *[("fsdp2", "tied", True, when) for when in ("teacher", "on_train_begin")],
        *[("zero3", "tied", True, when) for when in ("before", "teacher", "on_train_begin")],
        ("zero3", "lora", False, "before"),
    ],
)
@on_every_rank
def test_refresh(rank, size, tmp_path, setup, kind, is_sft, when):
    run = Run(tmp_path, rank, size, kind, is_sft)
    expected = predictions(run.model(), ITEMS)

    def refresh(teacher=None):
        trainer.refresh(teacher)
        assert_holds(trainer.criterion, expected)

    class Refreshing(hf.TrainerCallback):
        def on_train_begin(self, *_, **__):
            if when == "on_train_begin":
                refresh()

    weights = []
    for each in (setup, None):
        with run.trainer(each, callbacks=[Refreshing], softtarget={"draws": 64}) as trainer:
            if when != "on_train_begin":
                refresh(run.model() if when == "teacher" else None)
            assert (trained(trainer).criterion.visits == 3).all()
            weights.append(weights_of(trainer))
    torch.testing.assert_close(*weights, **CLOSE)


@cases(("fsdp2", "tied", False), ("zero3", "untied", False), ("zero3", "tied", True))
@on_every_rank
def test_bfloat16_with_gradient_checkpointing(rank, size, tmp_path, setup, kind, is_sft):
    run = Run(tmp_path, rank, size, kind, is_sft)
    arguments = {"bf16": True, "gradient_checkpointing": True, "max_steps": 1, "learning_rate": 1.0}
    start = dict(run.model().named_parameters())
    stock = run.weights(setup, is_stock=True, arguments=arguments)
    options = {"gamma": 0, "draws": 8}
    ours = run.weights(setup, fuses=SoftTargetLoss, arguments=arguments, softtarget=options)
    start, expected, actual = (
        torch.cat([weights[name].flatten().float() for name in stock])
        for weights in (start, stock, ours)
    )
    assert (actual - expected).norm() < 0.02 * (expected - start).norm()


@pytest.mark.parametrize("setup", ["ddp", "fsdp2", "zero3", "compile"])
@on_every_rank
def test_a_hook_on_one_rank_and_evaluation_get_real_logits(rank, size, tmp_path, setup):
    class Hooking(hf.TrainerCallback):
        def on_step_begin(self, args, state, control, model, **_):
            if rank == 0 and state.global_step == 0:
                self.handle = model.lm_head.register_forward_hook(lambda _, __, z: seen.append(z))
            elif rank == 0 and state.global_step == 1:
                self.handle.remove()

    run, results = Run(tmp_path, rank, size, "untied", False), []
    for options in ({"is_stock": True}, {"softtarget": {"gamma": 0, "draws": 8}}):
        seen = []
        options |= {"arguments": {"eval_strategy": "epoch"}, "eval_dataset": run.plain}
        with run.trainer(setup, callbacks=[Hooking], **options) as trainer:
            history = trained(trainer).state.log_history
            losses = torch.tensor([entry["eval_loss"] for entry in history if "eval_loss" in entry])
            results.append((weights_of(trainer), losses, seen[:2]))
    torch.testing.assert_close(*results)


@on_every_rank
def test_refresh_refuses_weights_that_only_one_rank_has(rank, size, tmp_path):
    run = Run(tmp_path, rank, size, "tied", False)
    with run.trainer("fsdp2") as trainer:
        lean = {"ACCELERATE_USE_FSDP": "true", "FSDP_CPU_RAM_EFFICIENT_LOADING": "true"}
        with mock.patch.dict(os.environ, lean), pytest.raises(RuntimeError, match="on_train_begin"):
            trainer.refresh()
