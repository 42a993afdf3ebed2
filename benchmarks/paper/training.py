"""One training run: its data, its steps and the figures that it records.

Data sets are tensors that stay on the device, so that a step waits for no loader.
"""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision import datasets
from torchvision.transforms import Compose, Grayscale

from softtarget_ext import SoftTargetLoss
from softtarget_ext.diagnostics import colabel_covariance, find_label_issues

from ..results import Result
from .experiments import Setting
from .models import NUM_CLASSES, build_model

CIFAR10_CLASSES = (
    "airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"
)  # fmt: skip
METRICS = ("loss", "accuracy", "calibration_error")
_BINS = 15
_EAGER_STEPS = 3  # cuDNN picks its kernels and the optimiser makes its state before the capture
_PREDICTION_BATCH = 1000
_PS_KD_FINAL_GAMMA = 0.8


class Split(NamedTuple):
    images: Tensor  # uint8 [samples, height, width, channels]
    labels: Tensor

    def select(self, index: slice) -> "Split":
        return Split(self.images[index], self.labels[index])


class Data(NamedTuple):
    train: Split
    test: Split


def load_data(name: str, root: Path, device: torch.device) -> Data:
    """The image folders ``train`` and ``test`` in ``root``, or else torchvision's data set."""
    train, test = (_stack(_dataset(name, root, split)) for split in ("train", "test"))
    # An image folder is sorted by class, and the validation split is cut from the end.
    order = torch.randperm(len(train.labels), generator=torch.Generator().manual_seed(0))
    return Data(
        Split(train.images[order].to(device), train.labels[order].to(device)),
        Split(test.images.to(device), test.labels.to(device)),
    )


def to_inputs(images: Tensor) -> Tensor:
    """A network's input in [0, 1], laid out channels-last."""
    return images.permute(0, 3, 1, 2) / 255


def flip_labels(
    labels: Tensor, share: float, generator: torch.Generator, classes: int = NUM_CLASSES
) -> Tensor:
    """``labels`` with the given share moved to another class, drawn uniformly."""
    count = round(share * len(labels))
    shift = torch.zeros(len(labels), dtype=torch.int64)
    chosen = torch.randperm(len(labels), generator=generator)[:count]
    shift[chosen] = torch.randint(1, classes, (count,), generator=generator)
    return (labels + shift.to(labels.device)) % classes


def _dataset(name: str, root: Path, split: str) -> Dataset[Any]:
    transform = Compose([Grayscale(), np.atleast_3d]) if name == "mnist" else np.atleast_3d
    if (root / "train").is_dir():
        return datasets.ImageFolder(root / split, transform)
    if name == "svhn":
        return datasets.SVHN(root, split, transform, download=True)
    source = datasets.MNIST if name == "mnist" else datasets.CIFAR10
    return source(root, split == "train", transform, download=True)


def _stack(dataset: Dataset[Any]) -> Split:
    # Lists of arrays pass through pipes; tensors would fill a container's small shared memory.
    loader = DataLoader(dataset, 1000, num_workers=torch.get_num_threads() - 1, collate_fn=list)
    images, labels = zip(*(sample for batch in loader for sample in batch), strict=True)
    return Split(torch.from_numpy(np.stack(images)), torch.tensor(labels))


def measure(logits: Tensor, labels: Tensor) -> Tensor:
    """The ``METRICS`` of these predictions, without waiting for the device."""
    confidence, predicted = logits.softmax(1).max(1)
    correct = (predicted == labels).float()
    loss = F.cross_entropy(logits, labels)
    return torch.stack([loss, correct.mean(), calibration_error(confidence, correct)])


def calibration_error(confidence: Tensor, correct: Tensor) -> Tensor:
    """The gap between confidence and accuracy, averaged over equal bins."""
    bins = (confidence * _BINS).long().clamp(0, _BINS - 1)
    gaps = confidence.new_zeros(_BINS).index_add_(0, bins, confidence - correct)
    return gaps.abs().sum() / len(correct)


def mean_by_class(rows: Tensor, labels: Tensor) -> Tensor:
    """For each class, the mean of the rows that have it as their label."""
    means = rows.new_zeros(NUM_CLASSES, rows.shape[1])
    return means.scatter_reduce_(
        0, labels[:, None].expand_as(rows), rows, "mean", include_self=False
    )


def auroc(scores: Tensor, is_wrong: Tensor) -> float:
    """How often a wrong label scores lower than a right one; a tie counts half."""
    wrong, right = scores[is_wrong].sort().values, scores[~is_wrong]
    below = torch.searchsorted(wrong, right) + torch.searchsorted(wrong, right, side="right")
    return below.sum().item() / (2 * len(wrong) * len(right))


class GraphedStep:
    """``step(index)``, replayed as a CUDA graph on the current stream after its first calls.

    With :func:`interleave`, it keeps a GPU busy with networks that are too small to fill it.
    """

    def __init__(self, step: Callable[[Tensor], None]) -> None:
        self._step = step
        self._graph = torch.cuda.CUDAGraph()
        self._calls = 0

    def __call__(self, index: Tensor) -> None:
        self._calls += 1
        if self._calls <= _EAGER_STEPS:
            self._step(index)
            return
        if self._calls == _EAGER_STEPS + 1:
            self._index = index.clone()
            # cuBLAS has one workspace for each stream, and graphs that overlap must not share it.
            with torch.cuda.graph(self._graph, stream=torch.cuda.current_stream()):
                self._step(self._index)
        self._index.copy_(index)
        self._graph.replay()


def interleave(runs: Sequence[Iterator[None]], device: torch.device) -> Iterator[None]:
    """Advance the runs in turn, each on a stream of its own, and yield after every step."""
    accelerator = torch.get_device_module(device)
    accelerator.synchronize()  # the data was made on the default stream
    active = {run: accelerator.Stream() for run in runs}
    while active:
        for run, stream in list(active.items()):
            with accelerator.stream(stream):
                try:
                    next(run)
                except StopIteration:
                    del active[run]
                    continue
            yield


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
        labels = flip_labels(self._true_labels, setting.flipped, self._generator)
        self._train = Split(images, labels)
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
        """Train until the last epoch or the goal, and yield after each step."""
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
            if self.setting.goal is not None and self._accuracy() >= self.setting.goal:
                return

    def result(self) -> Result:
        """Each metric at each epoch, and what the trained network and its table show."""
        result: Result = {
            name: dict(zip(METRICS, torch.stack(curve).T.tolist(), strict=True))
            for name, curve in self._curves.items()
        }
        test = self._scored["test"]
        guesses = F.one_hot(self._predict(test).argmax(1), NUM_CLASSES).float()
        result["confusion"] = mean_by_class(guesses, test.labels).tolist()
        if self.criterion is not None:
            result["averages"] = mean_by_class(self.criterion.ema, self._train.labels).tolist()
        if self.setting.dataset == "cifar10":
            result["colabels"] = colabel_covariance(self._predict(self._train).softmax(1)).tolist()
        if self.setting.flipped and self.criterion is not None:
            issues = find_label_issues(self.criterion, self._train.labels)
            if len(issues.index):
                is_wrong = issues.label != self._true_labels[issues.index]
                result["auroc"] = auroc(issues.score, is_wrong)
        return result

    def _accuracy(self) -> float:
        return self._curves["test"][-1][METRICS.index("accuracy")].item()

    def _build_step(self) -> Callable[[Tensor], None]:
        setting, is_cuda = self.setting, self._execution.device.type == "cuda"
        optimizer = torch.optim.Adadelta(
            self.model.parameters(),
            rho=0.95,
            eps=setting.epsilon,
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
