"""One training run."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from softtarget_ext import SoftTargetLoss
from softtarget_ext.diagnostics import colabel_covariance, find_label_issues

from .data import Data, Split, flip, to_inputs
from .metrics import METRICS, auroc, measure
from .models import NUM_CLASSES, build_model
from .results import Result
from .setting import Setting
from .streams import GraphedStep

_PREDICTION_BATCH = 1000
_PS_KD_FINAL_GAMMA = 0.8


class Execution(NamedTuple):
    """How runs are computed."""

    device: torch.device
    bfloat16: bool = False
    compile: bool = False
    backend: str = "auto"


class Run:
    """A network in training. After :meth:`steps` has ended, :meth:`result` has its figures."""

    def __init__(self, setting: Setting, data: Data, execution: Execution) -> None:
        self.setting, self._execution = setting, execution
        torch.manual_seed(setting.seed)
        # A generator apart from dropout's gives every setting the same labels and batches.
        self._generator = torch.Generator().manual_seed(setting.seed)
        size = round(len(data.train.labels) * (1 - setting.held_out))
        images, self._true_labels = data.train.select(slice(size))
        self._train = Split(images, flip(self._true_labels, setting.flipped, self._generator))
        self._scored = {"test": data.test}
        if setting.held_out:
            self._scored["validation"] = data.train.select(slice(size, None))
        self._curves: dict[str, list[Tensor]] = {name: [] for name in self._scored}
        self._batches = size // setting.batch_size  # a graph has one shape: drop the remainder
        if not self._batches:
            raise ValueError(f"a batch of {setting.batch_size} exceeds the {size} training images")
        self.model = build_model(setting).to(execution.device, memory_format=torch.channels_last)
        self.criterion = _build_criterion(setting, size, execution)

    def __len__(self) -> int:
        return self.setting.epochs * self._batches

    def steps(self) -> Iterator[None]:
        """Train, and yield after each step."""
        step, device = self._build_step(), self._execution.device
        for epoch in range(self.setting.epochs):
            self._start_epoch(epoch)
            order = torch.randperm(len(self._train.labels), generator=self._generator)
            order = order.pin_memory() if device.type == "cuda" else order
            batches = order.to(device, non_blocking=True).split(self.setting.batch_size)
            for index in batches[: self._batches]:
                step(index)
                yield
            for name, split in self._scored.items():
                self._curves[name].append(measure(self._predict(split), split.labels))

    def result(self) -> Result:
        """Each metric at each epoch, and what the trained network and its table show."""
        result: Result = {
            name: dict(zip(METRICS, torch.stack(curve).T.tolist(), strict=True))
            for name, curve in self._curves.items()
        }
        if self.setting.dataset == "cifar10":
            result["colabels"] = colabel_covariance(self._predict(self._train).softmax(1)).tolist()
        if self.setting.flipped and self.criterion is not None:
            issues = find_label_issues(self.criterion, self._train.labels)
            if len(issues.index):
                is_wrong = issues.label != self._true_labels[issues.index]
                result["auroc"] = auroc(issues.score, is_wrong)
        return result

    def _build_step(self) -> Callable[[Tensor], None]:
        setting, is_cuda = self.setting, self._execution.device.type == "cuda"
        optimizer = torch.optim.Adadelta(
            self.model.parameters(),
            rho=0.95,
            eps=1e-8,
            weight_decay=setting.weight_decay,
            capturable=is_cuda,
        )
        update = torch.compile(optimizer.step) if self._execution.compile else optimizer.step
        cross_entropy = nn.CrossEntropyLoss(label_smoothing=setting.label_smoothing)

        def step(index: Tensor) -> None:
            optimizer.zero_grad()
            images, labels = (column.index_select(0, index) for column in self._train)
            with self._autocast():
                logits = self.model(to_inputs(images))
                if self.criterion is None:
                    loss = cross_entropy(logits, labels)
                else:
                    loss = self.criterion(logits, labels, index)
            (setting.loss_scale * loss).backward()
            update()

        return GraphedStep(step) if is_cuda else step

    def _start_epoch(self, epoch: int) -> None:
        criterion = self.criterion
        if criterion is None:
            return
        if self.setting.method == "ps-kd":
            criterion.gamma = _PS_KD_FINAL_GAMMA * (epoch + 1) / self.setting.epochs
        since_burn_in = epoch - criterion.burn_in
        is_due = since_burn_in >= 0 and since_burn_in % criterion.update_every == 0
        if is_due and not criterion.online:
            everyone = torch.arange(criterion.num_samples, device=self._execution.device)
            criterion.observe(self._predict(self._train), everyone)

    @torch.no_grad()
    def _predict(self, split: Split) -> Tensor:
        self.model.eval()
        with self._autocast():
            logits = [self.model(to_inputs(part)) for part in split.images.split(_PREDICTION_BATCH)]
        self.model.train()
        return torch.cat(logits).float()

    def _autocast(self) -> torch.autocast:
        device, bfloat16 = self._execution.device, self._execution.bfloat16
        # A CUDA graph must cast the weights at every replay, and a cached cast would not.
        return torch.autocast(device.type, torch.bfloat16, enabled=bfloat16, cache_enabled=False)


def _build_criterion(setting: Setting, size: int, execution: Execution) -> SoftTargetLoss | None:
    shape = (size, NUM_CLASSES)
    options: dict[str, Any] = {
        "label_smoothing": setting.label_smoothing,
        "device": execution.device,
        "backend": execution.backend,
    }
    match setting.method:
        case "plain":
            return None
        case "selc":
            return SoftTargetLoss.selc(*shape, burn_in=setting.burn_in, **options)
        case "self-adaptive":
            return SoftTargetLoss.self_adaptive(*shape, burn_in=setting.burn_in, **options)
        case "ps-kd":
            return SoftTargetLoss.ps_kd(*shape, **options)
    online = setting.method == "single-pass"
    return SoftTargetLoss(
        *shape, gamma=setting.gamma, burn_in=setting.burn_in, online=online, **options
    )
