"""The flags of `fulltilt train`, which are the keywords of `fulltilt.train`. It imports no torch."""

import math
import os
from collections.abc import Sized
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import msgspec
from msgspec import Meta

from fulltilt.data.hints import Hints
from fulltilt.errors import InputError

Precision = Literal["float32", "fast", "bfloat16", "float16"]
Strategy = Literal["sync", "local-sgd", "hogwild", "parameter-server"]

_Count = Annotated[int, Meta(ge=1)]
_MAX_RATE = 1e36  # Adam's first step is ten times the rate, and must fit in float32
_DEMO_EPOCHS = 10  # fewer than the recipe's, to be done in well under a minute


@dataclass(frozen=True, kw_only=True)
class Options(Hints):
    """None leaves the choice to the recipe."""

    name: str = "run"  # of the data. Without `out`, the run is runs/NAME-N
    out: Path | None = None
    model: str | None = None
    pretrained: bool = False
    weights: Path | None = None
    from_: Path | None = None
    trust_code: bool = False
    balance: bool = False
    folds: Annotated[int, Meta(ge=2)] | None = None
    minutes: float | None = None
    epochs: _Count | None = None
    steps: _Count | None = None
    batch_size: _Count | None = None
    lr: float | None = None
    seed: Annotated[int, Meta(ge=0, lt=2**32)] = 0
    resume: bool = False
    checkpoint_every: _Count | None = None
    device: str = "auto"
    precision: Precision | None = None
    workers: _Count | None = None
    strategy: Strategy = "sync"
    threads: _Count | None = None

    @classmethod
    def of(cls, data: Any, *, demo: bool = False, **flags: Any) -> Self:
        if unknown := flags.keys() - {field.name for field in fields(cls)}:
            raise TypeError(f"train() has no keyword {min(unknown)!r}. Its keywords are the flags of `fulltilt train`.")
        if demo == (data is not None):
            raise InputError("Give either DATA or --demo.")
        given = {name: _plain(name, value) for name, value in flags.items() if value is not None}
        if isinstance(data, str | os.PathLike):
            given.setdefault("name", Path(data).resolve().name.lstrip(".").partition(".")[0] or "run")
        elif demo:
            given |= {"name": "demo"} | (
                {} if given.keys() & {"epochs", "steps", "minutes"} else {"epochs": _DEMO_EPOCHS}
            )
        try:
            return msgspec.convert(given, cls, dec_hook=lambda sort, value: sort(value))
        except msgspec.ValidationError as error:
            raise InputError(str(error).replace("`$.", "`") + ".") from None

    def __post_init__(self) -> None:
        if self.epochs is not None and self.steps is not None:
            raise InputError("Give --epochs or --steps, not both")
        if self.lr is not None and not 0 < self.lr <= _MAX_RATE:
            raise InputError(f"--lr must be above 0 and at most {_MAX_RATE:g}, such as 1e-3, not {self.lr}")
        if self.minutes is not None and not 0 < self.minutes < math.inf:
            raise InputError(f"--minutes must be above 0, not {self.minutes}")
        if self.from_ and (self.model or self.pretrained or self.weights or self.size):
            raise InputError(
                "--from brings its own network and size. Drop it, or --model, --pretrained, --weights and --size"
            )

    @property
    def plain_adam(self) -> bool:
        """Naming both the model and the rate asks for exactly that, with nothing of the recipe's added."""
        return self.model is not None and self.lr is not None

    @property
    def takes_steps(self) -> bool:
        """Whether a flag has a meaning only for a network that is trained step by step."""
        return any([self.epochs, self.steps, self.batch_size, self.lr, self.checkpoint_every, (self.workers or 1) > 1])

    @property
    def shapes_the_data(self) -> bool:
        """Whether a model or a run has a say in how the data is read."""
        return bool(self.pretrained or self.weights or self.resume or self.from_) or "timm:" in (self.model or "")


def _plain(name: str, value: Any) -> Any:
    """A column may be given by its number, and one column in place of a list."""
    are_several = isinstance(value, Sized) and not isinstance(value, str) and getattr(value, "ndim", 1) > 0
    several = list(map(str, value if are_several else [value]))
    if name == "group" and len(several) > 1:
        raise InputError("group takes a column's name. Give the data as a data frame, with the groups in a column.")
    if name in ("label", "group", "sheet", "device"):
        return ",".join(several)
    return several if name in ("use", "ignore", "category") else value.item() if hasattr(value, "item") else value
