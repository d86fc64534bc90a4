"""The losses of torch.nn.functional."""

from expressions import check, check_changing, check_like_pytorch, table


@table("""
    F.mse_loss(x, y) | F.mse_loss(x, Y, reduction='none') | F.l1_loss(x, y, reduction='none') | F.mse_loss(s, S)
    F.smooth_l1_loss(x, y, reduction='none') | F.smooth_l1_loss(x, y, beta=0.5) | F.huber_loss(x, y, 'none', 2.0)
    F.binary_cross_entropy_with_logits(x, u, reduction='none')
    F.nll_loss(x, l, reduction='none') | F.cross_entropy(r, o, reduction='none') | F.relu(1 - x * y).mean()
""")
def test_on_a_plan(line):
    check(line)


def test_probabilities_of_0_and_1():
    check("F.binary_cross_entropy(u * 1, U, reduction='none')", second_at_kinks=False)


@table("""
    F.binary_cross_entropy(x.sigmoid(), U, P) | F.binary_cross_entropy_with_logits(x, U, P, pos_weight=V.abs())
    F.binary_cross_entropy_with_logits(x, u, pos_weight=P, reduction='none') | F.kl_div(x, U, reduction='batchmean')
    F.kl_div(x, y, reduction='none', log_target=True) | F.kl_div(x, u, reduction='sum') | F.nll_loss(r, o)
    F.nll_loss(x, l, P[0, :, 0], ignore_index=1) | F.cross_entropy(x, l) | F.cross_entropy(v, i[0, 0])
    F.cross_entropy(x, l, P[0, :, 0], ignore_index=0, label_smoothing=t) | F.cross_entropy(r, o * 0, ignore_index=0)
    F.cross_entropy(x, u) | F.cross_entropy(x, U, P[0, :, 0], reduction='none', label_smoothing=t)
    F.cross_entropy(r, o, reduction='sum', label_smoothing=t) | F.gaussian_nll_loss(x, y, p) | F.soft_margin_loss(x, Y)
    F.poisson_nll_loss(x, P) | F.margin_ranking_loss(x, y, Z.sign(), t)
    F.margin_ranking_loss(x, y, Z, reduction='none') | F.triplet_margin_loss(x, y, z)
    F.triplet_margin_loss(x, y, z, t, 1, swap=True, reduction='none') | F.triplet_margin_with_distance_loss(x, y, z)
    F.multilabel_soft_margin_loss(r, R) | F.hinge_embedding_loss(x, Y.sign())
    F.cosine_embedding_loss(x[0], y[0], R[0].sign(), t)
""")
def test_with_finite_values(line):
    check(line, extremes=None)


@table("""
    F.mse_loss(x, v) | F.mse_loss(x, r) | F.mse_loss(x, y, reduction='no') | F.mse_loss(x, y, size_average=False)
    F.l1_loss(x, j) | F.smooth_l1_loss(x, y, beta=0.0) | F.smooth_l1_loss(x, y, beta=-1.0)
    F.huber_loss(x, y, delta=0.0) | F.binary_cross_entropy(x * 1, U) | F.binary_cross_entropy(u * 1, X)
    F.binary_cross_entropy(u * 1, V) | F.binary_cross_entropy(u * 1, y.sigmoid())
    F.binary_cross_entropy_with_logits(x, V) | F.kl_div(x, U) | F.binary_cross_entropy_with_logits(x, U, R)
    F.cross_entropy(r, o + b) | F.cross_entropy(r, o - b) | F.cross_entropy(x, o) | F.cross_entropy(r, o, V)
    F.cross_entropy(r, o, label_smoothing=2.0) | F.cross_entropy(x, j) | F.nll_loss(r, R)
    F.cross_entropy(x, u, ignore_index=0) | F.gaussian_nll_loss(x, y, z) | F.margin_ranking_loss(x, v, Z)
    F.triplet_margin_loss(x, y, v) | F.triplet_margin_loss(x, y, z, -1.0) | F.cosine_embedding_loss(x, y, R)
""")
def test_refused_or_unusual(line):
    check_like_pytorch(line)


@table("""
    F.mse_loss(x, y) * t + F.l1_loss(x, z) | F.smooth_l1_loss(x, y, beta=t) + F.huber_loss(x, y, delta=t + 1)
    F.cross_entropy(x, l, label_smoothing=t) | F.cross_entropy(x, u, label_smoothing=t)
    F.kl_div(x, U, reduction='batchmean') | F.binary_cross_entropy(x.sigmoid(), U)
    F.triplet_margin_loss(x, y, z, t + 1) + F.margin_ranking_loss(x, y, Z, t)
""")
def test_changing_sizes_and_numbers(line):
    check_changing(line)
