"""What follows a convolution, fused into one op: norm, residual, activation and pooling, each of them optional."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch import Tensor

from fulltilt import _native
from fulltilt._native import Norm, Pool
from fulltilt.engine import extension
from fulltilt.engine.fallback import TOO_SMALL, WRONG_SHAPES, FallbackError, require
from fulltilt.engine.ops import layout
from fulltilt.engine.ops.activations import IDENTITY, Activation
from fulltilt.engine.ops.base import (
    Gradients,
    KernelFunction,
    Op,
    address,
    applier,
    is_channel_vector,
    needs_reference,
    reference_gradients,
)
from fulltilt.engine.ops.geometry import Axis, as_plane
from fulltilt.engine.ops.layout import Order, Shape
from fulltilt.engine.ops.norms import Normalisation
from fulltilt.engine.ops.pools import AdaptivePool, Pooling, WindowPool
from fulltilt.engine.sharding import shard as sharding

FEWEST_VALUES = 4096
FEWEST_VALUES_ELEMENTWISE = 262_144  # PyTorch is quick at these until its allocations are large enough to fault
MOST_PIXELS = 2**31  # a maximum's place is kept in 32 bits


class Add:
    """The sum of two tensors of one shape."""


ADD = Add()
Part = Normalisation | Add | Activation | Pooling
PARTS = (Normalisation, Add, Activation, WindowPool, AdaptivePool)


@dataclass(frozen=True, eq=False)
class Epilogue(Op):
    """Called with the input, the norm's weight, bias, running mean and variance, and the residual; None if absent.

    An epilogue with a residual has no pool, and its activation keeps its output. Only a max pool can come before the
    activation.
    """

    norm: Normalisation | None = None
    adds: bool = False
    activation: Activation | None = None
    pool: Pooling | None = None
    pool_first: bool = False

    @cached_property
    def keeps_output(self) -> bool:
        """Otherwise the backward pass recomputes the activation's input from the epilogue's."""
        bare = self.norm is None and self.pool is None
        return self.activation is not None and self.activation.keeps_output and (self.adds or bare)

    @cached_property
    def keeps_input(self) -> bool:
        picks = self.pool is not None and self.pool.kind == Pool.max
        return bool(self.norm or picks or (self.activation and not self.keeps_output))

    def reference(self, x: Tensor, /, *others: Any) -> Tensor:
        *parameters, residual = others
        if self.norm:
            x = self.norm.reference(x, *parameters)
        if self.adds:
            x = x + residual
        for stage in (self.pool, self.activation) if self.pool_first else (self.activation, self.pool):
            x = stage.reference(x) if stage else x
        return x

    def __call__(self, x: Tensor, /, *others: Any) -> Tensor:
        weight, bias, mean, variance, residual = others
        plan = self._plan(x)
        x = layout.rearranged(x, plan.order)
        residual = None if residual is None else layout.rearranged(residual, plan.order)
        output: Tensor = _apply_epilogue(x, weight, bias, residual, (mean, variance), plan, torch.is_grad_enabled())
        return output

    def output_shape(self, x: Tensor, /, *others: Any) -> Shape:
        *parameters, residual = others
        require(residual is None or residual.shape == x.shape, "the sum broadcasts")
        plan = self._plan(x)
        if self.norm:
            channels = x.shape[1]
            require(all(is_channel_vector(parameter, channels) for parameter in parameters), WRONG_SHAPES)
        return plan.output[0]

    def pays(self, x: Tensor, /, *others: Any, beside_kernels: bool) -> bool:
        fewest = FEWEST_VALUES if self.norm or self.pool else FEWEST_VALUES_ELEMENTWISE
        return beside_kernels or x.numel() >= fewest

    def describe(self, x: Tensor, /, *others: Any) -> str:
        return "one fused pass"

    def _plan(self, x: Tensor) -> "_Plan":
        shape = x.shape
        order = layout.channels_last(len(shape)) if self.norm or self.pool else layout.order_of(shape, x.stride())
        return self.planned(_plan_epilogue, shape, order)


NOTHING = Epilogue()


@lru_cache(4096)
def extended(epilogue: Epilogue, part: Part) -> Epilogue | None:
    """The epilogue with one more part at its end, if the kernels can do that in one pass."""
    match part:
        case Normalisation() if epilogue is NOTHING:
            return Epilogue(norm=part)
        case Add() if not (epilogue.adds or epilogue.activation or epilogue.pool):
            return replace(epilogue, adds=True)
        case Activation() if epilogue.activation is None and (part.keeps_output or not epilogue.adds):
            if epilogue.pool is None or epilogue.pool.kind == Pool.max:
                return replace(epilogue, activation=part, pool_first=epilogue.pool is not None)
        case WindowPool() | AdaptivePool() if epilogue.pool is None and not epilogue.adds:
            return replace(epilogue, pool=part)
    return None


def alone(part: Part, inputs: tuple[Any, ...]) -> tuple[Epilogue, tuple[Any, ...]]:
    """The epilogue that has only this part, and its arguments."""
    epilogue = extended(NOTHING, part)
    assert epilogue is not None
    x, *others = inputs
    return epilogue, (x, None, None, None, None, *others) if part is ADD else (*inputs, *(None,) * (5 - len(others)))


@dataclass(frozen=True)
class _Plan:
    epilogue: Epilogue
    native: _native.Epilogue
    order: Order
    input: tuple[Shape, Shape]  # shape and strides
    output: tuple[Shape, Shape]
    output_order: Order
    statistics: int  # how many means there are
    picks: bool


def _plan_epilogue(epilogue: Epilogue, shape: Shape, order: Order) -> _Plan:
    norm, pool, activation, values = epilogue.norm, epilogue.pool, epilogue.activation or IDENTITY, math.prod(shape)
    require(values > 0 and shape, TOO_SMALL)
    require(not norm or len(shape) >= 2, WRONG_SHAPES)
    if norm or pool:
        batch, channels, lengths = shape[0], shape[1], shape[2:]
    else:  # any cut into rows will do, so take one that fills the vectors
        channels = math.gcd(values, 256) if values % 16 == 0 else shape[order[-1]]
        batch, lengths = values // channels, ()
    axes = pool.axes(lengths) if pool else [Axis(length, length) for length in lengths]
    if axes is None:
        raise FallbackError("the pooling windows differ in size")
    groups = norm.groups if norm and norm.groups else channels
    kind = norm.kind if norm else Norm.none
    sets = batch if kind == Norm.group else 1
    too_few = kind in (Norm.batch, Norm.group) and values == sets * groups  # PyTorch refuses these
    require(not too_few and channels % groups == 0 and all(axis.output >= 1 for axis in axes), WRONG_SHAPES)
    require(math.prod(lengths) < MOST_PIXELS, "it has too many pixels")
    y, x = as_plane(_flattened(axes))
    native = _native.Epilogue(
        batch,
        channels,
        kind,
        groups,
        norm.epsilon if norm else 0.0,
        norm.momentum if norm else 0.0,
        activation.native(),
        pool.kind if pool else Pool.none,
        y.native(),
        x.native(),
        not (epilogue.pool_first or activation.never_falls),
    )
    output = pool.output_shape((batch, channels, *(axis.output for axis in axes))) if pool else shape
    output_order = layout.channels_last(len(output)) if pool else order
    return _Plan(
        epilogue,
        native,
        order,
        input=(shape, layout.strides_in(shape, order)),
        output=(output, layout.strides_in(output, output_order)),
        output_order=output_order,
        statistics=sets * groups if norm else 0,
        picks=pool is not None and pool.kind == Pool.max,
    )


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


class _Epilogue(KernelFunction):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        running: tuple[Tensor | None, Tensor | None],
        plan: _Plan,
        recording: bool,
    ) -> Tensor:
        epilogue, output = plan.epilogue, layout.empty(*plan.output)
        statistics = layout.empty((2, plan.statistics), (plan.statistics, 1)) if epilogue.norm else None
        picked = argmax = None
        if plan.picks and recording and any(ctx.needs_input_grad):
            picked, argmax = layout.empty(*plan.output), layout.empty(*plan.output)
        tensors = (x, residual, weight, bias, *running, statistics, output, picked, argmax)
        shard = sharding.with_peers() if epilogue.norm and epilogue.norm.kind == Norm.batch else None
        ctx.plan, ctx.all_reduce = plan, shard and shard.all_reduce_bytes
        extension.kernels.epilogue_forward(plan.native, list(map(address, tensors)), ctx.all_reduce)
        kept_input, kept_output = x if epilogue.keeps_input else None, output if epilogue.keeps_output else None
        ctx.save_for_backward(kept_input, weight, bias, statistics, kept_output, picked, argmax)
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Gradients:
        plan: _Plan = ctx.plan
        if plan.epilogue.adds and not (plan.epilogue.norm or plan.epilogue.activation):
            return upstream, None, None, upstream, None, None, None
        x, weight, bias, statistics, *like_output = ctx.saved_tensors
        needed = wants_x, wants_weight, wants_bias, wants_residual = ctx.needs_input_grad[:4]
        if needs_reference(upstream):
            gradients = _reference_backward(plan, (x, weight, bias), statistics, like_output[0], needed, upstream)
            return *gradients, None, None, None
        upstream = layout.arranged(upstream, plan.output_order)
        # Hooks on saved tensors, such as save_on_cpu, may hand them back in another layout.
        x = None if x is None else layout.arranged(x, plan.order)
        like_output = [None if kept is None else layout.arranged(kept, plan.output_order) for kept in like_output]
        # A residual's gradient is the input's if there is no norm, and the upstream one if there is no activation.
        epilogue = plan.epilogue
        of_x = layout.empty(*plan.input) if wants_x or not epilogue.norm else None
        gated = layout.empty(*plan.input) if wants_residual and epilogue.norm and epilogue.activation else None
        of_weight = layout.empty_like(weight) if wants_weight else None
        of_bias = layout.empty_like(bias) if wants_bias else None
        extension.kernels.epilogue_backward(
            plan.native,
            list(map(address, (x, None, weight, bias, None, None, statistics, *like_output))),
            list(map(address, (upstream, of_x, gated, of_weight, of_bias))),
            ctx.all_reduce if wants_x else None,
        )
        of_residual = of_x if not epilogue.norm else gated if epilogue.activation else upstream
        return of_x, of_weight, of_bias, of_residual if wants_residual else None, None, None, None


_apply_epilogue = applier(_Epilogue)


def _reference_backward(
    plan: _Plan,
    inputs: tuple[Tensor | None, ...],
    statistics: Tensor | None,
    output: Tensor | None,
    needed: tuple[bool, ...],
    upstream: Tensor,
) -> Gradients:
    epilogue = plan.epilogue
    if epilogue.activation and output is not None:
        upstream = epilogue.activation.reference_backward(output, upstream)
    if epilogue.adds or output is not None:
        epilogue = Epilogue(epilogue.norm)
    if inputs[0] is None:  # what is left is linear, so any input will do
        inputs = (torch.zeros(plan.input[0], dtype=torch.float32, requires_grad=needed[0]), None, None)
    # The running statistics must not move a second time.
    fixed = (
        statistics if statistics is not None and epilogue.norm and epilogue.norm.kind == Norm.running else (None, None)
    )
    gradients = reference_gradients(
        lambda *given: epilogue.reference(*given, *fixed, None), inputs, needed[:3], upstream
    )
    return *gradients, upstream if needed[3] else None
