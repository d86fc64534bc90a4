"""Every result has the strides that PyTorch gives it, whatever the layout that the kernels worked in."""

import pytest
import torch
import torch.nn.functional as F
from compare import Call, assert_close
from hypothesis import given, reject, settings
from hypothesis import strategies as st

import fulltilt as ft

pytestmark = [pytest.mark.usefixtures("any_size"), pytest.mark.filterwarnings("ignore")]


def by_rank(name):
    return lambda x, *settings, **options: getattr(F, name.format(x.dim() - 2))(x, *settings, **options)


def filters(x, size=1, last=False):
    weight = torch.ones(x.shape[1], x.shape[1], *(size,) * (x.dim() - 2)).cumsum(1).cos()
    return weight.movedim(1, -1).contiguous().movedim(-1, 1) if last else weight


def ones(x):
    return torch.ones(x.shape[1])


CALLS = {
    "conv": lambda x: by_rank("conv{}d")(x, filters(x, 3), padding=1),
    "pointwise": lambda x: by_rank("conv{}d")(x, filters(x)),
    "strided": lambda x: by_rank("conv{}d")(x, filters(x), stride=2),
    "weights last": lambda x: by_rank("conv{}d")(x, filters(x, 3, True), padding=1),
    "depthwise": lambda x: by_rank("conv{}d")(x, filters(x, 3)[:, :1].clone(), padding=1, groups=x.shape[1]),
    "transposed": lambda x: by_rank("conv_transpose{}d")(x, filters(x, 2), stride=2),
    "linear": lambda x: F.linear(x, torch.eye(3, x.shape[-1])),
    "batch norm": lambda x: F.batch_norm(x, ones(x), ones(x)),
    "training norm": lambda x: F.batch_norm(x, None, None, training=True, eps=0.1),
    "group norm": lambda x: F.group_norm(x, 1, eps=0.1),
    "instance norm": lambda x: F.instance_norm(x, eps=0.1),
    "layer norm": lambda x: F.layer_norm(x, x.shape[-1:], eps=0.1),
    "max pool": lambda x: by_rank("max_pool{}d")(x, 2, ceil_mode=True),
    "average pool": lambda x: by_rank("avg_pool{}d")(x, 3, 2, 1),
    "global pool": lambda x: by_rank("adaptive_avg_pool{}d")(x, 1),
    "adaptive pool": lambda x: by_rank("adaptive_avg_pool{}d")(x, 2),
    "adaptive max": lambda x: by_rank("adaptive_max_pool{}d")(x, 1),
    "mean": lambda x: x.mean(tuple(range(2, x.dim())), keepdim=True),
    "sum": lambda x: x.sum(1, keepdim=True),
    "amax": lambda x: x.amax(-1, keepdim=True),
    "dropout": lambda x: F.dropout(x, 1e-9),
    "channel dropout": lambda x: by_rank("dropout{}d")(x, 1e-9),
    **{name: getattr(F, name) for name in ("relu", "gelu", "silu", "hardswish", "hardsigmoid", "mish", "relu6", "elu")},
    "prelu": lambda x: F.prelu(x, ones(x) / 2),
    "clamp": lambda x: x.clamp(-1, 1),
    "scaled": lambda x: x * 2,
    "gated": lambda x: x.mean(-1, keepdim=True).sigmoid() * x,
    "plus contiguous": lambda x: x + torch.ones(x.shape),
    "contiguous plus": lambda x: torch.ones(x.shape) + x,
    "in place": lambda x: x.sigmoid().neg().mul_(torch.ones(x.shape)),
    "doubles": lambda x: (x * torch.ones(x.shape[-1], dtype=torch.float64)).float(),
    "cat": lambda x: torch.cat([x, x.tanh()], 1),
    "mixed cat": lambda x: torch.cat([x, torch.ones(x.shape)], -1),
    "cat after nothing": lambda x: torch.cat([torch.empty(0), x], -1),
    **{f"stack {dim}": lambda x, dim=dim: torch.stack([x, x.tanh()], dim).flatten(-2) for dim in (0, 1, -2, -1)},
    "hstack": lambda x: torch.hstack([x, x]),
    "vstack": lambda x: torch.vstack([x, x]),
    "upsample": lambda x: F.interpolate(x, scale_factor=2),
    "interpolate": lambda x: F.interpolate(x, size=3, mode="linear" if x.dim() == 3 else "bilinear"),
    **{
        mode: lambda x, mode=mode: F.pad(x, (1, 1) * (x.dim() - 2), mode)
        for mode in ("constant", "reflect", "circular")
    },
    "transpose": lambda x: x.transpose(1, -1),
    "permute": lambda x: x.permute(0, *range(2, x.dim()), 1),
    "slice": lambda x: x[..., ::2],
    "chunk": lambda x: x.chunk(2, 1)[-1],
    "tokens": lambda x: x.flatten(2).transpose(1, 2),
    "reshape": lambda x: x.reshape(len(x), -1, x.shape[-1]),
    "view": lambda x: x.view(len(x), 1, -1),
    "expand": lambda x: x[:, :1].expand(x.shape),
    "indices": lambda x: x.transpose(1, 2)[:, (0, -1)],
    "select": lambda x: x.unsqueeze(1)[:, 0],
    "change a view": lambda x: ((y := x + 1)[:, 0].mul_(2), y)[1],
    "numbers": lambda x: (1 - x) ** 2 / 3,
    "root": lambda x: (x.square() + 1).rsqrt(),
    "fill": lambda x: x.masked_fill(torch.eye(*x.shape[-2:]) > 0, 2),
    "where": lambda x: torch.where(torch.eye(*x.shape[-2:]) > 0, x, 0.0),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x),
    "softmax": lambda x: (x @ x.mT).softmax(-1) @ x,
    "addcmul": lambda x: torch.addcmul(torch.ones(x.shape[-1]), x.mean(-1, keepdim=True), x),
    "baddbmm": lambda x: torch.baddbmm(x[..., :1], x, x.mT),
    "mean of heads": lambda x: x.tanh().transpose(0, 1).mean(1).unsqueeze(1),
    "upsampled sum": lambda x: (
        F.interpolate(x, scale_factor=3) + torch.ones(*x.shape[:2], *(3 * n for n in x.shape[2:]))
    ),
    "padded conv": lambda x: by_rank("conv{}d")(F.pad(x, (2, 0)), filters(x)),
    "contiguous": lambda x: x.contiguous(),
}


@st.composite
def inputs(draw):
    shape = draw(st.lists(st.sampled_from([1, 2, 4, 5]), min_size=3, max_size=4))
    order = draw(
        st.sampled_from([range(len(shape)), (0, *range(2, len(shape)), 1)]) | st.permutations(range(len(shape)))
    )
    torch.manual_seed(0)
    return torch.empty_permuted(shape, tuple(order)).normal_().requires_grad_(draw(st.booleans()))


@settings(max_examples=3000)
@given(inputs(), st.lists(st.sampled_from(sorted(CALLS)), min_size=1, max_size=4))
def test_random_calls_on_tensors_in_any_layout(x, names):
    def forward(x):
        strides = []
        for name in names:
            x = CALLS[name](x)
            strides.append(x.stride())
        return x, strides

    try:
        wanted, wanted_strides = forward(x)
    except (RuntimeError, ValueError):
        reject()
    found, strides = ft.accelerate(Call(forward))(x)
    assert (strides, found.stride()) == (wanted_strides, wanted.stride())
    assert_close(found, wanted, 1e-3, scale=1.0)
