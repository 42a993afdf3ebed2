"""The paper's three model families, initialised as Keras does."""

import torch
from torch import Tensor, nn

from .experiments import Setting

NUM_CLASSES = 10


def build_model(setting: Setting) -> nn.Module:
    """The network that the paper trains on ``setting.dataset``."""
    family = {"mnist": _perceptron, "cifar10": _convolutional, "svhn": _residual}[setting.dataset]
    model = nn.Sequential(*family(setting))
    for layer in model.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            nn.init.xavier_uniform_(layer.weight)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
    return model


def _perceptron(setting: Setting) -> list[nn.Module]:
    layers: list[nn.Module] = [nn.Flatten()]
    for inputs in [28 * 28] + [setting.width] * (setting.depth - 1):
        layers += [_dense(inputs, setting.width, setting.batch_norm), _Dropout(setting.dropout)]
    return [*layers, nn.Linear(setting.width, NUM_CLASSES)]


def _convolutional(setting: Setting) -> list[nn.Module]:
    """Section 2.2. It gives no padding; this one leads to the 6×6 map that it pools."""
    wide, norm = setting.width, setting.batch_norm
    layers: list[nn.Module] = []
    for inputs, outputs in ((3, wide // 4), (wide // 4, wide // 2)):
        layers += [
            _convolution(inputs, outputs, 3, norm, padding=1),
            _convolution(outputs, outputs, 3, norm, padding=1),
            nn.MaxPool2d(3, stride=2, ceil_mode=True),
            nn.Dropout(setting.dropout),
        ]
    return [
        *layers,
        _convolution(wide // 2, wide, 3, norm),
        _convolution(wide, wide, 1, norm),
        _convolution(wide, wide, 1, norm),
        nn.Dropout(setting.dropout),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        _dense(wide, wide, norm),
        _dense(wide, wide, norm),
        nn.Linear(wide, NUM_CLASSES),  # the paper prints 256 outputs
    ]


def _residual(setting: Setting) -> list[nn.Module]:
    """Section 2.3. Its 7×7 pooling is larger than the last map, so the pooling is global."""
    wide, norm = setting.width, setting.batch_norm
    return [
        _convolution(3, wide, 7, norm, stride=2, padding=3),
        nn.MaxPool2d(3, stride=2),
        _Bottleneck(wide, wide // 2, norm),
        _Bottleneck(wide // 2, wide // 2, norm),
        _Bottleneck(wide // 2, wide // 2, norm),
        _Bottleneck(wide // 2, wide, norm, stride=2),
        _Bottleneck(wide, wide, norm),
        _Bottleneck(wide, wide, norm),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(wide, NUM_CLASSES),
    ]


class _Dropout(nn.Dropout):
    """Draws its mask with ``rand``, which on a CPU takes half the time of ``bernoulli_``."""

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and self.p):
            return input
        mask = torch.rand(input.shape, device=input.device).ge_(self.p).div_(1 - self.p)
        return (input * mask).to(input.dtype)


class _Bottleneck(nn.Module):
    """The paper's identity block, or its convolution block where the shape changes."""

    def __init__(self, inputs: int, outputs: int, norm: bool, stride: int = 1) -> None:
        super().__init__()
        narrow = outputs // 2
        self.branch = nn.Sequential(
            _convolution(inputs, narrow, 1, norm, stride=stride),
            _convolution(narrow, narrow, 3, norm, padding=1),
            _convolution(narrow, outputs, 1, norm)[:-1],  # ReLU comes after the sum
        )
        self.shortcut: nn.Module = nn.Identity()
        if inputs != outputs:
            self.shortcut = _convolution(inputs, outputs, 1, norm, stride=stride)[:-1]

    def forward(self, x: Tensor) -> Tensor:
        return (self.branch(x) + self.shortcut(x)).relu()


def _convolution(
    inputs: int, outputs: int, size: int, norm: bool, stride: int = 1, padding: int = 0
) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, padding, bias=not norm),
        nn.BatchNorm2d(outputs) if norm else nn.Identity(),
        nn.ReLU(inplace=True),
    )


def _dense(inputs: int, outputs: int, norm: bool) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(inputs, outputs, bias=not norm),
        nn.BatchNorm1d(outputs) if norm else nn.Identity(),
        nn.ReLU(inplace=True),
    )
