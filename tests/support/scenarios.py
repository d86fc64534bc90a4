"""Training jobs whose result must not depend on the worker count. Under torchrun, this file runs them all."""

import json
import os
import random
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import sequences as seq
import torch
import torch.nn.functional as F
from loops import Centres, masked_terms, sgd
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, WeightedRandomSampler

import fulltilt as ft


def data(count, *shape, classes=3, dtype=torch.float64):
    return torch.randn(count, *shape, dtype=dtype), torch.randint(classes, (count,))


def mlp(*middle):
    return nn.Sequential(nn.Linear(5, 16), *middle, nn.Tanh(), nn.Linear(16, 3)).double()


def job(model, train, **options):
    return {"model": model, "train": train, "optimizer": sgd, "batch_size": 13, "steps": 6, "seed": 0} | options


def partly_ignored(count):
    inputs, targets = data(count, 5)
    return inputs, targets.masked_fill(torch.rand(count) < 0.45, -100)


class Calls(nn.Module):
    """A model of some layers, and a function that calls them."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            self.add_module(name, layer.double())

    def forward(self, x):
        return self.function(self, x)


def rare_branch(model, x):
    output, rare = model.usual(x), x[:, 0] > 1.5
    return output.index_add(0, rare.nonzero()[:, 0], model.rare(x[rare])) if rare.any() else output


def noisy(model, x):
    kept = x.new_empty(len(x), 1).bernoulli_(0.7)  # stochastic depth
    return model.head(
        x + kept * model.block(x + torch.randn_like(x)) * torch.rand(len(x), 5, dtype=x.dtype, device=x.device)
    )


@torch.compiler.disable
def uncaptured(model, x):
    return model.head(F.dropout(F.batch_norm(model.first(x), None, None, training=True), 0.3))


def checkpointed(model, x, reentrant):
    x = model.first(x)
    for _ in range(2):
        x = checkpoint(model.block, x, use_reentrant=reentrant)
    return model.head(x)


def checkpointed_job(reentrant):
    # So wide that the block's gradient leaves in a bucket of its own before its second use.
    block = nn.Sequential(nn.Linear(400, 400), nn.BatchNorm1d(400), nn.Dropout(0.2), nn.Tanh())
    layers = {"first": nn.Linear(5, 400), "block": block, "head": nn.Linear(400, 3)}
    return job(Calls(partial(checkpointed, reentrant=reentrant), **layers), data(39, 5), steps=2)


def wide():
    """Its gradients fill several buckets. With the usual epsilon, a batch of two would magnify any rounding."""
    blocks = [nn.Sequential(nn.Linear(400, 400), nn.BatchNorm1d(400, eps=0.5), nn.Tanh()) for _ in range(3)]
    return nn.Sequential(nn.Linear(5, 400), *blocks, nn.Linear(400, 3)).double()


def short_of_memory(model, x):
    x = model.first(x)
    if len(x) > 8 and os.environ.get("RANK", "1") == "1":
        raise torch.OutOfMemoryError("CUDA out of memory")
    return model.rest(x)


def marked(count, batch, **options):
    """Samples in order, whose first value is their step's number."""
    inputs, targets = data(count, 5)
    inputs[:, 0] = torch.arange(count) // batch + 1
    return DataLoader(list(zip(inputs, targets, strict=True)), batch, **options)


def short_of_memory_later(model, x):
    is_short = len(x) > 8 and x[0, 0] == 6 and os.environ.get("RANK", "1") == "1"
    x = model.first(x)
    if is_short:
        raise torch.OutOfMemoryError("CUDA out of memory")
    return model.rest(x)


def coming_and_going(model, x):
    step, x = int(x[0, 0]), model.first(x)
    x = x if step in (5, 13) else model.sometimes(x)
    return model.rest(model.seldom(x) if step == 9 else x)


def normed(width=5):
    return nn.Sequential(nn.Linear(5, width), nn.BatchNorm1d(width), nn.Linear(width, 5))


def contrastive(output, targets):
    """Every sample's loss depends on all the others."""
    alike = (targets[:, None] == targets).to(output)
    return -((output @ output.T).log_softmax(1) * alike).sum() / alike.sum()


def with_centres(model, x):
    """Of its outputs, one has a row for each of 12 classes and one is a mean."""
    features = model.body(x)
    return features, model.centres.weight, features.square().mean()


def regularised():
    model = mlp()

    def loss(output, targets):
        return F.cross_entropy(output, targets) + model[0].weight.square().sum()

    return job(model, data(28, 5), loss=loss)


def odd_types():
    model, (inputs, targets) = mlp(), data(28, 5)
    model.register_buffer("table", torch.arange(3, dtype=torch.int16))
    return job(model, (inputs.relu().to_sparse(), targets))


def convolutional():
    def block(sources, targets):
        return [nn.Conv2d(sources, targets, 3, padding=1), nn.BatchNorm2d(targets), nn.SiLU()]

    layers = [*block(3, 32), nn.Dropout(0.2), *block(32, 32), nn.AvgPool2d(2), nn.Dropout2d(0.2), nn.Flatten()]
    head = [nn.Linear(32 * 36, 200), nn.BatchNorm1d(200), nn.Dropout(0.3), nn.Linear(200, 3)]
    return job(nn.Sequential(*layers, *head), data(60, 3, 12, 12, dtype=torch.float32), batch_size=25)


class Draws(torch.utils.data.Dataset):
    def __len__(self):
        return 26

    def __getitem__(self, index):
        return torch.tensor([random.random(), np.random.rand(), torch.rand(()), index / 26, 1]), index % 3


def sequence(layer, pick=lambda output: output):
    return Calls(lambda model, x: model.head(pick(model.layer(x)).mean(1)), layer=layer, head=nn.Linear(8, 3))


def loaded(model, collate, count=28, loader=None, **options):
    train = DataLoader(seq.sentences(count), 13, shuffle=True, collate_fn=collate, **loader or {})
    return job(model, train, val=DataLoader(seq.sentences(11), 4, collate_fn=collate), batch_size=None, **options)


def mixed_up(samples):
    inputs, targets = torch.utils.data.default_collate(samples)
    others, share = torch.randperm(len(samples)), torch.rand(()).double()
    return share * inputs + (1 - share) * inputs[others], (targets, targets[others], share)


def mixed_loss(output, targets):
    first, second, share = targets
    return share * F.cross_entropy(output, first) + (1 - share) * F.cross_entropy(output, second)


def rows(count):
    return list(zip(*data(count, 5), strict=True))


class Unfreeze(ft.Callback):
    def on_train_start(self, training):
        training.model[0].requires_grad_(False)

    def on_step_end(self, training):
        training.model[0].requires_grad_(training.step >= 3)
        if training.step == 5 and training.rank == int(os.environ.get("WORLD_SIZE", "1")) - 1:
            training.stop()


class Stop(ft.Callback):
    def on_epoch_end(self, training):
        training.stop()


def weighted_by_place(outputs, targets):
    """It tells if the batches were joined in another order."""
    return (outputs.flatten().cumsum(0).sum() + targets.flatten().cumsum(0).sum()) / 1000


@dataclass
class Scores:
    values: torch.Tensor


def with_boxes(samples):
    inputs, labels = torch.utils.data.default_collate(samples)
    return inputs, [{"label": label, "boxes": torch.ones(1 + label, 4)} for label in labels]


def boxes_job():
    def loss(output, targets):
        return F.cross_entropy(output, torch.stack([target["label"] for target in targets]))

    def places(outputs, targets):
        assert [len(target["boxes"]) for target in targets] == [1 + label for _, label in val]
        return len(outputs)

    val = rows(12)
    loaders = DataLoader(rows(28), 13, collate_fn=with_boxes), DataLoader(val, 4, collate_fn=with_boxes)
    return job(mlp(), loaders[0], val=loaders[1], loss=loss, metrics={"places": places})


def hooked():
    model = mlp()
    model[0].weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    model[0].bias.register_post_accumulate_grad_hook(lambda bias: bias.grad.sign_() is None or None)
    return job(model, data(39, 5), micro_batch_size=7)


def normalising_its_gradient(_, x):
    if x.requires_grad:
        x.register_hook(lambda gradient: gradient / gradient.norm())
    return x


class Recording(nn.Module):
    """It adds a figure of each batch to a buffer, after the first `waits`."""

    def __init__(self, figure, waits=0):
        super().__init__()
        self.figure, self.waits = figure, waits
        self.register_buffer("record", torch.ones(()))

    def forward(self, x):
        self.waits -= 1
        if self.training and self.waits < 0:
            self.record += self.figure(x.detach())
        return x


METRICS = {"metrics": {"order": weighted_by_place}}

SCENARIOS = {
    "padded batches": lambda: loaded(seq.Pooled(0.3), seq.padded, **METRICS),
    "padded, with an idle worker": lambda: loaded(seq.Pooled(), seq.padded, 27, loss=contrastive),
    "padded in loader processes": lambda: loaded(seq.Pooled(), seq.padded, loader={"num_workers": 2}),
    "time before samples in the batch": lambda: loaded(seq.Tagger(), seq.time_first),
    "samples laid end to end": lambda: loaded(seq.Bag(), seq.end_to_end, **METRICS),
    "packed sequences": lambda: loaded(seq.Recurrent(), seq.packed, loss=lambda *pair: F.cross_entropy(*pair)),
    "a language model's own loss": lambda: loaded(seq.LanguageModel(1), seq.for_language_model, loss=None, **METRICS),
    "an own loss on few labels": lambda: loaded(seq.LanguageModel(0), seq.with_random_labels_hidden, loss=None),
    "a list with a dict for each sample": boxes_job,
    "a dataclass as the output": lambda: job(
        Calls(lambda model, x: Scores(model.body(x)), body=mlp()),
        data(28, 5),
        val=data(30, 5),
        loss=lambda output, targets: contrastive(output.values, targets),
        metrics={"order": lambda outputs, targets: weighted_by_place(outputs.values, targets)},
    ),
    "mixup": lambda: job(mlp(), DataLoader(rows(28), 13, collate_fn=mixed_up), loss=mixed_loss),
    "a weighted sampler": lambda: job(mlp(), DataLoader(Draws(), 13, sampler=WeightedRandomSampler(range(26), 30))),
    "a stream": lambda: job(
        mlp(nn.BatchNorm1d(16)), seq.Streamed(rows(27), 0.1), val=seq.Streamed(rows(30)), **METRICS
    ),
    "a padded stream": lambda: job(
        seq.Pooled(), DataLoader(seq.Streamed(seq.sentences(28)), 13, collate_fn=seq.padded)
    ),
    "micro-batches": lambda: job(mlp(nn.BatchNorm1d(16), nn.Dropout(0.3)), data(39, 5), micro_batch_size=7),
    "clipping and a schedule": lambda: job(
        mlp(),
        data(39, 5),
        clip_norm=0.1,
        scheduler=lambda optimizer, steps: torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.5, total_steps=steps),
    ),
    "a callback that unfreezes and stops": lambda: job(mlp(), data(39, 5), callbacks=[Unfreeze()]),
    "a callback on the first worker alone": lambda: job(
        mlp(), data(26, 5), steps=40, callbacks=[Stop()] if os.environ.get("RANK", "0") == "0" else []
    ),
    "early stopping": lambda: job(mlp(), data(26, 5), val=data(20, 5), steps=40, callbacks=[ft.EarlyStopping()]),
    "uneven shares": lambda: job(nn.Linear(5, 3).double(), data(13, 5), steps=1),
    "ignored labels": lambda: job(mlp(), partly_ignored(32), val=partly_ignored(21), batch_size=8),
    "class weights": lambda: job(
        mlp(), partly_ignored(32), loss=nn.CrossEntropyLoss(torch.tensor([1.0, 10, 1]).double(), label_smoothing=0.1)
    ),
    "class weights in a function": lambda: job(
        mlp(), partly_ignored(32), loss=partial(F.cross_entropy, weight=torch.tensor([1.0, 10, 1]).double())
    ),
    "summed loss": lambda: job(mlp(), data(30, 5), loss=nn.CrossEntropyLoss(reduction="sum")),
    "soft targets": lambda: job(mlp(), (data(30, 5)[0], torch.rand(30, 3).softmax(1))),
    "regression": lambda: job(mlp(), (data(30, 5)[0], torch.rand(30, 3)), loss=F.mse_loss),
    "contrastive loss": lambda: job(mlp(), data(28, 5), loss=contrastive),
    "regulariser in the loss": regularised,
    "outputs that are not by sample": lambda: job(
        Calls(with_centres, body=nn.Linear(5, 4), centres=nn.Linear(4, 12)),
        data(19, 5),
        batch_size=12,
        loss=lambda output, targets: F.cross_entropy(output[0] @ output[1].T, targets) + output[2],
    ),
    "time before samples": lambda: job(
        Calls(lambda model, x: model.layer(x).transpose(0, 1), layer=nn.Linear(5, 3)),
        data(24, 6, 5),
        batch_size=12,
        loss=lambda output, targets: F.cross_entropy(output[-1], targets),
    ),
    "21 validation samples": lambda: job(mlp(), data(26, 5), val=data(21, 5), batch_size=4, steps=7),
    "1 validation sample": lambda: job(mlp(), data(26, 5), val=data(1, 5)),
    "50 steps": lambda: job(mlp(), data(100, 5), steps=50),
    "50 steps with dropout": lambda: job(mlp(nn.Dropout(0.3)), data(100, 5), steps=50),
    "50 steps with batch norm": lambda: job(mlp(nn.BatchNorm1d(16)), data(100, 5), steps=50),
    "a last batch of one": lambda: job(mlp(nn.BatchNorm1d(16)), data(65, 5), batch_size=32),
    "a last batch of two": lambda: job(mlp(nn.BatchNorm1d(16)), data(66, 5), batch_size=32),
    "buckets between batch norms, with an idle worker": lambda: job(wide(), data(28, 5)),
    "batch of 64": lambda: job(mlp(), data(128, 5), batch_size=64),
    "batch of 2": lambda: job(mlp(nn.Dropout(0.5)), data(8, 5), batch_size=2),
    "a dataset that draws": lambda: job(mlp(), Draws(), val=Draws()),
    "unused layers": lambda: job(
        Calls(rare_branch, usual=nn.Linear(5, 3), rare=nn.Linear(5, 3), never=nn.Linear(5, 3)), data(78, 5)
    ),
    "noise": lambda: job(Calls(noisy, block=nn.Linear(5, 5), head=nn.Linear(5, 3)), data(39, 5)),
    "uncaptured code": lambda: job(Calls(uncaptured, first=nn.Linear(5, 16), head=nn.Linear(16, 3)), data(39, 5)),
    "checkpointing": partial(checkpointed_job, reentrant=False),
    "reentrant checkpointing": partial(checkpointed_job, reentrant=True),
    "instance norm": lambda: job(sequence(nn.InstanceNorm1d(4, affine=True), torch.tanh), data(9, 4, 8), batch_size=3),
    "attention": lambda: job(sequence(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)), data(39, 3, 8)),
    "recurrence": lambda: job(
        sequence(nn.LSTM(8, 8, 2, batch_first=True, dropout=0.3), lambda output: output[0]), data(39, 3, 8)
    ),
    "sparse gradients": lambda: job(
        sequence(nn.Embedding(50, 8, sparse=True)),
        (torch.randint(50, (39, 3)), torch.randint(3, (39,))),
        optimizer=torch.optim.Adagrad,
    ),
    "sparse inputs and an int16 buffer": odd_types,
    "short of memory in a later step": lambda: job(
        Calls(short_of_memory_later, first=nn.Linear(5, 5), rest=mlp()),
        marked(320, 32),
        batch_size=None,
        steps=10,
        loss=lambda *pair: F.cross_entropy(*pair),
    ),
    "layers that come and go": lambda: job(
        Calls(coming_and_going, first=normed(), sometimes=normed(6), seldom=normed(7), rest=wide()),
        marked(180, 12),
        batch_size=None,
        steps=15,
        optimizer=partial(torch.optim.SGD, lr=1e-3),
    ),
    "an idle worker in a later step": lambda: job(wide(), data(67, 5), steps=10),
    "short of memory": lambda: job(
        Calls(short_of_memory, first=nn.Linear(5, 5), rest=mlp(nn.Dropout(0.3))), data(64, 5), batch_size=32
    ),
    "short of memory with batch norm": lambda: job(
        Calls(short_of_memory, first=nn.BatchNorm1d(5), rest=mlp(nn.BatchNorm1d(16))), data(64, 5), batch_size=32
    ),
    "on the kernels": convolutional,
    "a seed from the first worker": lambda: job(mlp(nn.Dropout(0.3)), data(39, 5), seed=None),
    "hooks on gradients": hooked,
    "a loss with weights": lambda: job(mlp(), data(39, 5), val=data(20, 5), loss=Centres(), micro_batch_size=7),
    "masked terms in micro-batches": lambda: job(
        mlp(), partly_ignored(39), val=partly_ignored(30), loss=masked_terms, micro_batch_size=5
    ),
    "two optimizers": lambda: job(mlp(), data(39, 5), optimizer=lambda p: [sgd(p[:2]), torch.optim.Adam(p[2:])]),
    "a counter of steps": lambda: job(mlp(Recording(lambda x: 1)), data(39, 5)),
}
# The arguments, and what the error names.
REFUSED = {
    "a layer that mixes samples": (lambda: job(mlp(Calls(lambda _, x: x - x.mean(0))), data(39, 5)), "gradient of 0."),
    "a layer that shuffles them": (lambda: job(mlp(Calls(lambda _, x: x + x.flip(0))), data(39, 5)), "gradient of 0."),
    "a hook on a result": (lambda: job(mlp(Calls(normalising_its_gradient)), data(39, 5)), "gradient of 0."),
    "a counter of samples": (lambda: job(mlp(Recording(len)), data(36, 5), batch_size=12), "1.record differs"),
    "a slow average": (lambda: job(mlp(Recording(lambda x: 1e-3 * x.mean())), data(39, 5)), "1.record differs"),
    "one that starts late": (lambda: job(mlp(Recording(torch.sum, 2)), data(39, 5)), "values of 1.record"),
    "instance norm's statistics": (
        lambda: job(sequence(nn.InstanceNorm1d(4, track_running_stats=True)), data(39, 4, 8)),
        "layer.running_mean differs",
    ),
    "noise from NumPy": (
        lambda: job(mlp(Calls(lambda _, x: x + torch.from_numpy(np.random.randn(*x.shape)))), data(39, 5)),
        "draws noise",
    ),
    "an own loss that is a sum": (
        lambda: job(Calls(lambda model, x: model.body(x).square().sum(), body=mlp()), data(39, 5)[0], loss=None),
        "local-sgd",
    ),
    "a sum over a list": (
        lambda: job(
            Calls(lambda model, x: list(model.body(x)), body=mlp()),
            data(39, 5),
            loss=lambda rows, targets: F.cross_entropy(torch.stack(rows), targets, reduction="sum"),
        ),
        "local-sgd",
    ),
}


def run(name, device="cpu", **options):
    """The weights before and after, and the history."""
    torch.manual_seed(0)
    arguments = SCENARIOS[name]() | options
    before = {key: value.clone() for key, value in arguments["model"].state_dict().items()}
    if os.environ.get("RANK", "0") != "0":  # as in a script that sets no seed
        nn.init.normal_(next(arguments["model"].parameters()))
    history = ft.fit(**arguments, device=device)
    epochs = [epoch.metrics for epoch in history.epochs]
    return {
        "before": before,
        "after": arguments["model"].cpu().state_dict(),
        "losses": history.losses,
        "epochs": epochs,
    }


def error_of(name):
    torch.manual_seed(0)
    try:
        ft.fit(**REFUSED[name][0](), device="cpu")
    except ft.errors.InputError as error:
        return str(error)
    return "no error"


if __name__ == "__main__":
    Path(sys.argv[1], f"{os.environ['RANK']}.json").write_text(json.dumps({name: error_of(name) for name in REFUSED}))
    torch.save({name: run(name) for name in SCENARIOS}, Path(sys.argv[1], f"{os.environ['RANK']}.pt"))
