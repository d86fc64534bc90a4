import json
import re

import pytest
import safetensors.torch
import torch
from loops import planned_batches
from torch import nn
from torch.testing import assert_close

import fulltilt as ft
from fulltilt.errors import DivergedError


def sabotage(model, update, damage):
    """An optimizer factory whose `update`-th update ends in `damage`, and the weights before and after each update."""
    states = []

    def record():
        states.append({name: tensor.clone() for name, tensor in model.named_parameters()})

    def after_update(*_):
        with torch.no_grad():
            if len(states) == update:
                damage(model)
        record()

    def make(parameters):
        optimizer = torch.optim.SGD(parameters, 0.01)
        optimizer.register_step_post_hook(after_update)
        return optimizer

    record()
    return make, states


def make_nan(model):
    model[0].weight.fill_(float("nan"))


def make_huge(model):
    """Every weight stays finite, but the output overflows."""
    for parameter in model.parameters():
        parameter.mul_(1e30)


@pytest.mark.parametrize(("damage", "steps", "noticed"), [(make_nan, 10, 6), (make_huge, 10, 6), (make_nan, 5, 5)])
def test_the_weights_before_a_ruinous_update_are_kept(network, points, tmp_path, damage, steps, noticed):
    model = network()
    optimizer, states = sabotage(model, 5, damage)
    with pytest.raises(DivergedError, match=f"at step {noticed}.*from after step 4") as caught:
        ft.fit(model, points, optimizer=optimizer, steps=steps, device="cpu", out=tmp_path)
    assert caught.value.step == noticed
    assert_close(model.state_dict(), states[4], rtol=0, atol=0)
    assert_close(safetensors.torch.load_file(tmp_path / "weights.safetensors"), states[4], rtol=0, atol=0)
    assert json.loads((tmp_path / "run.json").read_text())["status"] == "diverged"


def test_a_longer_run_goes_back_to_the_step_that_the_message_names(network, points):
    model = network()
    optimizer, states = sabotage(model, 40, make_nan)
    with pytest.raises(DivergedError, match="NaN at step 41") as caught:
        ft.fit(model, points, optimizer=optimizer, steps=50, device="cpu")
    kept = int(re.search(r"after step (\d+)", str(caught.value))[1])
    assert 36 <= kept < 40
    assert_close(model.state_dict(), states[kept], rtol=0, atol=0)


def test_an_infinite_input_does_not_poison_the_running_statistics(network, points):
    fifth_batch = planned_batches(60, 10)[4]
    points[0][fifth_batch[0], 0] = float("inf")
    model = network(nn.BatchNorm1d(16))
    with pytest.raises(DivergedError, match="NaN at step 5"):
        ft.fit(model, points, batch_size=10, seed=0)
    assert all(tensor.isfinite().all() for tensor in model.state_dict().values())
    assert model[1].num_batches_tracked == 4


def test_a_buffer_that_is_infinite_on_purpose_is_no_divergence(network, points):
    model = network()
    model.register_buffer("mask", torch.tensor([0.0, float("-inf")]))
    assert len(ft.fit(model, points, steps=2).losses) == 2
