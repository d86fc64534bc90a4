"""What discovery is asked for."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Self

from fulltilt.data.formats.archives import shown
from fulltilt.data.formats.endings import Kind
from fulltilt.data.formats.tables import read_cells
from fulltilt.data.hints import Hints
from fulltilt.data.numbers import Mark
from fulltilt.data.origin import Origin
from fulltilt.data.table import SEPARATOR_NAMES, Dialect, Table
from fulltilt.errors import InputError

logger = logging.getLogger(__name__)

_TABLE_FLAGS = ("label", "separator", "decimal", "header", "encoding", "sheet", "use", "ignore", "category", "window")
_SEPARATORS = {word: mark for mark, word in SEPARATOR_NAMES.items()} | {"\\t": "\t"}
_DECIMALS: dict[str | None, Mark | None] = {None: None, ",": ",", "comma": ",", ".": ".", "point": ".", "dot": "."}


class NoLabelsError(InputError):
    """Data that can be predicted, but neither trained on nor scored."""


@dataclass(frozen=True)
class Request:
    hints: Hints
    purpose: Literal["train", "score", "predict"] = "train"
    known: Origin | None = None  # to score or to predict: how the model's training data was read
    earlier: Origin | None = None  # to train: the same, for a model that is trained further

    @property
    def kind(self) -> Kind | None:
        return self.known.kind if self.known else self.hints.kind

    @property
    def needs_labels(self) -> bool:
        return self.purpose != "predict"

    @property
    def window(self) -> int | None:
        origin = self.known or self.earlier
        return self.hints.window or (origin.shape[1] if origin and origin.windowed else None)

    def to_score(self, known: Origin) -> Self:
        """For the held-out files of a training set."""
        return replace(self, purpose="score", known=known)

    def read_cells(self, path: Path) -> Table:
        """A later file may be written differently, so the training file's form only settles doubts."""
        return (
            read_cells(path, Dialect(), self.known.dialect) if self.known else read_cells(path, self._given, Dialect())
        )

    def require_kind(self, source: object, *kinds: Kind) -> None:
        if self.known and self.known.kind not in kinds:
            raise InputError(f"{source} holds no {self.known.kind} data. Give the kind that the model was trained on.")
        if self.kind not in (None, *kinds):
            raise InputError(
                f"{source} cannot be read as {self.kind} data. Leave out --kind, or give {' or '.join(kinds)}."
            )

    def warn_of_unused_flags(self, source: str | Path, content: str, *used: str) -> None:
        given = {name: getattr(self.hints, name) for name in _TABLE_FLAGS if name not in used and not self.known}
        if flags := [f"--{'no-' * (value is False)}{name}" for name, value in given.items() if value not in (None, ())]:
            logger.warning(
                f"{shown(source)} holds {content}, so these flags have no effect: {', '.join(flags)}. Drop them."
            )

    @property
    def _given(self) -> Dialect:
        hints = self.hints
        separator = hints.separator and _SEPARATORS.get(hints.separator.lower(), hints.separator)
        if separator is not None and (len(separator.encode()) != 1 or separator in '"\r\n'):
            raise InputError(f"--separator takes one character, or one of {', '.join(SEPARATOR_NAMES.values())}.")
        if hints.decimal not in _DECIMALS:
            raise InputError(f"--decimal takes a point or a comma, not {hints.decimal!r}.")
        return Dialect(separator, _DECIMALS[hints.decimal], None, hints.encoding, hints.sheet)
