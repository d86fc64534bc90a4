"""Moving arrays, arithmetic and sums, against NumPy on every back end."""

import copy
import operator
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import fulltilt as ft
from fulltilt.errors import InputError

DTYPES = ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "c8", "c16"]
SHAPES = arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=5)
SPECIAL = np.array([np.nan, np.inf, -np.inf, 0.0, -0.0, 1, -1, 2.5, -2.5, 3, 1e30], "f4")
OPERATORS = [operator.add, operator.sub, operator.mul, operator.truediv, operator.pow]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def check(array, expected):
    expected = np.asarray(expected)
    assert (array.shape, array.dtype) == (expected.shape, expected.dtype)
    assert array.native.flags.c_contiguous
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(ft.gather(array), expected, rtol=16 * np.finfo(expected.dtype).eps)
    else:
        np.testing.assert_array_equal(ft.gather(array), expected)


def laid_out(values, layout):
    """The same values, lying otherwise in memory."""
    if layout == "swapped":
        return values.astype(values.dtype.newbyteorder())
    if layout == "fortran":
        return values.copy("F")
    if layout == "backwards" and values.ndim:
        return values[::-1].copy()[::-1]
    if layout == "unaligned":
        records = np.zeros(values.shape, [("pad", "u1"), ("value", values.dtype)])
        records["value"] = values
        return records["value"]
    return values


@given(
    arrays.arrays(st.sampled_from(DTYPES), SHAPES),
    st.sampled_from(["c", "swapped", "fortran", "backwards", "unaligned"]),
)
def test_any_array_comes_back_as_it_went(device, values, layout):
    array = ft.to_device(laid_out(values, layout), device)
    assert (array.device, array.shape, array.ndim, array.size) == (device, values.shape, values.ndim, values.size)
    np.testing.assert_array_equal(ft.gather(array), values, strict=True)
    assert array.native.flags.c_contiguous


@pytest.mark.parametrize("dtype", ["?", "f2", "f4", "c16"])
def test_a_transpose_is_a_view_that_to_device_makes_dense(device, dtype):
    values = np.random.default_rng(0).integers(0, 3, (2, 3, 4)).astype(dtype)
    view = ft.to_device(values, device).T
    assert not view.native.flags.c_contiguous
    np.testing.assert_array_equal(ft.gather(view), values.T, strict=True)
    check(ft.to_device(view, device), values.T)


def test_lists_numbers_and_repeated_rows_are_arrays(device):
    for values in ([[1, 2], [3, 4]], 2.5, [], np.broadcast_to(np.arange(3.0), (4, 3))):
        check(ft.to_device(values, device), values)


def test_numpy_arrays_are_copied_both_ways(device):
    values = np.ones(3, "f4")
    array = ft.to_device(values, device)
    values[0] = ft.gather(array)[1] = np.asarray(array)[2] = 7
    check(array, np.ones(3, "f4"))


@pytest.mark.parametrize("operation", OPERATORS)
def test_nan_and_infinity_follow_numpy(device, operation):
    left, right = np.meshgrid(SPECIAL, SPECIAL)
    check(operation(ft.to_device(left, device), ft.to_device(right, device)), operation(left, right))


@pytest.mark.parametrize("operation", [operator.neg, abs])
@pytest.mark.parametrize("values", [SPECIAL, np.array([-128, -1, 0, 127], "i1")])
def test_signs(device, operation, values):
    result = operation(ft.to_device(values, device))
    check(result, operation(values))
    np.testing.assert_array_equal(np.signbit(ft.gather(result))[1:], np.signbit(operation(values))[1:])


def test_complex_numbers_and_half_floats(device):
    if device.startswith("opencl"):
        pytest.skip("OpenCL arrays only hold these")
    check(abs(ft.to_device(np.array([3 + 4j], "c8"), device) * 1j), np.array([5], "f4"))
    check(ft.to_device(np.array([3], "f2"), device) / 2, np.array([1.5], "f2"))


@settings(max_examples=40)
@given(arrays.mutually_broadcastable_shapes(num_shapes=2, max_dims=3, min_side=0, max_side=7), st.booleans())
def test_shapes_broadcast(device, shapes, transposed):
    left, right = (np.random.default_rng(seed).random(shape, "f4") for seed, shape in enumerate(shapes.input_shapes))
    first = ft.to_device(left.T, device).T if transposed else ft.to_device(left, device)
    check(first - ft.to_device(right, device), left - right)


@pytest.mark.parametrize(
    ("left", "operation", "right"),
    [
        ("?", operator.add, "?"),
        ("?", operator.mul, "?"),
        ("i1", operator.sub, "u1"),
        ("u2", operator.mul, "u2"),
        ("i4", operator.add, "i4"),
        ("i4", operator.pow, "u1"),
        ("i8", operator.add, "u8"),
        ("i4", operator.mul, "f4"),
        ("u1", operator.truediv, "u1"),
    ],
)
def test_types_promote_and_integers_wrap_around(device, left, operation, right):
    random = np.random.default_rng(0)
    left, right = (random.integers(0, 2 if dtype == "?" else 2**31, 300).astype(dtype) for dtype in (left, right))
    check(operation(ft.to_device(left, device), ft.to_device(right, device)), operation(left, right))


@pytest.mark.parametrize(
    ("formula", "dtype"),
    [
        ("1 - x", "f4"),
        ("x - 0.1", "f4"),
        ("x - True", "f4"),
        ("3 / x", "f4"),
        ("2 ** x", "f4"),
        ("x ** 2", "f4"),
        ("x ** 0.5", "f4"),
        ("np.float64(0.1) * x", "f4"),
        ("np.array(0.1) * x", "f4"),
        ("100 + x", "i1"),
        ("x ** 0.5", "i1"),
        ("x ** 3", "i1"),
        ("x / 1000", "i1"),
    ],
)
@pytest.mark.skipif(np.__version__ < "2", reason="NumPy 1 promotes scalars by their value")
def test_python_numbers_take_the_precision_of_the_array(device, formula, dtype):
    values = np.array([-3, 0, 1, 7, 100], dtype)
    check(eval(formula, {"np": np, "x": ft.to_device(values, device)}), eval(formula, {"np": np, "x": values}))


@given(st.data(), arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=70), st.booleans())
def test_sums_over_any_axes(device, data, shape, transposed):
    values = np.random.default_rng(0).integers(-9, 9, shape).astype("f4")  # exact in any order
    some_axis = st.integers(-len(shape), len(shape) - 1) if shape else st.nothing()
    axis = data.draw(st.none() | some_axis | arrays.valid_tuple_axes(len(shape)))
    array = ft.to_device(values.T, device).T if transposed else ft.to_device(values, device)
    check(array.sum(axis), values.sum(axis))


@pytest.mark.parametrize("dtype", ["?", "u1", "f8"])
def test_small_types_sum_without_overflow(device, dtype):
    values = np.full(1000, 200).astype(dtype)
    check(ft.to_device(values, device).sum(), values.sum())


def test_a_long_sum_stays_accurate_and_shows_a_nan(device):
    values = np.full(3_000_001, 0.1, "f4")
    assert float(ft.to_device(values, device).sum()) == pytest.approx(values.sum(dtype="f8"), rel=1e-5)
    values[-1] = np.nan
    assert np.isnan(float(ft.to_device(values, device).sum()))


def test_an_array_may_start_inside_its_buffer(device):
    values = np.arange(20, dtype="f4").reshape(5, 4)
    whole = ft.to_device(values, device)
    part = type(whole)(whole.backend, whole.native[2:])
    check(part, values[2:])
    check(part - part.sum(0), values[2:] - values[2:].sum(0))


def test_one_value_converts_to_a_python_number(device):
    one = ft.to_device([2.5], device)
    assert (float(one), int(one), bool(one), bool(ft.to_device(0, device))) == (2.5, 2, True, False)
    with pytest.raises(InputError, match="not one number"):
        bool(ft.to_device([1, 2], device))


def test_copies_and_pickles_keep_the_values_and_the_device(device):
    array = ft.to_device([1, 2], device)
    for other in (copy.deepcopy(array), pickle.loads(pickle.dumps(array))):
        assert other.backend is array.backend
        assert other.native is not array.native
        check(other, [1, 2])


def test_threads_do_not_mix_up_their_arguments(device):
    array = ft.to_device(np.zeros(100, "f4"), device)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda number: float((array - number).sum()), range(200))) == list(range(0, -20000, -100))


def test_tensors_from_the_host_go_anywhere(device):
    tensor = torch.arange(6.0, requires_grad=True).reshape(2, 3)
    check(ft.to_device(tensor.T, device), tensor.detach().numpy().T)
    check(ft.to_device(torch.tensor([1 + 2j]).conj(), device), np.array([1 - 2j], "c8"))
    np.testing.assert_array_equal(ft.gather(tensor), tensor.detach().numpy(), strict=True)


def test_torch_shares_memory_where_it_can(device):
    if device.startswith("opencl"):
        with pytest.raises(BufferError, match=r"ft\.gather"):
            torch.from_dlpack(ft.to_device([1.0], device))
        return
    if device != "cpu" and not torch.cuda.is_available():
        pytest.skip("this torch has no CUDA")
    tensor = torch.zeros(2, 3, device=device, requires_grad=True)
    array = ft.to_device(tensor, tensor.device)
    torch.from_dlpack(array.T)[2, 0] = 5
    assert tensor[0, 2] == 5
    assert float(array.sum()) == 5


def test_arrays_move_between_devices_only_when_asked(opencl):
    here, there = ft.to_device([1.0], "cpu"), ft.to_device([2.0], opencl)
    with pytest.raises(InputError, match=r"on cpu cannot be combined with one on opencl:0.*to_device"):
        here + there
    check(here + ft.to_device(there, "cpu"), [3.0])
    assert ft.to_device(there, opencl).native is there.native


@pytest.mark.parametrize(
    ("formula", "words"),
    [
        ("x + np.ones(3)", "ft.to_device"),
        ("np.ones(3) @ x", "ft.to_device"),
        ("x * torch.ones(3)", "ft.to_device"),
        ("x + ft.to_device([1, 2], x.device)", r"\(3,\) and \(2,\) do not broadcast"),
        ("x @ ft.to_device([1, 2], x.device)", "3 columns meet 2 rows"),
        ("x @ 2", r"use \*"),
        ("x ** -1", "no negative powers"),
        ("2 ** x", "no negative powers"),
        ("x.sum(1)", "axis 1"),
        ("x.sum((0, -1))", "once"),
        ("ft.to_device(['a'], x.device)", "not <U1"),
        ("ft.to_device(None, x.device)", "not object"),
        ("ft.to_device([[1], [2, 3]], x.device)", "cannot be read as an array"),
        ("ft.to_device(np.ma.masked_equal([1, 2], 1), x.device)", "filled"),
        ("ft.to_device(torch.ones(2).bfloat16(), x.device)", r"bfloat16.*tensor\.float\(\)"),
        ("ft.to_device(torch.ones(2).to_sparse(), x.device)", "dense"),
    ],
)
def test_mistakes_say_what_to_do(device, formula, words):
    with pytest.raises(InputError, match=words):
        eval(formula, {"ft": ft, "np": np, "torch": torch, "x": ft.to_device([1, -2, 3], device)})


def test_opencl_names_what_it_cannot_compute(opencl):
    with pytest.raises(InputError, match="can hold float16, but not compute"):
        ft.to_device(np.ones(2, "f2"), opencl) + 1
    with pytest.raises(InputError, match="float32 or float64, not int64"):
        ft.to_device([1], opencl) @ ft.to_device([1], opencl)
    line = ft.to_device(np.zeros((1, 10**6)), opencl)
    with pytest.raises(InputError, match="in one piece"):
        line + line.T


def test_a_comparison_is_refused_rather_than_answered_by_identity():
    zero = ft.to_device([0], "cpu").sum()
    for compare in (operator.eq, operator.ne):
        with pytest.raises(InputError, match="gather"):
            compare(0, zero)
