"""Views, copies and conversions: what shares memory in PyTorch shares it here."""

from expressions import check, check_changing, check_like_pytorch, check_smooth, table


@table("""
    x.view(-1, c) | x.reshape(shape=(a, -1)) | x.mT.reshape(-1) | x.view_as(y) | x.reshape_as(y.mT) | s.view(1, 1)
    x.flatten(1) | torch.flatten(x) | x.flatten(1, 1) | s.flatten() | x.unflatten(2, (2, -1)) | x.ravel()
    x.permute(2, 0, 1) | torch.permute(x, dims=(-1, 1, 0)) | x.transpose(0, -1) | x.swapaxes(1, 1) | r.t() | r.T | v.t()
    x.movedim(0, -1) | e.squeeze() | e.squeeze(-1) | x.squeeze(axis=1) | e.squeeze((0, 2)) | x.unsqueeze(-2)
    e.expand(2, -1, -1, c) | v.expand_as(x) | s.expand(a) | torch.broadcast_to(v, (a, c)) | x.expand(a, b, c)
    torch.broadcast_tensors(x, v, S, m) | x.narrow(-1, -2, 2) | x.select(1, -1) | x.split(4, -1) | x.split([1, 2])
    torch.split(x, 3, dim=1) | x.chunk(2, -1) | torch.chunk(x, 3, dim=1) | x.unbind(1) | r.diagonal() | (x * 2).detach()
    (x * 2).requires_grad_() | (x * 2).data | y = x.exp(); y, y[0], y.mT, y.detach()
    y = x * 2; y[:, 1:] - y[:, :-1] + y[:, :1] | x.clone() | x.mT.clone(memory_format=torch.contiguous_format)
    x.mT.contiguous() | x.contiguous() | (x > 0).float() * y | (x * 2).bool() | (x > 0).long() | x.argmax(1).clone()
    x.argmax(1).to(y) * 2 | x.repeat(2, 1, 1, 3) | x.repeat((1, 1, 1)) | x.repeat_interleave(2, dim=1)
    x.repeat_interleave(3) | torch.zeros_like(x) | torch.ones_like(x) * x | torch.full_like(x, t) | x.new_ones(a, 2)
    x.new_zeros((c,)) + x | M.type_as(x) * x | J.to(x) + x | M.view_as(x) * x | V.expand_as(x) * x | x.new_full((a,), t)
    F.dropout(x, training=False) | F.dropout(x, 0.0)
""")
def test_on_a_plan(line):
    check(line, extremes=None)


def test_a_conversion_with_nothing_to_do_gives_the_tensor_itself():
    calls = "y.float(), y.to('cpu'), y.to(z), y.cpu(), y.type_as(z), y.type(torch.float32), y.to(device=y.device)"
    check_smooth(f"y = x * 2; y, {calls}", in_float32=True)


@table("""
    x.view(5, -1) | x.view(-1, -1) | x.mT.view(-1) | x.view(0, -1) | x.flatten(2, 1) | x.unflatten(2, (4, 2)) | x.t()
    x.permute(0, 0, 1) | x.permute(0, 1) | x.transpose(0, 3) | x.unsqueeze(5) | x.squeeze((0, 0)) | v.mT
    x.expand(4, 6) | x.expand(-1, 3, 4, 6) | x.expand(3, 5, 6) | torch.broadcast_tensors(x, r) | x.narrow(0, 2, 2)
    x.narrow(0, 1, 0) | x.select(0, 3) | x.select(0, -4) | x.split([1, 1]) | x.split(0) | x.chunk(0) | s.unbind()
    x.repeat(2, 2) | x.repeat(0, 1, 1) | x.repeat_interleave(-1) | (x * 2).to(torch.float64) | (x * 2).to(z, copy=True)
    (x * 2).long() | (x * 2).to('cpu', torch.float32, False, True) | F.dropout(x, 1.5) | x.new_zeros(-1)
    torch.broadcast_tensors(k + 2**40, x[..., :1])[0].clone() - 2**40 | (x > 0).mT.reshape(-1) | x.diagonal()
    y = x * 2; y[0].mul_(3); y | y = x * 2; z = y.view(-1); y.add_(1); z | y = x * 2; y.detach().zero_(); y
    y = x * 2; z = y.reshape(-1); z.relu_(); y | y = x * 2; z = y.mT.reshape(-1); z.relu_(); y | x[0].mul_(2)
    y = x * 2; z = y.clone(); z.relu_(); y, z | (e * 2).expand_as(x).add_(1)
""")
def test_refused_or_unusual(line):
    check_like_pytorch(line)


@table("""
    x.view(a * b, -1).t().reshape(-1) * t | x.unflatten(2, (-1, 1)).squeeze(-1).narrow(0, 0, a - 1).flatten(1)
    [each.exp() for each in x.chunk(2, -1)] | (e.expand(a, b, c) + x.new_full((c,), t)).repeat(1, 2, 1)
    x.split([1, b - 1], 1)[1].repeat_interleave(2, 0)
""")
def test_changing_sizes_and_numbers(line):
    check_changing(line)
