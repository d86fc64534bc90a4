import tarfile

import numpy as np
import pytest
import torch
from data_sets import read_splits, samples_of
from PIL import Image

from fulltilt.kinds.augmentation import Displacement, Jitter
from fulltilt.kinds.image.learning import LEARNING
from fulltilt.tasks.batches import SampleSource
from fulltilt.tasks.task import Task

RANDOM = np.random.default_rng(0)


def uniform(*shape):
    return torch.rand(*shape, generator=torch.manual_seed(0))


@pytest.mark.parametrize("count", [200, 3000])
def test_a_samples_change_depends_on_seed_epoch_and_sample_alone(count):
    splits = read_splits((RANDOM.integers(0, 256, (count, 3, 12, 12), dtype=np.uint8), ["cat", "dog"] * (count // 2)))
    task, samples = Task.learn(splits.encoding, splits.train), splits.train

    def changed(indices, epoch, seed=0):
        return SampleSource(task, samples, Displacement(2, 2), seed).gather(np.array(indices), epoch)[0]

    whole = changed(range(20), epoch=3)
    assert torch.equal(changed([17, 4], epoch=3), whole[[17, 4]])
    assert not torch.equal(changed(range(20), epoch=4), whole)
    assert not torch.equal(changed(range(20), epoch=3, seed=1), whole)


def test_shifts_cover_their_range_and_many_samples_stay_put():
    dot = torch.zeros(4000, 1, 9, 9)
    dot[:, 0, 4, 2] = 1
    counts = Displacement(2, 1).apply(dot, uniform(4000, 5)).sum((0, 1))
    assert counts.sum() == counts[2:7, 1:4].sum() == 4000
    assert counts[2:7, 1:4].min() > 0
    assert counts[4, 2] > 4 * counts.flatten().sort().values[-2]


def test_jitter_has_the_stated_deviation_and_spares_indices():
    cells = Jitter(5, 0.2, spared=(0,)).apply(torch.ones(4000, 5), uniform(4000, 5))
    assert (cells[:, 0] == 1).all()
    assert (float(cells[:, 1:].mean()), float(cells[:, 1:].std())) == pytest.approx((1, 0.2), abs=0.005)


def test_photos_are_mirrored_and_digits_are_not_whatever_their_names(shared_data):
    def mirrors(images, labels):
        splits = read_splits((images, labels))
        return LEARNING.settings("quick-cnn", splits.encoding, samples_of(images, labels))["mirrors"]

    with tarfile.open(shared_data / "cifar10-small.tar.gz") as archive:
        members = [member for member in archive if member.name.endswith(".jpg")][::5]
        photos = np.array([np.array(Image.open(archive.extractfile(member))) for member in members])
    assert mirrors(photos.transpose(0, 3, 1, 2), [f"left {member.name.split('/')[-2]}" for member in members])
    digits = read_splits(None).test
    assert not mirrors(digits.take(slice(None)), [f"sort {'abcdefghij'[int(label)] * 3}" for label in digits.labels])
