"""Times a training step of models that have more than the usual layers, beside PyTorch with fused AdamW.

It needs transformers, timm, monai and torch_geometric.
"""

import argparse
import copy
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from machine import describe_machine, print_row
from outside import median_seconds
from outside_models import TextClassifier, from_timm
from torch import Tensor, nn

import fulltilt as ft

Case = tuple[nn.Module, Tensor]  # it gives scores, with the classes in their second dimension


def swin() -> Case:
    entry = from_timm("swin_tiny_patch4_window7_224", 2, 3, 224, 224)
    return entry.build(), entry.batch()


def deberta() -> Case:
    sizes = {"hidden_size": 384, "pooler_hidden_size": 384, "intermediate_size": 1536, "num_attention_heads": 6}
    places = {"relative_attention": True, "position_buckets": 256, "pos_att_type": ["p2c", "c2p"]}
    settings = {"vocab_size": 5000, "num_hidden_layers": 3, "share_att_key": True, **sizes, **places}
    return TextClassifier("deberta-v2", settings), torch.randint(3, 5000, (8, 128))


def distilbert() -> Case:
    return TextClassifier("distilbert", {}), torch.randint(3, 5000, (4, 128))


def unet_3d() -> Case:
    from monai.networks.nets import UNet

    return UNet(3, 1, 2, (16, 32, 64, 128), (2, 2, 2), num_res_units=2), torch.randn(2, 1, 48, 48, 48)


def dcgan() -> Case:
    """The generator, and then the critic."""
    layers: list[nn.Module] = [nn.ConvTranspose2d(100, 256, 4, bias=False)]
    for width, narrower in ((256, 128), (128, 64), (64, 32), (32, 3)):
        layers += nn.BatchNorm2d(width), nn.ReLU(True), nn.ConvTranspose2d(width, narrower, 4, 2, 1, bias=False)
    layers.append(nn.Tanh())
    for width, wider in ((3, 32), (32, 64), (64, 128), (128, 256)):
        layers += nn.Conv2d(width, wider, 4, 2, 1, bias=False), nn.BatchNorm2d(wider), nn.LeakyReLU(0.2, True)
    return nn.Sequential(*layers, nn.Conv2d(256, 2, 4), nn.Flatten()), torch.randn(32, 100, 1, 1)


class OnGraph(nn.Module):
    """Two layers, on 20,000 nodes and 200,000 edges."""

    def __init__(self, kind: str) -> None:
        import torch_geometric

        super().__init__()
        self.layers, self.edges = getattr(torch_geometric.nn, kind)(64, 64, 2, 10), torch.randint(20_000, (2, 200_000))

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x, self.edges)


CASES: dict[str, Callable[[], Case]] = {
    **{make.__name__.replace("_", "-"): make for make in (swin, deberta, distilbert, unet_3d, dcgan)},
    **{
        kind.lower(): partial(lambda kind: (OnGraph(kind), torch.randn(20_000, 64)), kind)
        for kind in ("GCN", "GraphSAGE", "GAT")
    },
}


def trainer(model: nn.Module, x: Tensor, y: Tensor, way: str) -> Callable[[], float]:
    model = copy.deepcopy(model).train()
    if way == "channels-last":
        layout = torch.channels_last if x.dim() == 4 else torch.channels_last_3d
        model, x = model.to(memory_format=layout), x.contiguous(memory_format=layout)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=way != "fulltilt" or None)

    def in_pytorch(x: Tensor, y: Tensor) -> None:
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()

    step = ft.TrainStep(model, F.cross_entropy, optimizer) if way == "fulltilt" else in_pytorch

    def timed() -> float:
        start = time.perf_counter()
        step(x, y)
        return time.perf_counter() - start

    return timed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(CASES), metavar="MODEL", help=", ".join(CASES))
    options = parser.parse_args()
    print(describe_machine(), end="\n\n")
    print_row("Model", "PyTorch, ms", "fulltilt, ms", "Speed-up", heading=True)
    for name in options.models:
        torch.manual_seed(0)
        model, x = CASES[name]()
        y, ways = model(x).argmax(1), ["fulltilt", "plain", *["channels-last"] * (x.dim() > 3)]
        ours, *theirs = median_seconds([trainer(model, x, y.random_(2), way) for way in ways])
        print_row(name, f"{1e3 * min(theirs):.0f}", f"{1e3 * ours:.0f}", f"{min(theirs) / ours:.2f}x")


if __name__ == "__main__":
    main()
