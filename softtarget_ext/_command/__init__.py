"""The ``softtarget`` command. Only ``capture`` and ``sft`` import the libraries of an extra."""

import argparse
import importlib.util
import os
import sys
from collections.abc import Sequence

from .check import check_installation

_LIBRARIES = ("accelerate", "datasets", "peft", "transformers", "trl")
_TRL_FLAGS = (
    "It also takes the flags that `trl sft --help` lists, which override the file. For several "
    "ranks, run `torchrun --nproc_per_node N -m softtarget_ext {0} ...` or "
    "`accelerate launch -m softtarget_ext {0} ...`."
)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    parser = _parser()
    options, trl_flags = parser.parse_known_args(arguments)
    if options.command in (None, "check"):
        parser.parse_args(arguments)
        return check_installation()
    try:
        _run(options, trl_flags)
    except KeyboardInterrupt:
        print(f"softtarget {options.command}: interrupted", file=sys.stderr)
        return 130
    except Exception as error:  # the libraries report a wrong setting or file with any type
        if options.traceback:
            raise
        print(f"softtarget {options.command}: error: {_describe(error)}", file=sys.stderr)
        return 1
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="softtarget",
        description="Train language models on soft targets. With no command, it runs check.",
        allow_abbrev=False,
    )
    commands = parser.add_subparsers(dest="command")

    def add_command(name: str, summary: str, epilog: str | None = None) -> argparse.ArgumentParser:
        return commands.add_parser(
            name, help=summary, description=summary, epilog=epilog, allow_abbrev=False
        )

    add_command("check", "Show versions and the build, and check each back end.")
    capture = add_command(
        "capture",
        "Tokenise the data as sft would, and store a teacher's draws with it. "
        "Run it again to carry on after an interruption.",
        _TRL_FLAGS.format("capture"),
    )
    sft = add_command(
        "sft",
        "Fine-tune as `trl sft` does: on the teacher's draws if --dataset_name is a folder "
        "from capture, and otherwise with SoftTarget regularisation.",
        _TRL_FLAGS.format("sft"),
    )
    for command in (capture, sft):
        add = command.add_argument
        add("--config", metavar="FILE", help="a YAML file of `trl sft`'s settings")
        add(
            "--softtarget",
            metavar="MAPPING",
            help="the loss's options, as in '{gamma: 0.9}', over the file's `softtarget:`",
        )
        add("--traceback", action="store_true", help="show where an error was raised")

    add = capture.add_argument
    add("--teacher", required=True, metavar="NAME", help="a causal language model, or its folder")
    add("--output", required=True, metavar="DIR", help="a new folder, or an unfinished one")
    add("--draws", type=_count, default=64, metavar="N", help="for each token (default: 64)")
    add(
        "--temperature",
        type=float,
        metavar="T",
        help="divides the teacher's logits (default: that of `softtarget:`, or 1)",
    )
    add("--batch_size", type=_count, default=8, metavar="N", help="the teacher's (default: 8)")
    add("--teacher_revision", metavar="REVISION", help="a branch, tag or commit on the Hub")
    add(
        "--teacher_dtype",
        choices=("auto", "bfloat16", "float16", "float32"),
        default="auto",
        help="default: auto, the type that it was saved in",
    )
    add("--max_samples", type=_count, metavar="N", help="keep each split's first N, as of a stream")
    add(
        "--tokens_per_file",
        type=_count,
        default=250_000,
        metavar="N",
        help="what a rank holds in memory, and loses if it is killed (default: 250000)",
    )
    return parser


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer, got {text!r}")
    return int(text)


def _run(options: argparse.Namespace, trl_flags: list[str]) -> None:
    if missing := [name for name in _LIBRARIES if importlib.util.find_spec(name) is None]:
        raise ImportError(
            f'this needs {", ".join(missing)}: run pip install ".[trl]" in a clone of the project'
        )
    from . import config

    # Hugging Face's libraries read the environment as they are imported.
    keys = config.read_file(options.config)
    os.environ.update(config.pop_environment(keys))
    # TRL would report each run to the Hub, and datasets each local file that it opens.
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")

    if options.command == "capture":
        from .capture import capture as command
    else:
        from .sft import sft as command
    command(options, keys, trl_flags)


def _describe(error: BaseException) -> str:
    """The message, and that of its first cause, which ``datasets`` hides behind its own."""
    is_worded = isinstance(error, ValueError | OSError | ImportError | RuntimeError) and str(error)
    message = str(error).strip() if is_worded else f"{type(error).__name__}: {error}"
    cause = error
    while cause.__cause__ is not None:
        cause = cause.__cause__
    return message if str(cause).strip() in message else f"{message}: {cause}"
