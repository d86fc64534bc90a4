"""Small networks that train side by side, as in TabM (Gorishniy et al., 2025).

Half of them learn slowly. Those stay smooth where labels are noisy, while the others fit single rows as trees can.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fulltilt.kinds.networks import FromData

_MEMBERS = 16
_WIDTH = 96
_SLOW_PACE = 0.15
_BINS = 32
_EMBEDDED_SIZE = 256  # about how many values a row becomes, which bounds the members' cost
_NARROWEST_BIN = 1e-5  # in deviations; a narrower one lies between equal values


class Members(FromData):
    """Gives (batch, outputs, members) in training, so that each member learns alone, and one answer otherwise."""

    def each(self, inputs: Tensor) -> Tensor:
        """(members, batch, outputs)."""
        raise NotImplementedError

    def together(self, scores: Tensor) -> Tensor:
        return scores.mean(0)

    def forward(self, inputs: Tensor) -> Tensor:
        scores = self.each(inputs)
        return scores.permute(1, 2, 0) if self.training else self.together(scores)


class TableEnsemble(Members):
    """For rows that hold only numbers and one-hot categories."""

    def __init__(self, input_shape: tuple[int, ...], outputs: int) -> None:
        super().__init__()
        features = math.prod(input_shape)
        self.embedding = _Curves(features) if features <= _EMBEDDED_SIZE else _Projection(features)
        self.first = linear_per_member(self.embedding.size, _WIDTH, _MEMBERS)
        self.rest = nn.Sequential()
        for size in (_WIDTH, _WIDTH, outputs):
            self.rest.extend([nn.ReLU(), linear_per_member(_WIDTH, size, _MEMBERS)])

    def start_from(self, inputs: Tensor) -> None:
        if isinstance(self.embedding, _Curves):
            self.embedding.place_bins(inputs.flatten(1))

    def each(self, inputs: Tensor) -> Tensor:
        scores: Tensor = self.rest(self.first(self.embedding(inputs.flatten(1))))
        return scores


class _Curves(nn.Module):
    """Turns each feature into learned curves that bend at its quantiles, for thresholds as sharp as a tree's."""

    centres: Tensor
    inverse_widths: Tensor

    def __init__(self, features: int) -> None:
        super().__init__()
        curves = max(2, min(4, _EMBEDDED_SIZE // features))
        self.size = features * curves
        self.slopes = nn.Parameter(torch.randn(features, 1, curves) / math.sqrt(curves))
        self.rises = nn.Parameter(torch.zeros(features, _BINS, curves))  # straight until the data asks for a bend
        self.register_buffer("centres", torch.zeros(features, 1, _BINS))
        self.register_buffer("inverse_widths", torch.zeros(features, 1, _BINS))

    def place_bins(self, rows: Tensor) -> None:
        ranks = torch.arange(_BINS + 1) * (len(rows) - 1) // _BINS
        edges = rows.detach().sort(0).values[ranks].T[:, None]
        widths = edges.diff()
        self.centres.copy_(edges[..., :-1] + widths / 2)
        self.inverse_widths.copy_(torch.where(widths > _NARROWEST_BIN, 1 / widths, 0))

    def forward(self, rows: Tensor) -> Tensor:
        columns = rows.T[:, :, None]
        ramps = ((columns - self.centres) * self.inverse_widths).clamp(-0.5, 0.5)
        return (torch.bmm(ramps, self.rises) + columns * self.slopes).transpose(0, 1).flatten(1)


class _Projection(nn.Linear):
    """For a table too wide to give each feature its own curves."""

    def __init__(self, features: int) -> None:
        super().__init__(features, _EMBEDDED_SIZE)
        self.size = _EMBEDDED_SIZE

    def forward(self, rows: Tensor) -> Tensor:
        # Adam moves every weight about as far, so a step's effect would otherwise grow with the number of features.
        return super().forward(rows) * (self.size / self.in_features)


def linear_per_member(inputs: int, outputs: int, members: int) -> "_LinearPerMember":
    return _LinearPerMember(inputs, outputs, members)


class _LinearPerMember(nn.Module):
    """From (members, batch, inputs), or the same (batch, inputs) for all, to (members, batch, outputs)."""

    paces: Tensor

    def __init__(self, inputs: int, outputs: int, members: int) -> None:
        super().__init__()
        # Adam moves every stored number about as far, so a weight that is stored enlarged moves less.
        self.register_buffer("paces", torch.tensor([_SLOW_PACE, 1.0]).repeat_interleave(members // 2)[:, None, None])
        self.weight = nn.Parameter((2 * torch.rand(members, outputs, inputs) - 1) / math.sqrt(inputs) / self.paces)
        self.bias = nn.Parameter(torch.zeros(members, 1, outputs))

    def forward(self, hidden: Tensor) -> Tensor:
        weight, bias = self.weight * self.paces, self.bias * self.paces
        if hidden.dim() == 3:
            return torch.baddbmm(bias, hidden, weight.mT)
        side_by_side = F.linear(hidden, weight.flatten(0, 1), bias.flatten())  # one large product is quicker
        return torch.unflatten(side_by_side, 1, (len(weight), -1)).transpose(0, 1)
