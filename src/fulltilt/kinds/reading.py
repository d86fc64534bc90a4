"""From what a user gives to samples, by way of a manifest."""

import logging
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fulltilt.data.discovery.discover import discover
from fulltilt.data.discovery.request import Request
from fulltilt.data.formats.endings import FILE_KINDS
from fulltilt.data.hints import Hints
from fulltilt.data.manifest import Inputs, Manifest, Values
from fulltilt.data.samples import Samples
from fulltilt.data.terms import SPLITS, Array, Split
from fulltilt.errors import InputError
from fulltilt.kinds.decoding import decode_all, identity_of, states_of
from fulltilt.kinds.encoding import Encoding, Squares, encoding_class

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class DataSet:
    """Divided as its author divided it."""

    encoding: Encoding
    splits: dict[Split, Samples]


def read_to_train(
    data: Any, hints: Hints, earlier: Encoding | None = None, squares: Squares | None = None, network: str | None = None
) -> DataSet:
    """`earlier` is that of a model that is to be trained further."""
    if earlier and hints.task is None and hints.label is None and earlier.origin.label_format.task != "classification":
        hints = replace(hints, task=earlier.origin.label_format.task)
    manifest = discover(data, Request(hints, earlier=earlier.known if earlier else None), "data")
    train, kind = manifest.of_split("train"), manifest.origin.kind
    if earlier and earlier.kind == kind:
        encoding = earlier.for_more_data(train)
    else:
        encoding = encoding_class(kind).learn(train, squares or hints.size, network)
    reader = _Reader(encoding)
    return DataSet(
        encoding, {split: reader.samples(part, split) for split in SPLITS if (part := manifest.of_split(split))}
    )


def read_to_score(data: Any, encoding: Encoding) -> Samples:
    """Of a data set with splits, the test split."""
    manifest = discover(data, Request(Hints(), "score", encoding.known))
    return _Reader(encoding).samples(manifest, SPLITS[manifest.splits[0]])


def read_to_predict(data: Any, encoding: Encoding, name: str = "input") -> Samples:
    """In their order. They need no labels."""
    return _Reader(encoding).samples(discover(data, Request(Hints(), "predict", encoding.known), name), "predict")


class _Reader:
    def __init__(self, encoding: Encoding) -> None:
        self._encoding, self._encoded = encoding, dict[int, Array]()  # several splits may lie in one array

    def samples(self, manifest: Manifest, purpose: str) -> Samples:
        parts = [self._part(inputs, rows, purpose) for inputs, rows in manifest.parts()]
        inputs, rows, _ = parts[0]
        if len(parts) > 1:
            inputs = np.concatenate([values[rows] for values, rows, _ in parts])
            rows = np.arange(len(inputs))
        manifest = manifest.select(np.concatenate([is_read for _, _, is_read in parts]))
        return Samples(replace(manifest, origin=self._encoding.known), inputs, rows, self._encoding.expand)

    def _part(self, inputs: Inputs, rows: Array, purpose: str) -> tuple[Array, Array, Array]:
        """An array, its rows that are wanted, and which of the wanted inputs could be read."""
        encoding, is_read = self._encoding, np.ones(len(rows), bool)
        if isinstance(inputs, Values) and not isinstance(inputs.values[0], bytes):
            if id(inputs) not in self._encoded:
                self._encoded[id(inputs)] = encoding.from_values(inputs)
            return self._encoded[id(inputs)], rows, is_read
        settings = {key: value for key, value in vars(encoding).items() if key != "origin"}
        source = f"{identity_of(inputs)} {purpose} {settings}"
        decoded, unreadable = decode_all(
            source,
            lambda: states_of(inputs, rows),
            len(rows),
            lambda index: encoding.from_file(inputs.content(rows[index]), is_to_predict=purpose == "predict"),
        )
        causes = [f"{inputs.address(rows[index])}: {cause}" for index, cause in unreadable.items()]
        if causes and (purpose == "predict" or not len(decoded)):
            raise InputError(
                f"These {FILE_KINDS[encoding.kind]} cannot be read: {'; '.join(causes)}. Replace or remove them."
            )
        if causes:
            logger.warning(
                "\n  ".join([f"Left out {len(causes):,} of {len(rows):,} files, which cannot be read:", *causes])
            )
            is_read[list(unreadable)] = False
        return decoded, np.arange(len(decoded)), is_read
