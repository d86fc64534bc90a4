"""A kernel's source as tokens, with its comments gone and its macros and own headers expanded."""

import io
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import pcpp

from fulltilt.compute.kernels.program import Source
from fulltilt.compute.kernels.source import read_text
from fulltilt.compute.kernels.tokens import Token, tokenize
from fulltilt.errors import InputError

Tokens = list[str]

MOST_EXPANSIONS = 20_000

_PREDEFINED = {
    "cuda": ["__CUDACC__ 1", "__CUDA_ARCH__ 750", "__cplusplus 201703L"],
    "opencl": ["__OPENCL_VERSION__ 120", "__OPENCL_C_VERSION__ 120"],
}


def tokenise(text: str) -> Tokens:
    return [token.text for token in tokenize(text)]


def preprocess(source: Source, defined: Iterable[str] = ()) -> tuple[list[Token], dict[str, str]]:
    """The tokens, and the text of each included file by its path. What is not beside the source is left out."""
    preprocessor = _Preprocessor(source)
    for definition in [*_PREDEFINED[source.language], *defined]:
        preprocessor.define(definition)
    pieces = []
    try:
        preprocessor.parse(source.text, str((source.folder or Path()) / Path(source.name).name))
        while token := preprocessor.token():
            pieces.append(token.value)
    except InputError:
        raise
    except RecursionError:
        raise InputError(f"{source.name} includes itself or nests too deeply. Add `#pragma once`.") from None
    except Exception as error:  # pcpp has no error of its own for a malformed directive
        raise InputError(f"{source.name} has a directive or macro that cannot be read ({error}). Correct it.") from None
    return list(tokenize("".join(pieces))), preprocessor.headers


class _Preprocessor(pcpp.Preprocessor):  # type: ignore[misc]
    """Quiet about most faults, which the compiler will explain better."""

    def __init__(self, source: Source) -> None:
        super().__init__()
        self.headers: dict[str, str] = {}
        self._name, self._expanded = source.name, 0
        if source.folder is not None:
            self.add_path(str(source.folder))

    def expand_macros(self, tokens: list[Any], expanding_from: Sequence[str] = ()) -> Any:
        self._expanded += bool(expanding_from)
        if self._expanded > MOST_EXPANSIONS:
            raise InputError(f"{self._name} expands more than {MOST_EXPANSIONS:,} macros, the limit. Split it.")
        return super().expand_macros(tokens, list(expanding_from))

    def on_file_open(self, is_system_include: bool, path: str) -> io.StringIO:
        if not Path(path).is_file():
            raise FileNotFoundError(path)
        self.headers[path] = read_text(Path(path))
        return io.StringIO(self.headers[path])

    def on_include_not_found(self, *_: object) -> None:
        raise pcpp.OutputDirective(pcpp.Action.IgnoreAndRemove)

    def on_directive_unknown(self, *_: object) -> bool:
        return True

    def on_error(self, *_: object) -> None:
        pass
