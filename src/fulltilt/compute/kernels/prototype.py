"""Reads the prototype of a kernel in CUDA C or OpenCL C. Each back end then has its compiler confirm the reading."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from fulltilt.compute.kernels.c_types import Lookup, UnsupportedTypeError, declared
from fulltilt.compute.kernels.declarations import (
    Declaration,
    Scope,
    closing_of,
    declarations,
    split,
    template_head,
    whole_number,
)
from fulltilt.compute.kernels.includes import about_missing_headers
from fulltilt.compute.kernels.preprocessing import Tokens, preprocess, tokenise
from fulltilt.compute.kernels.program import Constant, Parameter, Prototype, Source
from fulltilt.errors import InputError

_MARKERS = {"cuda": {"__global__"}, "opencl": {"__kernel", "kernel"}}
_WIDE_CAST = re.compile(r"(?:\(|static_cast <)(?: int| unsigned| long| size_t)+ [)>]")


@dataclass(frozen=True)
class _Kernel:
    scope: Scope
    name: str
    parameters: list[Tokens]
    template: list[Tokens] | None
    has_body: bool

    @property
    def full_name(self) -> str:
        return "::".join([*self.scope, self.name])


def read_prototype(source: Source, name: str | None, defined: Iterable[str] = ()) -> Prototype:
    tokens, headers = preprocess(source, defined)
    file = _File(source, headers)
    for declaration in declarations(tokens):
        file.note(declaration)
    full_name, parameters = file.kernel_named(name)
    return Prototype(full_name, parameters, tuple(file.constants), tuple(headers.items()))


class _File:
    """What a file declares. A name is kept with its namespaces, and typedefs are resolved as they come."""

    def __init__(self, source: Source, headers: Mapping[str, str]) -> None:
        self.constants: list[Constant] = []
        self._source, self._headers = source, headers
        self._kernels: list[_Kernel] = []
        self._types: dict[str, Parameter | str] = {}
        self._numbers: dict[str, int | None] = {}
        self._used_namespaces: list[Scope] = []

    def note(self, declaration: Declaration) -> None:
        scope, (template, tokens) = declaration.scope, template_head(declaration.tokens)
        start = tokens.index("(") if "(" in tokens else 0
        with suppress(UnsupportedTypeError):  # it only matters if the chosen kernel uses it
            if _MARKERS[self._source.language].intersection(tokens[: max(0, start - 1)]):
                # Explicit instances and specialisations have the prototype of their template.
                if template != [] and tokens[0] != "template" and tokens[:2] != ["extern", "template"]:
                    parameters = [
                        split(part, "=")[0] for part in split(tokens[start + 1 : closing_of(tokens, start)], ",")
                    ]
                    parameters = [part for part in parameters if part not in ([], ["void"])]
                    self._kernels.append(_Kernel(scope, tokens[start - 1], parameters, template, declaration.has_body))
            elif start and "=" not in tokens[:start] and not {"{", "[", "typedef"}.intersection(tokens[:start]):
                pass  # any other function
            elif tokens and template is None and not declaration.has_body:
                self._note_names(scope, tokens)

    def kernel_named(self, name: str | None) -> tuple[str, tuple[Parameter, ...]]:
        parsed = re.fullmatch(r"\s*(?:::)?([\w:$]+)\s*(?:<([\w\s:,<>()*/+-]*)>)?\s*", name) if name else None
        kernel = self._choose(parsed[1] if parsed else name)
        arguments = split(tokenise(parsed[2]), ",") if parsed and parsed[2] else []
        lookup = self._with_template_arguments(kernel, arguments)
        parameters = []
        for number, tokens in enumerate(kernel.parameters, 1):
            try:
                parameter = declared(tokens, self._source.language, lookup)
            except UnsupportedTypeError as error:
                raise InputError(
                    f"{self._source.name}: parameter {error.name or number} of {kernel.name} cannot be passed, since "
                    f"{error.reason}. Pass numbers, vectors such as float4, and pointers to them."
                    + about_missing_headers(self._source, self._headers)
                ) from None
            parameters.append(replace(parameter, name=parameter.name or f"number {number}"))
        instance = "" if kernel.template is None else f"<{parsed[2] or '' if parsed else ''}>"
        return kernel.full_name + instance, tuple(parameters)

    def _choose(self, name: str | None) -> _Kernel:
        defined = {kernel.full_name for kernel in self._kernels if kernel.has_body}
        kernels = [kernel for kernel in self._kernels if kernel.has_body or kernel.full_name not in defined]
        file, names = self._source.name, ", ".join(dict.fromkeys(kernel.full_name for kernel in kernels))
        if not kernels:
            raise InputError(
                f"{file} has no kernel. Mark one with __global__ in CUDA C, or with __kernel in OpenCL C."
                + about_missing_headers(self._source, self._headers)
            )
        found = [kernel for kernel in kernels if name in (None, kernel.full_name)]
        found = found or [kernel for kernel in kernels if kernel.full_name.endswith(f"::{name}")]
        if not found:
            raise InputError(
                f"{file} has no kernel named {name!r}. Choose from: {names}."
                + about_missing_headers(self._source, self._headers)
            )
        if len({kernel.full_name for kernel in found}) > 1:
            raise InputError(f"{file} has several kernels. Choose one with `name`: {names}.")
        if len(found) > 1 and found[0].has_body:
            raise InputError(f"{file} has {len(found)} kernels named {found[0].name}. Give each a name of its own.")
        return found[0]

    def _with_template_arguments(self, kernel: _Kernel, arguments: list[Tokens]) -> Lookup:
        given: dict[str, Parameter | str | None] = {}

        def lookup(name: str) -> Parameter | str | None:
            return given[name] if name in given else self._type_of(kernel.scope, name)

        template = [split(tokens, "=") for tokens in kernel.template or []]
        needed = sum(len(parts) == 1 for parts in template)
        if not needed <= len(arguments) <= len(template):
            names = ", ".join(parts[0][-1] for parts in template if parts[0])
            raise InputError(
                f"{self._source.name}: {kernel.name} is a template over {names}. Name an instance, such as "
                f'name="{kernel.name}<float>".'
                if template
                else f"{self._source.name}: {kernel.name} is no template. Give its name alone."
            )
        for index, (head, *default) in enumerate(template):
            if head[:1] in (["typename"], ["class"]):
                try:
                    given[head[-1]] = declared((arguments[index:] or default)[0], "cuda", lookup)
                except UnsupportedTypeError as error:
                    given[head[-1]] = error.reason
                except IndexError:
                    given[head[-1]] = None
        return lookup

    def _note_names(self, scope: Scope, tokens: Tokens) -> None:
        declare = partial(declared, language=self._source.language, lookup=partial(self._type_of, scope))

        def full(name: str) -> str:
            return "::".join([*scope, name])

        if "enum" in tokens[:2] and "{" in tokens:
            self._note_enumerators(scope, tokens)
        match tokens:
            case ["using", "namespace", *names]:
                self._used_namespaces.append(tuple(name for name in names if name != "::"))
            case ["using", name, "=", *meaning]:
                try:
                    self._types[full(name)] = declare(meaning)
                except UnsupportedTypeError as error:
                    self._types[full(name)] = error.reason
            case ["typedef", "enum", *_, name] | ["enum", "class" | "struct", name, *_] | ["enum", name, *_]:
                head = tokens[: tokens.index("{")] if "{" in tokens else tokens
                self._types[full(name)] = declare(head[head.index(":") + 1 :] if ":" in head else ["int"])
            case ["typedef", "struct" | "union" as key, *_, name]:
                self._types[full(name)] = f"it is a {key}"
            case ["typedef", *rest]:
                for declarator in _declarators(rest):
                    try:
                        alias = declare(declarator)
                        self._types[full(alias.name)] = alias
                    except UnsupportedTypeError as error:
                        self._types[full(error.name)] = error.reason
            case _ if {"__constant__", "const", "constexpr"}.intersection(tokens):
                for declarator in _declarators(tokens):
                    left, *initialiser = split(declarator, "=")
                    variable = declare(left)
                    if "__constant__" not in tokens:
                        self._numbers[full(variable.name)] = self._value(scope, initialiser[0]) if initialiser else None
                    elif "*" not in left[: left.index(variable.name) if variable.name else 0] and "extern" not in left:
                        extents = [self._value(scope, extent) for extent in _extents(left, initialiser)]
                        size = math.prod(extent or 0 for extent in extents) * variable.lanes
                        self.constants.append(
                            Constant(full(variable.name), variable.dtype, size, variable.is_const, variable.is_bfloat16)
                        )

    def _note_enumerators(self, scope: Scope, tokens: Tokens) -> None:
        opening = tokens.index("{")
        inner = (*scope, tokens[2]) if tokens[1] in ("class", "struct") else scope
        value: int | None = -1
        for name, *rest in filter(None, split(tokens[opening + 1 : closing_of(tokens, opening)], ",")):
            value = self._value(inner, rest[1:]) if rest else None if value is None else value + 1
            self._numbers["::".join([*inner, name])] = value

    def _value(self, scope: Scope, tokens: Tokens) -> int | None:
        def size_of(found: re.Match[str]) -> str:
            kind = declared(found[1].split(), self._source.language, partial(self._type_of, scope))
            return "?" if kind.is_pointer or "[" in found[1] else str(kind.dtype.itemsize * kind.lanes)

        try:
            text = re.sub(r"\bsizeof \(([^()]*)\)", size_of, " ".join(tokens))
        except UnsupportedTypeError:
            return None
        return whole_number(_WIDE_CAST.sub("", text).split(), partial(self._number_of, scope))

    def _type_of(self, scope: Scope, name: str) -> Parameter | str | None:
        return next((self._types[each] for each in self._candidates(scope, name) if each in self._types), None)

    def _number_of(self, scope: Scope, name: str) -> int | None:
        return next((self._numbers[each] for each in self._candidates(scope, name) if each in self._numbers), None)

    def _candidates(self, scope: Scope, name: str) -> list[str]:
        outwards = [scope[:depth] for depth in range(len(scope), -1, -1)] if not name.startswith("::") else [()]
        return ["::".join([*each, name.removeprefix("::")]) for each in [*outwards, *self._used_namespaces]]


def _declarators(tokens: Tokens) -> Iterator[Tokens]:
    """`float a, *b` as `float a` and `float *b`."""
    first, *others = split(tokens, ",")
    yield first
    end = next((index for index, token in enumerate(first) if token in ("*", "[", "=")), len(first))
    specifiers = first[: end if first[end : end + 1] == ["*"] else end - 1]
    yield from (specifiers + other for other in others)


def _extents(declarator: Tokens, initialiser: list[Tokens]) -> Iterator[Tokens]:
    for at, token in enumerate(declarator):
        if token == "[":
            listed = [part for part in split(initialiser[0][1:-1], ",") if part] if initialiser else []
            if declarator.count("[") > 1 and any(part[0] != "{" for part in listed):
                listed = []  # rows without their braces
            yield declarator[at + 1 : closing_of(declarator, at)] or [str(len(listed))]
