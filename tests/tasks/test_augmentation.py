import tarfile

import numpy as np
import pytest
import torch
from data_sets import read_splits, samples_of
from PIL import Image, ImageDraw

from fulltilt.kinds.image.learning import Displacement, can_mirror
from fulltilt.kinds.table.learning import Jitter
from fulltilt.tasks.batches import SampleSource
from fulltilt.tasks.task import Task

RANDOM = np.random.default_rng(0)


def is_mirrored(images, labels):
    return can_mirror(samples_of(images, labels), sorted(set(labels)))


def noise(count=200):
    return RANDOM.integers(0, 256, (count, 3, 12, 12), dtype=np.uint8)


@pytest.mark.parametrize("count", [200, 3000])
def test_a_samples_change_depends_on_seed_epoch_and_sample_alone(count):
    splits = read_splits((noise(count), ["cat", "dog"] * (count // 2)))
    task, samples = Task.learn(splits.encoding, splits.train), splits.train

    def changed(indices, epoch, seed=0):
        return SampleSource(task, samples, Displacement(2, 2, mirror=True), seed).gather(np.array(indices), epoch)[0]

    whole = changed(range(20), epoch=3)
    assert torch.equal(changed([17, 4], epoch=3), whole[[17, 4]])
    assert not torch.equal(changed(range(20), epoch=4), whole)
    assert not torch.equal(changed(range(20), epoch=3, seed=1), whole)


def test_shifts_and_mirroring_cover_their_range_and_no_more():
    dot = torch.zeros(2000, 1, 9, 9)
    dot[:, 0, 4, 2] = 1
    places = Displacement(2, 1, mirror=True).apply(dot, torch.rand(2000, 4, generator=torch.manual_seed(0))).nonzero()
    assert len(places) == 2000
    assert places[:, 2].unique().tolist() == [2, 3, 4, 5, 6]
    assert places[:, 3].unique().tolist() == [1, 2, 3, 5, 6, 7]


def test_jitter_has_the_stated_deviation_and_share_of_blanks():
    cells = Jitter(5, 0.2).apply(torch.ones(4000, 5), torch.rand(4000, 10, generator=torch.manual_seed(0)))
    kept = cells[cells != 0]
    assert (len(kept) / cells.numel(), float(kept.mean()), float(kept.std())) == pytest.approx(
        (0.95, 1, 0.2), abs=0.005
    )


def test_photos_are_mirrored(shared_data):
    with tarfile.open(shared_data / "cifar10-small.tar.gz") as archive:
        members = [member for member in archive if member.name.endswith(".jpg")][::5]
        images = np.array([np.array(Image.open(archive.extractfile(member))) for member in members])
    assert is_mirrored(images.transpose(0, 3, 1, 2), [member.name.split("/")[-2] for member in members])


@pytest.mark.parametrize("labels", [["3", "7"], ["b", "d"], ["two", "five"], ["turn_left", "stop"]])
def test_labels_that_name_signs_are_not_mirrored(labels):
    assert is_mirrored(noise(), ["cat", "dog"] * 100)
    assert not is_mirrored(noise(), labels * 100)


def test_digits_are_not_mirrored_even_in_noisy_colour_under_other_names():
    digits = read_splits(None).test
    grey = digits.take(slice(None))
    names = [f"sort {'abcdefghij'[int(label)] * 3}" for label in digits.labels]
    assert not is_mirrored(grey, names)
    assert not is_mirrored(grey * 0.7 + RANDOM.integers(0, 70, (len(grey), 3, 28, 28)), names)


def test_printed_words_are_not_mirrored():
    pages, words = [Image.new("RGB", (64, 64), "white") for _ in range(20)], ["paid", "void"] * 10
    for page, word in zip(pages, words, strict=True):
        ImageDraw.Draw(page).text(RANDOM.integers(0, 40, 2).tolist(), word, fill="red")
    assert not is_mirrored(np.array(pages).transpose(0, 3, 1, 2), words)
