"""Every private name of torch that the package uses. None has a public form in torch 2.11."""

import functools
import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, TypeVar

import torch
import torch._compile
import torch._subclasses
import torch.utils._python_dispatch
import torch.utils._pytree
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.distributed.algorithms.join import Join
from torch.utils.data import DataLoader, get_worker_info

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _private(path: str) -> Any:
    try:
        return functools.reduce(getattr, path.split(".")[1:], torch)
    except AttributeError as error:
        raise ImportError(
            f"softtarget_ext needs {path}, which torch {torch.__version__} does not have: "
            "upgrade softtarget_ext, or install an earlier torch"
        ) from error


FakeTensor: type[Tensor] = _private("torch._subclasses.FakeTensor")
below_autograd = _private("torch._C._AutoDispatchBelowAutograd")
extension_path: str = _private("torch._C.__file__")
has_storage: Callable[[Tensor], bool] = _private("torch._C._has_storage")
increment_version: Callable[[Sequence[Any]], None] = _private("torch._C._increment_version")
is_functorch_active: Callable[[], bool] = _private("torch._C._are_functorch_transforms_active")
is_graph_retained: Callable[[], bool] = _private(
    "torch._C._autograd._get_current_graph_task_keep_graph"
)
tree_map = _private("torch.utils._pytree.tree_map")
version_of: Callable[[Tensor], int] = _private("torch.Tensor._version").__get__

is_dynamo_compiling = torch.compiler.is_dynamo_compiling
_disable_dynamo = _private("torch._compile._disable_dynamo")
_dispatch_modes = _private("torch._C._len_torch_dispatch_stack")
_graph_task_id: Callable[[], int] = _private("torch._C._current_graph_task_id")
_is_in_any_mode = _private("torch.utils._python_dispatch.is_in_torch_dispatch_mode")
# torch 2.16 has no JIT tracer.
_jit_trace = _private("torch._C._get_tracing_state") if hasattr(torch.jit, "trace") else bool
_PIPELINE_STAGE = "torch.distributed.pipelining.stage"
_SHAPE_INFERENCE = {"_forward_metadata_inference", "_backward_metadata_inference"}


def never_compiled(function: _Function) -> _Function:
    """``torch.compiler.disable``, without importing the whole compiler at once."""
    wrapped: _Function = _disable_dynamo(function)
    return wrapped


def graph_break(reason: str) -> None:
    """Call it only while compiling. With ``fullgraph=True`` it raises ``reason``."""
    torch._dynamo.graph_break(msg=reason)


def is_intercepted() -> bool:
    """Whether a compiler, a tracer or a dispatch mode needs to see each operator that runs."""
    # Compilers other than Dynamo show as a dispatch mode. Pre-dispatch modes are not on the stack.
    return bool(is_dynamo_compiling() or _dispatch_modes() or _is_in_any_mode() or _jit_trace())


def is_plain_eager() -> bool:
    """Whether none of the states that this file detects holds. Inlined, as every call asks."""
    return not (
        is_dynamo_compiling()
        or _dispatch_modes()
        or _is_in_any_mode()
        or _jit_trace()
        or is_functorch_active()
        or forward_ad._current_level >= 0
        or _graph_task_id() != -1
        or (_PIPELINE_STAGE in sys.modules and is_inferring_pipeline_shapes())
    )


def is_traced_without_guards() -> bool:
    """Whether export, ``make_fx`` or ``jit.trace`` is recording a graph with no guards."""
    if is_dynamo_compiling():
        return torch.compiler.is_exporting()
    if not is_intercepted():
        return False
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    return bool(_jit_trace()) or get_proxy_mode() is not None


def is_jit_tracing() -> bool:
    return not torch.compiler.is_compiling() and bool(_jit_trace())


def is_in_dual_level() -> bool:
    """Whether forward-mode differentiation is on."""
    return forward_ad._current_level >= 0


def is_in_backward() -> bool:
    return _graph_task_id() != -1


def is_inferring_pipeline_shapes() -> bool:
    """Whether a pipeline stage is running on made-up tensors, which only the call stack shows."""
    stage = sys.modules.get(_PIPELINE_STAGE)
    if stage is None:
        return False
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name in _SHAPE_INFERENCE and frame.f_globals is vars(stage):
            return True
        frame = frame.f_back
    return False


def _is_called_from(*prefixes: str) -> bool:
    """Whether the call stack has a function whose ``module.name`` starts with one of these."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}".startswith(prefixes):
            return True
        frame = frame.f_back
    return False


def is_in_distributed_load() -> bool:
    """Whether ``torch.distributed.checkpoint.load`` is asking for the tensors that it will fill."""
    return _is_called_from("torch.distributed.checkpoint.state_dict_loader.")


def is_in_legacy_load() -> bool:
    """Whether ``torch.load`` is reading its old format, which fills the tensors only at the end."""
    return _is_called_from("torch.serialization._legacy_load")


def may_be_loading() -> bool:
    """Whether ``state_dict`` is called by a function that calls it in order to load."""
    loaders = "torch.distributed.checkpoint.state_dict.", "safetensors.torch.load_model"
    return is_in_distributed_load() or _is_called_from(*loaders)


def _watch_joins() -> list[Join]:
    """The ``Join`` blocks that are running. Nothing in torch shows them to code inside one."""
    running: list[Join] = []
    enter, leave = Join.__enter__, Join.__exit__

    def note_entry(join: Join) -> Any:
        running.append(join)
        return enter(join)  # type: ignore[no-untyped-call, unused-ignore]

    def note_exit(join: Join, *error: Any) -> Any:
        if join in running:
            running.remove(join)
        return leave(join, *error)

    Join.__enter__, Join.__exit__ = note_entry, note_exit  # type: ignore[assignment, method-assign, unused-ignore]
    return running


_JOINS = _watch_joins()


def may_ranks_leave_early() -> bool:
    """Whether this is inside ``DDP.join()``, where some ranks may go on after others have ended."""
    return any(join._enable and not join._throw_on_early_termination for join in _JOINS)


def hook_tables(module: nn.Module | None, with_inputs: bool) -> list[dict[int, Any]]:
    """The hooks that see a module's output, or its inputs too. For None, those of every module."""
    kinds = ["forward", "backward", "backward_pre", *["forward_pre"] * with_inputs]
    if module is None:
        return [_private(f"torch.nn.modules.module._global_{kind}_hooks") for kind in kinds]
    return [getattr(module, f"_{kind}_hooks") for kind in kinds]


def current_raw_stream(device: int) -> int:
    """The handle of the current stream. Only GPU builds of torch have the function."""
    return torch._C._cuda_getCurrentRawStream(device)


def persistent_iterator(loader: DataLoader[Any]) -> Any:
    """The iterator that owns a loader's persistent workers, once they have started."""
    return loader._iterator


def set_persistent_iterator(loader: DataLoader[Any], iterator: Any) -> None:
    loader._iterator = iterator


def batches_yielded(iterator: Any) -> int:
    """How far a loader's iterator has got in this epoch."""
    return int(iterator._num_yielded)


def iterates_as_data_loader(cls: type) -> bool:
    """Whether ``cls`` is ``DataLoader``, or a subclass that makes its batches in the same way."""
    return issubclass(cls, DataLoader) and all(
        getattr(cls, name) is getattr(DataLoader, name)
        for name in ("__iter__", "_get_iterator", "_index_sampler", "_auto_collation")
    )


def set_worker_dataset(dataset: Any) -> None:
    """Change what ``get_worker_info().dataset`` returns in this worker, but not what it reads."""
    object.__setattr__(get_worker_info(), "dataset", dataset)  # the object is frozen
