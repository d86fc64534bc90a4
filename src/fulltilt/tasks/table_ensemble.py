"""The built-in network for tables: a small ensemble whose members share most of their weights."""

import math

import torch
from torch import Tensor, nn

_MEMBERS = 8
_WIDTH = 256


class TableEnsemble(nn.Module):
    """Gives (batch, outputs, members) in training, so that each member learns alone, and their mean otherwise."""

    def __init__(self, input_shape: tuple[int, ...], outputs: int) -> None:
        super().__init__()
        self.first = nn.Linear(math.prod(input_shape), _WIDTH)
        self.views = nn.Parameter(torch.randn(_MEMBERS, _WIDTH))
        self.hidden = nn.Sequential(
            nn.ReLU(), nn.Linear(_WIDTH, _WIDTH), nn.ReLU(), nn.Linear(_WIDTH, _WIDTH), nn.ReLU()
        )
        self.heads = nn.Parameter(torch.randn(_MEMBERS, _WIDTH, outputs) / _WIDTH)

    def forward(self, inputs: Tensor) -> Tensor:
        hidden = self.hidden(self.first(inputs.flatten(1)) * self.views[:, None])
        scores = torch.bmm(hidden, self.heads)
        return scores.permute(1, 2, 0) if self.training else scores.mean(0)
