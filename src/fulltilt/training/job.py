"""What is to be trained, and how. Every worker gets the same."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real

from torch import nn
from torch.optim import Optimizer

from fulltilt.errors import InputError
from fulltilt.training.batches.data import Data
from fulltilt.training.batches.plan import Plan
from fulltilt.training.callbacks import Callback
from fulltilt.training.early_stopping import EarlyStopping, unknown_metric
from fulltilt.training.schedule import SchedulerFactory
from fulltilt.training.step.losses import Loss
from fulltilt.training.step.metrics import Metric

OptimizerFactory = Callable[[list[nn.Parameter]], Optimizer | Sequence[Optimizer]]


@dataclass(frozen=True, kw_only=True)
class Job:
    """`fit` describes the settings."""

    model: nn.Module
    train: Data
    val: Data | None = None
    plan: Plan
    loss: Loss
    optimizer: OptimizerFactory
    scheduler: SchedulerFactory | None = None
    clip_norm: float | None = None
    micro_batch_size: int | None = None
    max_seconds: float | None = None
    metrics: Mapping[str, Metric] = field(default_factory=dict)
    callbacks: Sequence[Callback] = ()
    strategy: str = "sync"
    precision: str = "float32"
    checkpoint_every: int | None = None
    names_frozen_layers: bool = True  # in case the caller forgot model.train()

    def __post_init__(self) -> None:
        require_counts(checkpoint_every=self.checkpoint_every)
        for name, value in {"clip_norm": self.clip_norm, "max_seconds": self.max_seconds}.items():
            if value is not None and not (isinstance(value, Real) and value > 0):
                raise InputError(f"{name} must be a number above 0, not {value!r}.")
        if not callable(self.loss):
            raise InputError(f"`loss` must be a function such as F.cross_entropy, or None, not {self.loss!r}.")
        if not callable(self.optimizer):
            raise InputError(
                f"`optimizer` must make the optimizer, since each worker needs its own. In place of this "
                f"{type(self.optimizer).__name__}, pass a function such as "
                "`lambda params: torch.optim.SGD(params, 0.1)`."
            )
        self._check_metrics()
        self._check_callbacks()

    @property
    def metric_names(self) -> list[str]:
        """The keys that an epoch's `metrics` can have."""
        validated = dict.fromkeys(["loss", "accuracy", *self.metrics]) if self.val else {}
        return ["train_loss", *(f"val_{name}" for name in validated)]

    def _check_metrics(self) -> None:
        metrics = self.metrics
        if not isinstance(metrics, Mapping) or not all(isinstance(k, str) and callable(v) for k, v in metrics.items()):
            raise InputError('`metrics` must name functions, as in {"f1": lambda outputs, targets: ...}.')
        if metrics and self.val is None:
            raise InputError("`metrics` are measured on the validation data. Pass `val` too.")
        if "loss" in metrics:
            raise InputError('A metric cannot be called "loss", since val_loss is that of `loss`. Rename it.')

    def _check_callbacks(self) -> None:
        if not isinstance(self.callbacks, Sequence) or not all(isinstance(c, Callback) for c in self.callbacks):
            raise InputError("`callbacks` must be a list of fulltilt.Callback objects, such as [ft.EarlyStopping()].")
        for callback in self.callbacks:
            if isinstance(callback, EarlyStopping) and callback.monitor not in self.metric_names:
                raise unknown_metric(callback.monitor, self.metric_names)


def require_counts(**settings: object) -> None:
    for name, value in settings.items():
        if value is not None and not (isinstance(value, Integral) and int(value) >= 1):
            raise InputError(f"{name} must be a whole number of at least 1, not {value!r}.")
