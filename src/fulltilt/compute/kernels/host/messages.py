"""Messages that show the user's own line."""

import re
from collections.abc import Sequence

from fulltilt.compute.kernels.host.subset import first_unknown
from fulltilt.compute.kernels.program import Prototype, Source
from fulltilt.compute.kernels.tokens import Token

MOST_ERRORS = 5
_DIAGNOSTIC = re.compile(
    r"^(?P<file>.+?):(?P<line>\d+):(?:\d+:)? +(?:(?:fatal )?error: (?P<error>.*)|required from here|note: .*)$",
    re.MULTILINE,
)
_UNDEFINED = re.compile(r"undefined reference to [`'](.*)'|\"(.*)\", referenced from")


class Listing:
    """The lines of the source and of its headers."""

    def __init__(self, source: Source, prototype: Prototype) -> None:
        self._source, self._kernel = source, prototype.name
        self._texts = {**dict(prototype.headers), source.name: source.text}

    def quote(self, file: str, line: int, message: str) -> str:
        lines = self._texts.get(file, "").split("\n")
        if file not in self._texts or not 0 < line <= len(lines):
            return f"{self._source.name}: {message}"
        return f"{file}:{line}: {message}\n    {lines[line - 1].strip()[:200]}"

    def explain(self, printed: str, tokens: Sequence[Token]) -> str:
        """From what the compiler printed."""
        errors = self._errors(printed)
        for file, line, complaint in errors:
            if refusal := first_unknown(tokens, file, line, complaint):
                return self.quote(file, line, refusal)
        own = [error for error in errors if error[0] in self._texts] or errors[:1]
        details = [self.quote(file, line, f"error: {complaint}") for file, line, complaint in own[:MOST_ERRORS]]
        if undefined := _UNDEFINED.search(printed):
            details = [f"{undefined[1] or undefined[2]} is declared but not defined. Include its definition."]
        if any(re.search(r"not declared|undeclared", complaint) for *_, complaint in own):
            details.append("A kernel sees only the functions and variables that are marked __device__.")
        return "\n".join([f"{self._kernel} does not compile for the CPU.", *(details or [printed.strip()[-2000:]])])

    def _errors(self, printed: str) -> list[tuple[str, int, str]]:
        """An error in a template or macro of ours is put at the user's line that led to it."""
        found = [(each["file"], int(each["line"]), each["error"]) for each in _DIAGNOSTIC.finditer(printed)]
        errors = []
        for position, (*_, complaint) in enumerate(found):
            if complaint:
                # GCC gives that line just before the error, and Clang just after it.
                near = [each for each in found[max(position - 1, 0) : position + 4] if not each[2]]
                place = next((each for each in [found[position], *near] if each[0] in self._texts), found[position])
                errors.append((place[0], place[1], complaint))
        return list(dict.fromkeys(errors))
