"""Messages that show the user's own line."""

import re
from collections.abc import Iterator, Sequence
from itertools import takewhile

from fulltilt.compute.kernels.host.libraries import STANDARD
from fulltilt.compute.kernels.host.subset import first_unknown, header_that_declares, undeclared_names
from fulltilt.compute.kernels.includes import about_missing_headers, system_headers
from fulltilt.compute.kernels.program import Prototype, Source
from fulltilt.compute.kernels.splitting import split
from fulltilt.compute.kernels.tokens import Token

MOST_ERRORS = 5
_DIAGNOSTIC = re.compile(
    r"^(?P<file>.+?):(?P<line>\d+):(?:\d+:)? +"
    r"(?:(?:fatal )?error: (?P<error>.*)|(?P<caller>required (?:from|by) .*)|(?P<note>note: .*))$",
    re.MULTILINE,
)
_OUR_REFUSAL = re.compile(r'the CPU does not run [^"]*')  # the text of a static_assert
_UNDEFINED = re.compile(r"undefined reference to [`'](.*)'|\"(.*)\", referenced from")


class Listing:
    """The lines of the source and of its headers."""

    def __init__(self, source: Source, prototype: Prototype) -> None:
        self._source, self._kernel = source, prototype.name
        self._headers, self._included = dict(prototype.headers), system_headers(source, prototype)
        self._texts = {**self._headers, source.name: source.text}

    def quote(self, file: str, line: int, message: str) -> str:
        lines = self._texts.get(file, "").split("\n")
        if file not in self._texts or not 0 < line <= len(lines):
            return f"{self._source.name}: {message}"
        return f"{file}:{line}: {message}\n    {lines[line - 1].strip()[:200]}"

    def explain(self, printed: str, tokens: Sequence[Token], whole: Sequence[Token]) -> str:
        """From what the compiler printed about `tokens`, which are the kernel's part of the `whole` file."""
        errors = self._errors(printed)
        for file, line, complaint in errors:
            if asserted := _OUR_REFUSAL.search(complaint):
                return self.quote(file, line, f"{asserted[0]}.")
            if refusal := first_unknown(tokens, file, line, complaint):
                return self.quote(file, line, refusal)
        own = [error for error in errors if error[0] in self._texts] or errors[:1]
        details = [self.quote(file, line, f"error: {complaint}") for file, line, complaint in own[:MOST_ERRORS]]
        if undefined := _UNDEFINED.search(printed):
            details = [f"{undefined[1] or undefined[2]} is declared but not defined. Include its definition."]
        if unknown := set().union(*(undeclared_names(complaint) for *_, complaint in own)):
            details += self._why_unknown(unknown, tokens, whole)
        lines = [f"{self._kernel} does not compile for the CPU.", *(details or [printed.strip()[-2000:]])]
        return "\n".join(lines) + about_missing_headers(self._source, self._headers)

    def _why_unknown(self, unknown: set[str], tokens: Sequence[Token], whole: Sequence[Token]) -> Iterator[str]:
        kept, words = set(tokens), {token.text for token in tokens}
        left_out = split([token for token in whole if token not in kept])
        for_the_host = unknown.intersection(name.text for each in left_out for name in each.names)
        if for_the_host:
            yield (
                "A kernel sees only the functions and variables that are marked __device__. "
                f"These are not: {', '.join(sorted(for_the_host))}."
            )
        for name in sorted(unknown - for_the_host):
            if (header := header_that_declares(name, words)) and header not in self._included:
                yield f"`{name}` needs `#include <{header}>`."
        if "std" in unknown:
            usable = ", ".join(f"<{name}>" for name in sorted({*STANDARD, "cmath", "type_traits", "utility"}))
            yield f"Of the C++ standard library, a kernel on the CPU can include and use only {usable}."

    def _errors(self, printed: str) -> list[tuple[str, int, str]]:
        """An error in a template or macro of ours is put at the user's line that led to it."""
        found = list(_DIAGNOSTIC.finditer(printed))
        errors = []
        for position, error in enumerate(found):
            if error["error"]:
                # GCC gives the chain of callers before the error, and Clang after it. Both start from the innermost.
                before = [*takewhile(lambda each: each["caller"], reversed(found[:position]))][::-1]
                after = takewhile(lambda each: each["note"], found[position + 1 :])
                place = next((each for each in [error, *before, *after] if each["file"] in self._texts), error)
                errors.append((place["file"], int(place["line"]), error["error"]))
        return list(dict.fromkeys(errors))
