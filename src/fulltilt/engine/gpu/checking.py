"""What both graphs use to check themselves, and to know when to stop trying."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from fulltilt.engine.fallback import FallbackError
from fulltilt.engine.gpu.recorder import are_graphs_allowed
from fulltilt.engine.saved_tensors import SavedTensors
from fulltilt.errors import describe

log = logging.getLogger(__name__)

WORTHWHILE_REPLAYS = 20
MOST_WASTED_ATTEMPTS = 4


class Attempts:
    """Decides when to record: once steps have been alike for a while, and until graphs prove unusable or brief."""

    def __init__(self, subject: str, warm_up_steps: int) -> None:
        self.replays = 0  # of the present graph
        self._subject, self._warm_up_steps = subject, warm_up_steps
        self._given_up = not are_graphs_allowed()
        self._latest: object = None
        self._repeats = self._wasted = 0

    def is_due(self, key: object) -> bool:
        self._repeats = self._repeats + 1 if key == self._latest else 0
        self._latest = key
        return self._repeats >= self._warm_up_steps and not self._given_up

    def start_over(self, reason: str) -> None:
        self._wasted = self._wasted + 1 if self.replays < WORTHWHILE_REPLAYS else 0
        self._latest, self.replays = None, 0
        if self._wasted == MOST_WASTED_ATTEMPTS:
            self.give_up(reason)

    def note_replay(self) -> None:
        self._latest = None
        self.replays += 1

    def give_up(self, reason: str) -> None:
        self._given_up = True
        log.warning("%s without a CUDA graph, which may be slower: %s.", self._subject, reason.rstrip("."))

    @contextmanager
    def giving_up_on_failure(self) -> Iterator[None]:
        """For work that the step can do without, so whatever goes wrong in it, running out of memory included."""
        try:
            yield
        except Exception as error:
            self.give_up(str(error) if isinstance(error, FallbackError) else f"recording failed. {describe(error)}")


class Snapshot:
    """Copies of tensors, and the state of the device's generator."""

    def __init__(self, tensors: Iterable[Tensor], generator: torch.Generator) -> None:
        detached = [tensor.detach() for tensor in tensors]
        self._saved = SavedTensors(lambda: enumerate(detached))
        self._saved.save()
        self._generator, self._generator_state = generator, generator.get_state()

    def restore(self) -> None:
        self._generator.set_state(self._generator_state)
        self._saved.restore()

    def require_match(self, tolerance: float) -> None:
        if not torch.equal(self._generator.get_state(), self._generator_state):
            raise FallbackError("a replay drew other random numbers than an ordinary step")
        for tensor, copy in self._saved.with_copies():
            require_close([tensor], [copy], tolerance)


def require_close(replayed: Sequence[Tensor], wanted: Sequence[Tensor], tolerance: float) -> None:
    """Each is judged by its own norm, or by a hundredth of the largest: some gradients are nothing but rounding."""
    largest = max(map(_norm, wanted), default=0.0)
    for ours, theirs in zip(replayed, wanted, strict=True):
        allowed = tolerance * max(_norm(theirs), largest / 100)
        differing = (ours != theirs) & ~(ours.isnan() & theirs.isnan())
        is_rounded = theirs.is_floating_point() or theirs.is_complex()
        if differing.any() and not (is_rounded and _norm((ours - theirs)[differing], finite=False) <= allowed):
            raise FallbackError("a replay gave other results than an ordinary step")


def _norm(tensor: Tensor, finite: bool = True) -> float:
    values = tensor.abs().double() if tensor.is_complex() else tensor.double()
    return float((values.nan_to_num(0, 0, 0) if finite else values).norm())
