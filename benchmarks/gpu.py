"""Times a training step on an NVIDIA GPU in PyTorch and through TrainStep, and prints a Markdown table."""

import argparse
import copy
import random
import statistics
import time
from contextlib import nullcontext

import torch
import torch.nn.functional as F
from gpu_report import SKIPPED
from machine import print_row
from networks import NETWORKS, Network
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

import fulltilt as ft
from fulltilt.engine.precision import MIXED

WAYS = ("eager", "tuned", "compiled", "TrainStep")
USUAL_NETWORKS = ["deep-mnist", "resnet18", "transformer"]
WARM_UP_STEPS, ROUNDS, STEPS_PER_ROUND = 30, 9, 50
RATE = 1e-4


class PyTorchStep:
    """A step in PyTorch alone, with cross-entropy and Adam.

    `tuned` adds channels-last, cuDNN tuning and fused Adam. `compiled` adds to that torch.compile with its CUDA graphs.
    """

    def __init__(self, model: nn.Module, way: str, rate: float, precision: str = "float32") -> None:
        self.model, self.precision, self.is_tuned = model, precision, way != "eager"
        if self.is_tuned:
            model.to(memory_format=torch.channels_last)
        self.optimizer = torch.optim.Adam(model.parameters(), rate, fused=self.is_tuned or None)
        self.scaler = torch.amp.GradScaler(next(model.parameters()).device.type, enabled=precision == "float16")
        self.score = (
            torch.compile(self._score, mode="reduce-overhead", dynamic=False) if way == "compiled" else self._score
        )

    def __call__(self, x: Tensor, y: Tensor) -> Tensor:
        self.optimizer.zero_grad()
        loss, _ = self.score(x, y)
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return loss.detach()

    def laid_out(self, x: Tensor) -> Tensor:
        return x.to(memory_format=torch.channels_last) if self.is_tuned and x.ndim == 4 else x

    def _score(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        with torch.autocast(x.device.type, MIXED[self.precision]) if self.precision in MIXED else nullcontext():
            output = self.model(x)
            return F.cross_entropy(output, y), output.detach()


class Contestant:
    """All start from the same weights, on the same batch."""

    def __init__(self, network: Network, way: str, precision: str, device: torch.device) -> None:
        torch.manual_seed(0)
        self.model, self.is_tuned = network.build().to(device), way in ("tuned", "compiled")
        self.x = torch.randn(network.batch_shape, device=device)
        self.y = torch.randint(10, network.batch_shape[:1], device=device)
        if way == "TrainStep":
            self.optimizer = torch.optim.Adam(self.model.parameters(), RATE)
            self.step = ft.TrainStep(self.model, F.cross_entropy, self.optimizer, precision=precision)
        else:
            self.step = PyTorchStep(self.model, way, RATE, precision)
            self.optimizer, self.x = self.step.optimizer, self.step.laid_out(self.x)

    def run(self, steps: int) -> None:
        torch.backends.cudnn.benchmark = self.is_tuned
        for _ in range(steps):
            self.step(self.x, self.y)

    def seconds_a_step(self) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        self.run(STEPS_PER_ROUND)
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / STEPS_PER_ROUND


def check(network: Network, precision: str, device: torch.device) -> None:
    """A warmed-up step on a new batch must change the weights as a float32 step does, about as nearly as eager's."""
    ways = [("TrainStep", precision), ("eager", precision), ("eager", "float32")]
    field = [Contestant(network, way, each_precision, device) for way, each_precision in ways]
    for contestant in field:
        for layer in contestant.model.modules():  # since masks depend on the layout
            if isinstance(layer, nn.Dropout):
                layer.p = 0.0
            elif isinstance(layer, nn.MultiheadAttention):
                layer.dropout = 0.0
        contestant.run(WARM_UP_STEPS)
    weights, state = copy.deepcopy((field[0].model.state_dict(), field[0].optimizer.state_dict()))
    x, changes = torch.randn_like(field[0].x), []
    for contestant in field:
        if contestant is not field[0]:
            contestant.model.load_state_dict(weights)
            contestant.optimizer.load_state_dict(copy.deepcopy(state))
        before = parameters_to_vector(contestant.model.parameters()).detach()
        # In float16 a new batch may overflow, and then steps are skipped until the scale has come down.
        for _ in range(WARM_UP_STEPS):
            contestant.step(x, contestant.y)
            if (change := parameters_to_vector(contestant.model.parameters()).detach() - before).any():
                break
        changes.append(change)
    ours, eager = (float((change - changes[2]).norm() / changes[2].norm()) for change in changes[:2])
    if not ours <= max(0.05, 3 * eager):
        raise RuntimeError(f"TrainStep's update is off by {ours:.1%}, and eager PyTorch's by {eager:.1%}")


def race(network: Network, precision: str, device: torch.device) -> list[float]:
    """Median milliseconds a step. The ways take turns, so that a change in clock speed slows them alike."""
    # cuDNN keeps its first choice for a shape, so the tuned ways go first. Eager PyTorch may gain by that.
    field = {way: Contestant(network, way, precision, device) for way in reversed(WAYS)}
    for contestant in field.values():
        contestant.run(WARM_UP_STEPS)
    check(network, precision, device)
    seconds: dict[str, list[float]] = {way: [] for way in WAYS}
    for number in range(ROUNDS):
        for way in random.Random(number).sample(WAYS, len(WAYS)):
            seconds[way].append(field[way].seconds_a_step())
    return [1e3 * statistics.median(seconds[way]) for way in WAYS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=USUAL_NETWORKS)
    parser.add_argument("--precision", choices=["float32", *MIXED], default="float32")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        print(f"Skipped the GPU benchmark: torch {torch.__version__} sees no CUDA device.")
        raise SystemExit(SKIPPED)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {options.precision}\n")
    print_row("Network", *(f"{way}, ms" for way in WAYS), *(f"Over {way}" for way in WAYS[:-1]), heading=True)
    for name in options.networks:
        torch.compiler.reset()
        *theirs, ours = times = race(NETWORKS[name], options.precision, torch.device("cuda", 0))
        print_row(name, *(f"{each:.3f}" for each in times), *(f"{each / ours:.2f}x" for each in theirs))


if __name__ == "__main__":
    main()
