"""half and bfloat16 on the CPU give what torch gives. Where torch rounds twice, a search among all values decides."""

import re
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch

import fulltilt as ft
from fulltilt.errors import InputError, KernelError

SOURCE = (Path(__file__).parent / "kernels/float16.cu").read_text()
QUESTIONS = re.findall(r"k(\w+)", SOURCE.partition("enum Question {")[2].partition("}")[0])

pytestmark = pytest.mark.filterwarnings("ignore:.* encountered in:RuntimeWarning")


class Format:
    def __init__(self, dtype, kernel, is_checked):
        self.dtype, self.kernel, self.is_checked = dtype, kernel, is_checked
        self.every = torch.from_numpy(np.arange(2**16, dtype=np.uint16)).view(dtype)
        finite = self.every[: 2**15][self.every[: 2**15].isfinite()].double().numpy()
        self.steps = np.append(finite, 2 * finite[-1] - finite[-2])  # the last stands for infinity
        self.ties = (self.steps[:-1] + self.steps[1:]) / 2

    def ask(self, question, x=None, wide=None, whole=None, *, totals=None, one=0, two=(0, 0), n=None):
        n = n or len(wide if x is None else x)
        arguments = x, wide, whole, np.zeros((11, n)), totals, one, two, QUESTIONS.index(question), n
        out, self.totals = self.kernel(*arguments, grid=-(-n // 64), block=64)
        return ft.gather(out)

    def triples(self):
        """Every pair of the awkward values, then random bits, then values that are close enough to interact."""
        info, generator = torch.finfo(self.dtype), torch.Generator().manual_seed(0)
        awkward = torch.tensor([0, 1, self.steps[1], info.tiny, info.max, np.inf, np.nan], dtype=self.dtype)
        awkward = torch.cat([awkward, -awkward])
        anything = self.every[torch.randint(2**16, (4000, 3), generator=generator)]
        close = torch.randn(4000, 3, generator=generator).to(self.dtype)
        return torch.cat([torch.cartesian_prod(awkward, awkward, awkward), anything, close])

    def rounded(self, exact, direction="nearest"):
        size = np.abs(exact)
        if direction == "nearest":
            index = np.searchsorted(self.ties, size)
            index += (index % 2 == 1) & (self.ties[np.minimum(index, len(self.ties) - 1)] == size)
        else:
            is_outward = {"zero": False, "up": exact > 0, "down": exact < 0}[direction] | np.isinf(exact)
            inner = np.searchsorted(self.steps[:-1], size, "right") - 1
            index = np.where(is_outward, np.searchsorted(self.steps[:-1], size), inner)
        return np.where(np.isnan(exact), np.nan, np.copysign(np.append(self.steps[:-1], np.inf)[index], exact))

    def rounded_fraction(self, exact):
        """A double that only lands on a tie is first moved to the side where the exact value is."""
        near = float(exact)
        is_false_tie = near != exact and abs(near) in self.ties
        return self.rounded(np.nextafter(near, np.inf if exact > near else -np.inf) if is_false_tie else np.array(near))


@pytest.fixture(
    scope="module",
    params=[
        ("half", "c++", False),
        ("bfloat16", "c++", False),
        ("half", "clang++", True),
        ("bfloat16", "clang++", False),
    ],
    ids=str,
)
def real(request, compile_with):
    name, compiler, check = request.param
    source = "#define BRAIN\n" * (name == "bfloat16") + SOURCE
    return Format(getattr(torch, name), compile_with(compiler, source, check=check), check)


def assert_rows(found, rows):
    for number, row in enumerate(rows):
        expected = row.double().numpy() if torch.is_tensor(row) else row
        np.testing.assert_array_equal(found[number], expected, f"row {number}")


def test_every_value_widens_exactly(real):
    a = real.every
    found = real.ask("Widen", a[:, None].repeat(1, 3))
    as_int = a.double().nan_to_num(0).clamp(-(2**31), 2**31 - 1)
    other = a.float().to(torch.bfloat16 if real.dtype == torch.half else torch.half)
    conversions = [a, np.arange(2**16), as_int.trunc(), as_int.round(), as_int.ceil().clamp(0, 65535), a != 0, other]
    assert_rows(found, [*conversions, a.isnan(), a.isposinf().int() - a.isneginf().int()])
    assert np.signbit(found[0, 2**15])


def test_every_tie_and_its_neighbours_narrow_correctly(real):
    singles = real.ties.astype(np.float32)
    near = [np.nextafter(each, towards) for each in (real.ties, singles) for towards in (0, np.inf)]
    wide = np.concatenate([real.steps, real.ties, *near, [np.inf, np.nan, 1e300, 5e-324, 1e-45, 3.4e38]])
    wide = np.concatenate([wide, -wide])
    single = wide.astype(np.float32)
    found = real.ask("Narrow", None, wide, np.zeros(len(wide), np.int64))
    directed = [real.rounded(single, direction) for direction in ("zero", "down", "up")]
    assert_rows(found, [torch.from_numpy(single).to(real.dtype), *directed, real.rounded(wide)])
    assert (np.signbit(found[:5]) == np.signbit(wide))[:, ~np.isnan(wide)].all()
    if real.dtype == torch.half:
        np.testing.assert_array_equal(found[4], wide.astype(np.float16))


def test_integers_are_rounded_once(real):
    ties = [int(tie) for tie in real.ties[(real.ties > 100) & (real.ties < 2**63)][::37]]
    whole = np.array([-(2**63), 0, *(sign * (tie + step) for tie in ties for step in (-1, 0, 1) for sign in (1, -1))])
    found = real.ask("Narrow", None, np.zeros(len(whole)), whole)
    assert_rows(found[5:], [[real.rounded_fraction(int(each)) for each in row] for row in (whole, whole.astype("i4"))])


def test_arithmetic_is_torchs(real):
    x = real.triples()
    a, b, c = x.T
    larger = torch.where(b.isnan() | (a > b), a, b)  # torch.fmax does not pass over a signalling NaN
    results = [a + b, a - b, a * b, a / b, -a, a.abs(), larger, a.minimum(b), (a + b).nan_to_num(0).clamp(0, 1)]
    assert_rows(real.ask("Arithmetic", x), [*results, a * b + c + 1])
    pairs = [a + b, b * c, b / c, b, a * 3, real.rounded(np.sqrt(c.double().numpy())), a * b]
    assert_rows(real.ask("Pairs", x), pairs)
    comparisons = [a == b, a != b, a < b, a >= b, (a < b) | (a > b), ~(a >= b), (a > b) & (b > c), b <= c]
    assert_rows(real.ask("Comparisons", x), comparisons)


def test_a_fused_product_and_sum_is_rounded_once(real):
    just_over_one, least = 1 + torch.finfo(real.dtype).eps, real.steps[1]
    on_a_tie = torch.tensor([[1.5, just_over_one, least], [1.5, just_over_one, -least]], dtype=real.dtype)
    x = real.triples()[::23]
    x = torch.cat([on_a_tie, x[x.isfinite().all(1)]])
    exact = [Fraction(a) * Fraction(b) + Fraction(c) for a, b, c in x.tolist()]
    assert_rows(real.ask("Arithmetic", x)[10:], [[*map(real.rounded_fraction, exact)]])


def test_maths(real):
    x = real.triples()
    a = x[:, 0].double().numpy()
    exact = [np.sqrt(a), 1 / np.sqrt(a), 1 / a, np.exp(a), np.log(a), np.sin(a), np.floor(a), np.rint(a)]
    assert_rows(real.ask("Maths", x), [*map(real.rounded, exact), 7, 5])


def test_shared_memory_shuffles_and_atomics(real):
    x = torch.randint(-1, 2, (640, 3), generator=torch.Generator().manual_seed(0)).to(real.dtype)
    a, b, _ = x.T.double().numpy()
    totals = torch.zeros(4, dtype=real.dtype)
    found = real.ask("Together", x, totals=totals)
    shuffled = [a.reshape(-1, 64)[:, ::-1].ravel(), a[np.arange(640) ^ 1], b[5::32].repeat(32)]
    assert_rows(found, [*shuffled, a.reshape(-1, 32).sum(1).repeat(32)])
    assert totals[[0, 1, 3]].tolist() == x.sum(0).tolist()
    assert totals[2] == 0
    assert (real.totals is totals) == (real.dtype == torch.bfloat16)
    if real.is_checked:
        with pytest.raises(KernelError, match=r"out of bounds at totals\[1\]"):
            real.ask("Together", x, totals=totals[:2])


def test_numbers_constants_and_numpy_arrays_are_arguments(real):
    x = np.zeros((1, 3), np.float16 if real.dtype == torch.half else np.uint16)
    numbers = np.array([real.ties[1000] * (1 + 2**-40), -0.1, real.ties[0] * 1.5, 3, 1 / 3])
    real.kernel.set_constant("weights", [0, numbers[4].item()])
    real.kernel.set_constant("weights", torch.tensor([3], dtype=real.dtype))
    assert_rows(real.ask("Arguments", x, one=numbers[0].item(), two=numbers[1:3]), real.rounded(numbers))
    with pytest.raises(InputError, match=r"parameter one .* holds -(655|6\.55|3\.389)"):
        real.ask("Arguments", x, one=1e39)
    with pytest.raises(InputError, match="cannot hold"):
        real.kernel.set_constant("weights", [1e39])
    for wrong in (x.astype(np.float32), torch.zeros(1, 3, dtype=({torch.half, torch.bfloat16} - {real.dtype}).pop())):
        with pytest.raises(InputError, match=r"parameter x .* takes .*float16"):
            real.ask("Arguments", wrong)
    with pytest.raises(InputError, match="not bfloat16"):
        real.ask("Narrow", None, torch.zeros(1, dtype=torch.bfloat16))
