"""Whatever `fit` is given, the model sees the calls of a plain loop, and ends with that loop's weights and buffers."""

import copy
import random
from contextlib import suppress
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from loops import Centres, masked_terms, sgd
from safetensors.torch import load_file
from torch import nn
from torch.optim import lr_scheduler as lr
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import fulltilt as ft
from fulltilt.errors import InputError

EPOCHS, BATCH_SIZE, CLOSE = 3, 12, {"rtol": 1e-7, "atol": 1e-9}
WEIGHTS = torch.tensor([1.0, 20, 3]).double()


class Counted(nn.Module):
    """It counts its calls in each mode: in a buffer, and in a list that nothing could put back."""

    def __init__(self, body):
        super().__init__()
        self.body, self.modes = body.double(), []
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, x):
        self.modes.append(self.training)
        self.calls += self.training
        return self.body(x)


class WithTeacher(nn.Module):
    def __init__(self):
        super().__init__()
        self.student, self.teacher = nn.Linear(4, 3), nn.Linear(4, 3).requires_grad_(False)

    def forward(self, x):
        if self.training:
            self.teacher.weight.lerp_(self.student.weight.detach(), 0.1)
        return self.student(x) + self.teacher(x)


class Forces(nn.Sequential):
    def forward(self, x):
        return torch.autograd.grad(super().forward(x.requires_grad_()).sum(), x, create_graph=True)[0][:, :3]


class SetFromTheFirstBatch(nn.Linear):
    is_set = False

    def forward(self, x):
        if not self.is_set:
            self.bias.data, self.is_set = x.mean(0)[:3].clone(), True
        return super().forward(x)


def hooked():
    layer = nn.Linear(4, 3).double()
    layer.weight.register_hook(lambda gradient: gradient.clamp(-0.02, 0.02))
    return layer


MODELS = {
    "plain": lambda: nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3)),
    "batch norm": lambda: nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3)),
    "a momentum teacher": WithTeacher,
    "a gradient in forward": lambda: Forces(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)),
    "a hook": hooked,
    "set from the first batch": lambda: SetFromTheFirstBatch(4, 3),
}


def by_column(outputs, targets):
    is_known = targets[:, None] != torch.arange(3)
    return ((outputs.square() * is_known).sum(0) / is_known.sum(0).clamp(min=1)).mean()


class Doubts(nn.Module):
    """The sum of its weights starts at 0, as a sum over no samples would."""

    def __init__(self):
        super().__init__()
        self.doubts = nn.Parameter(torch.zeros(2).double())

    def forward(self, outputs, targets):
        first, second = (-self.doubts).exp()
        return first * F.cross_entropy(outputs, targets) + second * outputs.square().mean() + self.doubts.sum()


def with_an_early_return(outputs, targets):
    return F.cross_entropy(outputs[targets == 2], targets[targets == 2]) if (targets == 2).any() else 0 * outputs.sum()


LOSSES = {
    "usual": lambda: F.cross_entropy,
    "class weights": lambda: nn.CrossEntropyLoss(WEIGHTS),
    "summed": lambda: nn.CrossEntropyLoss(reduction="sum"),
    "weights in a function": lambda: lambda outputs, targets: F.cross_entropy(outputs, targets, WEIGHTS),
    "ignored in a function": lambda: lambda outputs, targets: F.cross_entropy(outputs, targets, ignore_index=0),
    "a sum over the length": lambda: lambda outputs, targets: (outputs[:, 0] - targets).abs().sum() / len(targets),
    "a sum of sums": lambda: lambda outputs, targets: (outputs - targets[:, None]).square().sum(0).mean(),
    "a mask": lambda: lambda outputs, targets: (outputs[:, 0].square() * targets).sum() / targets.sum(),
    "a mask for each column": lambda: by_column,
    "an early return": lambda: with_an_early_return,
    "several terms": lambda: masked_terms,
    "weights of its own": Centres,
    "a sum of its own weights": Doubts,
}
OPTIMIZERS = [
    sgd,
    partial(torch.optim.AdamW, lr=0.01, eps=1e-3),
    lambda params: [sgd(params[:1]), torch.optim.RMSprop(params[1:], 0.01, eps=1e-3)],
]
SCHEDULES = [
    (None, None),
    ("epochs", lambda optimizer, epochs: lr.LambdaLR(optimizer, lambda epoch: 0.5**epoch)),
    ("steps", lambda optimizer, steps: lr.CosineAnnealingLR(optimizer, steps)),
]


def data(count):
    """Sorted by class, so that the parts of a batch differ."""
    inputs = torch.randn(count, 4, generator=torch.Generator().manual_seed(count)).double()
    return inputs, torch.tensor([0, 0, 0, 0, 1, 0, 1, 1, 2, 1, 2, 2] * 9)[:count]


def plain_loop(model, loss, optimizer, schedule, clip_norm, parts):
    """The batch goes through the model in parts, and the loss sees it whole."""
    parameters = [*model.parameters(), *(loss.parameters() if isinstance(loss, nn.Module) else ())]
    optimizers = made if isinstance(made := optimizer(parameters), list) else [made]
    (unit, make), loader, losses, val_losses = schedule, DataLoader(TensorDataset(*data(36)), BATCH_SIZE), [], []
    schedulers = [make(each, EPOCHS * (len(loader) if unit == "steps" else 1)) for each in optimizers if make]
    for _ in range(EPOCHS):
        model.train()
        for x, y in loader:
            for each in optimizers:
                each.zero_grad()
            losses.append(loss(torch.cat([model(part) for part in x.chunk(parts)]), y))
            losses[-1].backward()
            if clip_norm:
                nn.utils.clip_grad_norm_(parameters, clip_norm)
            for each in [*optimizers, *(schedulers if unit == "steps" else ())]:
                each.step()
        x, y = data(24)
        val_losses.append(loss(torch.cat([model.eval()(part) for part in x.chunk(2 * parts)]), y).item())
        for each in schedulers if unit == "epochs" else ():
            each.step()
    return [each.item() for each in losses], val_losses


class Interrupt(ft.Callback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, training):
        if training.step == self.step:
            raise KeyboardInterrupt


def check(out, model, loss, optimizer=sgd, schedule=SCHEDULES[0], clip_norm=None, parts=1, workers=1, stop=None):
    def build():
        torch.manual_seed(0)
        return Counted(MODELS[model]()), LOSSES[loss]()

    plain, plain_loss = build()
    losses, val_losses = plain_loop(plain, plain_loss, optimizer, schedule, clip_norm, parts)
    options = {"optimizer": optimizer, "scheduler": schedule[1], "clip_norm": clip_norm, "workers": workers}
    options |= {"micro_batch_size": BATCH_SIZE // parts, "epochs": EPOCHS, "device": "cpu", "out": out, "resume": True}
    modes = []
    for last in [stop + 1, None] if stop else [None]:
        ours, own_loss = build()
        loader = DataLoader(TensorDataset(*data(36)), BATCH_SIZE)
        with suppress(KeyboardInterrupt):
            history = ft.fit(
                ours, loader, data(24), loss=own_loss, callbacks=[Interrupt(last)], checkpoint_every=stop, **options
            )
        modes += ours.modes
    assert_close(ours.state_dict(), plain.state_dict(), **CLOSE)
    assert history.losses == pytest.approx(losses, rel=1e-7)
    assert [epoch.val_loss for epoch in history.epochs] == pytest.approx(val_losses, rel=1e-7)
    assert sum(modes) == sum(plain.modes) + parts * bool(stop)  # one step was lost at the stop
    if not stop and workers == 1 and model != "a gradient in forward":  # whose first validation is tried without
        assert modes == plain.modes
    if isinstance(own_loss, Centres):
        assert_close(load_file(out / "loss.safetensors"), plain_loss.state_dict(), **CLOSE)


@pytest.mark.parametrize("parts", [1, 4])
@pytest.mark.parametrize("loss", LOSSES)
def test_each_loss(tmp_path, loss, parts):
    check(tmp_path, "plain", loss, parts=parts)


@pytest.mark.parametrize("model", MODELS)
def test_each_model(tmp_path, model):
    check(tmp_path, model, "usual")


@pytest.mark.parametrize("seed", [*range(30), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(30, 36))])
def test_any_combination(tmp_path, seed):
    draw, workers = random.Random(seed).choice, 1 if seed < 30 else 2
    model = draw(list(MODELS)[: 5 if workers > 1 else 6])  # two workers refuse the last, and it cannot be resumed
    stop = None if model == "set from the first batch" else draw([None, 2, 3, 7])
    settings = draw(list(LOSSES)), draw(OPTIMIZERS), draw(SCHEDULES), draw([None, 0.2]), draw([1, 2, 3])
    check(tmp_path, model, *settings, workers, stop)


def test_a_count_that_depends_on_the_outputs_is_refused_in_micro_batches():
    def hardest(outputs, targets):
        losses = F.cross_entropy(outputs, targets, reduction="none")
        return losses[losses > 1].mean()

    torch.manual_seed(0)
    with pytest.raises(InputError, match="Leave micro_batch_size out"):
        ft.fit(nn.Linear(4, 3), data(96), loss=hardest, micro_batch_size=16, epochs=3)


INDIVISIBLE = {
    "a root": lambda outputs, _: outputs.square().mean().sqrt(),
    "a squared norm": lambda outputs, _: outputs.norm() ** 2,
    "Python's sum": lambda outputs, targets: sum(map(F.cross_entropy, outputs, targets)),
    "the hardest half": lambda outputs, _: outputs[:, 0].topk((len(outputs) + 1) // 2).values.mean(),
    "weights that add up to 1": lambda outputs, targets: outputs[:, 0] @ (WEIGHTS[targets] / WEIGHTS[targets].sum()),
    "contrastive": lambda outputs, _: F.cross_entropy(outputs @ outputs.T, torch.arange(len(outputs))),
}


@pytest.mark.parametrize("loss", INDIVISIBLE)
def test_a_loss_that_parts_would_get_wrong_is_refused_before_the_model_runs(loss):
    model = Counted(nn.Linear(4, 3))
    with pytest.raises(InputError, match="Micro-batches would not give"):
        ft.fit(model, data(96), loss=INDIVISIBLE[loss], batch_size=48, micro_batch_size=16)
    assert model.modes == []


def test_noise_in_a_loss_and_batch_norm_without_running_statistics_are_no_reason_to_refuse():
    def noisy(outputs, targets):
        return F.cross_entropy(outputs + torch.randn_like(outputs), targets)

    for loss, tracks in ((noisy, True), (masked_terms, False)):
        model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3, track_running_stats=tracks)).double()
        assert ft.fit(model, data(96), loss=loss, batch_size=48, micro_batch_size=16).samples == 96


@pytest.mark.parametrize("is_guarded", [False, True])
@pytest.mark.parametrize("micro_batch_size", [None, 4])
def test_a_gradient_penalty_in_the_loss(micro_batch_size, is_guarded):
    class WithInputs(nn.Sequential):
        def forward(self, x):
            return super().forward(x := x.detach().requires_grad_()), x

    def penalised(outputs, targets):
        scores, x = outputs
        if is_guarded and not scores.requires_grad:
            return F.cross_entropy(scores, targets)
        (slopes,) = torch.autograd.grad(scores.sum(), x, create_graph=True)
        return F.cross_entropy(scores, targets) + slopes.square().mean()

    plain, (x, y) = WithInputs(nn.Linear(4, 3), nn.Tanh()).double(), data(12)
    options = {"loss": penalised, "optimizer": sgd, "micro_batch_size": micro_batch_size, "device": "cpu"}
    (epoch,) = ft.fit(ours := copy.deepcopy(plain), (x, y), (x, y), **options).epochs
    penalised(plain(x), y).backward()
    sgd(plain.parameters()).step()
    assert_close(ours.state_dict(), plain.state_dict(), **CLOSE)
    with torch.set_grad_enabled(not is_guarded):
        assert epoch.val_loss == pytest.approx(penalised(plain(x), y).item())


def test_a_loss_keeps_what_it_notes_during_validation():
    class Counting(nn.CrossEntropyLoss):
        def forward(self, outputs, targets):
            self.calls = self.calls + 1
            return super().forward(outputs, targets)

    (loss := Counting()).register_buffer("calls", torch.tensor(0))
    ft.fit(nn.Linear(4, 3).double(), data(24), data(36), loss=loss, batch_size=12)
    assert loss.calls == 2 + 3


@pytest.mark.parametrize("wrap", [DataLoader, lambda dataset, _: dataset])
def test_a_tensor_dataset_may_be_given_other_tensors(wrap):
    class Change(ft.Callback):
        def on_epoch_end(self, training):
            dataset.tensors = (torch.full((8 + 4 * (training.epoch > 1), 2), 2.0), labels)

    labels, model, seen = torch.zeros(8, dtype=torch.int64), nn.Linear(2, 2), []
    dataset = TensorDataset(torch.ones(8, 2), labels)
    model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].mean().item()))
    with pytest.raises(InputError, match="had 8 samples, and now has 12"):
        ft.fit(model, wrap(dataset, 8), epochs=3, callbacks=[Change()], device="cpu")
    assert seen == [1, 2]


def test_a_dataset_that_grows_needs_a_data_loader():
    class Grow(ft.Callback):
        def on_epoch_end(self, training):
            samples.append(samples[0])

    samples, model = list(zip(*data(12), strict=True)), nn.Linear(4, 3).double()
    assert ft.fit(model, DataLoader(samples, 4), epochs=2, callbacks=[Grow()]).samples == 12 + 13
    with pytest.raises(InputError, match="had 14 samples, and now has 15"):
        ft.fit(model, samples, epochs=2, callbacks=[Grow()])


def test_a_buffer_that_the_first_batch_sets_is_resumed(tmp_path):
    class Centred(nn.Linear):
        def forward(self, x):
            self.centre = x.mean(0) if self.centre is None else self.centre
            return super().forward(x - self.centre)

    def train(**options):
        torch.manual_seed(0)
        (model := Centred(4, 3).double()).register_buffer("centre", None)
        ft.fit(model, data(36), batch_size=12, **options)
        return model.state_dict()

    train(epochs=1, out=tmp_path)
    assert_close(train(epochs=2, out=tmp_path, resume=True), train(epochs=2), rtol=0, atol=0)


def test_a_loss_that_compares_samples_is_averaged_over_the_validation_batches():
    def contrastive(outputs, _):
        return F.cross_entropy(outputs @ outputs.T, torch.arange(len(outputs)))

    model, (x, y) = nn.Linear(4, 3).double(), data(30)
    found = ft.fit(model, (x, y), (x, y), loss=contrastive, batch_size=12).epochs[-1].val_loss
    assert found == pytest.approx(sum(len(part) * contrastive(model(part), y).item() for part in x.split(12)) / 30)


def test_a_masked_loss_on_batches_of_changing_length():
    def loss(outputs, targets):
        return F.cross_entropy(outputs.flatten(0, 1), targets.flatten(), ignore_index=0)

    def padded(rows):
        return (tokens := nn.utils.rnn.pad_sequence(rows, batch_first=True)), tokens

    model, rows = nn.Embedding(9, 9).double(), [torch.randint(1, 9, (1 + n * n,)) for n in range(7)]
    loader = DataLoader(rows, 3, collate_fn=padded)
    found = ft.fit(model, loader, loader, loss=loss).epochs[-1].val_loss
    assert found == pytest.approx(loss(model(padded(rows)[0]), padded(rows)[1]).item())


class Detector(nn.Module):
    """As torchvision's do, it gives a dict of losses in training mode, and otherwise a prediction for each picture."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Dropout()).double()

    def forward(self, pictures, targets):
        outputs = self.body(torch.stack(pictures))
        return self.losses(outputs, targets) if self.training else [{"boxes": row[None, :4]} for row in outputs]

    def losses(self, outputs, targets):
        boxes = torch.cat([each["boxes"] for each in targets])
        return {"loss_boxes": F.l1_loss(outputs[:, :4], boxes), "loss_objects": outputs[:, 4].square().mean()}


@pytest.mark.parametrize("metrics", [{}, {"count": lambda outputs, targets: len(outputs)}])
def test_a_dict_of_losses_is_added_up_also_in_validation(metrics):
    samples, model = [(x, {"boxes": x[None]}) for x in data(20)[0]], Detector()
    loader = DataLoader(samples, 10, collate_fn=lambda batch: tuple(zip(*batch, strict=True)))
    figures = ft.fit(model, loader, loader, loss=None, metrics=metrics, epochs=2).epochs[-1].metrics
    assert model.body[1].num_batches_tracked == 4
    wanted = model.losses(model.eval().body(data(20)[0]), [each for _, each in samples])
    assert figures["val_loss"] == pytest.approx(sum(wanted.values()).item())
    assert figures.get("val_count") == (20 if metrics else None)


@pytest.mark.parametrize("generator", [None, torch.Generator()])
def test_each_call_has_new_draws_which_torchs_seed_fixes(generator):
    def masks(seed):
        torch.manual_seed(seed)
        if generator:
            generator.manual_seed(seed)
        model, seen = nn.Sequential(nn.Identity() if generator else nn.Dropout(), nn.Linear(4, 3)), []
        model[0].register_forward_hook(lambda _, __, output: seen.append(output.tolist()))
        for _ in range(2):
            ft.fit(model, DataLoader(TensorDataset(*data(12)), 12, shuffle=True, generator=generator))
        return seen

    first, second = masks(1)
    assert first != second
    assert masks(1) == [first, second] != masks(2)


def test_a_loss_whose_weights_the_optimizer_adds_itself_or_leaves_out():
    model, loss = nn.Linear(4, 3).double(), Centres()
    with pytest.raises(InputError, match="The loss has weights"):
        ft.fit(model, data(12), loss=loss, optimizer=lambda _: sgd(model.parameters()))
    ft.fit(
        model, data(12), loss=loss, optimizer=lambda params: sgd([{"params": params}, {"params": loss.parameters()}])
    )
    assert loss.doubt != 0


def test_early_stopping_restores_the_losss_weights_too():
    class Remember(ft.Callback):
        def on_epoch_end(self, training):
            doubts.append(training.loss.doubt.item())

    loss, doubts, stopping = Centres(), [], ft.EarlyStopping(mode="max")
    ft.fit(nn.Linear(4, 3).double(), data(12), data(12), loss=loss, epochs=3, callbacks=[Remember(), stopping])
    assert loss.doubt.item() == doubts[stopping.best_epoch - 1] != doubts[-1]
