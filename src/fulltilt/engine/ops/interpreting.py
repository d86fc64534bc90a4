"""Terms in plain PyTorch, with the derivatives that the kernels would compute."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fulltilt._native import ActivationKind, Opcode
from fulltilt.engine.graph.symbols import fixed
from fulltilt.engine.graph.terms import Term, as_term
from fulltilt.engine.ops.activations import Activation

_SAME_NAMES = (
    "add subtract multiply divide maximum minimum less less_equal absolute floor exp expm1 log log1p sin cos erf"
)
_FUNCTIONS: dict[Opcode, Callable[..., Tensor]] = {
    **{getattr(Opcode, name): getattr(torch, name) for name in _SAME_NAMES.split()},
    Opcode.power: torch.pow,
    Opcode.equal: torch.eq,
    Opcode.round_to_bfloat16: Tensor.bfloat16,
    Opcode.round_to_float16: Tensor.half,
    Opcode.square_root: torch.sqrt,
    Opcode.select: lambda condition, a, b: torch.where(condition != 0, a, b),
}

Lines = list[tuple[Term, float, float]]  # with their numbers, since a backward pass runs outside the symbols' scope


def interpret(result: Term, gradients: Sequence[Term | None], inputs: Sequence[Tensor]) -> Tensor:
    """The terms load inputs by their places. The upstream gradient comes after the last."""
    floats = next((each.dtype for each in inputs if each.is_floating_point()), torch.float32)
    programs = [
        [(term, *fixed((term.first, term.second))) for term in (each or as_term(0.0)).walk()]
        for each in (result, *gradients)
    ]
    apply: Callable[..., Tensor] = _Interpreted.apply
    return apply(programs, *torch.broadcast_tensors(*(each.to(floats) for each in inputs)))


class _Interpreted(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(programs: list[Lines], *inputs: Tensor) -> Tensor:
        return _run(programs[0], inputs).clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.programs = inputs[0][1:]
        ctx.save_for_backward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        tensors, programs = (*ctx.saved_tensors, upstream), zip(ctx.programs, ctx.needs_input_grad[1:], strict=True)
        return None, *(_run(lines, tensors) if need else None for lines, need in programs)


def _run(lines: Lines, tensors: Sequence[Tensor]) -> Tensor:
    found: dict[Term, Tensor] = {}
    for term, first, second in lines:
        given = [found[argument] for argument in term.arguments]
        match term.opcode:
            case Opcode.load:
                result = tensors[term.operand]
            case Opcode.constant:
                result = tensors[0].new_full((), first)
            case Opcode.affine:
                result = given[0] * first + second
            case Opcode.activate:
                result = Activation(term.kind, first, None if math.isnan(second) else second).reference(*given)
            case Opcode.slope if term.kind == ActivationKind.clamp:
                result = torch.where((given[0] <= first) | (given[0] >= second), 0, given[1])
            case Opcode.slope:
                result = torch.where(given[0] > 0, given[1], given[1] * first)
            case _:
                result = _FUNCTIONS[term.opcode](*given)
        found[term] = result.to(tensors[0].dtype)
    return found[term].expand(tensors[0].shape)
