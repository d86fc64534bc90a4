"""Runs the user's callbacks so that all workers, and a resumed run, stay in step."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

from fulltilt.engine.modes import is_wholly_in_eval, modes_of, restore_modes
from fulltilt.training.batches.plan import Plan
from fulltilt.training.callbacks import Callback, Training
from fulltilt.training.runtime import derived_seed, reseed
from fulltilt.training.workers.process_group import ProcessGroup

_HOOKS = ("on_train_start", "on_step_end", "on_epoch_end", "on_train_end")


class UserCallbacks(Callback):
    def __init__(
        self,
        callbacks: Sequence[Callback],
        plan: Plan,
        group: ProcessGroup,
        stored: dict[str, Any],
        make_whole: Callable[[], None],
    ) -> None:
        """`make_whole` brings the gradients and the optimizer up to date on this worker."""
        self._plan, self._group, self._stored, self._make_whole = plan, group, stored, make_whole
        self._by_name, counts = dict[str, Callback](), Counter[str]()
        for callback in callbacks:
            counts[kind := type(callback).__name__] += 1
            self._by_name[f"{kind} {counts[kind]}"] = callback
        self._stop_reason: str | None = None
        self._hooks_in_use: set[str] = set()

    @property
    def watches_steps(self) -> bool:
        return "on_step_end" in self._hooks_in_use

    def on_train_start(self, training: Training) -> None:
        # On any worker, since a script under a launcher may give a callback to the first one alone.
        own = (any(_overrides(callback, hook) for callback in self._by_name.values()) for hook in _HOOKS)
        with self._group.watchdog.patient():
            self._hooks_in_use = set(compress(_HOOKS, self._group.all_reduce_scalars(*own)))
        self._call("on_train_start", training)
        stored, self._stored = self._stored, {}
        for name, state in stored.get("states", {}).items():
            if name in self._by_name and state:
                self._by_name[name].load_state_dict(state)
        is_stopped = bool(stored.get("stop_reason")) and stored["stopped_with"] == self._circumstances()
        if self._group.all_reduce_scalars(is_stopped and training.rank == 0)[0]:
            training.stop(stored["stop_reason"])

    def on_step_end(self, training: Training) -> None:
        self._call("on_step_end", training)

    def on_epoch_end(self, training: Training) -> None:
        self._call("on_epoch_end", training)

    def on_train_end(self, training: Training) -> None:
        self._call("on_train_end", training)

    def state_dict(self) -> dict[str, Any]:
        states = {name: callback.state_dict() for name, callback in self._by_name.items()}
        return {"states": states, "stop_reason": self._stop_reason, "stopped_with": self._circumstances()}

    def _circumstances(self) -> list[object]:
        """A run that a callback stopped stays stopped until one of these changes."""
        return [self._plan.steps or self._plan.epochs, sorted(self._by_name)]

    def _call(self, hook: str, training: Training) -> None:
        if hook not in self._hooks_in_use:
            return
        modes, earlier_reason, training.stop_reason = modes_of(training.model), training.stop_reason, None
        reseed(derived_seed(self._plan.seed, hook, training.step), self._group.device)
        with self._group.watchdog.patient():
            self._make_whole()
            for callback in self._by_name.values():
                getattr(callback, hook)(training)
            if self._group.all_reduce_scalars(training.stop_reason is not None)[0]:
                self._stop_reason = next(filter(None, self._group.all_gather(training.stop_reason)))
        training.stop_reason = self._stop_reason or earlier_reason
        if not training.model.training and is_wholly_in_eval(training.model):  # it made some predictions
            restore_modes(modes)


def _overrides(callback: Callback, hook: str) -> bool:
    return getattr(getattr(callback, hook), "__func__", None) is not getattr(Callback, hook)
