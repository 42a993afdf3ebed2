"""A rank's peak memory and step time under the trainer, with the fused head and with whole logits.

python -m benchmarks.trainer

Each case is a job of two CPU ranks, on one thread each, in processes of its own. With whole logits
it needs about 16 GB.
"""

import argparse
import ctypes
import gc
import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers

from softtarget_ext.integrations.transformers import SoftTargetTrainer

from . import results, sharding

RANKS = 2


class StepMeter(transformers.TrainerCallback):
    """The first step, which compiles and allocates, is left out."""

    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step == 1:
            gc.collect()
            ctypes.CDLL(None).malloc_trim(0)
            Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
        self._start = time.perf_counter()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step > 1:
            self.seconds.append(time.perf_counter() - self._start)

    def result(self) -> dict[str, float]:
        status = dict(
            line.split(":") for line in Path("/proc/self/status").read_text().splitlines()
        )
        peak = int(status["VmHWM"].split()[0]) * 1024
        return {"bytes": peak, "seconds": statistics.median(self.seconds)}


def run_rank(rank: int, folder: Path, setup: str, is_fused: bool, sizes: Any) -> None:
    numbers = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": RANKS, "LOCAL_WORLD_SIZE": RANKS}
    os.environ.update({name: str(number) for name, number in numbers.items()})
    os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    dist.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=RANKS)
    length = min(sizes.tokens, 256)
    torch.manual_seed(0)
    tokens = torch.randint(sizes.classes, (RANKS * sizes.tokens // length, length))
    config = transformers.LlamaConfig(
        vocab_size=sizes.classes,
        hidden_size=sizes.hidden,
        intermediate_size=4 * sizes.hidden,
        num_hidden_layers=2,
        num_attention_heads=2,
    )
    with sharding.on_cpu_ranks():
        arguments = transformers.TrainingArguments(
            str(folder),
            per_device_train_batch_size=sizes.tokens // length,
            num_train_epochs=1 + sizes.steps,
            optim="adamw_torch",
            save_strategy="no",
            use_cpu=True,
            ddp_backend="gloo",
            disable_tqdm=True,
            **sharding.arguments_for(setup),
        )
        model, meter = transformers.LlamaForCausalLM(config), StepMeter()
        if not is_fused:
            model.lm_head.register_forward_hook(lambda *_: None)  # which must see real logits
        items = [{"input_ids": row, "labels": row} for row in tokens]
        trainer = SoftTargetTrainer(
            model, arguments, train_dataset=items, callbacks=[meter], softtarget={"draws": 16}
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    (folder / f"{rank}.json").write_text(json.dumps(meter.result()))
    dist.barrier()
    os._exit(0)  # Python's shutdown may abort one of gloo's threads


def measure(setup: str, is_fused: bool, sizes: Any) -> dict[str, float]:
    """Of the rank that needs most."""
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, (Path(folder), setup, is_fused, sizes), RANKS)
        ranks = [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(RANKS)]
    return {name: max(rank[name] for rank in ranks) for name in ranks[0]}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--setups", nargs="+", choices=sharding.SETUPS, default=sharding.SETUPS)
    parser.add_argument("--tokens", type=int, default=4096, help="in a rank's step")
    parser.add_argument("--classes", type=int, default=128_256)
    parser.add_argument("--hidden", type=int, default=64)
    parser.add_argument("--steps", type=int, default=2, help="that are timed")
    sizes = parser.parse_args(arguments)
    rows = {}
    for setup in sizes.setups:
        fused, whole = (measure(setup, is_fused, sizes) for is_fused in (True, False))
        rows[setup] = [
            *(f"{each['bytes'] / 1e9:.2f} GB" for each in (fused, whole)),
            f"{fused['bytes'] / whole['bytes']:.2f}",
            *(f"{each['seconds']:.2f} s" for each in (fused, whole)),
            f"{fused['seconds'] / whole['seconds']:.2f}",
        ]
        print(setup, *rows[setup], sep=", ", file=sys.stderr)  # in case a later case runs out
    titles = ["Peak, fused", "Whole logits", "Ratio", "Step, fused", "Whole logits", "Ratio"]
    print(results.table(titles, rows))


if __name__ == "__main__":
    main()
