"""Random programs of small calls, on awkward sizes and strides."""

import os
import random

import pytest
from expressions import AWKWARD, check_awkward, split

LARGE = 6, 41, 70, 9  # enough for a plan to transpose its operands, and to compute values again
# Each gives a tensor of the shape of those that it reads, which are `f` and `g`.
STEPS = split("""
    f + g | f * g.tanh() | f - v * s | f / (g * g + 1) | (f * e).sin() | f.sigmoid() * f | F.softplus(f)
    f.clamp(-1, 1) | torch.where(m, f, g) | f.masked_fill(n, t) | f.maximum(y * 0.7) | (f * 1).add_(g).tanh_()
    f.detach() * g.cos() | f.mT.contiguous().mT | f.reshape(-1).view(a, b, c) | f.permute(2, 0, 1).reshape(a, b, c)
    f[:1].expand(a, b, c) | f[:, -1, None] + g | f[..., ::2].sum(-1, True) * g.cos() | torch.cat((f, g), 1)[:, ::2]
    f.clone() | torch.stack(f.unbind(1)[::-1], 1) | torch.cat(f.chunk(2, 2)[::-1], 2) | f.repeat(1, 2, 1)[:, 1 : b + 1]
    f - f.mean() | g + f.mean((0, 2), True) | f - f.logsumexp(1, True) | g * f.softmax(0) | f.log_softmax(-1)
    g + (f + z).amax(0) | g - (f + z).min(1, True).values | g + f[0, 0, 0] | f / (f.norm(dim=1, keepdim=True) + 1)
    f.gather(2, j) | f.scatter_add(2, j, g) | f.index_add(1, k, g[:, k]) | f.flip(0, 2) | f.roll(1, 1) | f.cumsum(2) / c
    f.tril() | f @ w.T @ w / (c * d) | (f @ g.mT).softmax(-1) @ g | torch.einsum('abc,abd->acd', f, g).tanh()[:, :1] + f
    F.smooth_l1_loss(f, g + 0.1, reduction='none') | g * F.cross_entropy(f, l).cos() | F.glu(torch.cat((f, g), 2))
    grad((f.sin() * g).sum(), f, create_graph=True)[0].contiguous()
""")


def program(seed):
    choice, names, lines = random.Random(seed), ["x", "y"], []
    for at in range(choice.randint(2, 6)):
        lines.append(f"f, g = {names[-1]}, {choice.choice(names)}; f{at} = {choice.choice(STEPS)}")
        names.append(f"f{at}")
    kept = [name for name in names[2:-1] if choice.random() < 0.3]
    return "; ".join([*lines, ", ".join([*kept, names[-1]])])


@pytest.mark.parametrize("seed", range(int(os.environ.get("FULLTILT_TEST_PROGRAMS", "40"))))
def test_random_programs(seed):
    print(line := program(seed))
    check_awkward(line, seed, sizes=[*AWKWARD, LARGE])
