"""FSDP2 and DeepSpeed under the trainer, on CPU ranks too."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any
from unittest import mock

from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

SETUPS = ("fsdp2", "zero2", "zero3", "compile")


def arguments_for(setup: str) -> dict[str, Any]:
    """Those of ``TrainingArguments``."""
    if setup == "fsdp2":
        return {"fsdp": True, "fsdp_config": {"version": 2, "cpu_ram_efficient_loading": False}}
    if not setup.startswith("zero"):  # under DDP
        return {"torch_compile": setup == "compile"}
    config = {
        "zero_optimization": {
            "stage": int(setup.removeprefix("zero")),
            "stage3_gather_16bit_weights_on_model_save": True,
            "stage3_param_persistence_threshold": 0,  # or a small model's weights stay whole
            "reduce_bucket_size": 2**20,
            "allgather_bucket_size": 2**20,
        },
        "zero_allow_untested_optimizer": True,
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": "auto",
        "bf16": {"enabled": "auto"},
    }
    return {"deepspeed": config}


@contextlib.contextmanager
def on_cpu_ranks() -> Iterator[None]:
    """Accelerate turns these on only for accelerators, though both run over gloo."""
    os.environ["DS_ACCELERATOR"] = "cpu"  # read once, on import
    import deepspeed

    # Gloo serves as well as this, which would be compiled for minutes.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    own_init = AcceleratorState.__init__

    def init(state: Any, *args: Any, **kwargs: Any) -> None:
        own_init(state, *args, **kwargs)
        if plugin := kwargs.get("fsdp_plugin"):
            state.fsdp_plugin, kind = plugin, DistributedType.FSDP
        elif plugin := kwargs.get("deepspeed_plugin"):
            plugin.set_mixed_precision(kwargs.get("mixed_precision") or "no")
            plugin.select(_from_accelerator_state=True)
            state.deepspeed_plugins, kind = plugin, DistributedType.DEEPSPEED
        else:
            return
        state.distributed_type = PartialState._shared_state["distributed_type"] = kind

    try:
        with mock.patch.object(AcceleratorState, "__init__", init):
            yield
    finally:
        unset_hf_deepspeed_config()
        AcceleratorState._reset_state(reset_partial_state=True)
