"""An accelerated model means what its author wrote."""

import copy
import gc
import inspect
import io
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from compare import accelerated_and_exact, assert_close, assert_same_state, check_pass, logged, on_kernels
from torch import nn
from torch.utils.checkpoint import checkpoint

import fulltilt as ft

pytestmark = pytest.mark.usefixtures("any_size")

FIRST, SECOND = "conv2d batch_norm+relu ", "conv2d batch_norm "
REPEAT, HEAD = "conv2d batch_norm+add+tanh ", "max_pool2d linear "
NET = FIRST + REPEAT + HEAD


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True))
        self.second = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8))
        self.head = nn.Linear(8 * 9, 5)
        self.repeats = 1

    def forward(self, x, scale=1.0):
        x = self.first(x)
        for _ in range(self.repeats):
            x = torch.tanh(x + self.second(x))
        scores = self.head(F.max_pool2d(x, 2).view(len(x), -1))
        return scores if scale == 1 else scores * scale


class Checkpointed(Net):
    def __init__(self, reentrant, dropout=0.0):
        super().__init__()
        self.reentrant = reentrant
        self.second.extend([nn.Dropout(dropout), nn.Conv2d(8, 8, 1)])

    def forward(self, x):
        x = self.first(x)
        return self.second(x) if self.reentrant is None else checkpoint(self.second, x, use_reentrant=self.reentrant)


def images(count=4):
    return torch.randn(count, 3, 6, 6)


@pytest.fixture
def pair():
    return accelerated_and_exact(Net())


def on_both(pair, use):
    """Does the same to the accelerated model and its twin, then compares results, gradients and buffers."""
    results = []
    for model, dtype in zip(pair, (torch.float32, torch.float64), strict=True):
        torch.manual_seed(1)
        results.append(use(model, lambda count=4, dtype=dtype: images(count).to(dtype)))
    assert_close(*results, 1e-4)
    assert_same_state(*pair)


def test_it_stays_the_same_model():
    model = Net()
    parameters, keys, text = list(model.parameters()), list(model.state_dict()), repr(model)
    assert ft.accelerate(ft.accelerate(model)) is model
    assert isinstance(model, Net)
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert (list(model.state_dict()), repr(model)) == (keys, text)
    assert list(inspect.signature(model.forward).parameters) == ["x", "scale"]


def test_only_modules_and_functions_are_accepted():
    with pytest.raises(TypeError, match="Module"):
        ft.accelerate(Net)


def test_modes_attributes_and_batch_sizes_may_change(pair):
    for training, repeats, batch in [(True, 1, 4), (False, 1, 4), (True, 2, 7), (True, 0, 1), (False, 1, 9)]:
        for model in pair:
            model.train(training).repeats = repeats
        ops = FIRST + REPEAT * repeats + HEAD if repeats else "conv2d batch_norm+relu+max_pool2d linear"
        check_pass(*pair, images(batch), ops)


def test_keyword_arguments_and_an_empty_batch(pair):
    on_both(pair, lambda model, batch: model(x=batch(), scale=2.0) + model(batch(), scale=3.0))
    assert ft.accelerate(Net().first)(images(0)).shape == (0, 8, 6, 6)


def test_layers_frozen_or_replaced_later(pair):
    check_pass(*pair, images(), NET)
    for model in pair:
        model.zero_grad()
        model.first.requires_grad_(False).eval()
        model.first[2] = nn.GELU()
    check_pass(*pair, images(), NET.replace("relu", "gelu"))


def test_shared_weights():
    model = nn.Sequential(nn.Conv2d(3, 3, 3, padding=1), nn.ReLU(), nn.Conv2d(3, 3, 3, dilation=2))
    model[2].weight = model[0].weight
    check_pass(*accelerated_and_exact(model), images(), "conv2d conv2d")


def test_weights_that_are_computed():
    model = Net()
    nn.utils.parametrizations.weight_norm(model.first[0])
    check_pass(*accelerated_and_exact(model), images(), NET)


def test_a_parametrization_of_the_model_itself_can_be_removed():
    pair = accelerated_and_exact(nn.utils.parametrizations.weight_norm(nn.Conv2d(3, 4, 3)))
    check_pass(*pair, images(), "conv2d")
    nn.utils.parametrize.remove_parametrizations(pair[0], "weight")
    x = images()
    with on_kernels("conv2d"):
        assert_close(pair[0](x), pair[1](x.double()))


@pytest.mark.parametrize("fails", [False, True])
def test_the_rest_of_the_process_is_left_as_it_was(pair, fails):
    places = [
        *(type(torch.autograd.Function), torch.ScriptFunction, torch.ScriptMethod, nn.TransformerEncoder),
        *(
            nn.MultiheadAttention,
            sys.modules["torch.optim.adam"],
            torch.utils.checkpoint,
            torch.utils.checkpoint.CheckpointFunction,
        ),
    ]
    before = [dict(vars(place)) for place in places]
    with pytest.raises(RuntimeError, match=r"^Given groups=1") if fails else nullcontext():
        pair[0](torch.randn(4, 5 if fails else 3, 6, 6))
    assert [dict(vars(place)) for place in places] == before
    assert not torch.overrides.has_torch_function([torch.zeros(1)])
    assert sys.getprofile() is None
    graphs = []
    torch.compile(lambda x: x + 1, backend=lambda graph, _: graphs.append(graph) or graph)(torch.zeros(1))
    assert len(graphs) == 1
    check_pass(*accelerated_and_exact(Net()), images(), NET)


def test_weights_changed_behind_autograds_back(pair):
    check_pass(*pair, images(), NET)
    for model in pair:
        model.second[0].weight.data.mul_(-2)
    check_pass(*pair, images(), NET)


@pytest.mark.parametrize(
    "register", ["register_forward_hook", "register_forward_pre_hook", "register_full_backward_hook"]
)
def test_hooks_added_later_see_what_they_would_in_pytorch(pair, register):
    check_pass(*pair, images(), NET)

    def use(model, batch):
        seen = []

        def hook(module, *values):
            seen.append((values[-1][0] if isinstance(values[-1], tuple) else values[-1]).detach().reshape(-1))

        with getattr(model.second[0], register)(hook):
            for _ in range(3):
                model(batch()).square().sum().backward()
        return torch.stack(seen)

    with on_kernels(NET * 3):
        on_both(pair, use)
    check_pass(*pair, images(), NET)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_a_model_with_hooks_keeps_its_strides_and_its_checkpoints(reentrant, memory_format):
    pair = accelerated_and_exact(Checkpointed(reentrant).to(memory_format=memory_format))
    for model in pair:
        model.first.register_forward_hook(lambda module, inputs, output: output * 2)
    check_pass(*pair, images(), FIRST + SECOND + "conv2d")


def test_a_hook_on_the_model_itself_costs_no_speed(pair):
    for model in pair:
        model.register_forward_hook(lambda module, inputs, output: output * 2)
    check_pass(*pair, images(), NET)


def test_a_hook_on_all_modules(pair):
    check_pass(*pair, images(), NET)
    seen = []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)), on_kernels(NET):
        pair[0](images())
    assert len(seen) == len(list(pair[0].modules()))


def test_a_hook_on_a_tensor_inside_the_model():
    class Hooked(Net):
        def forward(self, x):
            self.features = self.first(x)
            self.features.register_hook(lambda gradient: gradient.view(-1).view_as(gradient) * 2)
            return self.second(self.features)

    check_pass(*accelerated_and_exact(Hooked()), images(), FIRST + SECOND)


def test_two_forwards_then_one_backward_then_clipping(pair):
    def use(model, batch):
        for _ in range(2):
            (model(batch()) * model(batch())).sum().backward()
        return nn.utils.clip_grad_norm_(model.parameters(), 0.1)

    with on_kernels(NET * 4):
        on_both(pair, use)


def test_backward_twice_through_one_graph(pair):
    def use(model, batch):
        output = model(batch())
        output.sum().backward(retain_graph=True)
        output.square().sum().backward()
        return output

    on_both(pair, use)


def gradient_penalty(model, batch):
    x = batch().requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
    slope.square().sum().backward()
    return x.grad


@pytest.mark.parametrize("training", [True, False])
def test_double_backward(pair, training):
    with on_kernels(NET):
        on_both([model.train(training) for model in pair], gradient_penalty)


def test_double_backward_through_the_models_own_autograd_function():
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x**3

        @staticmethod
        def backward(ctx, upstream):
            return 3 * ctx.saved_tensors[0] ** 2 * upstream

    class Cubing(Net):
        def forward(self, x):
            return self.second(Cube.apply(self.first(x)))

    with on_kernels(FIRST + SECOND):
        on_both(accelerated_and_exact(Cubing()), gradient_penalty)


def test_batched_gradients_and_function_transforms(pair):
    def use(model, batch):
        x = batch(2)
        model.eval()
        by_autograd = torch.autograd.functional.jacobian(model, x, vectorize=True)
        return torch.stack([by_autograd, torch.func.jacrev(model)(x), torch.func.jacfwd(model)(x)])

    on_both(pair, use)


def test_other_parameters_through_functional_call(pair):
    def use(model, batch):
        return torch.func.functional_call(model, {name: 2 * p for name, p in model.named_parameters()}, batch())

    check_pass(*pair, images(), NET)
    on_both(pair, use)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_inside_the_model(reentrant):
    check_pass(*accelerated_and_exact(Checkpointed(reentrant)), images(), FIRST + SECOND + "conv2d")
    output = ft.accelerate(Checkpointed(reentrant))(images())
    with logged() as second_run:
        output.sum().backward()
    assert second_run.kernels[:2] == SECOND.split()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_around_the_model(pair, reentrant):
    def use(model, batch):
        x = batch().requires_grad_()
        checkpoint(model, x, use_reentrant=reentrant).square().sum().backward()
        return x.grad

    with logged() as log:
        on_both(pair, use)
    assert log.kernels[:11] == (NET * 2).split()[:11]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_the_dropout_mask(reentrant):
    def gradient(reentrant):
        torch.manual_seed(0)
        model = ft.accelerate(Checkpointed(reentrant, dropout=0.5))
        model(images()).square().sum().backward()
        return model.first[0].weight.grad

    torch.testing.assert_close(gradient(reentrant), gradient(None))


def test_saved_tensors_may_be_moved(pair):
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.contiguous(), lambda tensor: tensor):
        check_pass(*pair, images(), NET)


def test_the_output_may_be_changed_in_place():
    def use(model, batch):
        output = model(batch())
        output.mul_(3).view(-1).square().sum().backward()
        return output

    on_both(accelerated_and_exact(nn.Sequential(nn.Conv2d(3, 1, 3), nn.LeakyReLU())), use)


def test_an_input_changed_in_place_is_changed_for_the_caller():
    x = images()
    ft.accelerate(nn.Sequential(nn.ReLU(inplace=True), nn.Conv2d(3, 4, 3)))(x)
    assert x.min() == 0


def test_a_weight_changed_before_backward_is_noticed():
    model = ft.accelerate(Net())
    output = model(images())
    with torch.no_grad():
        model.second[0].weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_runs_on_the_kernels(pair, mode):
    with mode(), on_kernels(NET):
        on_both(pair, lambda model, batch: model.eval()(batch()))


def test_autocast_and_other_types_are_pytorchs_to_the_bit():
    plain, x = Net().eval(), images()
    model = ft.accelerate(copy.deepcopy(plain))
    model(x)
    with torch.autocast("cpu"):
        assert torch.equal(model(x), plain(x))
    for _ in range(3):
        assert torch.equal(model.double()(x.double()), plain.double()(x.double()))
    with on_kernels(NET):
        model.float()(x)


def test_autocast_inside_the_model():
    class Mixed(Net):
        def forward(self, x):
            x = self.first(x)
            with torch.autocast("cpu"):
                return self.second(x)

    plain, x = Mixed(), images()
    with on_kernels(FIRST):
        torch.testing.assert_close(ft.accelerate(copy.deepcopy(plain))(x), plain(x), atol=0.05, rtol=0.05)


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_copy_is_accelerated_and_has_its_own_weights(pair, duplicate):
    model, exact = pair
    check_pass(model, exact, images(), NET)
    twin = duplicate(model)
    nn.init.zeros_(model.first[0].weight)
    twin.zero_grad(), exact.zero_grad()
    check_pass(twin, exact, images(), NET)


@pytest.mark.parametrize("hooked", [False, True])
def test_a_model_that_is_dropped_is_freed(hooked):
    model = ft.accelerate(Net())
    if hooked:
        model.head.register_forward_hook(lambda *_, owner=model: None)
    model(images()).sum().backward()
    alive = weakref.ref(model), weakref.ref(model.first[0].weight)
    del model
    gc.collect()
    assert [reference() for reference in alive] == [None, None]


def test_lazy_layers():
    model = ft.accelerate(nn.Sequential(nn.LazyConv2d(4, 3), nn.ReLU()))
    x = images()
    first = model(x)
    with on_kernels("conv2d"):
        torch.testing.assert_close(model(x), first)


def test_an_accelerated_part_of_an_accelerated_model(pair):
    ft.accelerate(pair[0].second)
    check_pass(*pair, images(), NET)


NEEDS_JIT = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has dropped it")


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    "convert",
    [
        pytest.param(lambda model, x: torch.jit.trace(model, x), marks=NEEDS_JIT),
        pytest.param(lambda model, x: torch.jit.script(model), marks=NEEDS_JIT),
        lambda model, x: torch.fx.symbolic_trace(model),
        lambda model, x: torch.export.export(model, (x,)).module(),
        lambda model, x: torch.compile(model, backend="aot_eager"),
    ],
    ids=["trace", "script", "fx", "export", "compile"],
)
def test_other_tools_see_the_plain_model(convert):
    plain, x = Net().first.eval(), images()
    converted = convert(ft.accelerate(copy.deepcopy(plain)), x)
    with on_kernels(""):
        torch.testing.assert_close(converted(x), plain(x))


@pytest.mark.parametrize(
    ("build", "ops"), [(Net, NET), (lambda: Checkpointed(False), FIRST + SECOND + "conv2d")], ids=["net", "checkpoint"]
)
def test_the_backend_is_registered_with_torch_compile(build, ops):
    model = build()
    check_pass(torch.compile(model, backend="fulltilt"), copy.deepcopy(model).double(), images(), ops)


class Lit(nn.Module):
    """Like a Lightning module, it is entered through another method than `forward`."""

    def __init__(self):
        super().__init__()
        self.net = Net()

    def training_step(self, batch):
        return self._shared_step(batch).sum()

    def _shared_step(self, batch):
        return self.net(batch)

    def describe(self):
        return sys._getframe(1).f_code.co_name


class LitWithForward(Lit):
    def forward(self, x):
        return self.net(x).softmax(1)


@pytest.mark.parametrize("duplicate", [lambda model: model, copy.deepcopy, saved_and_loaded])
@pytest.mark.parametrize("build", [Lit, LitWithForward])
def test_methods_that_call_the_layers_themselves(build, duplicate):
    model = duplicate(ft.accelerate(build()))
    with on_kernels(NET):
        model.training_step(images()).backward()
    assert model.describe() == "test_methods_that_call_the_layers_themselves"


def test_the_parts_of_a_model_that_is_only_a_container():
    models = ft.accelerate(nn.ModuleDict({"student": Net(), "teachers": nn.ModuleList([Net()])}))
    with on_kernels(NET * 2):
        models["student"](images()), models["teachers"][0](images())


def test_a_forward_that_a_library_has_replaced_on_the_instance():
    model = Net()
    model.forward = lambda x: Net.forward(model, x).softmax(0)
    with on_kernels(NET):
        ft.accelerate(model)(images())


def test_a_whole_training_loop_inside_a_method():
    class SelfTaught(Checkpointed):
        def learn(self, x):
            optimizer = torch.optim.SGD(self.first.parameters(), 0.1)
            for _ in range(3):
                optimizer.zero_grad()
                (loss := self(x).square().mean()).backward()
                optimizer.step()
            return loss

    on_both(accelerated_and_exact(SelfTaught(False)), lambda model, batch: model.learn(batch()))


def test_nothing_that_went_before_costs_a_later_call_its_kernels():
    class Switched(Net):
        def forward(self, batch, on):
            return super().forward(batch["x"]) if on else batch["x"] * 2

    model = ft.accelerate(Switched())
    for _ in range(20):
        model({"x": images()}, on=False)
    with on_kernels(NET):
        model({"x": images()}, on=True)


def test_several_threads_run_one_model_at_once(pair):
    model, exact = (each.eval() for each in pair)
    batches = [images(count) for count in range(1, 9)] * 4
    with ThreadPoolExecutor(4) as threads:
        for x, found in zip(batches, threads.map(model, batches), strict=True):
            assert_close(found, exact(x.double()))
    assert "__getattribute__" not in vars(type(torch.autograd.Function))


def test_a_recurrent_layer_after_a_convolution():
    class Listener(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.lstm, self.head = nn.Conv1d(3, 8, 3), nn.LSTM(8, 6, batch_first=True), nn.Linear(6, 2)

        def forward(self, x):
            sequence, _ = self.lstm(self.conv(x).relu().transpose(1, 2))
            return self.head(sequence[:, -1])

    check_pass(*accelerated_and_exact(Listener()), torch.randn(4, 3, 12), "conv1d lstm linear")


def test_models_that_rewrite_their_own_class():
    graph, lazy = ft.accelerate(torch.fx.symbolic_trace(Net().first)), ft.accelerate(nn.LazyConv2d(4, 3))
    graph.recompile()
    with on_kernels(FIRST * 2 + "conv2d " * 2):
        graph(images()), copy.deepcopy(graph)(images()), lazy(images()), lazy(images())


def test_an_interrupt_in_the_middle_of_a_flush_leaves_nothing_behind(pair, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    compile_before = torch.compile
    with monkeypatch.context() as patch:
        patch.setattr("fulltilt.engine.lazy.trace.Trace.new_run", interrupt)
        with pytest.raises(KeyboardInterrupt):
            pair[0].eval()(images())
    assert torch.compile is compile_before
    on_both([model.eval() for model in pair], lambda model, batch: model(batch()))


def test_a_convolution_that_falls_back_gets_pytorchs_own_layout(monkeypatch):
    """On some channels-last inputs, oneDNN's backward pass corrupts the heap."""
    monkeypatch.setattr("fulltilt.engine.ops.convolution.NARROWEST_GROUP", 24)
    model = nn.Sequential(nn.Conv2d(32, 6, 3, padding=1), nn.Conv2d(6, 6, 1, stride=2, groups=2))
    strides = []
    model[1].register_forward_hook(lambda module, inputs, output: strides.append(inputs[0].is_contiguous()))
    check_pass(*accelerated_and_exact(model), torch.randn(4, 32, 32, 32), "conv2d")
    assert strides == [True, True]
