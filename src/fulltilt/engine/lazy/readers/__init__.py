"""Recognises the calls that the kernels can run, however they were written, and makes their nodes.

Each reader has the signature of the PyTorch functions it stands for, so Python binds the arguments as they would. A
reader accepts nothing that PyTorch would refuse, since a deferred call could raise its error only too late.
"""

from typing import Any

from fulltilt.engine.lazy.readers import (
    attention,
    cells,
    conversions,
    convolutions,
    copies,
    einsum,
    gradients,
    indexing,
    losses,
    matrices,
    norms,
    places,
    pointwise,
    pools,
    recurrent,
    reductions,
    views,
)

_SHARING = views, indexing, conversions
_OTHERS = (
    *(attention, cells, convolutions, copies, einsum, gradients, losses, matrices),
    *(norms, places, pointwise, pools, recurrent, reductions),
)

_READERS = {func: reader for module in (*_SHARING, *_OTHERS) for reader, funcs in module.SPELLINGS for func in funcs}
# Each function with its reader, by the number that a signature starts with. 0 is for a function that has none.
READERS: list[Any] = [None, *_READERS.items()]
# The functions that may return a view of their input, or the input itself.
ALIASING = frozenset(func for module in _SHARING for _, funcs in module.SPELLINGS for func in funcs)
