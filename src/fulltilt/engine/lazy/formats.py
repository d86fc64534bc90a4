"""The type that PyTorch gives a call's result, where some of its tensors are 16-bit floats.

The readers see all floats as float32, and a plan computes them so. Most are rounded only as they become tensors.
"""

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F

from fulltilt.engine.extension import HALVES
from fulltilt.engine.fallback import require
from fulltilt.engine.graph.symbols import is_integer, is_number
from fulltilt.engine.graph.values import Node, Value
from fulltilt.engine.lazy.calls import spellings
from fulltilt.engine.lazy.readers.arguments import Reading
from fulltilt.engine.ops.formulas import Formula
from fulltilt.engine.ops.reductions import Softmax, Sum
from fulltilt.engine.ops.rounding import Rounded

# The calls that take floats of several types. All others are left to PyTorch then, which mostly refuses them.
_PROMOTING = frozenset(
    spellings("add sub subtract mul multiply div divide true_divide maximum minimum where cat concat stack")
    + spellings("add_ sub_ mul_ div_ copy_")
)
_NORMS = F.batch_norm, F.layer_norm  # which take float32 parameters
# A loss can have a huge slope at a result that is rounded to 1, which only this call's slope of exactly 0 cancels.
# And models compare sums with whole numbers, as `Categorical` does with its probabilities.
_ROUNDED = frozenset([*spellings("sigmoid sigmoid_ tanh tanh_ softmax sum"), torch.special.expit])
_FILLING = frozenset(spellings("masked_fill masked_fill_ fill_ clamp clamp_ clip where"))  # their numbers are no sizes
# Their defaults depend on the type.
_OF_FLOAT32_ONLY = frozenset(spellings("nan_to_num nan_to_num_"))


def of_results(func: Any, arguments: list[Any], result: Any, reading: Reading) -> torch.dtype:
    """Raises FallbackError where the rounding would show, or where PyTorch might refuse the call."""
    given = list(_leaves(arguments))
    floats = [each for each in given if type(each) is Value and each.dtype is torch.float32]
    types = {each.stored for each in floats}
    if types <= {torch.float32}:
        return reading.stored or torch.float32
    # A comparison has to see the very numbers that the model would.
    require(all(each.dtype is torch.float32 for each in _leaves(result)), "it depends on the rounding to 16 bits")
    require(func not in _OF_FLOAT32_ONLY, "it depends on the range of 16-bit floats")
    if reading.stored is not None:
        return reading.stored
    largest = min(torch.finfo(each).max for each in types)
    for number in filter(is_number, given):
        is_size = is_integer(number) and number > 0 and func not in _FILLING
        require(is_size or abs(number) <= largest or abs(number) == float("inf"), "a number is too large for its type")
    has_wide_parameters = (
        func in _NORMS and len(floats) > 2 and all(each.stored is torch.float32 for each in floats[1:])
    )
    require(len(types) == 1 or func in _PROMOTING or has_wide_parameters, "its tensors differ in type")
    if reading.overwritten is not None:
        return reading.overwritten[0].stored
    if asked := [each for each in given if type(each) is torch.dtype]:
        return asked[0]
    ruling = floats[:1] if has_wide_parameters else [each for each in floats if each.dim()] or floats
    return reduce(torch.promote_types, (each.stored for each in ruling))


def round_where_it_shows(func: Any, nodes: Sequence[Node], stored: torch.dtype) -> None:
    """Changes the nodes of one call."""
    for node in nodes if func in _ROUNDED and stored in HALVES else ():
        if type(node.op) in (Formula, Softmax, Sum):
            node.op = Rounded(node.op, stored)


def _leaves(nested: Any) -> Iterator[Any]:
    if isinstance(nested, tuple | list):
        for each in nested:
            yield from _leaves(each)
    else:
        yield nested
