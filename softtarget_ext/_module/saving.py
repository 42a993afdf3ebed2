"""The table in ``state_dict``, and in the libraries that save and load by its keys."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._checks import check_weight
from .._ranks.checkpoint import compared_when_saved
from .._tables.saved_state import check_saved_tensor, first_invalid
from .._warnings import warn
from .table_module import TableModule


def _saved_tensor(key: str) -> Any:
    def get(module: "SavedModule") -> Tensor:
        state = module._table.state()
        if key not in state:
            raise AttributeError(key)
        return state[key]

    return property(get)


class SavedModule(TableModule):
    # Distributed checkpoints and Transformers look each state key up as a tensor attribute.
    _format_version = _saved_tensor("_format_version")
    _burn_in = _saved_tensor("_burn_in")
    _num_classes = _saved_tensor("_num_classes")
    _labels = _saved_tensor("_labels")
    _refuses_other_keys = False

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """As in ``nn.Module``, except that a state that is refused changes nothing."""
        # torch tells a module that every load is strict, and only decides after it has loaded.
        self._refuses_other_keys = strict
        try:
            return super().load_state_dict(state_dict, strict, assign)
        finally:
            del self._refuses_other_keys

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        """As in ``nn.Module``, except that the table never becomes a parameter.

        Transformers' ``from_pretrained`` loads a state by assigning a parameter to each key.
        """
        table = self._table
        state = table.state()
        if name not in state or param is None:
            super().register_parameter(name, param)
            return
        try:
            if name in table.saved_fields:
                check_saved_tensor(name, param, table.num_classes)
                table.assign(table.saved_fields[name], param.detach().to(state[name].dtype))
            else:
                table.check_scalars(state | {name: param})
        except ValueError as error:
            raise RuntimeError(f"cannot load the SoftTarget table: {error}") from None

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        self._report_label_changes()
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for key, tensor in self._table.state().items():
            # A DTensor is new already. Any operator may give it a cached mesh of the same ranks,
            # but of another process group.
            is_sharded = hasattr(tensor, "placements")
            destination[prefix + key] = compared_when_saved(
                tensor if is_sharded else tensor.detach()
            )

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        rest = dict(state_dict)
        keys = self._table.keys_to_load({key.removeprefix(prefix) for key in rest})
        saved = {key: rest.pop(prefix + key) for key in keys if prefix + key in rest}
        missing_keys.extend(prefix + key for key in keys if key not in saved)
        weight = self.weight
        try:
            if saved:
                self._table.check_state(saved)
            if weight is not None and prefix + "weight" in rest:
                check_weight(rest[prefix + "weight"], self.num_classes)
        except (TypeError, ValueError) as error:
            error_msgs.append(f"cannot load the SoftTarget table {prefix}{keys[0]}: {error}")
            return

        weight_values, errors = None if weight is None else weight.clone(), len(error_msgs)
        super()._load_from_state_dict(
            rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        has_other_keys = bool(missing_keys or unexpected_keys)
        if len(error_msgs) > errors or (has_other_keys and self._refuses_other_keys):
            if weight is not None and weight_values is not None:
                self._buffers["weight"] = weight
                weight.detach().copy_(weight_values)
        elif saved:
            if "ema" in saved and self._options.init == "prediction":
                _warn_of_improbable_averages(saved["ema"], saved["visits"] > self.burn_in)
            self._table.load(saved)


def _warn_of_improbable_averages(ema: Tensor, has_average: Tensor) -> None:
    """Not an error, since a run with ``init="label"`` and unnormalised targets writes such rows."""
    if ema.is_meta:
        return
    sums = ema.detach().sum(1, dtype=torch.float32).where(has_average.to(ema.device), 1)
    if at := first_invalid(sums, lambda chunk: (chunk - 1).abs() < 0.1):
        warn(
            f"row {at[0]} of the loaded ema sums to {sums[at[0]].item():.3g}, but an average of "
            "predictions sums to 1. Unless you wrote that row yourself, the checkpoint is "
            "damaged: load another, or call criterion.reset()"
        )
