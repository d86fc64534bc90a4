"""The sizes of sliding windows."""

from collections.abc import Sequence
from typing import NamedTuple


class Axis(NamedTuple):
    """A window that slides along one spatial axis. Padding after the input follows from the output's length."""

    input: int = 1
    output: int = 1
    taps: int = 1
    stride: int = 1
    padding: int = 0
    dilation: int = 1


def reach(taps: int, dilation: int) -> int:
    return (taps - 1) * dilation + 1


def slide(size: int, taps: int, stride: int, padding: int, dilation: int, round_up: bool = False) -> Axis:
    room = size + 2 * padding - reach(taps, dilation)
    last = (room + (stride - 1 if round_up else 0)) // stride
    if round_up and last * stride >= size + padding:  # a window may not start beyond the input
        last -= 1
    return Axis(size, last + 1, taps, stride, padding, dilation)


def as_plane(axes: Sequence[Axis]) -> tuple[Axis, Axis]:
    """The kernels see a signal as an image of one row, and a vector as one pixel."""
    y, x = [Axis()] * (2 - len(axes)) + list(axes)
    return y, x
