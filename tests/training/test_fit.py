import random
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from loops import EXACT, planned_batches
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau, StepLR
from torch.testing import assert_close
from torch.utils.data import DataLoader, Dataset, TensorDataset

import fulltilt as ft
from fulltilt.errors import InputError

POSITIVE = ("epochs", "steps", "batch_size", "micro_batch_size", "clip_norm", "max_seconds")


def sgd(parameters):
    return torch.optim.SGD(parameters, 0.1, momentum=0.9)


class OneByOne(Dataset):
    def __init__(self, inputs, targets):
        self.inputs, self.targets, self.draws = inputs, targets, []

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        self.draws += [random.random(), np.random.rand(), torch.rand((), dtype=torch.float64).item()]
        return self.inputs[index], int(self.targets[index])


def test_it_trains_as_a_plain_pytorch_loop_does(network, points):
    model, plain = network(), network()
    history = ft.fit(model, points, optimizer=sgd, epochs=3, batch_size=25, seed=0, device="cpu")

    optimizer, losses = sgd(plain.parameters()), []
    for batch in planned_batches(60, 25, epochs=3):
        optimizer.zero_grad()
        loss = F.cross_entropy(plain(points[0][batch]), points[1][batch])
        loss.backward()
        optimizer.step()
        losses.append(loss.item())

    assert_close(model.state_dict(), plain.state_dict())
    assert history.losses == pytest.approx(losses, rel=1e-4)
    assert history.samples == 180
    assert [epoch.step for epoch in history.epochs] == [3, 6, 9]
    assert history.epochs[0].train_loss == pytest.approx(np.average(losses[:3], weights=[25, 25, 10]), rel=1e-4)


def test_every_form_of_data_gives_the_same_weights(network, points):
    as_numpy = points[0].numpy().astype(np.float64), points[1].numpy().astype(np.int32)
    models = []
    for data in [points, as_numpy, TensorDataset(*points), OneByOne(*points)]:
        models.append(network())
        ft.fit(models[-1], data, steps=4, batch_size=20)
        assert_close(models[-1].state_dict(), models[0].state_dict(), **EXACT)


def test_the_seed_alone_fixes_the_bits(network, points):
    def weights(seed, val=None):
        model = network(nn.Dropout(0.5))
        torch.seed()
        ft.fit(model, points, val, epochs=2, batch_size=20, seed=seed, device="cpu")
        return model[0].weight

    first = weights(0)
    assert torch.equal(weights(0, val=OneByOne(*points)), first)
    assert not torch.equal(weights(1), first)


def test_a_dataset_draws_afresh_for_each_sample_and_the_callers_generators_stay_put(network, points):
    model, first, second = network(), OneByOne(*points), OneByOne(*points)
    before = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    for data in (first, second):
        ft.fit(model, data, epochs=2, batch_size=20, seed=0)
    assert first.draws == second.draws
    assert len(set(first.draws)) == 3 * 2 * 60
    assert (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()) == before


def test_validation_counts_every_sample_once_in_evaluation_mode(network, points):
    model = network(nn.Dropout(0.5))
    inputs, targets = points[0][:21], points[1][:21]
    epoch = ft.fit(model, points, (inputs, targets), batch_size=10, device="cpu").epochs[-1]
    assert model.training
    output = model.eval()(inputs)
    assert epoch.val_loss == pytest.approx(F.cross_entropy(output, targets).item(), rel=1e-5)
    assert epoch.val_accuracy == (output.argmax(1) == targets).sum().item() / 21


def test_a_last_batch_of_one_does_not_break_batch_norm(network, points, capsys):
    model = network(nn.BatchNorm1d(16))
    history = ft.fit(model, (points[0][:41], points[1][:41]), batch_size=20)
    assert (history.samples, len(history.losses)) == (41, 2)
    assert model[1].num_batches_tracked == 2
    assert "joins the last batch" in capsys.readouterr().err


def test_a_batch_larger_than_the_data_trains_on_all_of_it(network, points):
    expected = F.cross_entropy(network()(points[0]), points[1]).item()
    history = ft.fit(network(), points, epochs=2, batch_size=1000)
    assert (history.samples, len(history.losses)) == (120, 2)
    assert history.losses[0] == pytest.approx(expected, rel=1e-5)


def test_regression_with_a_lazy_layer_finds_the_coefficients(points):
    model, coefficients = nn.LazyLinear(1), torch.tensor([[1.0, -2.0, 0.0, 3.0]])
    data = points[0], points[0] @ coefficients.T
    history = ft.fit(model, data, data, loss=F.mse_loss, optimizer=sgd, steps=150, device="cpu")
    assert_close(model.weight, coefficients, atol=1e-2, rtol=0)
    assert history.epochs[-1].val_accuracy is None


def test_progress_is_plain_lines_on_stderr(network, points, capsys):
    ft.fit(network(), points, points, steps=3)
    out, err = capsys.readouterr()
    assert out == ""
    assert all(word in err for word in ["step 3/3", "loss", "samples/s", "left", "accuracy"])
    assert not {"\x1b", "\r"} & set(err)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (lambda x, y: {"train": (x, y[:-1])}, "60 inputs but 59 targets"),
        (lambda x, y: {"train": (x[:0], y[:0])}, "no samples"),
        (lambda x, y: {"train": (x.numpy(), y.numpy().astype(str))}, "text"),
        (lambda x, y: {"train": zip(x, y, strict=True)}, "Wrap a generator in an IterableDataset"),
        (lambda x, y: {"train": DataLoader(TensorDataset(x, y), 8), "batch_size": 16}, "makes its own batches"),
        (lambda x, y: {"train": DataLoader(TensorDataset(x, y), 99, drop_last=True)}, "at least one full batch"),
        (lambda x, y: {"train": [{"x": x[0], "y": 0}] * 3}, "a dict of x, y.*loss=None"),
        (lambda x, y: {"train": x, "loss": None}, r"one number.*gave shape \(60, 3\)"),
        (lambda x, y: {"train": (x, 5 * x[:, :3].abs())}, "probability, but one sample's add up to.*mse_loss"),
        (lambda x, y: {"train": (x, (x[:, :3] > 0).float())}, "add up to 2.*binary_cross_entropy"),
        (lambda x, y: {"train": (x, y + 1), "loss": partial(F.cross_entropy, label_smoothing=0.1)}, "include 3"),
        (lambda x, y: {"optimizer": lambda p: (sgd(p), None)}, "a list of them, not a NoneType.*scheduler="),
        (lambda x, y: {"optimizer": lambda p: None}, "must return an optimizer"),
        (lambda x, y: {"optimizer": torch.optim.LBFGS}, "Use fulltilt.TrainStep"),
        (lambda x, y: {"scheduler": StepLR(sgd([nn.Parameter(x)]), 1)}, "must make the scheduler"),
        (lambda x, y: {"scheduler": lambda o, steps: StepLR(sgd([nn.Parameter(x)]), 1)}, "optimizer that it is given"),
        (lambda x, y: {"scheduler": lambda o, steps: ReduceLROnPlateau(o, "max")}, "follows a validation metric"),
        (
            lambda x, y: {"scheduler": lambda o, steps: SimpleNamespace(step=lambda epoch: 0)},
            "not stepped as PyTorch's",
        ),
        (lambda x, y: {"metrics": {"size": len}}, "Pass `val` too"),
        (lambda x, y: {"val": (x, y), "metrics": [len]}, "must name functions"),
        (lambda x, y: {"callbacks": [ft.EarlyStopping]}, "list of fulltilt.Callback objects"),
        (lambda x, y: {"val": (x, y), "callbacks": [ft.EarlyStopping("val_f1")]}, "only train_loss, val_loss, val_acc"),
        *[(lambda x, y, name=name: {name: 0}, f"{name} must be") for name in POSITIVE],
        (lambda x, y: {"epochs": 1.5}, "epochs must be a whole number"),
        (lambda x, y: {"epochs": 1, "steps": 1}, "epochs or steps, not both"),
        (lambda x, y: {"seed": -1}, "seed must be"),
        (lambda x, y: {"train": [(x[0], 0), (x[0, :2], 1)]}, "all of one shape"),
        (lambda x, y: {"train": (x[:, :3], y)}, r"cannot take a batch of shape \(60, 3\)"),
        (lambda x, y: {"train": (x, y + 1)}, "3 classes.*include 3"),
        (lambda x, y: {"val": (x, y - 1)}, "3 classes.*include -1"),
        (lambda x, y: {"train": (x, y[:, None])}, "an integer class for each sample"),
        (lambda x, y: {"train": (x, x[:, :1]), "loss": nn.MSELoss()}, "value by value"),
        (lambda x, y: {"optimizer": torch.optim.SGD([nn.Parameter(x)])}, "must make the optimizer"),
        (lambda x, y: {"device": "cuda:99"}, "no device 'cuda:99'"),
    ],
)
def test_what_does_not_fit_is_refused_before_anything_changes(network, points, tmp_path, arguments, cause):
    model = network()
    with pytest.raises(InputError, match=cause):
        ft.fit(model, **{"train": points, "device": "cpu", "out": tmp_path / "run"} | arguments(*points))
    assert_close(model.state_dict(), network().state_dict(), **EXACT)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("targets", [torch.zeros(60, dtype=torch.int64), torch.randn(60, 1), torch.ones(60, 1)])
def test_cross_entropy_on_one_output_is_refused(points, targets):
    with pytest.raises(InputError, match=r"single output is always 0.*mse_loss"):
        ft.fit(nn.Linear(4, 1), (points[0], targets))


@pytest.mark.parametrize("frozen", [True, False], ids=["one layer", "the whole model"])
def test_a_layer_in_eval_stays_so_unless_all_are(network, points, capsys, frozen):
    model = nn.Sequential(network(nn.BatchNorm1d(16), nn.BatchNorm1d(16)))
    _, first, second, *_ = model[0]
    (first if frozen else model[0]).eval()
    modes = [module.training for module in model.modules()]
    ft.fit(model, points, points, epochs=2, batch_size=20)
    assert (first.num_batches_tracked, second.num_batches_tracked) == (0 if frozen else 6, 6)
    assert [module.training for module in model.modules()] == modes
    assert ("Staying in eval(): 0.1." in capsys.readouterr().err) == frozen


def test_a_layer_that_acts_on_its_mode_is_told_when_validation_ends(network, points):
    class Merging(nn.Identity):
        is_merged = False

        def train(self, mode=True):
            self.is_merged = not mode
            return super().train(mode)

        def forward(self, x):
            seen.add((self.training, self.is_merged))
            return x

    seen = set()
    ft.fit(network(Merging()), points, points, epochs=2)
    assert seen == {(True, False), (False, True)}


def test_validation_data_that_does_not_fit_is_named(network, points):
    with pytest.raises(InputError, match=r"cannot take a batch of shape \(60, 3\)"):
        ft.fit(network(), points, (points[0][:, :3], points[1]))


def test_an_adapted_model_trains_with_its_dropout(network, points):
    base, modes = network(nn.Dropout()).requires_grad_(False).eval(), set()
    base[1].register_forward_pre_hook(lambda layer, _: modes.add(layer.training))
    (model := nn.Sequential(base, nn.Linear(3, 3))).peft_config = {}
    ft.fit(model, points)
    assert modes == {True}
