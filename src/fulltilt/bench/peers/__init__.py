"""The same networks in TensorFlow and JAX. Each gets its own process, since they fight over threads and GPUs."""

import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from fulltilt.bench.report import Rate
from fulltilt.bench.workloads import Evidence
from fulltilt.errors import FulltiltError, InputError
from fulltilt.hardware.cores import unbound

PEERS = {"tensorflow": "TensorFlow", "jax": "JAX"}
NO_DEVICE = 3  # an exit status

_MOST_SECONDS = 300


def installed_peers() -> list[str]:
    return [module for module in PEERS if importlib.util.find_spec(module)]


def run_peer(module: str, device: str, workload: str) -> tuple[Evidence, Rate, str]:
    """Also returns its version."""
    environment = os.environ | {"TF_FORCE_GPU_ALLOW_GROWTH": "true", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    with tempfile.TemporaryDirectory(prefix="fulltilt-") as folder:
        result = Path(folder, "result.npz")
        command = [sys.executable, "-P", "-m", __name__, module, device, workload, str(result)]
        try:
            with unbound():
                done = subprocess.run(command, env=environment, capture_output=True, timeout=_MOST_SECONDS, check=False)
        except subprocess.TimeoutExpired:
            raise FulltiltError(f"It did not finish in {_MOST_SECONDS} s.") from None
        if done.returncode == NO_DEVICE:
            raise InputError(f"{PEERS[module]} does not see {device}. `fulltilt doctor` may say why.")
        if done.returncode:
            last_line = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise FulltiltError(f"It ended with status {done.returncode}: {last_line}")
        with np.load(result) as found:
            evidence = Evidence(found["gradient"], found["losses"].tolist())
            value, low, high = found["rate"].tolist()
            return evidence, Rate(value, low, high, "samples/s"), str(found["version"])
