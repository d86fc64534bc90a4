"""What `fit` is compared with: its own order of samples, and a training loop written by hand."""

import torch
import torch.nn.functional as F
from torch import nn

from fulltilt.training.batches.order import Shuffled
from fulltilt.training.batches.plan import Plan

EXACT = {"rtol": 0, "atol": 0}
CLOSE = {"rtol": 1e-9, "atol": 1e-12}  # in float64


def planned_batches(samples, batch_size, *, epochs=None, steps=None, seed=0):
    plan = Plan.create(Shuffled(samples, batch_size, seed), epochs=epochs, steps=steps, seed=seed)
    return [step.position.request.keys for (step,) in plan.rounds_after(0, 0, 0, lambda done: 1)]


def sgd(parameters):
    return torch.optim.SGD(parameters, 0.05, momentum=0.9, weight_decay=0.01)


def masked_terms(outputs, targets):
    """Three terms with a count each, of which any may be 0 in a part of the batch."""
    weights, positive = outputs.new_tensor([1.0, 9, 3]), targets > 0
    loss = F.cross_entropy(outputs, targets, weights)
    loss += (outputs[:, 0].square() * positive).sum() / positive.sum().clamp(min=1)
    return loss + 0.01 * outputs.abs().sum()


class Centres(nn.Module):
    """A loss with weights of its own, one of which scales it, and a buffer."""

    def __init__(self):
        super().__init__()
        self.centres, self.doubt = nn.Parameter(torch.eye(3).double()), nn.Parameter(torch.zeros(()).double())
        self.register_buffer("weights", torch.tensor([1.0, 9, 3]).double())

    def forward(self, outputs, targets):
        return F.cross_entropy(outputs @ self.centres, targets, self.weights) * (-self.doubt).exp() + self.doubt


def by_hand(model, loader, epochs, loss_of=None, scheduler=None, clip_norm=None, optimizer=sgd):
    """Returns the model's state."""
    optimizer = optimizer(model.parameters())
    scheduler = scheduler and scheduler(optimizer, epochs * len(loader))
    torch.manual_seed(0)
    for _ in range(epochs):
        for batch in loader:
            optimizer.zero_grad()
            (loss_of(model, batch) if loss_of else F.cross_entropy(model(batch[0]), batch[1])).backward()
            if clip_norm:
                nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
            optimizer.step()
            if scheduler:
                scheduler.step()
    return model.state_dict()
