"""Sums, spreads, norms, extremes, softmax, running sums and matrix products."""

from expressions import check, check_changing, check_like_pytorch, table


@table("""
    x.sum() | x.sum(1) | torch.sum(x, (0, -1), True) | x.sum(axis=1, keepdims=True) | s.sum() | s.mean() | x.mean()
    x.mean([1, 2]) | x.mean(dim=None, keepdim=True) | x.sum(dtype=torch.float32) | (x > 0).sum(1) | (x > 0).sum()
    (x > -2).all(1) | (x > 2).any() | (x > 1).any(dim=-1, keepdim=True) | x.max() | x.min() | s.max() | x.amax((0, 2))
    x.amin(1, True) | x.max(1) | torch.min(x, dim=-1, keepdim=True) | x.max(axis=0).values | x.argmax()
    x.argmin(1, True) | x.logsumexp(-1) | torch.logsumexp(x, (0, 1), keepdim=True) | x.softmax(-1) | F.softmax(x, dim=0)
    F.log_softmax(x, 1) | torch.log_softmax(x, -1) | F.softmin(x, -1) | x.cumsum(-1) | torch.cumsum(x, dim=0)
    x.norm(1, 1)
""")
def test_on_a_plan(line):
    check(line)


@table("""
    x.var() | x.var(1) | x.std(-1, keepdim=True) | x.var(False) | torch.std(x, (0, 1), False) | x.var(1, correction=2)
    x.norm() | x.norm(dim=-1) | torch.norm(x, 2, (1, 2), True) | torch.linalg.norm(x, dim=-1) | torch.linalg.norm(x)
    torch.linalg.vector_norm(x, dim=1) | F.normalize(x, dim=-1) | F.cosine_similarity(x, y)
    F.cosine_similarity(x, v, -1) | F.pairwise_distance(x, y) | torch.cdist(x, h) | torch.cdist(w, w)
    torch.cdist(x, w, 1) | x.cumprod(1) | x @ q | x @ v | v @ v | v @ w.T | x @ w.T | w @ q | v @ q | x[:, None] @ q
    torch.mm(r.T, r) | x.bmm(q) | v.dot(v) | w.mv(v) | F.linear(x, w) | F.linear(v, w, w[:, 0]) | torch.addmm(v, w.T, w)
    torch.addmm(s, r, r.T) | torch.baddbmm(e, x, q) | torch.outer(v, r[0]) | torch.einsum('abc,acd->abd', x, q)
    torch.einsum('abc,dc->dab', x, w) | torch.einsum('abc,adc->dba', x, h) | torch.einsum('...c, ...c -> ...', x, y)
    torch.einsum('ab,c->cab', r, v) | torch.einsum('abc,dc', [x, w]) | torch.einsum('abc,abe->ce', x, y)
    torch.einsum('abc,ab->cba', x, r) | torch.rnn_tanh_cell(x[0], y[0], w.T @ w / 4, z[0].T @ z[1] / 4, v, v)
    torch.rnn_relu_cell(r, r @ r.T, r, r @ r.T)
    torch.gru_cell(r, x[:, 0], q[0, :, :1].repeat(3, b), v.repeat(3 * c, 1), v.repeat(3), None)
    torch.lstm_cell(r, (x[:, 0], y[:, 0]), q[0, :, :1].repeat(4, b), v.repeat(4 * c, 1), v.repeat(4), v.repeat(4))
""")
def test_with_finite_values(line):
    check(line, extremes=None)


@table("""
    x.sum(3) | x.sum((1, 1)) | x.sum(()) | s.sum(0) | (x > 0).mean() | x.sum(dtype=torch.float64) | e.var(-1) | s.std()
    x.var(1, correction=4) | x.max(3) | x.amax((0, 0)) | (x > 0).max() | x.argmax(keepdim=True) | F.softmax(x)
    x.softmax(3) | x.norm(3) | x.norm('nuc') | x.norm('fro', (0, 1, 2)) | torch.linalg.norm(r, 2) | x.cumsum(3)
    torch.linalg.norm(x, dim=(0, 1, 2)) | torch.linalg.norm(r, 1, (0, 1)) | F.cosine_similarity(x, r) | x.logsumexp(())
    x @ y | x @ s | r.mm(x) | x.bmm(q[:1]) | v.dot(r[0]) | F.linear(x, w, v) | F.linear(x, w, s)
    torch.addmm(x, w.T, w) | torch.addmm(v, w.T, w, beta=2) | torch.outer(r, v) | x @ j.mT
    torch.einsum('abc,abc->d', x, y) | torch.cdist(x, q) | torch.einsum('abc,abc->aa', x, y)
    torch.einsum('aa,ab->b', r[:, :3], r) | torch.einsum('abc,abc->a', x, e) | torch.einsum('ab,ab', x, y)
    torch.einsum('abc,dc->d', x, w) | torch.einsum('abc->ca', x) | torch.cdist(v, v) | torch.gru_cell(r, r, r, r)
    torch.rnn_tanh_cell(r, r, r, r)
""")
def test_refused_or_unusual(line):
    check_like_pytorch(line)


@table("""
    x.mean((0, 2)) + x.sum() | x.var(1) + x.std() | (x / (t + 1)).softmax(1) + x.logsumexp(0) | x.max(1), x.max()
    F.normalize(x, dim=-1, eps=t) + F.cosine_similarity(x, y, 0, t) + x * y | (x > t).all(0), (x > 0).sum()
    x.cumsum(1) | F.linear(x, w) + x @ q | torch.einsum('abc,adc->dba', x, h) | torch.cdist(x, h)
""")
def test_changing_sizes_and_numbers(line):
    check_changing(line)
