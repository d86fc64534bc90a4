"""torch.distributions is plain Python, so it runs on plans as far as the calls that it makes do."""

import pytest
from expressions import check_changing, check_like_pytorch, check_smooth, table

# Each distribution, a second one of its kind, and a value.
KINDS = {
    "normal": ("D.Normal(x, v.exp())", "D.Normal(0.0, 1.0)", "Y"),
    "independent": ("D.Independent(D.Normal(x, p), 1)", "D.Independent(D.Normal(y, u), 1)", "z"),
    "categorical": ("D.Categorical(logits=x)", "D.Categorical(probs=u)", "I"),
    "categorical by probabilities": ("D.Categorical(x.softmax(-1))", "D.Categorical(logits=y)", "z.argmax(-1)"),
    "bernoulli": ("D.Bernoulli(logits=x)", "D.Bernoulli(u)", "M.to(x.dtype)"),
    "bernoulli by probabilities": ("D.Bernoulli(u)", "D.Bernoulli(logits=Y)", "M.to(u.dtype)"),
    "laplace": ("D.Laplace(x, p)", "D.Laplace(y, u)", "Z"),
}
SQUASHED = "D.TransformedDistribution(D.Normal(x, u), D.TanhTransform(cache_size=1))"
MIXTURE = "D.MixtureSameFamily(D.Categorical(logits=x), D.Normal(y, p))"


@pytest.mark.parametrize("kind", KINDS)
def test_density_entropy_and_divergence(kind):
    first, second, value = KINDS[kind]
    check_smooth(f"f = {first}; f.log_prob({value}), f.entropy(), D.kl_divergence(f, {second})")


@table(f"""
    {SQUASHED}.log_prob(Y.tanh() * 0.9) | {MIXTURE}.log_prob(R) | f = {MIXTURE}; f.mean, f.variance
    D.MixtureSameFamily(D.Categorical(logits=r), D.Independent(D.Normal(y, p), 1)).log_prob(V)
""")
def test_composed(line):
    check_smooth(line)


@table(f"""
    D.Normal(x, v.exp()).rsample((2,)) | D.Independent(D.Normal(x, p), 1).rsample() | x + p * torch.randn_like(p)
    f = {SQUASHED}; g = f.rsample(); g, f.log_prob(g) | f = D.Categorical(logits=x); f.log_prob(f.sample())
    F.gumbel_softmax(x, t + 1) | F.gumbel_softmax(x, hard=True)
""")
def test_draws_are_pytorchs(line):
    check_smooth(line, in_float32=True)


@table("""
    D.Normal(x * 1, y * 1).mean | D.Categorical(x * 1).probs | D.Categorical(logits=x * 1).log_prob(i + c)
    D.Bernoulli(x * 1).probs | D.Normal(x.log(), p).mean | D.Normal(x * 1, p).log_prob(r)
    f = D.Normal(x * 1, p); f.log_prob(f.sample()) | f = D.Bernoulli(logits=x * 1); f.log_prob(f.sample())
""")
def test_refused_or_unusual(line):
    check_like_pytorch(line)


@table("D.Categorical(logits=x / (t + 1)).log_prob(i) | D.Normal(x, p + t).log_prob(Y)")
def test_changing_sizes_and_numbers(line):
    check_changing(line)
