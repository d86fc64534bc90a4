"""Whatever a model does with the result of a deferred call, it cannot tell that the call was deferred."""

import copy
import gc
import io
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from compare import Call, accelerated_and_exact, assert_close, assert_same_state, check_pass, on_kernels
from torch import nn
from torch.utils.checkpoint import checkpoint

import fulltilt as ft

pytestmark = [
    pytest.mark.usefixtures("any_size"),
    pytest.mark.filterwarnings("ignore:.*torch.jit.", "ignore:Using padding"),
]


def images():
    return torch.randn(3, 4, 6, 5)


def block():
    return nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.Tanh())


BLOCK = "conv2d batch_norm+tanh "


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, upstream):
        return -upstream.view(-1).view_as(upstream)


class DoubleInPlace(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.mul_(2)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.mark_dirty(inputs[0])

    @staticmethod
    def backward(ctx, upstream):
        return 2 * upstream


class Tagged(torch.Tensor):
    pass


def swish(x):
    return x * torch.sigmoid(x)


def on_another_thread(function, *arguments):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *arguments).result()


def within(context, function):
    def use(h):
        with context():
            result = function(h)
        return h * result.to(h.dtype, copy=True)

    return use


def with_a_hook(h):
    h.register_hook(lambda gradient: gradient.view(-1).flip(0).view_as(gradient))
    return h


def with_an_attribute(h):
    h.note, reference = "mine", weakref.ref(h)
    h.data_ptr()
    assert vars(h) == {"note": "mine"}
    assert reference() is h
    return h


reverse = Reverse.apply
USES = {
    "autograd function": reverse,
    "autograd function in place": lambda h: DoubleInPlace.apply(h.clone()) + DoubleInPlace.apply(h * 2),
    "TorchScript": lambda h: torch.jit.CompilationUnit("def swish(x):\n    return x * torch.sigmoid(x)\n").swish(h),
    "torch.compile": lambda h: torch.compile(swish, backend="aot_eager")(h),
    "cond": lambda h: torch.cond(h.sum() > 0, torch.sin, torch.cos, (h,)),
    "a tracer": lambda h: torch.jit.trace(swish, h, check_trace=False)(h),
    "vmap": lambda h: torch.vmap(swish)(h),
    "grad": lambda h: torch.func.grad(lambda x: swish(x).sum())(h),
    "another thread": lambda h: on_another_thread(swish, h),
    "another thread's list": lambda h: h * on_another_thread(h.tolist)[1][2][3][4],
    "a list of tensors": lambda h: torch.stack([h, h]).prod(0),
    "a keyword": lambda h: torch.mul(h, other=h),
    "an operator": lambda h: torch.ops.aten.sin(h),
    "NumPy": lambda h: h * torch.from_numpy(h.detach().numpy()),
    "DLPack": lambda h: h * torch.from_dlpack(h.detach()),
    "a parameter": lambda h: h * nn.Parameter(h, requires_grad=False),
    "a subclass": lambda h: h.as_subclass(Tagged).sin().as_subclass(torch.Tensor),
    "a pickle": lambda h: h * pickle.loads(pickle.dumps(h)).detach(),
    "a string": lambda h: h * len(str(h.detach().round().int())),
    "a loop": lambda h: torch.stack(list(h)[::-1]),
    "no_grad": within(torch.no_grad, swish),
    "inference mode": within(torch.inference_mode, swish),
    "a default device": within(partial(torch.device, "cpu"), swish),
    "saving on the CPU": within(torch.autograd.graph.save_on_cpu, swish),
    "a tensor hook": with_a_hook,
    "an attribute": with_an_attribute,
    "new tensors": lambda h: h + h.new_ones(h.shape[1:]) + torch.ones_like(h),
}


@pytest.mark.parametrize("name", USES)
def test_a_use_between_two_blocks_costs_them_nothing(name):
    if name == "a tracer" and not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has dropped its tracer")
    model = Call(lambda x, first, second: second(USES[name](first(x))), block(), block())
    pair = accelerated_and_exact(model)
    for _ in range(2):
        log = check_pass(*pair, images(), None)
        assert log.kernels[:2] == log.kernels[-2:] == BLOCK.split()


def test_a_capsule_taken_in_evaluation():
    model = Call(lambda x, a: torch.from_dlpack(torch.utils.dlpack.to_dlpack(a(x))), block()).eval()
    (model, exact), x = accelerated_and_exact(model), images()
    with torch.no_grad(), on_kernels(BLOCK * 2):
        for _ in range(2):
            assert_close(model(x), exact(x.double()))


def test_a_gradient_that_would_be_lost_is_an_error():
    output = ft.accelerate(Call(lambda x, a: on_another_thread(reverse, a(x)), block()))(images())
    with pytest.raises(RuntimeError, match=r"tensor\.clone\(\)"):
        output.sum().backward()


@pytest.mark.parametrize("layer", range(3))
def test_an_activation_that_a_hook_keeps_has_its_values_strides_and_gradient(layer):
    def grad_cam(model, x):
        kept = []
        with model[0][layer].register_forward_hook(lambda module, inputs, output: kept.append(output)):
            score = model(x).square().sum()
        return kept[0], torch.autograd.grad(score, kept[0])[0]

    (model, exact), x = accelerated_and_exact(nn.Sequential(block(), block())), images()
    with on_kernels((BLOCK if layer != 1 else "conv2d batch_norm ") + BLOCK):
        found = grad_cam(model, x)
    for ours, theirs in zip(found, grad_cam(exact, x.double()), strict=True):
        assert_close(ours, theirs, 1e-4)
        assert (type(ours), ours.stride()) == (torch.Tensor, theirs.stride())


def test_results_that_leave_in_any_object_are_real_and_still_share_memory():
    def forward(x, first):
        h = first(x)
        return SimpleNamespace(whole=h, turned=h.transpose(1, 3))

    (model, exact), x = accelerated_and_exact(Call(forward, block())), images()
    with torch.no_grad():
        found, wanted = model(x), exact(x.double())
    for each in (found, wanted):
        each.turned[0].zero_()
    torch.save(found.whole, io.BytesIO())
    assert_close(found.whole, wanted.whole)
    assert (found.whole.stride(), found.turned.stride()) == (wanted.whole.stride(), wanted.turned.stride())


def test_a_result_that_was_kept_before_an_error_is_real():
    kept = []
    model, x = Call(lambda x, first: kept.append(first(x)) or 1 / 0, block()), images()
    for each in (copy.deepcopy(model), ft.accelerate(model)):
        with pytest.raises(ZeroDivisionError):
            each(x)
    assert_close(kept[1], kept[0])


def test_running_statistics_move_before_they_are_read_and_even_if_the_result_is_dropped():
    def forward(x, first):
        first(x)
        return x * first[1].running_mean.view(-1, 1, 1)

    check_pass(*accelerated_and_exact(Call(forward, block())), images(), "conv2d batch_norm")


def overwrite_the_input(x, conv):
    x = x.detach().clone()
    with torch.no_grad():
        h = conv(x)
    x.zero_()
    return h


def overwrite_through_numpy(x, conv):
    array = x.detach().numpy().copy()
    with torch.no_grad():
        h = conv(torch.from_numpy(array))
        np.negative(array, out=array)
    return h


def overwrite_the_weights(x, conv):
    h = conv(x)
    conv.weight.data.neg_()
    return h + conv(x)


def point_the_input_elsewhere(x, conv):
    x = x.detach().clone()
    with torch.no_grad():
        h = conv(x)
        x.set_(torch.zeros(x.shape, dtype=x.dtype))
    return h


@pytest.mark.parametrize(
    "forward", [point_the_input_elsewhere, overwrite_the_input, overwrite_through_numpy, overwrite_the_weights]
)
def test_a_call_sees_its_inputs_as_they_were_when_it_was_made(forward):
    (model, exact), x = accelerated_and_exact(Call(forward, nn.Conv2d(4, 4, 3))), images()
    for _ in range(2):
        assert_close(model(x), exact(x.double()))


READERS = {
    "instance norm": nn.InstanceNorm2d(4),
    "relu and pool": nn.Sequential(nn.ReLU(), nn.MaxPool2d(3, 1, 1)),
    "tanh and mean": Call(lambda h: h.tanh().mean((2, 3), keepdim=True)),
    "even padding": nn.Conv2d(4, 4, 2, padding="same"),
    "linear": nn.Linear(3, 3),
    "dropout": nn.Dropout(1e-9),
}
CHANGES = {"relu_": torch.relu_, "mul_": lambda h: h.mul_(2), "setitem": lambda h: h.__setitem__(0, 1.0) or h}


@pytest.mark.parametrize("materialized", [False, True])
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("reader", READERS)
def test_a_tensor_that_pytorch_would_not_have_saved_may_be_changed(reader, change, materialized):
    def forward(x, conv, read):
        h = conv(x)
        if materialized:
            h.data_ptr()
        return read(h) * CHANGES[change](h)

    model = Call(forward, nn.Conv2d(4, 4, 3), copy.deepcopy(READERS[reader])).to(memory_format=torch.channels_last)
    assert len(check_pass(*accelerated_and_exact(model), images(), None).steps) > 1


def test_hooks_that_keep_the_saved_tensors_themselves():
    def forward(x, first, second):
        h = first(x)
        return second(h).view(-1) * h.view(-1)

    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor, lambda tensor: tensor):
        check_pass(*accelerated_and_exact(Call(forward, block(), block())), images(), BLOCK * 2)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_that_returns_what_it_could_have_fused_away(reentrant):
    def part(h, first):
        normed = first[1](first[0](h))
        return normed, normed.relu()

    def forward(x, first, second):
        return torch.mul(*checkpoint(part, second(x), first, use_reentrant=reentrant))

    check_pass(*accelerated_and_exact(Call(forward, block(), block())), images(), BLOCK + "conv2d batch_norm")


@pytest.mark.parametrize("inner", [False, True])
@pytest.mark.parametrize("outer", [False, True])
def test_nested_checkpoints(outer, inner):
    def forward(x, first, second, third):
        return checkpoint(lambda h: third(checkpoint(second, h, use_reentrant=inner)), first(x), use_reentrant=outer)

    model = Call(forward, block(), block(), block()).eval()
    check_pass(*accelerated_and_exact(model), images(), BLOCK * 3)


class OwnCheckpoint(torch.autograd.Function):
    """As other libraries have them. It is right only if both runs draw the same masks."""

    @staticmethod
    def forward(ctx, layer, x):
        ctx.layer, ctx.state, ctx.x = layer, torch.get_rng_state(), x.detach().requires_grad_()
        return layer(x)

    @staticmethod
    def backward(ctx, upstream):
        torch.set_rng_state(ctx.state)
        with torch.enable_grad():
            return None, torch.autograd.grad(ctx.layer(ctx.x), ctx.x, upstream)[0]


@pytest.mark.parametrize("inner", [False, True])
@pytest.mark.parametrize("outer", [False, True])
def test_nested_checkpoints_replay_their_dropout(outer, inner):
    def forward(x):
        return checkpoint(lambda h: checkpoint(F.dropout, h * 1, use_reentrant=inner), x, use_reentrant=outer)

    x = torch.ones(1000, requires_grad=True)
    output = ft.accelerate(Call(forward))(x)
    output.sum().backward()
    assert torch.equal(x.grad, output)


@pytest.mark.parametrize("inside_a_checkpoint", [False, True])
@pytest.mark.parametrize("prepare", [lambda layer: layer, ft.accelerate])
def test_another_librarys_checkpoint_replays_its_dropout(prepare, inside_a_checkpoint):
    def forward(x, dropout):
        part = partial(OwnCheckpoint.apply, dropout)
        return checkpoint(part, x, use_reentrant=True) if inside_a_checkpoint else part(x)

    x = torch.ones(10_000, requires_grad=True)
    output = ft.accelerate(Call(forward, prepare(nn.Dropout())))(x)
    output.sum().backward()
    assert torch.equal(x.grad, output)


def test_a_backward_hook_on_one_layer_costs_only_that_layer_its_fusion():
    pair = accelerated_and_exact(nn.Sequential(block(), block(), block()))
    for model in pair:
        model[1][1].register_full_backward_hook(lambda module, inputs, outputs: (2 * inputs[0],))
    check_pass(*pair, images(), BLOCK + "conv2d batch_norm " + BLOCK)
    assert_same_state(*pair)


def test_weights_that_hooks_compute():
    model = nn.Sequential(block(), block()).eval()
    nn.utils.spectral_norm(model[0][0])
    twin = nn.Sequential(block(), block()).eval()
    nn.utils.spectral_norm(twin[0][0])
    twin.load_state_dict(model.state_dict())
    check_pass(ft.accelerate(model), twin.double(), images(), "mv dot " + BLOCK * 2)


def test_dropout_draws_in_the_order_of_the_calls():
    def forward(x, dropout_first):
        if dropout_first:
            F.dropout(x)
        return torch.rand(3)

    model, draws = ft.accelerate(Call(None)), []
    for dropout_first in (False, True):
        torch.manual_seed(0)
        model.function = partial(forward, dropout_first=dropout_first)
        draws.append(model(images()))
    assert not torch.equal(*draws)


def test_a_checkpoint_whose_first_run_fills_a_cache():
    def part(h, first):
        h = first[1](first[0](h))
        if not hasattr(first, "table"):
            first.table = torch.linspace(1, 2, 5)
        h = h.tanh()
        return h * first.table

    model = Call(lambda x, first: checkpoint(part, x, first, use_reentrant=False), block())
    check_pass(*accelerated_and_exact(model), images(), BLOCK)


def test_a_gradient_that_is_itself_differentiated_has_pytorchs_strides():
    x = images().requires_grad_()
    (slope,) = torch.autograd.grad(ft.accelerate(block())(x).sin().sum(), x, create_graph=True)
    assert slope.is_contiguous()


def test_under_a_profiler_that_records_shapes():
    def grad_cam(x, first, second):
        h = first(x)
        return h + torch.autograd.grad(second(h.transpose(2, 3)).square().sum(), h, create_graph=True)[0]

    with torch.profiler.profile(record_shapes=True):
        check_pass(*accelerated_and_exact(Call(grad_cam, block(), block())), images(), None)


def count_tensors():
    return sum(type(each) is torch.Tensor for each in gc.get_objects())


def test_results_are_freed_without_the_garbage_collector():
    def forward(x, conv):
        for _ in range(3):
            x = F.mish(conv(x)).transpose(2, 3) * 0.5
        return x

    model = ft.accelerate(Call(forward, nn.Conv2d(4, 4, 1)))
    model(images())
    gc.collect()
    gc.disable()
    try:
        before = count_tensors()
        model(images())
        assert count_tensors() == before
    finally:
        gc.enable()


def test_an_expanded_result_gets_the_gradient_of_its_view_where_that_lies():
    def forward(x):
        wide = (x * 2).expand(3, 4)
        return wide, wide[1]

    wide, row = ft.accelerate(forward)(torch.ones(4, requires_grad=True))
    assert torch.autograd.grad(row.sum(), wide)[0].sum(1).tolist() == [0, 4, 0]
