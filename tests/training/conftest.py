import psutil
import pytest
import torch
from torch import nn


@pytest.fixture
def points():
    """60 points with 4 features, each in the class of the largest of its first three."""
    inputs = torch.randn(60, 4, generator=torch.Generator().manual_seed(0))
    return inputs, inputs[:, :3].argmax(1)


@pytest.fixture
def network():
    """Builds a classifier of `points`, with the same starting weights each time and any layers in the middle."""

    def build(*middle, width=16):
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, width), *middle, nn.ReLU(), nn.Linear(width, 3))

    return build


@pytest.fixture
def no_process_is_left():
    before = set(psutil.Process().children(recursive=True))
    yield
    assert set(psutil.Process().children(recursive=True)) <= before
