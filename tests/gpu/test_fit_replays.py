from functools import partial

import torch
from torch import nn

import fulltilt as ft
from fulltilt.engine import step


def test_fit_replays_across_short_batches_and_validation_with_the_same_result(device, replays, notices, monkeypatch):
    x, y = torch.randn(43, 1, 8, 8), torch.randint(3, (43,))

    def train():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten(), nn.Linear(144, 3))
        optimizer = partial(torch.optim.SGD, lr=0.02, momentum=0.9)
        ft.fit(model, (x, y), (x[:9], y[:9]), optimizer=optimizer, epochs=2, batch_size=5, device=str(device))
        return model.state_dict()

    replayed = train()
    assert (replays, notices()) == ([13, 10], [])
    monkeypatch.setattr(step, "recorder_for", lambda device: None)
    torch.testing.assert_close(replayed, train(), rtol=1e-3, atol=1e-4)
