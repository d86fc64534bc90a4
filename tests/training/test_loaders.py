"""DataLoaders, and inputs other than one tensor."""

import itertools
import random
from dataclasses import make_dataclass
from functools import partial

import numpy as np
import pytest
import sequences as seq
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from loops import CLOSE, EXACT, by_hand, sgd
from torch import nn
from torch.optim.lr_scheduler import OneCycleLR
from torch.testing import assert_close
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    TensorDataset,
    WeightedRandomSampler,
    default_collate,
)

import fulltilt as ft
from fulltilt.errors import InputError
from fulltilt.training.batches.collating import Collator


def one_cycle(optimizer, steps):
    return OneCycleLR(optimizer, 0.3, total_steps=steps)


def seeded(seed):
    return torch.Generator().manual_seed(seed)


class Buckets:
    """A batch sampler with no length and a generator of its own, whose epochs differ in their number of batches."""

    def __init__(self):
        self.dice = random.Random(1)

    def __iter__(self):
        return iter([self.dice.sample(range(60), self.dice.randint(4, 9)) for _ in range(self.dice.randint(3, 6))])


LOADERS = {
    "in order": lambda data: DataLoader(data, 16),
    "shuffled": lambda data: DataLoader(data, 16, shuffle=True, drop_last=True),
    "own generator": lambda data: DataLoader(data, 16, shuffle=True, generator=seeded(3)),
    "weighted": lambda data: DataLoader(data, 16, sampler=WeightedRandomSampler(range(60), 50, generator=seeded(3))),
    "samples one by one": lambda data: DataLoader(list(data), 16, shuffle=True),
    "persistent": lambda data: DataLoader(list(data), 16, shuffle=True, num_workers=1, persistent_workers=True),
    "from the end": lambda data: DataLoader(data, 16, sampler=range(-60, 0)),
    "named samples": lambda data: DataLoader({f"n{i}": data[i] for i in range(9)}, 4, sampler=["n3", "n1", "n8"] * 4),
    "ready-made batches": lambda data: DataLoader(list(DataLoader(data, 16)), None),
}


@pytest.mark.parametrize(
    ("kind", "workers"), [*((kind, 1) for kind in LOADERS), pytest.param("shuffled", 2, marks=pytest.mark.slow)]
)
def test_one_cycle_and_clipping_give_the_weights_of_a_hand_written_loop(network, points, kind, workers):
    model, plain = (network(nn.BatchNorm1d(16)).double() for _ in range(2))
    data, settings = TensorDataset(points[0].double(), points[1]), {"scheduler": one_cycle, "clip_norm": 0.3}
    ft.fit(model, LOADERS[kind](data), optimizer=sgd, epochs=3, workers=workers, seed=0, device="cpu", **settings)
    assert_close(model.state_dict(), by_hand(plain, LOADERS[kind](data), 3, **settings), **CLOSE)


def test_a_sampler_that_keeps_state_resumes_exactly(network, points, tmp_path):
    def train(**options):
        loader = DataLoader(TensorDataset(*points), batch_sampler=Buckets())
        return ft.fit(model := network(), loader, device="cpu", **options), model.state_dict()

    expected, weights = train(epochs=4)
    assert len({b.step - a.step for a, b in itertools.pairwise(expected.epochs)}) > 1
    train(steps=expected.epochs[2].step - 1, out=tmp_path)
    history, resumed = train(steps=len(expected.losses), out=tmp_path, resume=True)
    assert history == expected
    assert_close(resumed, weights, **EXACT)


def test_a_sampler_that_is_not_seeded_resumes_with_a_notice(network, points, tmp_path, caplog):
    for epochs in (1, 2):
        loader = DataLoader(list(zip(*points, strict=True)), 9, shuffle=True, generator=seeded(epochs))
        history = ft.fit(network(), loader, epochs=epochs, out=tmp_path, resume=True)
    assert history.samples == 120
    assert "another order" in caplog.text


def test_a_sampler_may_never_end_and_a_stored_run_leaves_its_generator_alone(network, points, tmp_path):
    sampler = RandomSampler(range(60), replacement=True, num_samples=10**12, generator=seeded(1))
    loader = DataLoader(TensorDataset(*points), 4, sampler=sampler)
    assert ft.fit(network(), loader, steps=300, out=tmp_path).samples == 1200
    assert torch.equal(sampler.generator.get_state(), seeded(1).get_state())


def test_a_sample_that_is_drawn_twice_is_transformed_twice(network, points):
    class Drawing(list):
        def __getitem__(self, index):
            draws.append(random.random())
            return points[0][index], points[1][index]

    draws = []
    ft.fit(network(), DataLoader(Drawing(range(60)), 4, sampler=[7] * 12), epochs=2)
    assert len(set(draws)) == 24


class ShuffledByEpoch(IterableDataset):
    def __init__(self, data):
        self.data, self.epoch = data, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return map(self.data.__getitem__, torch.randperm(len(self.data), generator=seeded(self.epoch)))


@pytest.mark.parametrize("is_stream", [False, True])
def test_epochs_count_on_from_the_one_that_the_user_set(network, points, is_stream):
    data, model, plain = TensorDataset(points[0].double(), points[1]), network().double(), network().double()
    told = ShuffledByEpoch(data) if is_stream else DistributedSampler(data, 1, 0)
    loader = DataLoader(told, 10) if is_stream else DataLoader(data, 10, sampler=told)
    without_momentum = partial(torch.optim.SGD, lr=0.1)
    for first in (0, 2):
        told.set_epoch(first)
        ft.fit(model, loader, optimizer=without_momentum, epochs=2, device="cpu")
        assert told.epoch == first
    optimizer = without_momentum(plain.parameters())
    for epoch in range(4):
        told.set_epoch(epoch)
        for inputs, targets in loader:
            optimizer.zero_grad()
            F.cross_entropy(plain(inputs), targets).backward()
            optimizer.step()
    assert_close(model.state_dict(), plain.state_dict(), **CLOSE)


def test_a_sampler_that_counts_its_own_epochs_moves_on_unless_the_run_is_stored(network, points, tmp_path):
    class Counting(DistributedSampler):
        def __iter__(self):
            yield from super().__iter__()
            self.epoch += 1

    loader = DataLoader(TensorDataset(*points), 10, sampler=Counting(range(60), 1, 0))
    ft.fit(network(), loader, epochs=2, device="cpu")
    assert loader.sampler.epoch == 2
    ft.fit(network(), loader, epochs=2, device="cpu", out=tmp_path)
    assert loader.sampler.epoch == 2


def test_a_distributed_sampler_may_not_split_the_data_again(network, points):
    data = TensorDataset(*points)
    loader = DataLoader(data, 10, sampler=DistributedSampler(data, 2, 0))
    with pytest.raises(InputError, match="Leave the sampler out"):
        ft.fit(network(), loader, workers=2, device="cpu")


class WholeDict(seq.Pooled):
    def forward(self, batch, unused=None):
        return super().forward(**batch)


def own_loss(model, batch):
    output = model(**batch)
    return output["loss"] if isinstance(output, dict) else output.loss


@pytest.mark.parametrize("micro_batch_size", [None, 3])
@pytest.mark.parametrize(
    ("build", "collate", "loss_of"),
    [
        (seq.Pooled, seq.padded, lambda model, batch: F.cross_entropy(model(**batch[0]), batch[1])),
        (WholeDict, seq.padded, None),
        (seq.Tagger, seq.time_first, None),
        (seq.Bag, seq.end_to_end, lambda model, batch: F.cross_entropy(model(*batch[:2]), batch[2])),
        (seq.Recurrent, seq.packed, None),
        (lambda: seq.LanguageModel(0), seq.for_language_model, own_loss),
        (lambda: seq.LanguageModel(1), seq.for_language_model, own_loss),
        (lambda: seq.OnlyLoss(1), seq.for_language_model, own_loss),
        (lambda: seq.OnlyLoss(0, by_sample=True), seq.for_language_model, own_loss),
    ],
)
def test_batches_of_changing_length_train_as_by_hand(build, collate, loss_of, micro_batch_size):
    model, plain, loader = build(), build(), DataLoader(seq.sentences(50), 13, shuffle=True, collate_fn=collate)
    plain.load_state_dict(model.state_dict())
    loss = None if loss_of is own_loss else F.cross_entropy
    ft.fit(model, loader, loader, loss=loss, optimizer=sgd, epochs=2, micro_batch_size=micro_batch_size, seed=0)
    assert_close(model.state_dict(), by_hand(plain, loader, 2, loss_of), **CLOSE)


def test_micro_batches_bound_what_the_model_sees(network, points):
    model, sizes = network(), set()
    model.register_forward_pre_hook(lambda _, inputs: sizes.add(len(inputs[0])))
    ft.fit(model, points, DataLoader(TensorDataset(*points), 30), batch_size=25, micro_batch_size=8)
    assert max(sizes) == 8


def test_arrays_in_a_tuple_or_a_dict_are_inputs_too():
    inputs, targets = seq.padded(seq.sentences(30))
    tokens, mask = inputs.values()
    states = []
    for data in [(inputs, targets), ((tokens.numpy(), mask), targets), TensorDataset(tokens, mask, targets)]:
        torch.manual_seed(0)
        ft.fit(model := seq.Pooled(), data, batch_size=8, device="cpu")
        states.append(model.state_dict())
    assert_close(states[1:], states[:2], **EXACT)


def test_a_collate_function_may_use_up_its_samples():
    def popping(samples):
        return seq.padded([(sample.pop("tokens"), sample.pop("label")) for sample in samples])

    samples = [{"tokens": tokens, "label": label} for tokens, label in seq.sentences(20)]
    assert ft.fit(seq.Pooled(), DataLoader(samples, 8, collate_fn=popping), epochs=2, micro_batch_size=4).samples == 40


@given(st.lists(st.integers(1, 5), min_size=2, max_size=5), st.data())
def test_rows_are_cut_along_the_samples_whatever_sizes_coincide(lengths, data):
    def collate(samples):
        padded = nn.utils.rnn.pad_sequence(samples)
        square = torch.ones(len(padded), len(padded))
        return {"time first": padded, "numpy": padded.T.numpy(), "names": [str(s) for s in samples], "mask": square}

    samples = [torch.arange(length) + 10 * index for index, length in enumerate(lengths)]
    rows = data.draw(st.lists(st.integers(0, len(samples) - 1), min_size=1))
    part, whole = Collator(collate, "train")(samples).rows(rows), collate(samples)
    assert torch.equal(part["time first"], whole["time first"][:, rows])
    assert np.array_equal(part["numpy"], whole["numpy"][rows])
    assert part["names"] == [whole["names"][row] for row in rows]
    assert torch.equal(part["mask"], whole["mask"])


def test_sparse_gradients_are_clipped_as_dense_ones():
    weights = []
    for sparse in (False, True):
        torch.manual_seed(0)
        model, data = nn.Sequential(nn.Embedding(5, 3, sparse=sparse), nn.Flatten()), torch.randint(3, (20, 1))
        ft.fit(model, (data, data[:, 0]), optimizer=lambda p: torch.optim.SGD(p, 1), clip_norm=0.01, device="cpu")
        weights.append(model[0].weight)
    assert_close(*weights)


def test_float16_gradients_are_clipped_after_they_are_unscaled(network, points):
    model, start = network(), network()
    options = {"optimizer": lambda p: torch.optim.SGD(p, 1), "clip_norm": 0.01, "precision": "float16"}
    ft.fit(model, points, device="cpu", **options)
    moved = [after - before for after, before in zip(model.parameters(), start.parameters(), strict=True)]
    assert nn.utils.get_total_norm(moved).item() == pytest.approx(0.01, rel=1e-3)


@pytest.mark.parametrize(
    "loss",
    [
        partial(F.cross_entropy, weight=torch.tensor([1.0, 9, 3]).double()),
        partial(F.cross_entropy, ignore_index=0),
        partial(F.cross_entropy, reduction="sum"),
        nn.CrossEntropyLoss(reduction="sum"),
    ],
)
def test_micro_batches_keep_a_losss_own_denominator(network, points, loss):
    loader = DataLoader(TensorDataset(points[0].double(), points[1]), 15)
    ft.fit(model := network().double(), loader, loss=loss, optimizer=sgd, micro_batch_size=2, device="cpu")
    expected = by_hand(network().double(), loader, 1, lambda model, batch: loss(model(batch[0]), batch[1]))
    assert_close(model.state_dict(), expected, **CLOSE)


@pytest.mark.parametrize("is_stream", [False, True])
def test_reading_ahead_leaves_no_trace_in_samples_that_are_changed_in_place(network, points, is_stream):
    def halving(samples):
        return default_collate([(x.div_(2), y) for x, y in samples])

    def loader():
        samples = list(zip(points[0].double(), points[1], strict=True))
        return DataLoader(seq.Streamed(samples) if is_stream else samples, 16, collate_fn=halving)

    models = [nn.Sequential(nn.LeakyReLU(0.5, inplace=True), network()).double() for _ in range(2)]
    ft.fit(models[0], loader(), optimizer=sgd, device="cpu")
    assert_close(models[0].state_dict(), by_hand(models[1], loader(), 1), **CLOSE)


def test_a_collate_function_with_its_own_generator_gets_a_notice(network, points, caplog):
    dice = seeded(1)

    def noisy(samples):
        x, y = default_collate(samples)
        return x + torch.rand(x.shape, generator=dice), y

    ft.fit(network(), DataLoader(TensorDataset(*points), 16, collate_fn=noisy), micro_batch_size=8)
    assert "a random generator of its own" in caplog.text


def test_a_models_labels_may_be_int32():
    data = {name: values.numpy().astype(np.int32) for name, values in seq.for_language_model(seq.sentences(9)).items()}
    assert ft.fit(seq.LanguageModel(1), data, loss=None).samples == 9


def test_rows_are_cut_from_a_dataclass_too():
    inputs = make_dataclass("Inputs", ["tokens", "mask"])
    whole = Collator(lambda samples: inputs(**seq.padded(samples)[0]), "train")(seq.sentences(5))
    assert torch.equal(whole.rows([3, 1]).tokens, whole.values.tokens[[3, 1]])
