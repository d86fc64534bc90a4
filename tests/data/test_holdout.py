import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fulltilt.data.holdout import hold_out
from fulltilt.data.samples import Samples


def numbered(class_sizes):
    labels = np.repeat(np.arange(len(class_sizes)), class_sizes)
    return Samples(np.arange(len(labels)), labels, "numbers")


@given(st.lists(st.integers(1, 30), min_size=1, max_size=6), st.integers(0, 200), st.integers(0, 9))
def test_every_sample_lands_on_one_side_and_no_class_is_lost(class_sizes, count, seed):
    samples = numbered(class_sizes)
    rest, held = hold_out(samples, count, seed)
    assert sorted([*rest.take(slice(None)), *held.take(slice(None))]) == samples.inputs.tolist()
    assert len(held) == min(count, len(samples) - len(class_sizes))
    assert set(rest.labels) == set(samples.labels)


def test_classes_keep_their_shares_and_the_seed_picks_the_samples():
    samples = numbered([700, 200, 100])
    first, again, other = (hold_out(samples, 100, seed)[1] for seed in (0, 0, 1))
    assert np.bincount(first.labels).tolist() == [70, 20, 10]
    assert first.rows.tolist() == again.rows.tolist() != other.rows.tolist()


@given(st.lists(st.tuples(st.integers(0, 7), st.integers(0, 3)), min_size=2, max_size=60), st.integers(0, 9))
def test_a_group_stays_on_one_side_and_every_class_in_training(pairs, seed):
    groups, labels = np.array(pairs).T
    train, val = hold_out(Samples(np.zeros(len(pairs)), labels, "", groups=groups), len(pairs) // 5, seed)
    assert (set(train.groups) & set(val.groups), set(train.labels)) == (set(), set(labels))


def test_one_speaker_in_six_is_held_out():
    samples = Samples(np.zeros(600), np.arange(600) % 10, "", groups=np.arange(600) // 100)
    assert {len(hold_out(samples, 120, seed)[1]) for seed in range(5)} == {100}
