"""Sizes and numbers that change from step to step.

A `Symbol` acts as the number that it stands for in this step, and remembers how it was made. Whatever Python decides
from one becomes a *guard*. So code is written as if for plain numbers, and its work is reused while the guards hold.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from fulltilt import _native
from fulltilt._native import Arithmetic

_RESULTS: dict[Arithmetic, Callable[[Any, Any], Any]] = {
    Arithmetic.add: operator.add,
    Arithmetic.subtract: operator.sub,
    Arithmetic.multiply: operator.mul,
    Arithmetic.divide: operator.truediv,
    Arithmetic.floor_divide: operator.floordiv,
}

_current: "ContextVar[Scope]" = ContextVar("scope")


class Scope:
    """Collects the arithmetic and the guards of one piece of work, as the lines of a `Calculation`."""

    def __init__(self, variables: Sequence[float]) -> None:
        self.variables = list(variables)
        self.values: list[Any] = []
        self._lines: dict[tuple[Arithmetic, float, float], int] = {}
        self._symbols: dict[int, tuple[int, Symbol]] = {}  # holding each keeps its id from being reused

    @contextmanager
    def active(self) -> Iterator["Scope"]:
        token = _current.set(self)
        try:
            yield self
        finally:
            _current.reset(token)

    def variable(self, value: float) -> Any:
        self.variables.append(value)
        return Symbol(Arithmetic.variable, len(self.variables) - 1, 0, type(value) is int)

    def line_of(self, number: Any) -> int:
        if type(number) is not Symbol:
            return self._line(Arithmetic.constant, number, 0, number)
        if (known := self._symbols.get(id(number))) is None:
            if number.arithmetic is Arithmetic.variable:
                a, b, value = number.a, 0, self.variables[number.a]
            else:
                a, b = self.line_of(number.a), self.line_of(number.b)
                value = _RESULTS[number.arithmetic](self.values[a], self.values[b])
            known = self._symbols[id(number)] = self._line(number.arithmetic, a, b, value), number
        return known[0]

    def is_less(self, left: Any, right: Any) -> bool:
        a, b = self.line_of(left), self.line_of(right)
        holds: bool = self.values[a] < self.values[b]
        if a != b:
            self._line(Arithmetic.require_less if holds else Arithmetic.require_at_least, a, b, 0)
        return holds

    def is_equal(self, left: Any, right: Any) -> bool:
        a, b = self.line_of(left), self.line_of(right)
        holds: bool = self.values[a] == self.values[b]
        if a != b:
            self._line(Arithmetic.require_equal if holds else Arithmetic.require_unequal, a, b, 0)
        return holds

    def calculation(self) -> _native.Calculation:
        return _native.Calculation([(arithmetic, float(a), int(b)) for arithmetic, a, b in self._lines])

    def _line(self, arithmetic: Arithmetic, a: float, b: float, value: Any) -> int:
        line = self._lines.setdefault((arithmetic, a, b), len(self._lines))
        if line == len(self.values):
            self.values.append(value)
        return line


def _combine(arithmetic: Arithmetic, a: Any, b: Any) -> Any:
    if not (is_number(a) and is_number(b)):
        return NotImplemented
    is_sum = arithmetic in (Arithmetic.add, Arithmetic.subtract)
    if type(b) is int and b == (0 if is_sum else 1) and arithmetic is not Arithmetic.divide:
        return a
    if type(a) is int and arithmetic in (Arithmetic.add, Arithmetic.multiply) and a == (0 if is_sum else 1):
        return b
    is_whole = is_integer(a) and is_integer(b)
    if is_whole and arithmetic is Arithmetic.multiply and 0 in [each for each in (a, b) if type(each) is int]:
        return 0
    return Symbol(arithmetic, a, b, is_whole and arithmetic is not Arithmetic.divide)


def _operators(arithmetic: Arithmetic) -> tuple[Callable[[Any, Any], Any], Callable[[Any, Any], Any]]:
    return lambda a, b: _combine(arithmetic, a, b), lambda b, a: _combine(arithmetic, a, b)


class Symbol:
    """Annotations call it an `int` or a `float`. Converting or hashing it fixes its value, with a guard."""

    __slots__ = ("a", "arithmetic", "b", "is_whole")

    def __init__(self, arithmetic: Arithmetic, a: Any, b: Any, is_whole: bool) -> None:
        self.arithmetic, self.a, self.b, self.is_whole = arithmetic, a, b, is_whole
        _current.get().line_of(self)

    __add__, __radd__ = _operators(Arithmetic.add)
    __sub__, __rsub__ = _operators(Arithmetic.subtract)
    __mul__, __rmul__ = _operators(Arithmetic.multiply)
    __truediv__, __rtruediv__ = _operators(Arithmetic.divide)
    __floordiv__, __rfloordiv__ = _operators(Arithmetic.floor_divide)

    def __mod__(self, other: Any) -> Any:
        return self - self // other * other

    def __rmod__(self, other: Any) -> Any:
        return other - other // self * self

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __neg__(self) -> Any:
        return 0 - self

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def __eq__(self, other: object) -> bool:
        return is_number(other) and _current.get().is_equal(self, other)

    def __lt__(self, other: Any) -> bool:
        return _current.get().is_less(self, other)

    def __gt__(self, other: Any) -> bool:
        return _current.get().is_less(other, self)

    def __le__(self, other: Any) -> bool:
        return not self > other

    def __ge__(self, other: Any) -> bool:
        return not self < other

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        return operator.index(fixed(self))

    def __int__(self) -> int:
        return int(fixed(self))

    def __float__(self) -> float:
        return float(fixed(self))

    def __hash__(self) -> int:
        return hash(fixed(self))


def is_number(value: object) -> bool:
    return type(value) in (int, float, bool, Symbol)


def is_integer(value: Any) -> bool:
    return type(value) is int or (type(value) is Symbol and value.is_whole)


def fixed(value: Any) -> Any:
    """With plain numbers for symbols, also inside tuples, lists and slices. The work then serves only those numbers."""
    if type(value) is Symbol:
        scope = _current.get()
        number = scope.values[scope.line_of(value)]
        scope.is_equal(value, number)
        return int(number) if value.is_whole else float(number)
    if type(value) is slice:
        return slice(*fixed((value.start, value.stop, value.step)))
    return type(value)(map(fixed, value)) if type(value) in (tuple, list) else value


def roughly(size: Any) -> int:
    """For a choice that need not be exact, and can so serve all sizes nearby: 1 to 8, 12, 16, 24, 32..."""
    scope = _current.get() if type(size) is Symbol else Scope(())
    exact = int(scope.values[scope.line_of(size)])
    step = 1 if exact <= 8 else 1 << (exact - 1).bit_length() - 2
    rounded = -(-exact // step) * step
    scope.is_less(rounded - step, size)
    scope.is_less(rounded, size)
    return rounded


def line_of(number: Any) -> int:
    """Its place among the results of the current scope's calculation. Equal places mean equal numbers in every step."""
    return _current.get().line_of(number)


def current_variables() -> list[float]:
    return scope.variables if (scope := _current.get(None)) else []
