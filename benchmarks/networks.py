"""The networks that speed is measured on, in plain PyTorch. All have ten classes.

The kernels were tuned on TUNED_ON. FURTHER was written afterwards, to show what other networks can expect. OTHER has
little or nothing for the kernels, and shows what they cost there.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn import Sequential

from fulltilt.kinds.image.networks import deep_mnist


class Network(NamedTuple):
    build: Callable[[], nn.Module]
    batch_shape: tuple[int, ...]


def normed(inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1, *after: nn.Module) -> Sequential:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return Sequential(convolution, nn.BatchNorm2d(outputs), *after)


def rectified(inputs: int, outputs: int, size: int, stride: int = 1) -> Sequential:
    return normed(inputs, outputs, size, stride, 1, nn.ReLU(inplace=True))


def classifier(channels: int, pool: Callable[[int], nn.Module] = nn.AdaptiveAvgPool2d) -> Sequential:
    return Sequential(pool(1), nn.Flatten(), nn.Linear(channels, 10))


def perceptron(inputs: int, hidden: int) -> nn.Module:
    return Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, 10))


class Residual(nn.Module):
    def __init__(self, body: nn.Module, shortcut: nn.Module | None = None, activate: bool = True) -> None:
        super().__init__()
        self.body, self.shortcut, self.activate = body, shortcut or nn.Identity(), activate

    def forward(self, x: Tensor) -> Tensor:
        total = self.body(x) + self.shortcut(x)
        return total.relu() if self.activate else total


def vgg() -> nn.Module:
    stages = [
        Sequential(rectified(inputs, width, 3), rectified(width, width, 3), nn.MaxPool2d(2))
        for inputs, width in pairwise([3, 64, 128, 256])
    ]
    return Sequential(*stages, nn.Flatten(), nn.Linear(4096, 10))


def resnet(stem: nn.Module, widths: list[int], blocks: int) -> nn.Module:
    model = Sequential(stem)
    for inputs, width in pairwise([widths[0], *(width for width in widths for _ in range(blocks))]):
        body = Sequential(rectified(inputs, width, 3, width // inputs), normed(width, width, 3))
        model.append(Residual(body, normed(inputs, width, 1, 2) if width > inputs else None))
    return model.append(classifier(widths[-1]))


def resnet18() -> nn.Module:
    return resnet(rectified(3, 64, 7, 2).append(nn.MaxPool2d(3, 2, 1)), [64, 128, 256, 512], 2)


def mobilenet() -> nn.Module:
    model = normed(3, 32, 3, 2, 1, nn.ReLU6())
    for inputs, width in pairwise([32, 64, 128, 128, 256, 256, 512]):
        model.append(normed(inputs, inputs, 3, 2 if 64 <= inputs < width else 1, inputs, nn.ReLU6()))
        model.append(normed(inputs, width, 1, 1, 1, nn.ReLU6()))
    return model.append(classifier(512))


def signal_block(convolution: nn.Conv1d, *after: nn.Module) -> Sequential:
    return Sequential(convolution, nn.BatchNorm1d(convolution.out_channels), nn.ReLU(), *after)


def signal_fcn() -> nn.Module:
    sizes = zip(pairwise([1, 128, 256, 128]), [7, 5, 3], strict=True)
    blocks = [signal_block(nn.Conv1d(*channels, size, padding="same")) for channels, size in sizes]
    return Sequential(*blocks, classifier(128, nn.AdaptiveAvgPool1d))


def speech_m5() -> nn.Module:
    convolutions = [nn.Conv1d(1, 32, 80, 16), *(nn.Conv1d(*channels, 3) for channels in pairwise([32, 32, 64, 64]))]
    blocks = [signal_block(convolution, nn.MaxPool1d(4)) for convolution in convolutions]
    return Sequential(*blocks, classifier(64, nn.AdaptiveAvgPool1d))


def bottleneck_resnet() -> nn.Module:
    model = rectified(3, 64, 3)
    for inputs, width in pairwise([64, 192, 192, 384, 384, 768]):
        stride, inner = 2 if 64 < inputs < width else 1, width // 4
        body = Sequential(rectified(inputs, inner, 1), rectified(inner, inner, 3, stride), normed(inner, width, 1))
        model.append(Residual(body, normed(inputs, width, 1, stride) if width > inputs else None))
    return model.append(classifier(768))


class DenseLayer(nn.Module):
    def __init__(self, inputs: int, growth: int) -> None:
        super().__init__()
        self.norm, self.narrow = nn.BatchNorm2d(inputs), rectified(inputs, 4 * growth, 1)
        self.grow = nn.Conv2d(4 * growth, growth, 3, padding=1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x, self.grow(self.narrow(F.relu(self.norm(x))))], dim=1)


def densenet(growth: int = 24) -> nn.Module:
    model, width = Sequential(nn.Conv2d(3, 48, 3, padding=1)), 48
    for _ in range(3):
        model.extend(DenseLayer(width + growth * layer, growth) for layer in range(3))
        grown = width + 3 * growth
        width = grown // 2
        model.extend([nn.BatchNorm2d(grown), nn.ReLU(), nn.Conv2d(grown, width, 1), nn.AvgPool2d(2)])
    return model.append(classifier(width))


class SqueezeExcite(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.down, self.up = nn.Conv2d(width, width // 16, 1), nn.Conv2d(width // 16, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        return x * torch.sigmoid(self.up(F.silu(self.down(x.mean((2, 3), keepdim=True)))))


def efficientnet() -> nn.Module:
    model = normed(3, 24, 3, 2, 1, nn.SiLU())
    for (inputs, width), size in zip(pairwise([24, 24, 40, 40, 80, 80]), [3, 5, 5, 3, 3], strict=True):
        wide = 4 * inputs
        block = Sequential(
            normed(inputs, wide, 1, 1, 1, nn.SiLU()),
            normed(wide, wide, size, 2 if width > inputs else 1, wide, nn.SiLU()),
            SqueezeExcite(wide),
            normed(wide, width, 1),
        )
        model.append(block if width > inputs else Residual(block, activate=False))
    return model.append(classifier(80))


class UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (32, 64, 128)) -> None:
        super().__init__()
        self.down = nn.ModuleList(self.block(*channels) for channels in pairwise([1, *widths]))
        self.widen = nn.ModuleList(nn.ConvTranspose2d(2 * width, width, 2, 2) for width in widths[-2::-1])
        self.up = nn.ModuleList(self.block(2 * width, width) for width in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], 10, 1)

    @staticmethod
    def block(inputs: int, width: int) -> nn.Module:
        halves = [[nn.Conv2d(c, width, 3, padding=1), nn.GroupNorm(8, width), nn.GELU()] for c in (inputs, width)]
        return Sequential(*halves[0], *halves[1])

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for block in self.down:
            x = block(F.max_pool2d(x, 2) if skips else x)
            skips.append(x)
        for widen, block, skip in zip(self.widen, self.up, skips[-2::-1], strict=True):
            x = block(torch.cat([widen(x), skip], 1))
        return self.head(x).mean((2, 3))


def alexnet() -> nn.Module:
    model = Sequential(nn.Conv2d(3, 48, 7, 2, 3), nn.MaxPool2d(3, 2), nn.LeakyReLU(0.1))
    model.extend([nn.Conv2d(48, 100, 5, padding=2), nn.LeakyReLU(0.1), nn.MaxPool2d(3, 2)])
    for channels in pairwise([100, 150, 150, 100]):
        model.extend([nn.Conv2d(*channels, 3, padding=1), nn.LeakyReLU(0.1)])
    head = [nn.MaxPool2d(3, 2), nn.Flatten(), nn.Dropout(), nn.Linear(900, 512), nn.ReLU(), nn.Linear(512, 10)]
    return model.extend(head)


def dilated_signal() -> nn.Module:
    model = Sequential(nn.Conv1d(6, 48, 1))
    for gap in (1, 2, 4, 8, 16):
        halves = [[nn.Conv1d(48, 48, 7, padding=3 * gap, dilation=gap), nn.ELU(), nn.Dropout(0.1)] for _ in range(2)]
        model.append(Residual(Sequential(*halves[0], *halves[1])))
    return model.append(classifier(48, nn.AdaptiveAvgPool1d))


class SequenceClassifier(nn.Module):
    def __init__(self, encoder: nn.Module, width: int) -> None:
        super().__init__()
        self.encoder, self.head = encoder, nn.Linear(width, 10)

    def forward(self, x: Tensor) -> Tensor:
        states = self.encoder(x)
        return self.head((states[0] if isinstance(states, tuple) else states)[:, -1])


TUNED_ON = {
    "deep-mnist": Network(lambda: deep_mnist((1, 28, 28), 10), (50, 1, 28, 28)),
    "mlp": Network(lambda: perceptron(784, 32), (20000, 784)),
    "vgg": Network(vgg, (64, 3, 32, 32)),
    "resnet18": Network(resnet18, (16, 3, 128, 128)),
    "mobilenet": Network(mobilenet, (32, 3, 96, 96)),
    "signal-fcn": Network(signal_fcn, (32, 1, 140)),
    "speech-m5": Network(speech_m5, (64, 1, 8000)),
}
FURTHER = {
    "resnet20": Network(lambda: resnet(rectified(3, 16, 3), [16, 32, 64], 3), (64, 3, 32, 32)),
    "bottleneck": Network(bottleneck_resnet, (16, 3, 32, 32)),
    "densenet": Network(densenet, (32, 3, 32, 32)),
    "efficientnet": Network(efficientnet, (24, 3, 80, 80)),
    "unet": Network(UNet, (6, 1, 72, 72)),
    "alexnet": Network(alexnet, (40, 3, 64, 64)),
    "dilated-signal": Network(dilated_signal, (24, 6, 500)),
}
OTHER = {
    "transformer": Network(
        lambda: SequenceClassifier(nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True), 256), (16, 64, 256)
    ),
    "lstm": Network(lambda: SequenceClassifier(nn.LSTM(32, 128, batch_first=True), 128), (32, 50, 32)),
    "tiny-mlp": Network(lambda: perceptron(16, 32), (32, 16)),
}
GROUPS = {"Tuned on": TUNED_ON, "Written after tuning": FURTHER, "Without convolutions": OTHER}
NETWORKS = TUNED_ON | FURTHER | OTHER
