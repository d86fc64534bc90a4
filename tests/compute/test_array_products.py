"""`@` against NumPy on every back end."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

import fulltilt as ft
from fulltilt.compute.array import DeviceArray


def whole_numbers(shape, dtype="f4", seed=0):
    """Their products are exact, whatever the order of the additions."""
    return np.random.default_rng(seed).integers(-9, 9, shape).astype(dtype)


def check_product(device, left, right, transposed=(False, False)):
    first, second = (
        ft.to_device(values.T, device).T if flip else ft.to_device(values, device)
        for values, flip in zip((left, right), transposed, strict=True)
    )
    product = first @ second
    assert product.native.flags.c_contiguous
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(ft.gather(product), np.asarray(left @ right), strict=True)


@settings(max_examples=150)
@given(
    mutually_broadcastable_shapes(signature=np.matmul.signature, max_dims=2, min_side=0, max_side=9),
    st.tuples(st.booleans(), st.booleans()),
)
def test_vectors_matrices_and_stacks_of_any_shape(blas_device, shapes, transposed):
    left, right = (whole_numbers(shape, seed=seed) for seed, shape in enumerate(shapes.input_shapes))
    check_product(blas_device, left, right, transposed)


@pytest.mark.parametrize("transposed", [(False, False), (False, True), (True, False), (True, True)])
def test_transposed_factors(blas_device, transposed):
    check_product(blas_device, whole_numbers((37, 70)), whole_numbers((70, 19)), transposed)


def test_mixed_types_multiply_in_float64(blas_device):
    check_product(blas_device, whole_numbers((5, 6), "i4"), whole_numbers((6, 7), "f8") + 2**-30)


def test_a_large_product_spreads_nan_as_numpy_does(blas_device):
    """Large enough for CLBlast's other method, which pads the matrices."""
    left, right = whole_numbers((901, 903)), whole_numbers((903, 905))
    left[3, 4], right[-1, -1] = np.nan, np.inf
    check_product(blas_device, left, right)


@pytest.mark.parametrize("shape", [(33, 33), (3, 8, 8), (1024, 1024)])
def test_what_the_memory_held_before_does_not_show(blas_device, shape, monkeypatch):
    values = whole_numbers(shape)
    array = ft.to_device(values, blas_device)
    dirty = ft.to_device(np.full(shape, np.nan, "f4"), blas_device).native
    if array.backend.kind == "opencl":
        monkeypatch.setattr(array.backend, "_empty", lambda *_: dirty)
    else:
        del dirty  # the allocator hands it out next
    np.testing.assert_array_equal(ft.gather(array @ array), values @ values)


def test_a_stack_longer_than_one_launch(blas_device):
    check_product(blas_device, whole_numbers((66_000, 1, 2)), whole_numbers((66_000, 2, 1), seed=1))


def test_factors_may_start_inside_their_buffers(blas_device):
    values = whole_numbers((7, 4))
    whole = ft.to_device(values, blas_device)
    part = DeviceArray(whole.backend, whole.native[3:])
    np.testing.assert_array_equal(ft.gather(part @ part), values[3:] @ values[3:])
