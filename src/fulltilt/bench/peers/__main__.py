"""Trains in one peer, and stores the evidence and the rates for the parent to check."""

import sys
from importlib import import_module

import numpy as np

from fulltilt.bench import timing
from fulltilt.bench.peers import NO_DEVICE
from fulltilt.bench.workloads import CHECKED_STEPS, WORKLOADS


def main(module: str, device: str, name: str, result: str) -> None:
    workload, (kind, _, index) = WORKLOADS[name], device.partition(":")
    peer = import_module(f"fulltilt.bench.peers.in_{module}")
    if (found := peer.find_device(kind, int(index or 0))) is None:
        sys.exit(NO_DEVICE)
    trainer = peer.Trainer(workload, found)
    gradient = np.concatenate([np.ravel(each) for each in trainer.gradients()])
    losses = [float(trainer.step()) for _ in range(CHECKED_STEPS)]
    samples = workload.batch_shape[0]
    rate = timing.race({name: timing.Task(trainer.step, samples, "samples/s")}, trainer.wait)[name]
    np.savez(result, gradient=gradient, losses=losses, rate=[rate.value, rate.low, rate.high], version=peer.VERSION)


if __name__ == "__main__":
    main(*sys.argv[1:])
