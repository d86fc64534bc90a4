"""The learning-curve picture."""

from io import BytesIO
from typing import TYPE_CHECKING

import numpy as np

from fulltilt.training.runs.history import History

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_POINTS = 200
_MOST_COLUMNS = 3
_ZOOM = 2  # an accuracy's axis spans this many times its worst error, so that a good model's noise looks small


def draw_curves(history: History) -> bytes:
    """A PNG of the losses and of each validation metric."""
    # Imported here because it takes half a second, which predicting should not pay.
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, PercentFormatter

    if len(history.losses) == 1:
        figure = Figure(figsize=(5.5, 1), dpi=110)
        figure.text(0.5, 0.5, "This run took one step, so it has no curves.", ha="center", va="center")
        return _png(figure)
    losses = [(epoch.step, epoch.val_loss) for epoch in history.epochs if epoch.val_loss is not None]
    found = dict.fromkeys(name for epoch in history.epochs for name in epoch.metrics)
    names = [name for name in found if name not in ("train_loss", "val_loss")]
    columns, rows = min(1 + len(names), _MOST_COLUMNS), len(names) // _MOST_COLUMNS + 1
    figure = Figure(figsize=(5.5 * columns, 4 * rows), dpi=110)
    figure.subplots_adjust(left=0.14 / columns, right=0.97, bottom=0.13 / rows, top=1 - 0.09 / rows, hspace=0.35)
    axes = [first := figure.add_subplot(rows, columns, 1)]
    axes += [figure.add_subplot(rows, columns, place, sharex=first) for place in range(2, len(names) + 2)]

    windows = np.array_split(np.array(history.losses), min(_POINTS, len(history.losses)))
    means = [window.mean() for window in windows]
    axes[0].plot(np.cumsum([len(window) for window in windows]), means, linewidth=1.2, label="training")
    if losses:
        axes[0].plot(*zip(*losses, strict=True), "o-", color="C1", markersize=4, label="validation")
    if min(means) > 0 and max(means) > 10 * min(means):
        axes[0].set_yscale("log")
        if max(means) < 1e3 * min(means):
            axes[0].yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes[0].yaxis.set_major_formatter("{x:g}")
        axes[0].yaxis.set_minor_formatter(NullFormatter())
    elif min(means) >= 0:
        axes[0].set_ylim(bottom=0)  # or else mere noise fills the picture
    axes[0].set_title("Loss (lower is better)")
    axes[0].legend(loc="best", frameon=False)
    for panel, name in zip(axes[1:], names, strict=True):
        points = [(epoch.step, epoch.metrics[name]) for epoch in history.epochs if name in epoch.metrics]
        panel.plot(*zip(*points, strict=True), "o-", color="C1", markersize=4)
        panel.set_title(f"Validation {name.removeprefix('val_')}", parse_math=False)
        if name == "val_accuracy" and max(value for _, value in points) <= 1:
            panel.yaxis.set_major_formatter(PercentFormatter(xmax=1))
            lowest = min(value for _, value in points)
            panel.set_ylim(max(0, min(lowest - 0.02, 1 - _ZOOM * (1 - lowest), 0.95)), 1.002)
    for panel in axes:
        panel.set_xlabel("step")
        panel.xaxis.set_major_locator(MaxNLocator(nbins="auto", steps=[1, 2, 5, 10], integer=True))
        panel.grid(alpha=0.25)
        panel.spines[["top", "right"]].set_visible(False)
    return _png(figure)


def _png(figure: "Figure") -> bytes:
    figure.savefig(picture := BytesIO(), format="png")
    return picture.getvalue()
