"""A chain of pointwise calls as one pass through memory. Its backward pass is one more, which recomputes the chain."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch import Tensor

from fulltilt._native import Opcode
from fulltilt.engine import extension
from fulltilt.engine.fallback import TOO_SMALL, WRONG_SHAPES, require
from fulltilt.engine.ops import layout
from fulltilt.engine.ops.activations import Activation
from fulltilt.engine.ops.base import Gradients, KernelFunction, Op, applier, needs_reference, reference_gradients
from fulltilt.engine.ops.formulas import Formula, dropout
from fulltilt.engine.ops.layout import Order, Shape
from fulltilt.engine.ops.program import Instruction, Program, broadcast_strides, fitted, is_repeated
from fulltilt.engine.sharding import shard

FEWEST_VALUES = 16_384  # PyTorch is quicker on fewer
FEWEST_DROPPED_VALUES = 8192

# A formula and its arguments. An operand is counted from 0, and the result of an earlier link from -1 downwards.
Link = tuple[Formula, Shape]
Layout = tuple[Shape, Shape] | None  # a tensor's shape and strides, or None for a seed


@dataclass(frozen=True, eq=False)
class Chain(Op):
    """Called with float tensors, masks and seeds. The result is in the order of the first one that has its shape."""

    links: tuple[Link, ...]
    masks: frozenset[int]

    @cached_property
    def program(self) -> tuple[list[Instruction], int]:
        """With the number of the instruction that gives the result."""
        program, results = Program(), list[int]()
        for formula, arguments in self.links:
            registers = [results[~at] if at < 0 else self._load(program, at) for at in arguments[:1]]
            for at in arguments[1:]:
                if formula.name == "dropout":
                    registers.append(program.emit(Opcode.dropout, operand=at, first=formula.number))
                else:
                    registers.append(results[~at] if at < 0 else self._load(program, at))
            results.append(formula.write(program, *registers))
        return program.instructions, results[-1]

    def _load(self, program: Program, operand: int) -> int:
        return program.emit(Opcode.load_mask if operand in self.masks else Opcode.load, operand=operand)

    @cached_property
    def draws(self) -> bool:
        return any(formula.name == "dropout" for formula, _ in self.links)

    def __call__(self, x: Tensor, /, *others: Any) -> Tensor:
        operands = [x, *others]
        plan = self._plan(operands)
        if plan.is_small:
            return self.reference(*operands)
        if plan.misfits:
            for index in plan.misfits:
                operands[index] = layout.rearranged(operands[index], plan.order)
            plan = self._plan(operands)
        output: Tensor = _apply_chain(plan, *operands)
        return output

    def reference(self, x: Tensor, /, *others: Any) -> Tensor:
        return self._plan([x, *others]).in_pytorch(x, *others)

    def output_shape(self, x: Tensor, /, *others: Any) -> Shape:
        return broadcast_shape(x.shape, *(other.shape for other in others if type(other) is not int))

    def describe(self, x: Tensor, /, *others: Any) -> str:
        return "one fused pass"

    def fallback_reason(self, x: Tensor, /, *others: Any) -> str | None:
        return TOO_SMALL if self._plan([x, *others]).is_small else None

    def recomputes_from(self, operands: list[Any]) -> set[int]:
        """The operands that the backward pass reads, though PyTorch's would not."""
        plan = self._plan(operands)
        kept = {at for formula, arguments in self.links if formula.keeps_inputs for at in arguments}
        wanted = tuple(type(each) is not int and each.requires_grad for each in operands)
        return set() if plan.is_small else plan.backward(wanted).reads - kept - self.masks

    def _plan(self, operands: list[Any]) -> "_Plan":
        layouts = [None if type(each) is int else (each.shape, each.stride()) for each in operands]
        return self.planned(_Plan, shard.current_rows() if self.draws else None, *layouts)


@lru_cache(4096)
def chain_of(links: tuple[Link, ...], masks: frozenset[int] = frozenset()) -> Chain:
    return Chain(links, masks)


def dropping(probability: float) -> Chain:
    """Called with a tensor and a seed."""
    return chain_of(((dropout(probability), (0, 1)),))


@lru_cache(4096)
def broadcast_shape(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    columns = [
        set(sizes) - {1} for sizes in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    ]
    require(all(len(sizes) < 2 for sizes in columns), WRONG_SHAPES)
    require({0} not in columns, TOO_SMALL)
    return tuple(min(sizes, default=1) for sizes in columns)


def pays_to_drop(shape: Shape) -> bool:
    """It goes by the whole batch, so that every shard of it draws its mask in the same way."""
    return math.prod(shard.whole_shape(shape)) >= FEWEST_DROPPED_VALUES


def draw_seed() -> int:
    """From PyTorch's generator, so that seeding it, and replaying it for a checkpoint, fix the mask."""
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_())


class _Plan:
    def __init__(self, chain: Chain, rows: shard.Shard | None, *layouts: Layout) -> None:
        self.chain, self.layouts = chain, layouts
        self.shape = shape = broadcast_shape(*(each[0] for each in layouts if each))
        self.is_small = math.prod(shape) < FEWEST_VALUES and not chain.draws
        whole = {at: each[1] for at, each in enumerate(layouts) if each and each[0] == shape and at not in chain.masks}
        orders = {at: layout.order_of(shape, strides) for at, strides in whole.items() if 0 not in strides}
        self.order: Order = next(iter(orders.values()), layout.contiguous(len(shape)))
        self.output = shape, layout.strides_in(shape, self.order)
        self.misfits = [at for at in orders if not self.can_read(whole[at])]
        whole_shape, first = rows.in_whole_batch(shape) if rows else (shape, 0)
        places = layout.strides_in(whole_shape, layout.contiguous(len(shape)))
        self.strides = [broadcast_strides(shape, *each) if each else places for each in layouts]
        self.offsets = [0 if each else first for each in layouts]
        instructions, result = chain.program
        program = Program(instructions)
        program.emit(Opcode.store, result, operand=len(layouts))
        self.forward = self.fit(program.pruned(), self.output[1])
        self._backwards: dict[tuple[bool, ...], _Backward] = {}

    def can_read(self, strides: Shape) -> bool:
        """Without jumping through memory, as a transposed tensor would make it."""
        return layout.innermost(self.shape, strides) in (None, layout.innermost(self.shape, self.output[1]))

    def fit(self, instructions: list[Instruction], *more_strides: Shape) -> Any:
        offsets = self.offsets + [0] * len(more_strides)
        return fitted(instructions, self.shape, self.order, [*self.strides, *more_strides], offsets)

    def backward(self, wanted: tuple[bool, ...]) -> "_Backward":
        if wanted not in self._backwards:
            self._backwards[wanted] = _Backward(self, wanted)
        return self._backwards[wanted]

    def in_pytorch(self, *operands: Any) -> Tensor:
        instructions, result = self.chain.program
        registers: list[Any] = []
        for i in instructions:
            given = [registers[at] for at in i.arguments]
            match i.opcode:
                case Opcode.load | Opcode.load_mask:
                    value = operands[i.operand]
                case Opcode.dropout:
                    value = self._dropout_factors(i, operands[i.operand])
                case Opcode.constant:
                    value = i.first
                case Opcode.affine:
                    value = given[0] if i.first == 1 and i.second else given[0] * i.first
                    value = value + i.second if i.second else value
                case Opcode.activate:
                    bounds = (None if math.isnan(bound) else bound for bound in (i.first, i.second))
                    value = Activation(i.kind, *bounds).reference(given[0])  # type: ignore[arg-type]
                case _:
                    value = _IN_PYTORCH[i.opcode](*given)
            registers.append(value)
        output: Tensor = registers[result]
        return output

    def _dropout_factors(self, draw: Instruction, seed: int) -> Tensor:
        factors, count = layout.empty(*self.output), len(self.layouts)
        program = self.fit([draw, Instruction(Opcode.store, operand=count)], self.output[1])
        extension.kernels.pointwise(program, [*[seed] * count, factors.data_ptr()])
        return factors


_IN_PYTORCH: dict[Opcode, Any] = {
    Opcode.add: torch.add,
    Opcode.subtract: torch.sub,
    Opcode.multiply: torch.mul,
    Opcode.divide: torch.div,
    Opcode.square_root: torch.sqrt,
    Opcode.select: torch.where,
}


class _Backward:
    """Its operands are the chain's, then the upstream gradient, then the gradients that it writes."""

    def __init__(self, plan: _Plan, wanted: tuple[bool, ...]) -> None:
        self._plan = plan
        instructions, result = plan.chain.program
        program = Program(instructions)
        upstream = program.emit(Opcode.load, operand=len(wanted))
        self.passed: list[int] = []  # the operands whose gradient is the upstream one itself
        self.written: dict[int, tuple[Shape, Shape]] = {}
        for operand, gradient in program.differentiate(result, upstream).items():
            shape = plan.layouts[operand][0]  # type: ignore[index]
            if wanted[operand] and gradient == upstream and shape == plan.shape:
                self.passed.append(operand)
            elif wanted[operand]:
                opcode = Opcode.sum if is_repeated(plan.shape, shape) else Opcode.store
                program.emit(opcode, gradient, operand=len(wanted) + 1 + len(self.written), size=math.prod(shape))
                added = len(plan.shape) - len(shape)
                order = tuple(dim - added for dim in plan.order if dim >= added)
                self.written[operand] = shape, layout.strides_in(shape, order)
        self._instructions = program.pruned()
        loads = (i.operand for i in self._instructions if i.opcode in (Opcode.load, Opcode.load_mask))
        self.reads = set(loads) - {len(wanted)}
        self._programs: dict[Shape, Any] = {}

    def program(self, upstream_strides: Shape) -> Any:
        if upstream_strides not in self._programs:
            written = (broadcast_strides(self._plan.shape, *each) for each in self.written.values())
            self._programs[upstream_strides] = self._plan.fit(self._instructions, upstream_strides, *written)
        return self._programs[upstream_strides]


def _addresses(operands: Any) -> list[int]:
    return [each if type(each) is int else each.data_ptr() for each in operands]


class _Chain(KernelFunction):
    @staticmethod
    def forward(ctx: Any, plan: _Plan, *operands: Any) -> Tensor:
        output = layout.empty(*plan.output)
        extension.kernels.pointwise(plan.forward, [*_addresses(operands), output.data_ptr()])
        ctx.plan, ctx.backward_plan = plan, plan.backward(ctx.needs_input_grad[1:])
        ctx.seeds = [each if type(each) is int else 0 for each in operands]
        ctx.save_for_backward(*(each if at in ctx.backward_plan.reads else None for at, each in enumerate(operands)))
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Gradients:
        plan: _Plan = ctx.plan
        backward: _Backward = ctx.backward_plan
        if needs_reference(upstream):
            return None, *_reference_backward(ctx, upstream)
        if not plan.can_read(upstream.stride()):
            upstream = layout.copied_into(upstream, plan.order)
        gradients: list[Tensor | None] = [None] * len(plan.layouts)
        for operand in backward.passed:
            gradients[operand] = upstream
        if backward.written:
            # Hooks on saved tensors, such as save_on_cpu, may hand them back in another layout.
            tensors = ctx.saved_tensors if backward.reads else [None] * len(ctx.seeds)  # a sum can be passed twice
            saved: Any = zip(tensors, ctx.seeds, plan.layouts, strict=True)
            operands = [seed if kept is None else layout.with_strides(kept, each[1]) for kept, seed, each in saved]
            for operand, result in backward.written.items():
                gradients[operand] = layout.empty(*result)
            addresses = _addresses([*operands, upstream, *map(gradients.__getitem__, backward.written)])
            extension.kernels.pointwise(backward.program(upstream.stride()), addresses)
        return None, *gradients


_apply_chain = applier(_Chain)


def _reference_backward(ctx: Any, upstream: Tensor) -> Gradients:
    plan: _Plan = ctx.plan
    needed = ctx.needs_input_grad[1:]

    def stand_in(at: int, shape: Shape) -> Tensor:
        """No gradient depends on an operand that was not kept."""
        dtype = torch.bool if at in plan.chain.masks else torch.float32
        return torch.ones(shape, dtype=dtype, requires_grad=needed[at])

    saved = enumerate(zip(ctx.saved_tensors, plan.layouts, strict=True))
    inputs = [stand_in(at, each[0]) if kept is None and each else kept for at, (kept, each) in saved]

    def reference(*given: Tensor | None) -> Tensor:
        return plan.in_pytorch(*(seed if each is None else each for each, seed in zip(given, ctx.seeds, strict=True)))

    return reference_gradients(reference, inputs, needed, upstream)
