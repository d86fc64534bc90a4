"""Holds a line of Python on the engine to the same line in PyTorch. Its one-letter names say what inputs it gets."""

import itertools
import math
import os
import random
import re
import warnings
import zlib
from contextlib import nullcontext
from functools import cache
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from compare import logged

import fulltilt as ft
from fulltilt.engine import internals
from fulltilt.engine.lazy import attaching
from fulltilt.engine.nested import tensors_in

# Each tensor's sizes and values. A capital letter is one that needs no gradient. `t` is a number between 0 and 1.
TENSORS = {
    **dict.fromkeys("xyz", ("abc", "real")),
    "s": ("", "real"),
    "v": ("c", "real"),
    "r": ("ab", "real"),
    "w": ("dc", "real"),
    "e": ("ab1", "real"),
    "q": ("acd", "real"),
    "h": ("adc", "real"),
    "p": ("abc", "positive"),
    "u": ("abc", "share"),
    **dict.fromkeys("mn", ("abc", "mask")),
    "i": ("ab", "c"),
    "j": ("abc", "c"),
    "k": ("d", "b"),
    "o": ("a", "b"),
    "l": ("ac", "b"),  # places along a size
}
USUAL = 3, 4, 6, 5
AWKWARD = (3, 4, 6, 5), (1, 4, 18, 1), (2, 1, 4, 3), (5, 3, 1, 2), (1, 1, 1, 1)
LAYOUTS = "contiguous", "transposed", "sliced", "expanded"
MORE_LAYOUTS = int(os.environ.get("FULLTILT_TEST_LAYOUTS", "0"))  # more sizes and strides to try for each line
KINKS = [0.0, 0.0, 0.5, -0.5, 1.0, 1.0, -1.0, 2.0, 3.0, -3.0, 6.0]
EXTREMES = [*KINKS, 50.0, -50.0, math.inf, -math.inf, math.nan]


def table(text):
    """A test's parameters, from lines with " | " between the expressions."""
    return pytest.mark.parametrize("line", split(text))


def split(text):
    return [each.strip() for row in text.strip().splitlines() for each in row.split(" | ")]


def _inputs(line, sizes, layouts=LAYOUTS[:1], values=None):
    sizes = dict(zip("abcd", sizes, strict=True))

    def tensor(name, layout):
        dims, kind = TENSORS[name.lower()]
        shape = [sizes.get(dim, 1) for dim in dims]
        own = [size + 2 if layout == "sliced" else size for size in shape]
        if kind in sizes:
            x = torch.randint(sizes[kind], own)
        else:
            x = torch.randn(own) if values is None else torch.tensor(values)[torch.randint(len(values), own)]
            if kind == "mask":
                x = x > 0
            elif values is None and kind != "real":
                x = x.abs() + 0.3 if kind == "positive" else x.sigmoid()
            elif kind == "positive":
                x = x.clamp(min=-50)  # PyTorch's powers of -inf follow no rule
            elif kind == "share":
                x = x.nan_to_num().clamp(0, 1)
        if layout == "transposed" and shape:
            x = x.movedim(0, -1).contiguous().movedim(-1, 0)
        elif layout == "sliced":
            x = x[(slice(1, -1),) * len(shape)]
        elif layout == "expanded" and shape:
            x = x[:1].expand(shape)
        return x.detach().requires_grad_(name.islower() and x.is_floating_point())

    names = [
        name for name in dict.fromkeys(re.findall(r"(?<![\w.'])[a-zA-Z](?![\w'=])", line)) if name.lower() in TENSORS
    ]
    return sizes | {"t": 0.3} | {name: tensor(name, layouts[at % len(layouts)]) for at, name in enumerate(names)}


@cache
def _function(line):
    *statements, result = line.split("; ")
    code = compile("\n".join([*statements, f"result = {result}"]), "<line>", "exec")

    def function(given):
        names = {"torch": torch, "F": F, "D": torch.distributions, "grad": torch.autograd.grad, "inf": math.inf} | given
        exec(code, names)
        result = names["result"]
        names.clear()
        return result

    return function


def _in_float64(given):
    return {
        name: each.detach().double().requires_grad_(each.requires_grad)
        if torch.is_tensor(each) and each.is_floating_point()
        else each
        for name, each in given.items()
    }


def _gradients(results, given, create_graph=False):
    """Of a sum of the results with fixed weights."""
    leaves = [each for each in tensors_in(given) if each.requires_grad]
    if not leaves:
        return []
    results = [*results, *(each * 0 for each in leaves)]  # so that none is unused
    tracked = {id(y): (at, y) for at, y in enumerate(results) if y.requires_grad}.values()
    weights = [torch.arange(y.numel()).add(at + 1).sin().view(y.shape).to(y.dtype) for at, y in tracked]
    outputs = [y for _, y in tracked]
    return list(torch.autograd.grad(outputs, leaves, weights, retain_graph=True, create_graph=create_graph))


def _assert_close(what, found, exact, tolerance, only_where_finite=False):
    for ours, theirs in zip(found, exact, strict=True):
        ours, theirs = ours.detach().double(), theirs.detach().double()
        if only_where_finite:
            ours = ours.where(theirs.isfinite(), theirs)
        limit = tolerance * max(float(theirs.nan_to_num(0, 0, 0).abs().max()) if theirs.numel() else 0, 0.1)
        assert ours.shape == theirs.shape, what
        wrong = ~torch.isclose(ours, theirs, 0, limit, equal_nan=True)
        assert not wrong.any(), f"{what}: {ours[wrong][:4].tolist()} for {theirs[wrong][:4].tolist()}"


def _described(results, given):
    """All but the values. The stride of a dimension of size 1 moves nothing."""
    tensors = [*tensors_in(given), *results]
    memory = [each.untyped_storage().data_ptr() for each in tensors]
    return [
        (
            *(each.dtype, each.shape, each.requires_grad),
            [stride for size, stride in zip(each.shape, each.stride(), strict=True) if size > 1],
            (memory.index(start), [each is other for other in tensors].index(True)),
        )
        for each, start in zip(tensors, memory, strict=True)
    ][-len(results) :]


def _outcome(function, given):
    """Its results or its error, and its warnings."""
    with warnings.catch_warnings(record=True) as caught, torch.random.fork_rng([]):
        warnings.simplefilter("always")
        try:
            result = function(given)
        except (RuntimeError, ValueError, IndexError, TypeError, AssertionError) as error:
            result = error
    return result, [str(each.message) for each in caught]


def _compare(line, given, second=None, in_float32=False, must_defer=False, accelerated=None):
    """`second` is how the second derivatives are taken: "inside" or "outside" the function, or by "reference"."""

    def plain(given):
        if must_defer:  # PyTorch could run a call on real tensors with no cut in the plan
            given = {name: x.clone() if getattr(x, "requires_grad", False) else x for name, x in given.items()}
        return _function(line)(given)

    def function(given):
        witness = torch.ones(1, requires_grad=True) * 2 if must_defer else None
        result = plain(given)
        inner = _gradients(tensors_in(result), given, True) if second == "inside" else []
        return result, inner, must_defer and internals.is_hollow(witness)

    wanted, warned = _outcome(plain, given)
    with logged() if must_defer else nullcontext() as log:
        found, our_warnings = _outcome(accelerated or ft.accelerate(function), given)
    assert our_warnings == warned, (our_warnings, warned)
    if isinstance(wanted, Exception):
        assert not must_defer, wanted
        # What follows the first line may print a tensor, with the name of its `grad_fn`.
        assert (type(found), str(found).partition("\n")[0]) == (type(wanted), str(wanted).partition("\n")[0]), found
        return None
    if isinstance(found, Exception):
        raise found
    found, inner, is_whole = found
    assert is_whole or not must_defer, f"the plan was cut: {log.fallbacks[::-1]}"
    assert type(found) is type(wanted)
    found, wanted = list(tensors_in(found)), list(tensors_in(wanted))
    ours, theirs = _described(found, given), _described(wanted, given)
    assert ours == theirs or "grad(" in line, f"{ours} for {theirs}"  # here a gradient has its input's strides
    twins = given if in_float32 else _in_float64(given)
    exact = wanted if in_float32 else list(tensors_in(_outcome(plain, twins)[0]))
    _assert_close("value", found, exact, 2e-5)
    _assert_close("gradient", gradients := _gradients(found, given), _gradients(exact, twins), 2e-5)
    if second:
        first = _gradients(exact, twins, True)
        with mock.patch.object(attaching, "_derive", return_value=None) if second == "reference" else nullcontext():
            ours = inner or _gradients(found, given, True)
        _assert_close(f"gradient {second}", ours, first, 2e-5)
        try:
            again = _gradients(first, twins)
        except RuntimeError:  # PyTorch has no such derivative
            return found + gradients
        _assert_close(f"second derivative {second}", _gradients(ours, given), again, 1e-4, in_float32)
    return found + gradients


def check(line, extremes=EXTREMES, second_at_kinks=True):
    """As `check_smooth`, and also where the call is not smooth."""
    check_smooth(line)
    for second in ("reference", "outside")[: 1 + bool(MORE_LAYOUTS)]:
        _compare(line, _inputs(line, USUAL, values=KINKS), second if second_at_kinks else None, True)
    if extremes:
        _compare(line, _inputs(line, (9, 4, 6, 5), values=extremes), in_float32=True)


def check_smooth(line, in_float32=False):
    """It runs in one plan, and is right there and on awkward sizes and strides."""
    torch.manual_seed(seed := zlib.crc32(line.encode()))
    _compare(line, _inputs(line, USUAL), "inside", in_float32, must_defer=True)
    for more in range(1 + MORE_LAYOUTS):
        check_awkward(line, seed + more, in_float32)
    check_in_halves(line)


def check_awkward(line, seed, in_float32=False, sizes=AWKWARD):
    torch.manual_seed(seed)
    choice = random.Random(seed)
    _compare(line, _inputs(line, choice.choice(sizes), choice.choices(LAYOUTS, k=3)), "outside", in_float32)


def check_like_pytorch(line):
    """For a call that need not be deferred. It may fail, and then has to fail where it is made."""
    _compare(line, _inputs(line, USUAL), in_float32=True)


def check_in_halves(line):
    for types in ([torch.bfloat16], [torch.float16], [torch.bfloat16, torch.float32], [torch.float16, torch.bfloat16]):
        _compare_in_types(line, types)


def _compare_in_types(line, types):
    """The floats take these types in turn. All but the values is as in PyTorch, and those are as good as float32's."""
    torch.manual_seed(seed := zlib.crc32(line.encode()))
    layouts, cycle = random.Random(seed).choices(LAYOUTS, k=3), itertools.cycle(types)
    given = {
        name: _in_type(each, next(cycle)) if torch.is_tensor(each) and each.is_floating_point() else each
        for name, each in _inputs(line, USUAL, layouts).items()
    }
    wanted = _outcome(_function(line), given)[0]
    with logged() as log:
        found = _outcome(ft.accelerate(_function(line)), given)[0]
    if isinstance(wanted, Exception):
        # A call that PyTorch only lacks for these types may simply work.
        assert type(found) is type(wanted) or "not implemented for" in str(wanted), (found, wanted)
        return
    assert not isinstance(found, Exception), found
    found, wanted = list(tensors_in(found)), list(tensors_in(wanted))
    assert _described(found, given) == _described(wanted, given) or "grad(" in line
    # Where PyTorch has run a call, or a derivative is taken from a rounded result, there is rounding on the way.
    if log.fallbacks or len(set(types)) > 1 or re.search(r"grad\(.*(tanh|sigmoid|softmax)", line):
        return
    twins = {
        name: _in_type(each, torch.float32) if getattr(each, "dtype", None) in types else each
        for name, each in given.items()
    }
    exact, tolerance = list(tensors_in(_outcome(_function(line), twins)[0])), torch.finfo(types[0]).eps
    _assert_close("value", found, exact, tolerance)
    ours, theirs = (
        [each.clone() for each in found],
        [a.to(b.dtype, copy=True) for a, b in zip(exact, found, strict=True)],
    )
    _assert_close("gradient", _gradients(ours, given), _gradients(theirs, twins), 4 * tolerance)


def _in_type(x, dtype):
    """With the same strides."""
    whole = torch.empty(0).to(x.dtype).set_(x.untyped_storage()).to(dtype)
    return whole.as_strided(x.shape, x.stride(), x.storage_offset()).detach().requires_grad_(x.requires_grad)


def check_changing(line, in_float32=False):
    """Sizes and a number change with each call, and the record soon stops growing."""

    def new():
        return ft.accelerate(lambda given: (_function(line)(given), [], False))

    def step(sizes, number):
        given = _inputs(line, sizes) | {"t": number}
        return given, _compare(line, given, in_float32=in_float32, accelerated=accelerated)

    def recorded():
        return sum(session.trace._recorder.size for session in accelerated._runner._pool)

    accelerated = new()
    for sizes, number in [((9, 10, 12, 11), 0.1), ((11, 13, 14, 15), 0.2), ((12, 11, 16, 9), 0.35)]:
        step(sizes, number)
    before = recorded()
    given, found = step((13, 15, 10, 14), 0.4)
    assert recorded() == before > 0
    fresh = _compare(line, given, in_float32=in_float32, accelerated=new())
    torch.testing.assert_close(found, fresh, rtol=0, atol=0, equal_nan=True)
    step((1, 5, 1, 3), 0.0)
    step((4, 1, 2, 1), 1.0)
