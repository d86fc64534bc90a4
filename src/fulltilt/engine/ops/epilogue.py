"""A norm or a pool, with what surrounds it in one op: norm, residual, activation and pooling."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from fulltilt._native import Kernel, Norm, Pool
from fulltilt.engine.fallback import WRONG_SHAPES, FallbackError, require
from fulltilt.engine.graph.shapes import Shape, channels_last
from fulltilt.engine.ops.activations import IDENTITY, Activation
from fulltilt.engine.ops.base import Context, Layer, is_channel_vector, kept_by_pytorch
from fulltilt.engine.ops.geometry import Axis, as_plane
from fulltilt.engine.ops.multiplying import moments_of
from fulltilt.engine.ops.norms import Normalisation
from fulltilt.engine.ops.pools import Pooling
from fulltilt.engine.plans import steps
from fulltilt.engine.plans.arrays import Array, empty
from fulltilt.engine.plans.steps import Changed, Written
from fulltilt.engine.sharding import shard

MOST_PIXELS = 2**31  # a maximum's place is kept in 32 bits
ABSENT = (None,) * 5  # the other inputs of an epilogue without a norm


@dataclass(frozen=True, eq=False)
class Epilogue(Layer):
    """Called with the input, the norm's weight, bias, running mean and variance, and the residual; None if absent.

    It has a norm or a pool. With a residual it has no pool, and its activation keeps its output. Only a max pool can
    come before the activation.
    """

    norm: Normalisation | None = None
    adds: bool = False
    activation: Activation | None = None
    pool: Pooling | None = None
    pool_first: bool = False

    @property
    def changes(self) -> tuple[int, ...]:  # type: ignore[override]
        return (3, 4) if self.norm and self.norm.kind == Norm.batch and self.norm.momentum is not None else ()

    @property
    def _picks(self) -> bool:
        return self.pool is not None and self.pool.kind == Pool.max

    def with_residual(self) -> "Epilogue | None":
        """This and the next two give it one more part at its end, if the kernels can do that in the same pass."""
        return None if self.adds or self.activation or self.pool else replace(self, adds=True)

    def with_activation(self, activation: Activation) -> "Epilogue | None":
        if self.activation or (self.adds and not activation.keeps_output) or (self.pool and not self._picks):
            return None
        return replace(self, activation=activation, pool_first=self._picks)

    def with_pool(self, pool: Pooling) -> "Epilogue | None":
        return None if self.pool or self.adds else replace(self, pool=pool)

    def output_shape(self, *inputs: Any) -> Shape:
        x, *parameters, residual = inputs
        require(x.dim() >= 2 and all(is_channel_vector(each, x.shape[1]) for each in parameters), WRONG_SHAPES)
        require(residual is None or residual.shape == x.shape, "the sum broadcasts")
        return self._measure(x.shape)[0]

    def forward(self, ctx: Context, *inputs: Any) -> Any:
        x, weight, bias, mean, variance, residual = inputs
        (shape, fields, means), order, norm = self._measure(x.shape), channels_last(x.dim()), self.norm
        if norm and any(ctx.needs_input_grad[:3]) and (norm.kind != Norm.group or x.is_contiguous()):
            kept_by_pytorch(x)
        x, residual = (each and steps.arranged(each, order) for each in (x, residual))
        weight, bias = (each and steps.arranged(each) for each in (weight, bias))
        running = [Changed(each) if self.changes else each and steps.arranged(each) for each in (mean, variance)]
        output, statistics = empty(shape, order), empty((2, means)) if norm else None
        maxima = [empty(shape, order) if self._picks and any(ctx.needs_input_grad) else None for _ in range(2)]
        has_peers = norm is not None and norm.kind == Norm.batch and shard.with_peers() is not None
        moments = moments_of(x) if norm is not None and norm.kind == Norm.batch else None
        results = [Written(each) for each in (statistics, output, *maxima)]
        steps.call(Kernel.epilogue_forward, fields, x, residual, weight, bias, running, results, has_peers, moments)
        # Without a residual, the backward pass recomputes the activation's input from ours, or from the maxima.
        kept_input = x if norm or (self.activation and not self._picks) else None
        kept_output = output if self.adds and self.activation else None
        kept = kept_input, None, weight, bias, None, None, statistics, kept_output, maxima
        ctx.saved = x.shape, fields, kept, has_peers
        return output

    def backward(self, ctx: Context, *upstream: Any) -> Sequence[Array | None]:
        shape, fields, kept, has_peers = ctx.saved
        wants_x, wants_weight, wants_bias, _, _, wants_residual = ctx.needs_input_grad
        order = channels_last(len(shape))
        of_output, of_x = steps.arranged(upstream[0], order), empty(shape, order) if wants_x else None
        gated = empty(shape, order) if wants_residual and self.activation else None
        of_weight, of_bias = (empty(shape[1:2]) if wanted else None for wanted in (wants_weight, wants_bias))
        results = [Written(each) for each in (of_x, gated, of_weight, of_bias)]
        step = steps.call(Kernel.epilogue_backward, fields, kept, has_peers and wants_x, None, of_output, results)
        if self.pool is None:
            steps.may_overwrite(step, of_output, gated or of_x)
        return of_x, of_weight, of_bias, None, None, (gated or of_output) if wants_residual else None

    def reference(self, *inputs: Any) -> Any:
        x, *parameters, residual = inputs
        if self.norm:
            x = self.norm.reference(x, *parameters)
        if self.adds:
            x = x + residual
        for stage in (self.pool, self.activation) if self.pool_first else (self.activation, self.pool):
            x = stage.reference(x) if stage else x
        return x

    def _measure(self, shape: Shape) -> tuple[Shape, tuple[Any, ...], int]:
        """The output's shape, the fields of the kernels' `Epilogue`, and how many means there are."""
        norm, pool, activation = self.norm, self.pool, self.activation or IDENTITY
        batch, channels, lengths = shape[0], shape[1], shape[2:]
        axes = pool.axes(lengths) if pool else [Axis(length, length) for length in lengths]
        if axes is None:
            raise FallbackError("the pooling windows differ in size")
        kind, groups = norm.kind if norm else Norm.none, norm.groups if norm and norm.groups else channels
        means = batch * groups if kind == Norm.group else groups
        too_few = kind in (Norm.batch, Norm.group) and math.prod(shape) == means  # PyTorch refuses these
        require(not too_few and channels % groups == 0 and all(axis.output >= 1 for axis in axes), WRONG_SHAPES)
        require(math.prod(lengths) < MOST_PIXELS, "it has too many pixels")
        fields = (
            (batch, channels, kind, groups),
            (norm.epsilon, 0.0 if norm.momentum is None else norm.momentum) if norm else (0.0, 0.0),
            activation.fields(),
            pool.kind if pool else Pool.none,
            as_plane(_flattened(axes)),
            not (self.pool_first or activation.never_falls),
        )
        return (batch, channels, *(axis.output for axis in axes)), fields, means


def pools_as_a_plane(depth: Axis, height: Axis) -> bool:
    """Whether a volume's windows stay whole when its slices are laid one below the other."""
    takes_all_rows = height.taps == height.input and height.output == 1
    is_tiled = all(each.input == each.output * each.taps and each.taps == each.stride for each in (depth, height))
    is_plain = not (depth.padding or height.padding) and depth.dilation == height.dilation == 1
    return is_tiled and is_plain and (depth.taps == 1 or takes_all_rows)


def _flattened(axes: list[Axis]) -> list[Axis]:
    """A volume's slices lie one below the other. A norm cannot tell, and nor can some pools."""
    if len(axes) < 3:
        return axes
    depth, height, *rest = axes
    require(pools_as_a_plane(depth, height), "no kernel for such windows in a volume")
    taps = depth.taps * height.taps
    return _flattened([Axis(depth.input * height.input, depth.output * height.output, taps, taps), *rest])
