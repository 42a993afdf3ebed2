"""Defines ``torch.ops.softtarget_ext``, with schemas that follow the declaration of the options."""

import functools
from collections.abc import Callable
from typing import Any, get_type_hints

import torch
from torch import Tensor

from .. import _compat
from .._options import Options, make_options

library = torch.library.Library("softtarget_ext", "DEF")

OPTIONS_SCHEMA = ", ".join(
    f"{kind.__name__} {name}" for name, kind in get_type_hints(Options).items()
)
# Anyone can call an operator, so its options are checked: once for each set of values.
checked_options = functools.lru_cache(maxsize=256)(make_options)


def tensors_schema(kind: Any, is_written: bool = False, prefix: str = "") -> str:
    """The arguments that hold the fields of a named tuple of tensors."""
    return ", ".join(
        f"Tensor{f'({alias}!)' * is_written}{'?' * (hint is not Tensor)} {prefix}{name}"
        for alias, (name, hint) in zip("abcdefgh", get_type_hints(kind).items(), strict=False)
    )


def define(
    name: str,
    signature: str,
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    autograd: Callable[..., Any] = torch.library.fallthrough_kernel,
) -> Any:
    """Define an operator, and return it. By default it is not differentiable."""
    # Inductor may otherwise hand over tensors in a layout of its own choosing.
    library.define(name + signature, tags=(torch.Tag.needs_exact_strides,))
    library.impl(name, _compat.never_compiled(torch.no_grad()(kernel)), "CompositeExplicitAutograd")
    library.impl(name, autograd, "Autograd")
    torch.library.register_fake(f"softtarget_ext::{name}", fake, lib=library)
    return getattr(torch.ops.softtarget_ext, name).default


def refuse_jit_trace(call: str) -> None:
    """The JIT drops an operator that has no outputs, whatever it writes."""
    if _compat.is_jit_tracing():
        raise RuntimeError(
            f"torch.jit.trace would drop what {call} writes to the table: use torch.export"
        )


def by_name(options: Options) -> dict[str, Any]:
    return dict(zip(Options._fields, options, strict=True))
