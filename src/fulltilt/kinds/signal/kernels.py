"""Fixed random convolutions under a linear head, after the papers on MiniRocket, MultiRocket and Hydra."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fulltilt.kinds.networks import FixedBody

_KERNELS, _TAPS, _MOST_SCALES = 3072, 9, 16
_THRESHOLDS = 2  # of each kernel
_RIVALS = 8  # kernels that compete for each step
_MOST_CHANNELS_OF_A_KERNEL, _FEWEST_CHANNELS_OF_A_SCALE = 8, 16
_MOST_POSITIONS = 512  # at which a scale is measured, as far as its taps leave no step unread
_STEEPNESS = 500  # of the ramp that stands for a step, in the response's deviations. Rounding then cannot flip a count
_EXAMPLES = 16


class RandomKernels(FixedBody):
    """Its features say how often and how far each kernel's response passes a threshold, and how often it leads."""

    def __init__(self, input_shape: tuple[int, ...], outputs: int) -> None:
        channels, length = input_shape
        widest = max(1, (length - 1) / (_TAPS - 1))
        gaps = sorted({int(widest ** (scale / (_MOST_SCALES - 1))) for scale in range(_MOST_SCALES)})
        kernels = 2 * _RIVALS * math.ceil(_KERNELS / (2 * _RIVALS * len(gaps)))
        super().__init__(len(gaps) * kernels * 2 * (_THRESHOLDS + 1), outputs)
        # Of many channels, each scale reads a share, and each channel is read at about three scales.
        share = min(channels, max(_FEWEST_CHANNELS_OF_A_SCALE, math.ceil(3 * channels / len(gaps))))
        turns = torch.randperm(channels)[torch.arange(len(gaps) * share) % channels].view(-1, share)
        self.scales = nn.ModuleList(_Scale(own, kernels, gap, length) for own, gap in zip(turns, gaps, strict=True))

    def start_from(self, inputs: Tensor) -> None:
        for scale in self.scales:
            scale.start_from(_with_slopes(inputs[torch.randperm(len(inputs))[:_EXAMPLES]]))  # type: ignore[operator]

    def features(self, inputs: Tensor) -> Tensor:
        signals = _with_slopes(inputs)
        return torch.cat([scale(signals) for scale in self.scales], 1)


def _with_slopes(signals: Tensor) -> Tensor:
    """Each channel is followed by its slope."""
    return torch.stack([signals, F.pad(signals[..., 1:] - signals[..., :-1], (1, 0))], 2).flatten(1, 2)


class _Scale(nn.Module):
    """Kernels whose taps are `gap` steps apart."""

    def __init__(self, channels: Tensor, kernels: int, gap: int, length: int) -> None:
        super().__init__()
        strides = range(1, min(math.ceil(length / _MOST_POSITIONS), _TAPS) + 1)
        self.gap, self.stride = gap, max(each for each in strides if math.gcd(each, gap) == 1)
        self.channels = nn.Buffer(torch.stack([2 * channels, 2 * channels + 1], 1).flatten())
        self.weight = nn.Buffer(_random_kernels(len(channels), kernels))
        self.thresholds = nn.Buffer(torch.zeros(_THRESHOLDS, kernels, 1))

    def start_from(self, signals: Tensor) -> None:
        """Each threshold is a random quantile of the response to a random signal."""
        responses, (_, kernels, _) = self._responses(signals), self.thresholds.shape
        factors = (
            _STEEPNESS / (responses.square().mean((0, 2)) - responses.mean((0, 2)).square()).clamp(min=1e-6).sqrt()
        )
        drawn = responses[torch.randint(len(signals), (_THRESHOLDS, kernels)), torch.arange(kernels)].sort().values
        shares = (torch.arange(_THRESHOLDS)[:, None, None] + torch.rand(_THRESHOLDS, kernels, 1)) / _THRESHOLDS
        self.thresholds.copy_(drawn.gather(2, (shares * (drawn.shape[2] - 1)).round().long()) * factors[:, None])
        self.weight.mul_(factors[:, None, None])

    def forward(self, signals: Tensor) -> Tensor:
        responses = self._responses(signals)
        excesses = [responses - threshold for threshold in self.thresholds]
        rivals = responses.unflatten(1, (_RIVALS, -1))
        leads = rivals - rivals.amax(1, keepdim=True), rivals.amin(1, keepdim=True) - rivals
        return torch.cat(
            [
                *(excess.clamp(-0.5, 0.5).mean(2) for excess in excesses),
                *((excess.relu().mean(2) / _STEEPNESS + 1e-3).sqrt() for excess in excesses),
                *(((lead + 1).relu().mean(3).flatten(1) + 1e-3).sqrt() for lead in leads),
            ],
            1,
        )

    def _responses(self, signals: Tensor) -> Tensor:
        own = signals.index_select(1, self.channels)
        return F.conv1d(own, self.weight, None, self.stride, self.gap * (_TAPS // 2), self.gap)


def _random_kernels(channels: int, kernels: int) -> Tensor:
    """Each reads a few channels or their slopes. Most ignore the level, which would drown the shape."""
    taps, numbers = torch.randn(kernels, channels, _TAPS), torch.arange(kernels)[:, None, None]
    taps -= taps.mean(2, keepdim=True) * (numbers % 8 > 0)
    counts = (min(channels, _MOST_CHANNELS_OF_A_KERNEL) + 1) ** torch.rand(kernels, 1)
    taps *= (torch.rand(kernels, channels).argsort(1) < counts.floor())[..., None]
    return torch.stack([taps * (numbers % 2 == 0), taps * (numbers % 2 == 1)], 2).flatten(1, 2)
