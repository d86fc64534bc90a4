"""Cooperative groups on the CPU give what NumPy gives for the same sets of threads."""

import re
from pathlib import Path

import numpy as np
import pytest

import fulltilt as ft
from fulltilt.compute.kernels.host.libraries import threads_may_wait
from fulltilt.errors import KernelError

FILE = Path(__file__).parent / "kernels/groups.cu"
QUESTIONS = re.findall(r"k(\w+)", FILE.read_text().partition("enum Question {")[2].partition("}")[0])
THREADS = np.arange(6 * 128)
VALUES = np.random.default_rng(0).integers(-100, 100, THREADS.size, np.int32)


@pytest.fixture(scope="module", params=[("c++", False), ("c++", True), ("clang++", False)], ids=str)
def compiled(request, compile_with):
    compiler, check = request.param
    return compile_with(compiler, FILE, check=check), check


@pytest.fixture
def ask(compiled):
    def run(question):
        out = np.zeros((23, THREADS.size), np.int32)
        return ft.gather(compiled[0](VALUES, out, QUESTIONS.index(question), grid=(3, 2), block=(16, 4, 2)))

    return run


def expect(found, labels, answers):
    """Threads with the same label are a group, and a negative label is none."""
    for label in np.unique(labels[labels >= 0]):
        members = labels == label
        for row, answer in enumerate(answers(VALUES[members])):
            assert (found[row, members] == np.asarray(answer).astype(np.int32)).all(), f"row {row}, group {label}"


def of_any_group(x):
    return [
        *(np.arange(len(x)), len(x), x[-1], (x > 90).any(), (x > -90).all(), x.sum(), x.min(), x.max()),
        *(np.bitwise_and.reduce(x | 0x55), np.bitwise_or.reduce(x & 0x55), np.bitwise_xor.reduce(x)),
        *(x.cumsum(), x.cumsum() - x, np.maximum.accumulate(x)),
    ]


def of_lanes(x):
    ranks = np.arange(len(x))
    bits = 1 << ranks
    return [
        *of_any_group(x),
        *(x[np.where(ranks >= 3, ranks - 3, ranks)], x[np.where(ranks + 2 < len(x), ranks + 2, ranks)]),
        *((x > 0) @ bits, (x[:, None] % 4 == x % 4) @ bits, bits.sum() * (len(set(x > 95)) == 1)),
    ]


def sum_in_first(x):
    return (np.arange(len(x)) == 0) * x.sum()


def test_the_block_and_the_grid(ask):
    found, rank, block = ask("Ranks"), THREADS % 128, THREADS // 128
    for row, expected in enumerate([rank, 128, block, rank // 16 % 4, block // 3, 16, 6, 2]):
        assert (found[row] == expected).all(), row
    expect(found[8:], block, lambda x: [sum_in_first(x)])


@pytest.mark.parametrize(("size", "parent"), [(8, 32), (32, 128), (64, 128)])
def test_static_tiles(ask, size, parent):
    def answers(x):
        return [sum_in_first(x), *([x[np.arange(size) ^ 5], *of_lanes(x)] if size <= 32 else of_any_group(x))]

    found = ask(f"TilesOf{size}")
    assert (found[0] == THREADS % parent // size).all()
    assert (found[1] == parent // size).all()
    expect(found[2:], THREADS // size, answers)


def test_dynamic_tiles(ask):
    expect(ask("DynamicTiles"), THREADS // 4, lambda x: [np.arange(4), 4, sum_in_first(x)])


def test_groups_of_any_lanes(ask):
    expect(ask("Coalesced"), np.where(VALUES % 3 == 0, THREADS // 32, -1), of_lanes)
    expect(ask("Labelled"), THREADS // 32 * 4 + VALUES % 4, of_lanes)
    expect(ask("Binary"), THREADS // 8 * 2 + (VALUES > 0), of_lanes)


def test_tiles_of_one_warp_diverge_and_meet_again(ask):
    def answers(x):
        return [np.concatenate([np.roll(tile, -rounds) for rounds, tile in enumerate(x.reshape(4, 8))]), x.sum()]

    expect(ask("Diverging"), THREADS // 32, answers)


def test_a_tile_does_not_wait_for_threads_that_returned(ask):
    expect(ask("EarlyExit"), np.where(THREADS % 64 <= 40, THREADS // 64, -1), lambda x: [x[40]])


@pytest.mark.parametrize(
    ("question", "words", "line"),
    [
        ("StuckTile", "waits for the lanes in the mask 0x000000ff", "> 0) eight.sync();"),
        ("StuckWarps", "waits for its tile", "> 0) tiled_partition<64>(block).sync();"),
        ("TwoBarriers", "others of its block at the one on line", "> 0) block.sync();"),
        ("GridAsGroup", "grid-wide sync", "case kGridAsGroup"),
        ("OddSize", "1, 2, 4, 8, 16 or 32", "case kOddSize"),
    ],
)
def test_a_fault_shows_the_users_line_and_spoils_no_later_launch(ask, question, words, line):
    with pytest.raises(KernelError, match=f"{words}.*\n.*{re.escape(line)}"):
        ask(question)
    expect(ask("TilesOf64")[3:], THREADS // 64, of_any_group)


def test_bounds_are_checked_between_a_tiles_barriers(compiled, ask):
    if compiled[1]:
        with pytest.raises(KernelError, match=r"wrote out of bounds at shared\[1\d\d\]"):
            ask("Overrun")


def test_a_kernel_that_only_asks_for_ranks_stays_a_plain_loop():
    source = """#include <cooperative_groups.h>
    using cooperative_groups::this_grid;
    __global__ void count(long long* x) { x[this_grid().thread_rank()] = this_grid().thread_rank(); }"""
    assert not threads_may_wait(set(re.findall(r"\w+", source)))
    found = ft.Kernel(source, device="cpu")(np.zeros(360, np.int64), grid=(2, 3, 2), block=(5, 3, 2))
    assert ft.gather(found).tolist() == list(range(360))
