"""The fused head skips no hook, and hands none made-up logits, whenever the hook is added."""

import pytest
import torch
from torch.nn.modules.module import register_module_forward_hook

from .tiny import (
    SoftTargetTrainer,
    assert_trains_as_stock,
    counting_fused_calls,
    hf,
    new_arguments,
    new_data,
    new_model,
    new_trainer,
    trained,
)

STEPS = 6


def scale_output(model, seen):
    return model.lm_head.register_forward_hook(lambda _, __, z: seen.append(z.detach()) or 2 * z)


def read_outputs(model, seen):
    return model.register_forward_hook(lambda _, __, out: seen.append(out.logits.detach()))


def scale_gradient(model, seen):
    return model.lm_head.register_full_backward_pre_hook(
        lambda _, gradients: seen.append(gradients[0]) or (2 * gradients[0],)
    )


def watch_every_module(model, seen):
    return register_module_forward_hook(
        lambda module, _, z: seen.append(z.detach()) if module is model.lm_head else None
    )


class During(hf.TrainerCallback):
    """Has a hook in place for some steps."""

    def __init__(self, add_hook, steps):
        self.add_hook, self.steps, self.seen = add_hook, steps, []

    def on_step_begin(self, args, state, control, model, **_):
        if state.global_step == self.steps.start:
            self.handle = self.add_hook(model, self.seen)

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.steps.stop:
            self.handle.remove()


@pytest.mark.parametrize("steps", [range(2), range(1, 4)], ids=["from-the-start", "later"])
@pytest.mark.parametrize("hook", [scale_output, read_outputs, scale_gradient, watch_every_module])
def test_the_logits_are_whole_while_a_hook_could_see_them(tmp_path, hook, steps):
    arguments, callbacks = new_arguments(tmp_path), [During(hook, steps) for _ in range(2)]
    stock = trained(new_trainer(arguments, kind=hf.Trainer, callbacks=callbacks[:1]))
    options = {"gamma": 0, "draws": 8}
    with counting_fused_calls() as linear:
        ours = trained(new_trainer(arguments, callbacks=callbacks[1:], softtarget=options))
    assert linear.call_count == STEPS - len(steps)
    assert len(callbacks[1].seen) == len(steps)
    torch.testing.assert_close(callbacks[1].seen, callbacks[0].seen)
    torch.testing.assert_close(ours.model.state_dict(), stock.model.state_dict())


@pytest.mark.parametrize(
    "add_hook",
    [
        lambda model: model.lm_head.register_forward_pre_hook(lambda _, inputs: 2 * inputs[0]),
        lambda model: model.model.norm.register_forward_hook(lambda _, __, hidden: 2 * hidden),
        lambda model: model.lm_head.weight.register_hook(lambda gradient: 2 * gradient),
    ],
    ids=["head-input", "inner-layer", "weight"],
)
def test_a_hook_that_cannot_see_them_runs_beside_the_fused_head(tmp_path, add_hook):
    def make():
        add_hook(model := new_model())
        return model

    assert_trains_as_stock(new_arguments(tmp_path), make, new_data(), {"draws": 8}, is_fused=True)


def new_head(model):
    torch.manual_seed(0)
    model.lm_head = torch.nn.Linear(16, model.config.vocab_size).requires_grad_(False)


def new_cap(model):
    model.config.final_logit_softcapping = 0.5


def new_loss(model):
    own = model.loss_function
    model.loss_function = lambda logits, *args, **kwargs: own(3 * logits, *args, **kwargs)


@pytest.mark.parametrize("change", [new_head, new_cap, new_loss])
def test_a_model_that_changes_during_training_is_tried_again(tmp_path, change):
    class Changing(hf.TrainerCallback):
        def on_epoch_end(self, args, state, control, model, **_):
            change(model)

    data = new_data() | {"callbacks": [Changing()]}
    kinds, arguments = (hf.Trainer, SoftTargetTrainer), new_arguments(tmp_path)
    assert_trains_as_stock(arguments, lambda: new_model("gemma2"), data, {"draws": 8}, kinds, True)
