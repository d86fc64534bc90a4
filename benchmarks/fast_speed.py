"""Times a training step in the precision "fast", beside tuned PyTorch and beside fulltilt's own float32.

It needs torchvision, timm and transformers. With FULLTILT_ISA=avx2, PyTorch is held to AVX2 as well.
"""

import os

if os.environ.get("FULLTILT_ISA") == "avx2":  # its libraries read these when they are loaded
    os.environ.update(ATEN_CPU_CAPABILITY="avx2", ONEDNN_MAX_CPU_ISA="AVX2", MKL_ENABLE_INSTRUCTIONS="AVX2")

import argparse
import statistics
from itertools import zip_longest

import networks
from machine import describe_machine, print_row
from outside import median_seconds, pytorch_layouts, trainer
from outside_models import TUNED_ON, Model

from fulltilt.engine import extension

FAMILIES = TUNED_ON | {"Small classic": {name: Model(*network) for name, network in networks.TUNED_ON.items()}}


def speed_ups(entry: Model, with_autocast: bool) -> list[float]:
    """Over PyTorch in float32, over fulltilt in float32, and over PyTorch under autocast."""
    layouts = pytorch_layouts(entry)
    rivals = [("fulltilt", "fast"), ("fulltilt", "float32"), *((layout, "float32") for layout in layouts)]
    # PyTorch's 3-D convolutions have given NaN under autocast, so they have no time worth comparing.
    rivals += [(layouts[-1], "bfloat16")] * (with_autocast and len(entry.batch_shape) < 5)
    fast, exact, *others = median_seconds([trainer(entry, *rival) for rival in rivals])
    return [seconds / fast for seconds in (min(others[: len(layouts)]), exact, *others[len(layouts) :])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    options = parser.parse_args()
    print(describe_machine(), end="\n\n")
    features = extension.cpu_features()
    with_autocast = extension.kernels.name != "avx2" and bool(features.get("avx512_bf16") or features.get("bf16"))
    print_row("Model", "Over PyTorch", "Over our float32", *["Over autocast"] * with_autocast, heading=True)
    for family in options.families:
        rows = []
        for name, entry in FAMILIES[family].items():
            rows.append(speed_ups(entry, with_autocast))
            print_row(name, *(f"{ratio:.2f}x" for ratio in rows[-1]))
        means = (statistics.geometric_mean(filter(None, column)) for column in zip_longest(*rows))
        print_row(f"**{family}**", *(f"**{mean:.2f}x**" for mean in means))


if __name__ == "__main__":
    main()
