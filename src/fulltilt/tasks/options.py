"""What the user asked `fulltilt train` for. It needs no torch, so that bad data is refused before that is imported."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class Options:
    """None leaves the choice to the recipe."""

    model: str | None = None
    pretrained: bool = False
    weights: Path | None = None
    earlier_run: Path | None = None
    trust_code: bool = False
    balance: bool = False
    epochs: int | None = None
    steps: int | None = None
    deadline: float | None = None  # on the clock of time.perf_counter
    batch_size: int | None = None
    learning_rate: float | None = None
    seed: int = 0
    out: Path | None = None
    name: str = "run"  # without `out`, the run is runs/NAME-N
    strategy: str = "sync"
    precision: str | None = None
    resume: bool = False
    checkpoint_every: int | None = None

    @property
    def plain_adam(self) -> bool:
        """Naming both the model and the rate asks for exactly that, with nothing of the recipe's added."""
        return self.model is not None and self.learning_rate is not None

    @property
    def shapes_the_data(self) -> bool:
        """Whether a model or a run has a say in how the data is read."""
        return self.pretrained or self.resume or self.earlier_run is not None or "timm:" in (self.model or "")
