"""The built-in network for tables: a few small networks side by side, on learned embeddings of the columns."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fulltilt.data.hints import TaskName
from fulltilt.kinds.networks import FromData
from fulltilt.kinds.table.ensemble import Members, linear_per_member

MOST_EMBEDDED = 256  # values that a row's numbers become, which bounds the members' cost
_MEMBERS, _WIDTH = 12, 96
_BINS, _BINS_WHEN_WIDE, _MOST_CURVES = 64, 4, 4
_ROUGHNESS = 0.1
_NARROWEST_BIN = 1e-5  # in deviations; a narrower one lies between equal values
_LINEAR_RANGE = 20  # in deviations
_CATEGORY_SIZE, _TEXT_SIZE = 8, 64
_CATEGORY_GAIN = 8  # a category is in few batches, so its steps must count for more
_TOKEN_DROPOUT = 0.7

Indexed = tuple[int, int, int, float]  # where a column starts and stops, how many values it has, and the trust in it


class TableNet(Members):
    """In training, a category or a text is seen for only its trusted share of the rows. Later it counts that much."""

    def __init__(
        self,
        input_shape: tuple[int, ...],
        outputs: int,
        *,
        task: TaskName,
        dropout: float = 0,
        categories: Sequence[Indexed] = (),
        texts: Sequence[Indexed] = (),
    ) -> None:
        super().__init__()
        taken = {place for start, stop, *_ in (*categories, *texts) for place in range(start, stop)}
        numbers = [place for place in range(input_shape[0]) if place not in taken]
        self.task, self.embeddings = task, nn.ModuleList(_Text(*text) for text in texts)
        self.embeddings.extend([_Categories(categories)] if categories else [])
        self.embeddings.extend([_Numbers(numbers)] if numbers else [])
        self.layers = nn.Sequential()
        for size in (_WIDTH, _WIDTH, outputs):
            self.layers.extend([nn.ReLU(), nn.Dropout(dropout), linear_per_member(_WIDTH, size, _MEMBERS)])
        # Text is learned far sooner, and better, with a straight way to the outputs.
        self.shortcuts = nn.ModuleList(nn.Linear(_TEXT_SIZE, outputs, bias=False) for _ in texts)

    def start_from(self, inputs: Tensor) -> None:
        for embedding in self.embeddings:
            embedding.start_from(inputs)  # type: ignore[operator]

    def each(self, inputs: Tensor) -> Tensor:
        embedded = [embedding(inputs) for embedding in self.embeddings]
        first, *others = (each.first(own) for each, own in zip(self.embeddings, embedded, strict=True))  # type: ignore[operator]
        scores: Tensor = self.layers(sum(others, first))
        return sum((layer(own) for layer, own in zip(self.shortcuts, embedded, strict=False)), scores)

    def together(self, scores: Tensor) -> Tensor:
        """Of probabilities, the mean. A member that is wrongly sure then cannot outvote the others."""
        if self.task == "classification":
            return scores.log_softmax(2).logsumexp(0)
        if self.task == "multi-label":
            return F.logsigmoid(scores).logsumexp(0) - F.logsigmoid(-scores).logsumexp(0)
        return scores.mean(0)


def compressed(standardised: Tensor) -> Tensor:
    """Far values come nearer, and stay in order."""
    near = standardised.clamp(-_LINEAR_RANGE, _LINEAR_RANGE)
    return near * (1 + (standardised.abs() / _LINEAR_RANGE).clamp(min=1).log())


class _Embedding(FromData):
    """Its values go into the members by a first layer of its own."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.first = linear_per_member(size, _WIDTH, _MEMBERS)
        nn.init.uniform_(self.first.bias, -0.1, 0.1)  # an embedding that starts at 0 would get no gradient from ReLU

    def shares(self, rows: int, trust: Tensor) -> Tensor:
        """How much of each column counts in each row."""
        is_seen = torch.rand(rows, len(trust), device=trust.device) < trust if self.training else None
        return trust[None] if is_seen is None else is_seen.to(trust.dtype)


class _Numbers(_Embedding):
    """Learned curves that bend at each column's quantiles, as sharply as a tree's (Gorishniy et al., 2022).

    Each member has its own. In a wide table they share one for each column, and a linear layer sums those up.
    """

    def __init__(self, places: list[int]) -> None:
        count, is_wide = len(places), len(places) > MOST_EMBEDDED
        own = min(_MOST_CURVES, MOST_EMBEDDED // count)
        super().__init__(MOST_EMBEDDED if is_wide else count * own)
        bins, curves = (_BINS_WHEN_WIDE, 1) if is_wide else (_BINS, own * _MEMBERS)
        self.places, self.spreads = nn.Buffer(torch.tensor(places)), nn.Buffer(torch.ones(count, 1, 1))
        self.centres, self.inverse_widths = (nn.Buffer(torch.zeros(count, 1, bins)) for _ in range(2))
        # A curve starts as a rough mix of the value and its rank, and a gap as the mean.
        self.slopes = nn.Parameter(torch.ones(count, 1, 1) if is_wide else 0.4 * torch.randn(count, 1, curves))
        rises = torch.randn(count, 1, curves) / bins + _ROUGHNESS * torch.randn(count, bins, curves)
        self.rises = nn.Parameter(torch.zeros_like(rises) if is_wide else rises)
        self.gaps = nn.Parameter(torch.zeros(count, 1, curves))
        self.projection = nn.Linear(count, MOST_EMBEDDED) if is_wide else None

    def start_from(self, inputs: Tensor) -> None:
        columns, bins = inputs[:, self.places].T.sort().values, self.rises.shape[1]  # gaps go last
        # With the extreme values, which standardising left out.
        self.spreads.copy_(columns.double().square().nanmean(1).nan_to_num().sqrt().clamp(min=1)[:, None, None])
        ranks = torch.arange(bins + 1) * ((~columns.isnan()).sum(1, keepdim=True) - 1).clamp(min=0) // bins
        widths = (edges := columns.gather(1, ranks).nan_to_num()[:, None]).diff()
        self.centres.copy_(edges[..., :-1] + widths / 2)
        self.inverse_widths.copy_(torch.where(widths > _NARROWEST_BIN, 1 / widths, 0))

    def forward(self, inputs: Tensor) -> Tensor:
        given = inputs.index_select(1, self.places).T[:, :, None]
        columns = torch.where(is_gap := given.isnan(), 0.0, given)
        ramps = ((columns - self.centres) * self.inverse_widths).clamp(-0.5, 0.5)
        curves = torch.bmm(ramps, self.rises) + compressed(columns / self.spreads) * self.slopes
        curves = curves + is_gap.to(inputs.dtype) * self.gaps
        if self.projection is None:
            return torch.unflatten(curves, 2, (_MEMBERS, -1)).permute(2, 1, 0, 3).flatten(2)
        # Adam moves every weight about as far, so a step's effect would otherwise grow with the number of columns.
        summed: Tensor = self.projection(curves[..., 0].T)
        return summed * (MOST_EMBEDDED / len(self.places))


class _Categories(_Embedding):
    """Each starts as a gap does, so one that is rare in training stays much like an unknown one."""

    def __init__(self, categories: Sequence[Indexed]) -> None:
        super().__init__(_CATEGORY_SIZE * len(categories))
        places, _, counts, trust = map(torch.tensor, zip(*categories, strict=True))
        self.places, self.trust = nn.Buffer(places), nn.Buffer(trust.float())
        self.firsts = nn.Buffer((counts + 1).cumsum(0) - counts)  # before each column's first is the row for its gaps
        self.vectors = nn.Parameter(torch.zeros(int((counts + 1).sum()), _CATEGORY_SIZE))

    def forward(self, inputs: Tensor) -> Tensor:
        vectors = F.embedding(inputs.index_select(1, self.places).long() + self.firsts, self.vectors)
        return (vectors * self.shares(len(inputs), self.trust)[..., None]).flatten(1) * _CATEGORY_GAIN


class _Text(_Embedding):
    """The sum of its tokens' vectors. Token 0 fills up a short text."""

    def __init__(self, start: int, stop: int, buckets: int, trust: float) -> None:
        super().__init__(_TEXT_SIZE)
        self.places, self.trust = slice(start, stop), nn.Buffer(torch.tensor([float(trust)]))
        self.vectors = nn.Parameter(torch.zeros(buckets, _TEXT_SIZE))

    def forward(self, inputs: Tensor) -> Tensor:
        tokens = inputs[:, self.places].long()
        weights = F.dropout(F.normalize((tokens > 0).to(inputs.dtype)), _TOKEN_DROPOUT, self.training)
        return (F.embedding(tokens, self.vectors) * weights[..., None]).sum(1) * self.shares(len(inputs), self.trust)
