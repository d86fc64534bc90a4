"""Indexing and assignment, gathers and scatters, and the calls that move values by their places."""

from expressions import check, check_changing, check_like_pytorch, table


@table("""
    x[0] | x[-1, 1:, None] | x[..., ::2] | x[:] | x[...] | x[None, :, -2:9, 0] | x[0, 0, 0] | s[None] | x[:, k]
    x[..., i] | x[:, k - b] | r[torch.arange(a), o] | r[torch.arange(a)[:, None], l] | x[:, k, 1:] | r.T[k] | x[0, k]
    x[:, [0, -1, 0]] | x.index_select(1, k) | torch.index_select(v, dim=0, index=i[0]) | F.embedding(i, w.T)
    F.embedding(i, w.T, -1) | F.embedding(i, w.T, padding_idx=0) | x.gather(2, j) | x.gather(-1, i[..., None])
    x.gather(1, y.argmax(1, True)) | x.take_along_dim(j, 2) | torch.take_along_dim(x, i[:1, :, None], dim=-1)
    x.scatter_add(2, j, y) | x.index_add(1, k, h) | x.new_zeros(a, b, c).scatter_add_(1, k[:, None].expand_as(h), h)
    (x * 1).index_add_(1, k, h, alpha=t) | x.scatter_reduce(2, j, y, 'sum') | x.scatter_reduce(2, j, y, 'mean')
    x.scatter_reduce(2, j, y, 'sum', include_self=False)
    (x * 1).scatter_reduce_(2, j, y, reduce='mean', include_self=False) | x.flip(1) | torch.flip(x, (0, -1))
    x.roll(2, 1) | torch.roll(x, (-1, 7), (0, 2)) | x.roll(5) | x.tril() | r.triu(1) | torch.tril(x, diagonal=-1)
    y = x * 1; y[0] = v; y | y = x * 1; y[:, 1:, ::2] = t; y | y = X * 1; y[..., -1] = r; y[0, 0] = s; y
    y = x * 1; y[:] = z; y | y = x * 1; y[None, -1] = z[:1]; y | y = x * 1; y[m] = t; y | y = x * 1; y[r > 0] = s; y
    y = torch.zeros_like(x); y[:, 0] = z[:, 0].exp(); y[:, 1:] = z[:, :-1]; y
""")
def test_on_a_plan(line):
    check(line)


@table("""
    x[3] | x[0, 0, 0, 0] | x[::0] | x[::-1] | x[2:1] | x[m] | x[:, k + b] | x[:, k - 2 * b] | x[o[0] % a] | x[True]
    x[y] | x[o % a, :, o] | x[0, :, k] | x[:, [0, 4]] | x[:, []] | x[[True, False, True]] | x[..., 0, ...] | r[o % a, k]
    r[-1 - o % a, o] | x.index_select(1, k - b) | x.index_select(1, l) | F.embedding(i + c, w.T)
    F.embedding(i, w.T, 6) | x.gather(2, j + 1) | x.gather(2, j - 1) | x.gather(2, i) | x.gather(2, j[:2])
    x.gather(0, y.argmax(2, True)) | x.scatter_add(2, j + 1, y) | x.index_add(1, k, y) | x.index_add(1, k + b, h)
    x.scatter_reduce(2, j, y, 'amax') | x.take_along_dim(i, 2) | x.take_along_dim(j) | x.flip(1, 1) | x.flip(3)
    x.roll((1, 2), 0) | x.roll((1, 2)) | v.tril() | x[0] = 1; x | y = x * 1; y[0] = r; y | y = x * 1; y[3] = 0; y
    y = x * 1; y[:, k] = 0; y | y = x * 1; y[0] = 1e39; y | y = x * 1; y[1:] = y[:-1]; y
    y = x * 1; z = y[0]; y[0] = 1; z | y = x * 1; y[:, 0] += v; y | y = x * 1; y[m[0]] = 0; y
    y = x * 1; y[0] = j[0]; y | y = x * 1; y[2:1] = 0; y | y = x * 1; y.index_add_(0, o % a, y); y
    y = x * 1; y[m] = v; y
""")
def test_refused_or_unusual(line):
    check_like_pytorch(line)


@table("""
    x[1:, -1, : c - 1 : 2] | x[a - 1, b - 1] | x[:, k].gather(2, j[:, :1].expand(a, d, c)) | r[torch.arange(a), o]
    x.scatter_reduce(2, j, y, 'mean').index_add(1, k, h) | F.embedding(i, w.T, 0) | x.flip(1).roll(a, 2).tril(a - b)
    y = x * 1; y[a - 1, 1:] = t; y[..., 0] = r; y
""")
def test_changing_sizes_and_numbers(line):
    check_changing(line)


@table("""
    x[:0].sum() | x[:, :0].mean(1) | x[:0].max() | x[:0].logsumexp(0) | x[..., :0] @ q[:, :0] | x[:0].norm()
    x[:, k[:0]] | x.index_add(1, k[:0], h[:, :0]) | F.cross_entropy(r[:0], o[:0]) | F.mse_loss(x[:0], y[:0])
    x[:0].cumsum(0) | x[:0].var() | x.scatter_reduce(2, j[..., :0], y[..., :0], 'mean')
    torch.einsum('abc,abc->a', x[:, :0], y[:, :0]) | x[:0].argmax() | F.linear(x[..., :0], w[:, :0], w[:, 0])
    x[:0].flip(0) | x[:0].roll(1, 0) | x[:0].softmax(0).sum() | x[:0].view(-1, c) | y = x * 1; y[:0] = z[:0]; y
    (x[:0] > 0).all() | torch.cdist(x[..., :0], y[..., :0]) | x[:, :0].index_select(1, k)
""")
def test_tensors_without_values(line):
    check_like_pytorch(line)
