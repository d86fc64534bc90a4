"""Cross-entropy over many classes, as a language model has."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F

from fulltilt._native import Kernel
from fulltilt.engine.fallback import WRONG_SHAPES, require
from fulltilt.engine.graph.shapes import Shape
from fulltilt.engine.graph.symbols import fixed
from fulltilt.engine.ops.base import Context, Layer
from fulltilt.engine.plans import steps
from fulltilt.engine.plans.arrays import Array, empty
from fulltilt.engine.plans.steps import Written


@dataclass(frozen=True, eq=False)
class CrossEntropy(Layer):
    """Called with rows of scores and their targets, which must be in range. Gives each row's loss, or 0 if ignored."""

    ignored: int
    smoothing: float

    def output_shape(self, *inputs: Any) -> Shape:
        scores, targets = inputs
        require(scores.dim() == 2 and targets.shape == scores.shape[:1], WRONG_SHAPES)
        return (scores.shape[0],)

    def forward(self, ctx: Context, *inputs: Any) -> Any:
        scores, targets = map(steps.arranged, inputs)
        fields, rows = (*scores.shape, self.ignored, self.smoothing), scores.shape[0]
        losses, statistics = empty((rows,)), empty((rows, 2))
        steps.call(Kernel.cross_entropy_forward, fields, scores, targets, Written(losses), Written(statistics))
        ctx.saved = fields, scores, targets, statistics
        return losses

    def backward(self, ctx: Context, *upstream: Any) -> Sequence[Array | None]:
        of_scores = empty(ctx.saved[1].shape)
        steps.call(Kernel.cross_entropy_backward, ctx.saved, steps.arranged(*upstream), Written(of_scores))
        return of_scores, None

    def reference(self, *inputs: Any) -> Any:
        (scores, targets), (ignored, smoothing) = inputs, fixed((self.ignored, self.smoothing))
        return F.cross_entropy(scores, targets, ignore_index=ignored, reduction="none", label_smoothing=smoothing)

    def describe(self, *inputs: Any) -> str:
        return "cross-entropy"
