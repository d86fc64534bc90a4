"""What a checkpoint holds. Nothing in it depends on the worker count, and no generator's state is needed."""

from dataclasses import astuple
from typing import Any

import torch
from torch import Tensor

from fulltilt.training.history import Epoch, History
from fulltilt.training.preparation import Prepared
from fulltilt.training.strategies.base import Strategy

State = dict[str, Any]


def take(strategy: Strategy, history: History) -> State:
    """Every worker calls this, and the result counts on the first."""
    prepared = strategy.prepared
    return {
        "losses": torch.tensor(history.losses, dtype=torch.float64, device="cpu"),
        "epochs": [astuple(epoch) for epoch in history.epochs],
        "samples": history.samples,
        "model": prepared.job.model.state_dict(),
        "beside_model": _beside_model(prepared),
        "optimizers": strategy.optimizer_states(),
        "precision": prepared.step.precision.state_dict(),
        "pieces": strategy.learner.pieces,
    }


def restore_model(state: State, prepared: Prepared) -> History:
    stored = state["model"] | state["beside_model"]
    for name, buffer in prepared.job.model.named_buffers():
        if name in stored and stored[name].shape != buffer.shape:  # it has grown as the model ran
            buffer.data = stored[name].to(buffer)
    prepared.job.model.load_state_dict(state["model"])
    with torch.no_grad():
        for name, tensor in _beside_model(prepared).items():
            if name in stored:
                tensor.copy_(stored[name])
    return History(state["losses"].tolist(), [Epoch(*epoch) for epoch in state["epochs"]], state["samples"])


def restore_strategy(state: State, strategy: Strategy) -> None:
    strategy.load_optimizer_states(state["optimizers"])
    strategy.prepared.step.precision.load_state_dict(state["precision"])
    strategy.learner.pieces = state["pieces"]


def _beside_model(prepared: Prepared) -> dict[str, Tensor]:
    """Buffers that the state_dict leaves out, and parameters that only the optimizer knows."""
    model = prepared.job.model
    listed = model.state_dict().keys()
    outside = prepared.parameters[len(list(model.parameters())) :]
    unlisted = {name: buffer for name, buffer in model.named_buffers() if name not in listed}
    return unlisted | {f"/{index}": parameter for index, parameter in enumerate(outside)}
