"""Train PyTorch networks at the full speed of the hardware at hand."""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"
__all__ = [
    "Callback",
    "EarlyStopping",
    "Kernel",
    "TrainStep",
    "accelerate",
    "devices",
    "explain",
    "fit",
    "gather",
    "load",
    "to_device",
    "train",
]

if TYPE_CHECKING:
    from fulltilt.compute.array import gather, to_device
    from fulltilt.compute.devices import devices
    from fulltilt.compute.kernels.kernel import Kernel
    from fulltilt.engine.accelerate import accelerate
    from fulltilt.engine.explain import explain
    from fulltilt.engine.step import TrainStep
    from fulltilt.tasks.loading import load
    from fulltilt.tasks.train import train
    from fulltilt.training.callbacks import Callback
    from fulltilt.training.early_stopping import EarlyStopping
    from fulltilt.training.fit import fit

# Imported on first use: torch takes seconds to load, and `--help` must work even where it is broken.
_MODULE_OF = {
    "Callback": "fulltilt.training.callbacks",
    "EarlyStopping": "fulltilt.training.early_stopping",
    "Kernel": "fulltilt.compute.kernels.kernel",
    "TrainStep": "fulltilt.engine.step",
    "accelerate": "fulltilt.engine.accelerate",
    "devices": "fulltilt.compute.devices",
    "explain": "fulltilt.engine.explain",
    "fit": "fulltilt.training.fit",
    "gather": "fulltilt.compute.array",
    "load": "fulltilt.tasks.loading",
    "to_device": "fulltilt.compute.array",
    "train": "fulltilt.tasks.train",
}

if not TYPE_CHECKING:  # so that type checkers still report a misspelt name

    def __getattr__(name: str) -> object:
        if name not in _MODULE_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_MODULE_OF[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
