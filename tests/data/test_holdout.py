import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fulltilt.data.hold_out import at_random


def numbered(class_sizes):
    return np.repeat(np.arange(len(class_sizes)), class_sizes)


@given(st.lists(st.integers(1, 30), min_size=1, max_size=6), st.integers(0, 200), st.integers(0, 9))
def test_as_many_as_asked_are_held_out_and_no_class_is_lost(class_sizes, count, seed):
    held = at_random(labels := numbered(class_sizes), count, seed)
    assert held.sum() == min(count, len(labels) - len(class_sizes))
    assert set(labels[~held]) == set(labels)


def test_classes_keep_their_shares_and_the_seed_picks_the_samples():
    labels = numbered([700, 200, 100])
    first, again, other = (at_random(labels, 100, seed) for seed in (0, 0, 1))
    assert np.bincount(labels[first]).tolist() == [70, 20, 10]
    assert first.tolist() == again.tolist() != other.tolist()


@given(st.lists(st.tuples(st.integers(0, 7), st.integers(0, 3)), min_size=2, max_size=60), st.integers(0, 9))
def test_a_group_stays_on_one_side_and_every_class_in_training(pairs, seed):
    groups, labels = np.array(pairs).T
    held = at_random(labels, len(pairs) // 5, seed, groups)
    assert (set(groups[~held]) & set(groups[held]), set(labels[~held])) == (set(), set(labels))


def test_one_speaker_in_six_is_held_out():
    assert {at_random(np.arange(600) % 10, 120, seed, np.arange(600) // 100).sum() for seed in range(5)} == {100}
