"""Gives a shard of a batch the random numbers that its samples would get in the whole batch.

All workers' generators are in one state. Each draws for the whole batch, and keeps its own rows.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fulltilt.engine import internals
from fulltilt.engine.sharding import shard as sharding
from fulltilt.engine.sharding.shard import Shard

aten = torch.ops.aten

# Every kind of dropout, also inside recurrent and attention layers, comes down to one of these.
_IN_PLACE = {aten.bernoulli_, aten.uniform_, aten.normal_, aten.random_, aten.exponential_}
_FROM_TENSOR = {aten.bernoulli, aten.native_dropout, aten.rand_like, aten.randn_like, aten.randint_like}
_FROM_SIZE = {aten.rand, aten.randn, aten.randint}  # the size is the last positional argument
_RANDOM = _IN_PLACE | _FROM_TENSOR | _FROM_SIZE


class WholeBatchDraws(internals.DispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # a model that the user compiled is captured as usual, and the mode sees the graph as it runs

    def __torch_dispatch__(
        self, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "overloadpacket", None) not in _RANDOM or sharding.current is None or "out" in kwargs:
            return func(*args, **kwargs)
        return _draw(sharding.current, func, args, kwargs)


class Draws:
    """That mode slows each call, so after the first step it is used only for a model that has drawn or has dropout."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._device, self._is_known = device, False
        self._may_draw = any("Dropout" in type(module).__name__ for module in model.modules())

    @contextmanager
    def watching(self) -> Iterator[None]:
        before = [] if self._may_draw else self._states()
        with WholeBatchDraws() if self._may_draw or not self._is_known else nullcontext():
            yield
        self._is_known, self._may_draw = True, self._may_draw or not all(map(torch.equal, before, self._states()))

    def _states(self) -> list[Tensor]:
        own = [] if self._device.type == "cpu" else [torch.get_device_module(self._device).get_rng_state(self._device)]
        return [torch.get_rng_state(), *own]


@contextmanager
def without_dropout(copy: nn.Module) -> Iterator[None]:
    """To compare shards with a whole batch. Some kernels give them other masks, which does no harm."""
    attend = F.scaled_dot_product_attention

    def attend_to_all(
        query: Any, key: Any, value: Any, attn_mask: Any = None, dropout_p: Any = 0, *a: Any, **k: Any
    ) -> Any:
        return attend(query, key, value, attn_mask, 0.0, *a, **k)

    for module in copy.modules():
        if isinstance(module, nn.RNNBase | nn.MultiheadAttention):
            module.dropout = 0.0
    with mock.patch.multiple(F, dropout=lambda input, *_, **__: input, scaled_dot_product_attention=attend_to_all):
        yield


def _draw(shard: Shard, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    from_size = func.overloadpacket in _FROM_SIZE
    shape = list(args[-1] if from_size else args[0].shape)
    if (axis := shard.axis_in(shape)) is None:
        return func(*args, **kwargs)
    per_sample = shape[axis] // shard.rows
    whole_shape = [*shape[:axis], per_sample * shard.batch_size, *shape[axis + 1 :]]

    def own_rows(whole: Tensor) -> Tensor:
        return whole.narrow(axis, per_sample * shard.start, shape[axis])

    def widened(part: Tensor) -> Tensor:
        # In the same memory order, which is the order that the values are drawn in.
        order = args[0].dim_order()
        whole = torch.empty_permuted(whole_shape, order, dtype=part.dtype, device=part.device).zero_()
        own_rows(whole).copy_(part)
        return whole

    if from_size:
        return own_rows(func(*args[:-1], whole_shape, **kwargs)).clone(memory_format=torch.contiguous_format)
    drawn = func(*(widened(value) if isinstance(value, Tensor) and value.dim() else value for value in args), **kwargs)
    if func.overloadpacket in _IN_PLACE:
        return args[0].copy_(own_rows(drawn))
    return tuple(own_rows(part).clone() for part in drawn) if isinstance(drawn, tuple) else own_rows(drawn).clone()
