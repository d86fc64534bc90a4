"""Builds the C++ tests in this folder and runs them in ways that Python's extension cannot be run."""

import os
import platform
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

import pytest

from fulltilt import _native

ON_X86 = platform.machine() == "x86_64"


def needs(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(
        bool(missing), reason=f"needs {', '.join(missing)}; .ci/run or scripts/test-release installs them"
    )


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.splitlines()


def build(folder, instruction_sets, flags, *options):
    settings = [f"-DFULLTILT_INSTRUCTION_SETS={';'.join(instruction_sets)}", f"-DCMAKE_CXX_FLAGS={flags}", *options]
    run("cmake", "-S", Path(__file__).parent, "-B", folder, *settings)
    run("cmake", "--build", folder, "--parallel", min(os.cpu_count(), 8))
    return folder / "kernel_tests"


@needs("cmake", "make")
def test_under_address_and_undefined_behaviour_sanitizers(tmp_path):
    """With 16 lanes on any processor, and with this one's widest vectors."""
    sets = ["portable16", _native.usable_kernels()[0].name]
    # Forced inlining would copy every check many times over, which is slow to compile.
    program = build(tmp_path, sets, "-O1 -fsanitize=address,undefined -fno-sanitize-recover=all -Dalways_inline=")
    assert sorted(run(program, 100, "large")) == sorted(sets)


@pytest.mark.skipif(not ON_X86, reason="the other tests run NEON itself")
@needs("cmake", "make", "qemu-aarch64", "aarch64-linux-gnu-g++")
def test_neon_under_emulation(tmp_path):
    cross = [
        "-DCMAKE_SYSTEM_NAME=Linux",
        "-DCMAKE_SYSTEM_PROCESSOR=aarch64",
        "-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++",
    ]
    program = build(tmp_path, ["neon"], "-O2", *cross, "-DCMAKE_EXE_LINKER_FLAGS=-static")
    assert run("qemu-aarch64", program, 100) == ["neon"]


@pytest.mark.release
@pytest.mark.skipif(not ON_X86, reason="the limits are for 8 lanes")
@needs("cmake", "make", "g++")
def test_the_division_of_work_on_many_cores_and_unequal_ones(tmp_path):
    """By counts of loads and stores, so it says nothing of caches or of the memory's bandwidth."""
    program = build(tmp_path, ["avx2"], "-O2", "-DFULLTILT_COUNT_WORK=ON", "-DCMAKE_CXX_COMPILER=g++")
    cases = {name: list(map(float, figures)) for name, *figures in (line.split(";") for line in run(program))}
    assert len(cases) > 30
    for name, figures in cases.items():
        for threads, (tasks, balance, serial_share, speedup) in ((16, figures[:4]), (64, figures[4:8])):
            assert tasks >= threads, name
            assert balance >= 0.6, name
            assert serial_share < 0.01, name
            assert speedup > threads / 3, name
    for threads, column in ((16, 3), (64, 7)):
        assert statistics.geometric_mean(figures[column] for figures in cases.values()) > 0.65 * threads
    # Of 6 fast cores and 4 slow ones over the 6 alone. At best it would be 1.27.
    with_slow_cores = [figures[8] for figures in cases.values()]
    assert min(with_slow_cores) > 0.8
    assert statistics.geometric_mean(with_slow_cores) > 1.03


# Convolves with every usable build of the installed extension, without torch, which is slow to import when emulated.
OLDER_PROCESSOR = """
from array import array
from fulltilt import _native as n
numbers = n.Calculation([(n.Arithmetic.constant, line, 0) for line in (*range(21), 150_000)]).evaluate([])
axis, tile = (8, 6, 3, 1, 0, 1), (6, 3)
X, W, Y, NONE = (0, 0), (1, 0), (2, 0), (-1, 0)
for kernels in n.usable_kernels():
    for algorithm in (n.Algorithm.direct, n.Algorithm.winograd):
        x, w, y = array("f", [1] * 64 * 20), array("f", [1] * 9 * 400), array("f", [0] * 36 * 20)
        shape, method = (1, 20, 20, 1, *axis, *axis, 0), (algorithm.value, *tile, *tile, 1, 0, 21)
        words = [(-1, line) for line in shape + method]
        steps = [
            (n.Kernel.convolve.value, [*words, X, W, NONE, Y, NONE, NONE]),
            (n.Kernel.weight_gradient.value, [*words, Y, X, W, NONE]),
        ]
        plan = n.Plan(kernels, [(0, [], [])] * 3, [], [], steps, print, 0, 0)
        plan.run(numbers, [values.buffer_info()[0] for values in (x, w, y)], None, None)
        assert all(abs(value - 180 * 36) < 0.1 for value in w)
    print(kernels.name)
"""


@pytest.mark.skipif(not ON_X86, reason="for x86 builds")
@needs("qemu-x86_64")
@pytest.mark.parametrize(("processor", "expected"), [("Nehalem", ["portable"]), ("Haswell", ["avx2", "portable"])])
def test_the_extension_runs_on_older_processors(processor, expected):
    assert run("qemu-x86_64", "-cpu", processor, sys.executable, "-c", OLDER_PROCESSOR) == expected
