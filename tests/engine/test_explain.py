import re

import pytest
import torch
from torch import nn

import fulltilt as ft


def rows(model, x):
    """The table by its first column."""
    lines = [re.split(r"\s{2,}", line) for line in ft.explain(model, x).splitlines()[2:]]
    return {line[0]: line[1:] for line in lines}


@pytest.fixture
def model():
    layers = [nn.Conv2d(64, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout(), nn.Mish()]
    return nn.Sequential(*layers, nn.Conv2d(64, 64, 3, groups=16), nn.Flatten(), nn.Linear(64 * 36, 2))


def test_each_layer_has_its_kernel_or_a_reason(model):
    table = rows(model, torch.randn(8, 64, 16, 16))
    assert table["0"] == ["conv2d", "8x64x16x16", "Winograd F(4x4, 3x3) convolution"]
    assert table["1, 2, 3"] == ["batch_norm + relu + max_pool2d", "8x64x8x8", "one fused pass"]
    assert table["5"][-1] == "PyTorch: no kernel for it"
    assert table["6"][-1] == "PyTorch: its groups are too narrow to gain"
    assert table["8"][-1] == "matrix product"
    assert rows(nn.Sequential(nn.Linear(3, 4)), torch.randn(5, 3))["0"][-1] == "PyTorch: too small to gain"


def test_it_changes_nothing(model):
    x = torch.randn(8, 64, 16, 16)
    state, generator = {name: value.clone() for name, value in model.state_dict().items()}, torch.get_rng_state()
    ft.explain(model, x)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), generator)
    assert type(model) is nn.Sequential


def test_it_says_what_keeps_a_whole_model_off_the_kernels(model):
    x = torch.randn(8, 64, 16, 16)
    with torch.autocast("cpu"):
        assert "autocast" in ft.explain(model, x)
    with model[2].register_forward_hook(print):
        assert "layer 2 has a hook" in ft.explain(ft.accelerate(model), x)
    assert rows(model.double(), x.double())["0"][-1] == "PyTorch: float64, not float32"


def test_it_names_recurrent_layers():
    assert "recurrent layers are not captured" in ft.explain(nn.Sequential(nn.GRU(3, 4)), torch.randn(5, 2, 3))
