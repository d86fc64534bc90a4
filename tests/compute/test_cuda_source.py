"""Ordinary CUDA C gives NumPy's answers on the CPU, checked and not, and on a GPU where there is one."""

import functools
from pathlib import Path

import numpy as np
import pytest
from scipy import ndimage, special

import fulltilt as ft

KERNELS = Path(__file__).parent / "kernels"
random = np.random.default_rng(0)


@functools.cache
def compiled(device, check, file, name=None):
    return ft.Kernel(KERNELS / f"{file}.cu", name, device=device, check=check)


@pytest.fixture(
    params=[("cpu", False), ("cpu", True), pytest.param(("cuda:0", False), marks=pytest.mark.gpu)],
    ids=["cpu", "checked", "cuda"],
)
def load(request):
    if request.param[0] not in [each.id for each in ft.devices()]:
        pytest.skip("there is no CUDA device")
    return functools.partial(compiled, *request.param)


def blocks(count, size):
    return -(-count // size)


def normal(*shape):
    return random.standard_normal(shape, np.float32)


@pytest.mark.parametrize(("n", "block"), [(1, 1), (255, 256), (1000, 33), (300_007, 1024)])
def test_vector_add(load, n, block):
    a, b = normal(n), normal(n)
    c = load("vector_add")(a, b, np.full(n + 1, 7, np.float32), n, grid=blocks(n, block), block=block)
    np.testing.assert_array_equal(ft.gather(c), [*(a + b), 7])


@pytest.mark.parametrize(("m", "k", "n"), [(1, 1, 1), (16, 32, 16), (67, 45, 131)])
def test_tiled_matrix_product(load, m, k, n):
    a, b, grid = normal(m, k), normal(k, n), (blocks(n, 16), blocks(m, 16))
    c = load("matrix_product")(a, b, normal(m, n), m, k, n, grid=grid, block=(16, 16))
    np.testing.assert_allclose(ft.gather(c), a.astype(float) @ b, atol=2e-5)


@pytest.mark.parametrize(("n", "block"), [(1, 32), (1000, 64), (50_021, 1024)])
def test_reductions(load, n, block):
    values, grid = random.integers(-99, 99, n).astype(float), blocks(n, 2 * block)
    sums = load("reduction", "tree_sum<double>")(
        values, np.zeros(grid), n, grid=grid, block=block, shared_bytes=8 * block
    )
    np.testing.assert_array_equal(ft.gather(sums), np.add.reduceat(values, range(0, n, 2 * block)))
    total = load("reduction", "shuffle_sum")(np.float32(values).reshape(n), np.zeros(1, "f"), n, grid=7, block=block)
    assert ft.gather(total) == values.sum()


@pytest.mark.parametrize(("n", "block"), [(0, 256), (5, 256), (200_003, 100)])
def test_histogram(load, n, block):
    data = random.binomial(255, 0.4, n).astype(np.uint8)
    counts = load("histogram")(data, n, np.zeros(256, np.uint32), grid=61, block=block)
    np.testing.assert_array_equal(ft.gather(counts), np.bincount(data, minlength=256))


@pytest.mark.parametrize("n", [1, 257, 60_001])
def test_scan(load, n):
    def scan(values, count):
        grid = blocks(count, 256)
        room = np.zeros(count, np.int32), np.zeros(grid, np.int32)
        out, totals = load("scan", "scan_blocks")(values, *room, count, grid=grid, block=128, shared_bytes=1024)
        return out if grid == 1 else load("scan", "add_offsets")(out, scan(totals, grid), count, grid=grid, block=256)

    values = random.integers(-50, 50, n, np.int32)
    np.testing.assert_array_equal(ft.gather(scan(values, n)), values.cumsum() - values)


@pytest.mark.parametrize(("height", "width"), [(1, 1), (8, 9), (101, 67)])
def test_stencil(load, height, width):
    image, weights, stencil = normal(height, width), normal(3, 3), load("stencil")
    stencil.set_constant("weights", weights)
    out = stencil(image, normal(height, width), height, width, grid=(blocks(width, 8), blocks(height, 8)), block=(8, 8))
    np.testing.assert_allclose(ft.gather(out), ndimage.correlate(image, weights, mode="nearest"), atol=1e-5)


@pytest.mark.parametrize("width", [8, 32])
def test_shuffles(load, width):
    t = np.arange(64)
    out, wide = load("cooperation", "shuffles")(np.zeros((5, 64), "i"), np.zeros(64), width, grid=1, block=(16, 4))
    up, down = np.where(t % width >= 3, t - 3, t), np.where(t % width < width - 3, t + 3, t)
    by_halves = t // 32 * 32 + np.where(t % 2, 7, 2)
    np.testing.assert_array_equal(ft.gather(out), [t // width * width + 3, up, down, t ^ 5, by_halves])
    np.testing.assert_array_equal(ft.gather(wide), (t ^ 1) + 0.1)


@pytest.mark.parametrize("values", [[0] * 96, [2] * 96, [0] * 32 + [1] * 32 + [0, 1, 2, 2] * 8])
def test_votes(load, values):
    warps, bits = np.array(values, np.int32).reshape(3, 32), 1 << np.arange(32)
    out = ft.gather(load("cooperation", "votes")(warps, np.zeros((7, 3, 32), np.uint32), grid=1, block=96))
    of_warps = [(warps != 0) @ bits, warps.any(1), warps.all(1)]
    matches = (warps[:, :, None] == warps[:, None]) @ bits
    expected = [*(each[:, None] for each in of_warps), matches, np.count_nonzero(warps), warps.all(), warps.any()]
    np.testing.assert_array_equal(out, np.broadcast_arrays(*expected))


def test_the_active_lanes_share_one_atomic(load):
    values = random.integers(-9, 9, 1001, np.int32)
    out, count = load("cooperation", "compact")(values, 0 * values, np.zeros(1, "i"), 1001, grid=11, block=100)
    assert sorted(ft.gather(out)[: ft.gather(count)[0]]) == sorted(values[values > 0])


@pytest.mark.parametrize("n", [1, 45, 100])
def test_threads_return_while_others_synchronise(load, n):
    values = np.arange(9 * n, dtype=np.int32).reshape(9, n)
    out = load("cooperation", "reverse_some")(values, n, grid=9, block=100)
    np.testing.assert_array_equal(ft.gather(out), values[:, ::-1])


def test_a_fence_orders_blocks_and_a_device_variable_outlives_a_launch(load):
    for grid in (500, 3):
        values = random.integers(0, 99, (grid, 32), np.int32)
        room = np.zeros(grid, "i"), np.zeros(1, "i")
        _, total = load("cooperation", "last_block_sums")(values, *room, grid=grid, block=32)
        assert ft.gather(total) == values.sum()


def test_atomics(load):
    n, ints = 999 * 65, np.array([0, 0, 0, 0, 0, -1, 0, 0, 0, 0], np.int32)
    room = np.zeros(1, np.uint64), np.zeros(1, np.float32), np.zeros(1)
    ints, *sums = map(ft.gather, load("cooperation", "atomics")(ints, *room, grid=999, block=65))
    xor = np.bitwise_xor.reduce(np.arange(n))
    assert ints.tolist() == [2 * n, -3 * n, 1 - n, n - 1, 2**20 - 1, -(2**20), xor, n, n - 1, 1]
    assert [each.item() for each in sums] == [n << 33, n / 2, n / 4]


def test_each_thread_runs_once_with_its_indices(load):
    expected = np.moveaxis(np.indices((3, 5, 7, 2, 3, 11)), 0, -1)
    out = load("language", "indices")(np.zeros(expected.shape, np.uint32), grid=(7, 5, 3), block=(11, 3, 2))
    np.testing.assert_array_equal(ft.gather(out), expected)


def test_vectors_as_arrays_and_as_values(load):
    points, room = normal(5, 4), (normal(5, 3), np.zeros((5, 4), np.uint8))
    out, sizes = load("language", "vectors")(points, *room, (1, 2, 3), 0.5, True, grid=1, block=5)
    np.testing.assert_allclose(ft.gather(out), (points[:, :3] + [1, 2, 3]) * -0.5, rtol=1e-6)
    assert ft.gather(sizes).tolist() == [[thread, 12, 16, 4] for thread in range(5)]


def test_templates_classes_and_namespaces(load):
    x, t = random.normal(size=6), np.arange(6)
    out = load("language", "shapes::evaluate<double, 4>")(x, grid=1, block=6)
    np.testing.assert_allclose(ft.gather(out), (-1) ** t * (1 + 2 * x + 3 * x**2) + 24 + 13 + 5 * (t % 3 + 1))


def test_maths(load):
    given = np.linspace(0.05, 3, 60, dtype=np.float32)
    x = given.astype(float)
    expected = [x**-0.5, np.exp(x), np.log(x), np.sin(x), np.cos(x), np.sin(np.pi * x), np.cos(np.pi * x), 10**x]
    expected += [special.ndtr(x), x.clip(0, 1), x.clip(0, 1), x.clip(1), x**1.5, x, x, x, 1 / x, x * x, np.tanh(x)]
    out = load("language", "maths")(given, normal(len(expected), 60), grid=1, block=60)
    np.testing.assert_allclose(ft.gather(out), expected, rtol=2e-6, atol=1e-6)


def test_integer_intrinsics(load):
    def expected(x):
        bits = [x.bit_count(), 32 - x.bit_length(), (x & -x).bit_length(), int(f"{x:032b}"[::-1], 2), x * x >> 32]
        moved = [int.from_bytes(x.to_bytes(4), "little"), (x << 8 | x >> 24) % 2**32, x >> 2]
        return [*bits, *moved, round(x % 8 + 0.5), min(x, 2**31 - 1), x]

    values = np.array([0, 1, 2**31, 2**32 - 1, *random.integers(0, 2**32, 20)], np.uint32)
    out = load("language", "integers")(values, np.zeros((24, 11), np.int64), grid=1, block=24)
    assert ft.gather(out).tolist() == [expected(x) for x in values.tolist()]
