"""Each pointwise call, with PyTorch's conventions at ties, bounds, zeros, infinities and NaN."""

import math

from expressions import KINKS, check, check_changing, check_like_pytorch, table


@table("""
    x + y | v - x | x * e | x / p | 2 + x - 1 | 3 - x | x * t | x / t | 2 / p | -x | torch.add(x, y, alpha=t) | x * s
    torch.sub(x, other=v, alpha=2) | torch.mul(2, x) | torch.div(2, p) | x * m | x + j | (x > 0) * t
    1.0 - (x > 0).float() | x ** 2 | x ** 3 | x ** 4 | p ** 0.5 | p ** -0.5 | p ** -1 | p ** -2 | x ** 0 | x ** 1
    x ** 5 | p ** 1.5 | 2 ** x | p ** y | x.abs() | abs(x) | x.exp() | x.expm1() | x.exp2() | p.log() | p.log1p()
    p.log2() | p.log10() | p.sqrt() | p.rsqrt() | x.sin() | x.cos() | u.tan() | x.sinh() | x.cosh() | u.atanh()
    x.erf() | x.floor() | x.ceil() | x.sign() | x.square() | p.reciprocal() | u.logit() | u.logit(0.2)
    torch.xlogy(x, p) | torch.logaddexp(x, y) | torch.special.expit(x) | x.clamp(-1, 1) | x.clamp(min=0)
    x.clip(max=0.5) | x.clamp_min(1) | x.clamp_max(1) | x.clamp(-P, P) | x.clamp(min=Y) | torch.maximum(x, y)
    torch.minimum(x, v) | torch.max(x, y) | x.min(other=y) | x.nan_to_num() | x.nan_to_num(1, 2, 3)
    x.addcmul(y, z, value=t) | torch.addcdiv(x, y, p) | x.lerp(y, t) | torch.lerp(x, y, u) | x.masked_fill(m, -inf)
    v.masked_fill(m, 1) | x.masked_fill(m, s) | torch.where(m, x, v) | torch.where(x > 0, x, 0) | x.where(m, y)
    torch.where(m, t, x) | torch.where(x > 0, 1.0, t) * y | x == y, x != y, x < y, x <= 0, x > v, 1 >= x
    x.argmax(-1) == i | ~(x > 0), (x > 0) & m, (x > 0)|(y > 0), (x > 0) ^ m | x.isnan(), x.isinf(), x.isfinite()
    x.relu() | x.tanh() | x.sigmoid() | F.leaky_relu(x, 0.2) | F.leaky_relu(x, -1) | F.softplus(x)
    F.softplus(x, 2, 4.5) | F.logsigmoid(x) | F.softsign(x) | F.prelu(x + 0.1, r[0]) | F.glu(x) | F.tanhshrink(x)
    y = x * 1; y += v; y *= 2; y -= z; y /= 3; y **= 2; y | (x * 1).clamp_(0, 1) | F.relu(x * 1, inplace=True)
    (X * 1).masked_fill_(m, 2).add_(y) | torch.relu_(x * 1) | (x * 1).addcmul_(y, z) | (x * 1).copy_(v)
    (x * 1).fill_(t) | (x * 1).zero_()
""")
def test_on_a_plan(line):
    check(line)


@table("""
    F.relu6(x) | F.hardtanh(x, -0.5, 2) | F.elu(x, 0.5) | F.celu(x, 2) | F.selu(x) | F.hardsigmoid(x)
    F.elu(x * 1, inplace=True)
""")
def test_activations_whose_slope_at_nan_is_not_settled(line):
    check(line, extremes=[*KINKS, 50.0, -50.0, math.inf, -math.inf])


@table("F.silu(x) | F.gelu(x) | F.gelu(x, approximate='tanh') | F.mish(x) | F.hardswish(x)")
def test_gated_activations(line):
    check(line, extremes=None)  # PyTorch's own vector and scalar loops differ there


@table("""
    x + r | x - m | True - x | torch.add(x, y, alpha=True) | x * 1e39 | x.masked_fill(m, 1e39) | x.masked_fill(j, 0)
    x.masked_fill(m, v) | (v * 1).masked_fill_(m, 0) | (v * 1).add_(x) | x.add_(1) | (x > 0).mul_(y) | x.clamp()
    x.clamp(1, -1) | x.clamp(1, 1) | x.clamp(y, p) | F.hardtanh(x, 1, -1) | torch.where(j, x, y) | x / 0 | (x > 0) * 2
    x.div(p, rounding_mode='floor') | F.gelu(x, approximate='no') | F.prelu(x, v) | F.glu(x, 0) | F.celu(x, 0.0)
    (x > 0) - 1.0 | (x > 0) + (y > 0) | -(x > 0) | (x * 2) & m | x.lerp(y, m) | x.argmax(-1) / 2 | (x * 1).gt_(0)
    (v * 1).copy_(x) | torch.where(x > 0, 1, 0) | x.argmax(-1) == 2**24 + 1 | u.logit(0.7) | (x * 1).copy_(j)
    torch.add(X, Y, out=Z) | F.softplus(x, -1) | torch.where(x > 0) | x.addcdiv(j, j) | torch.pow(x > 0, 2.0)
""")
def test_refused_or_unusual(line):
    check_like_pytorch(line)


@table("""
    (x * t + t - v) / (t + 1) | x / t | (t - x).clamp(-t, t + 1) | p ** (t + 5) + (t + 1) ** x | x.add(y, alpha=t)
    F.softplus(x, t + 1).masked_fill(x > t, t).lerp(y, t) | F.leaky_relu(x, t) + F.elu(x, t) + F.hardtanh(x, -t, t)
    torch.where(x < t, t, x).addcmul(y, z, value=t) | u.logit(t / 4) + F.celu(x, t + 1)
""")
def test_changing_sizes_and_numbers(line):
    check_changing(line)


def test_a_change_without_gradients_keeps_the_history():
    check("y = x * 2\nwith torch.no_grad(): y.clamp_(min=0).add_(Z)\nf = y * y; f")
