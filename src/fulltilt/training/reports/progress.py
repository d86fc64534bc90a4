"""The progress of training, on stderr."""

import time
from datetime import timedelta
from typing import Self

from fulltilt.progress import ProgressBar
from fulltilt.training.batches.plan import Plan
from fulltilt.training.callbacks import Callback, Training
from fulltilt.training.runs.history import History

_MAX_EPOCH_LINES = 20
_STEPS_IN_LOSS = 50
_WORDS = {"train_loss": "loss", "val_loss": "validation loss"}


class ProgressReport(Callback):
    def __init__(self, plan: Plan, history: History, heading: list[str]) -> None:
        self._plan, self._heading = plan, heading
        self._resumed_step = len(history.losses)
        self._bar = ProgressBar(plan.steps)
        self._console = self._bar.console
        self._first_step, self._first_step_at, self._first_samples = 0, 0.0, 0

    def __enter__(self) -> Self:
        self._console.print("\n".join(self._heading))
        if self._resumed_step:
            self._console.print(f"Resuming after step {_out_of(self._resumed_step, ' of ', self._plan.steps)}.")
        if self._plan.order.merges_last_sample:
            self._console.print("One sample is left over in each epoch, and joins the last batch.")
        if self._bar.is_drawn:
            self._bar.show(self._resumed_step, "preparing the model")
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    def on_step_end(self, training: Training) -> None:
        history, step, now = training.history, training.step, time.perf_counter()
        if not self._first_step:  # it includes planning and warm-up, so speed is measured from its end
            self._first_step, self._first_step_at, self._first_samples = step, now, history.samples
        elif training.ends_run or self._bar.is_due:
            self._bar.show(step, self._status(history, now - self._first_step_at))

    def _status(self, history: History, seconds: float) -> str:
        step, steps = len(history.losses), self._plan.steps
        recent = history.losses[-_STEPS_IN_LOSS:]
        speed = (history.samples - self._first_samples) / seconds
        status = f"step {_out_of(step, '/', steps)}  loss {sum(recent) / len(recent):.4g}  {speed:,.0f} samples/s"
        if steps is None:
            return status
        return f"{status}  {timedelta(seconds=round(seconds / (step - self._first_step) * max(0, steps - step)))} left"

    def on_epoch_end(self, training: Training) -> None:
        epoch, epochs = training.history.epochs[-1], self._plan.expected_epochs
        is_last = training.ends_run or training.stop_reason
        if epochs and not is_last and epoch.epoch % -(-epochs // _MAX_EPOCH_LINES):
            return
        line = f"epoch {_out_of(epoch.epoch, '/', epochs)}"
        for name, value in epoch.metrics.items():
            is_share = name == "val_accuracy" and value <= 1
            line += f"  {_WORDS.get(name, name.removeprefix('val_'))} {value:{'.2%' if is_share else '.4g'}}"
        self._console.print(line)

    def on_train_end(self, training: Training) -> None:
        if training.stop_reason:
            self._console.print(f"Stopped after step {training.step:,}: {training.stop_reason}.")


def _out_of(done: int, word: str, total: int | None) -> str:
    return f"{done:,}" if total is None else f"{done:,}{word}{total:,}"
