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


def test_a_long_stack_of_tiny_matrices(blas_device):
    check_product(blas_device, whole_numbers((66_000, 1, 2)), whole_numbers((66_000, 2, 1), seed=1))


def test_factors_may_start_inside_their_buffers(blas_device):
    values = whole_numbers((7, 4))
    whole = ft.to_device(values, blas_device)
    part = DeviceArray(whole.backend, whole.native[3:])
    np.testing.assert_array_equal(ft.gather(part @ part), values[3:] @ values[3:])


TUNED_AS_AN_M1 = """
import ctypes, numpy as np, fulltilt as ft
from fulltilt.compute.backends import clblast
from fulltilt.compute.devices import backend_for

def override(kernel, **values):
    names = (ctypes.c_char_p * len(values))(*map(str.encode, values))
    numbers = (ctypes.c_size_t * len(values))(*values.values())
    device = ctypes.c_void_p(backend_for("opencl:0").queue.device.int_ptr)
    count = ctypes.c_size_t(len(values))
    assert clblast.library().CLBlastOverrideParameters(device, kernel, 32, count, names, numbers) == 0

sizes = dict(KWG=1, KWI=1, MDIMA=4, MDIMC=4, MWG=16, NDIMB=4, NDIMC=4, NWG=16, VWM=2, VWN=2)
override(b"Xgemm", GEMMK=1, KREG=4, SA=0, SB=0, STRM=0, STRN=0, **sizes)
override(b"GemmRoutine", XGEMM_MIN_INDIRECT_SIZE=16)  # so that small products take the tuned kernel
for rows, depth in [(30, 37), (80, 67), (80, 64)]:
    left, right = np.random.default_rng(0).integers(-9, 9, (2, 3, rows, depth)).astype("f4")
    right = right.transpose(0, 2, 1).copy()
    product = ft.to_device(left, "opencl:0") @ ft.to_device(right, "opencl:0")
    np.testing.assert_array_equal(ft.gather(product), left @ right)
"""


@pytest.mark.slow
def test_stacks_are_right_with_the_tuning_that_breaks_clblasts_batched_product(blas_device, python):
    if not blas_device.startswith("opencl"):
        pytest.skip("this device does not use CLBlast")
    done = python("-c", TUNED_AS_AN_M1)  # in a process of its own, since the tuning cannot be undone
    assert done.status == 0, done.err
