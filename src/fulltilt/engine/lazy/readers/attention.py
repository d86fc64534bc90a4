"""Scaled dot-product attention."""

import math
from typing import Any

import torch
import torch.nn.functional as F

from fulltilt.engine.fallback import HAS_A_UNIT, NO_KERNEL, require
from fulltilt.engine.graph.values import Value
from fulltilt.engine.lazy import strides
from fulltilt.engine.lazy.readers.arguments import Spellings, check_each_time, new_seed, number, require_floats
from fulltilt.engine.ops.attention import Attention
from fulltilt.engine.ops.choosing import is_far_quicker_in
from fulltilt.engine.sharding import shard

FEWEST_QUERIES, MANY_KEY_VALUES = 4, 262_144  # fewer queries do not pay for packing so many


def _attention(
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Any = None,
    dropout_p: Any = 0.0,
    is_causal: Any = False,
    *,
    scale: Any = None,
    enable_gqa: Any = False,
) -> Value:
    bias, mask = (None, attn_mask) if attn_mask is not None and attn_mask.dtype is torch.bool else (attn_mask, None)
    for operand in (query, key, value):
        require_floats(operand, bias)
    require(0 <= number(dropout_p) < 1, "it drops everything")
    require(isinstance(is_causal, bool) and (attn_mask is None or (attn_mask.dim() > 1 and not is_causal)), NO_KERNEL)
    require(query.dim() == key.dim() in (3, 4), "no kernel for this many dimensions")
    require(query.shape[-3] == key.shape[-3] or (enable_gqa and query.dim() == 4), "the keys are broadcast")
    drops = dropout_p > 0  # if so, every shard must draw its mask in the same way
    pays = drops or query.shape[-2] >= FEWEST_QUERIES or key.numel() < MANY_KEY_VALUES
    require(pays, "too few queries to pay for packing the keys")
    require(drops or not is_far_quicker_in(query.stored), HAS_A_UNIT)
    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else number(scale)
    op = Attention(scale, dropout_p, is_causal, rows=shard.current_rows() if drops else None)
    op.output_shape(query, key, value, bias, mask)  # before a seed is asked for
    result: Value = op(query, key, value, bias, mask, new_seed() if drops else None)
    if (
        not drops
        and (tiled := strides.of_tiled_attention(result.shape, query, key, value, attn_mask)) != result.strides
    ):
        is_enabled = torch.backends.cuda.flash_sdp_enabled()
        check_each_time(lambda: torch.backends.cuda.flash_sdp_enabled() == is_enabled, ())
        result.strides = tiled if is_enabled else result.strides
    return result


SPELLINGS: Spellings = [(_attention, [F.scaled_dot_product_attention])]
