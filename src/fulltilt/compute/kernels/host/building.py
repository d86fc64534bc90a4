"""From CUDA C to a shared library that holds one kernel."""

import json
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

from fulltilt.cache import compiled_file
from fulltilt.compute.kernels.device_code import needed_tokens
from fulltilt.compute.kernels.host.compiler import Compiler, CompilerError
from fulltilt.compute.kernels.host.libraries import GROUPS, headers_to_include, threads_may_wait
from fulltilt.compute.kernels.host.messages import Listing
from fulltilt.compute.kernels.host.preprocessing import preprocess
from fulltilt.compute.kernels.host.rewriting import rewrite
from fulltilt.compute.kernels.host.subset import first_refused
from fulltilt.compute.kernels.includes import system_headers
from fulltilt.compute.kernels.program import Prototype, Source
from fulltilt.compute.kernels.tokens import Token, line_directive, render, tokenize
from fulltilt.errors import InputError


def kernel_library(compiler: Compiler, source: Source, prototype: Prototype, *, check: bool) -> Path:
    def build(library: Path) -> None:
        listing = Listing(source, prototype)
        whole: list[Token] = []
        tokens: list[Token] = []
        try:
            with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
                preprocessed = preprocess(compiler, source, prototype, Path(scratch))
            named = " ".join([prototype.name, *(constant.name for constant in prototype.constants)])
            whole = list(tokenize(preprocessed))
            tokens = needed_tokens(whole, re.findall(r"\w+", named), namespaces=[GROUPS])
            if unclosed := _unclosed_brace(tokens):
                raise InputError(listing.quote(unclosed.file, unclosed.line, "this `{` is never closed. Add a `}`."))
            if refused := first_refused(tokens):
                raise InputError(listing.quote(refused[0].file, refused[0].line, refused[1]))
            rewrite(tokens, check=check)
            code = _preamble(tokens, system_headers(source, prototype), check) + render(tokens)
            compiler.build_kernel(code + _entry(tokens, prototype), library, check=check)
        except CompilerError as error:
            raise InputError(listing.explain(str(error), tokens, whole)) from None

    return compiled_file(["host kernel", *compiler.key, source.name, source.text, repr(prototype), str(check)], build)


def _unclosed_brace(tokens: Sequence[Token]) -> Token | None:
    """The compiler would blame the code that we add after it."""
    opened = []
    for token in tokens:
        if token.text == "{":
            opened.append(token)
        elif token.text == "}":
            del opened[-1:]
    return opened[0] if opened else None


def _preamble(tokens: Sequence[Token], included: set[str], check: bool) -> str:
    words = {token.text for token in tokens}
    lines = [f"#define FULLTILT_CHECK {check:d}", f"#define FULLTILT_WAITS {threads_may_wait(words):d}"]
    lines.append(f"#define FULLTILT_BOUNDED {'__launch_bounds__' in words:d}")
    return "\n".join([*lines, *(f"#include <{name}>" for name in headers_to_include(words, included))])


def _entry(tokens: Sequence[Token], prototype: Prototype) -> str:
    names = "".join(f"{json.dumps(each.name)}, " for each in prototype.parameters)
    constants = "".join(f"fulltilt::describe_constant(::{each.name}), " for each in prototype.constants)
    prints = any(token.text == "printf" for token in tokens)
    return f"""{line_directive("<entry>", 1)}
        #pragma pack()
        static const char* const fulltilt_names[] = {{{names}""}};
        static const fulltilt::Constant fulltilt_constants[] = {{{constants}{{}}}};
        extern "C" __attribute__((visibility("default"))) fulltilt::Kernel* fulltilt_kernel() {{
          return fulltilt::Entry<&::{prototype.name} >::describe(fulltilt_names, fulltilt_constants, {prints:d});
        }}
    """
