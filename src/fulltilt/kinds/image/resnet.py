"""ResNet-18 (He et al., 2015), and ImageNet weights to fine-tune it from."""

import logging
from collections import OrderedDict
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from fulltilt.errors import InputError, describe

logger = logging.getLogger(__name__)

HUB_MODEL = "timm/resnet18.a1_in1k"

_SMALLEST_SIDE = 96  # the network shrinks an image 32 times, so smaller ones are enlarged first


class _Block(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        stride = width // inputs
        self.conv1, self.bn1 = nn.Conv2d(inputs, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, 1, 1, bias=False), nn.BatchNorm2d(width)
        self.downsample = nn.Sequential()
        if stride > 1:
            self.downsample.extend([nn.Conv2d(inputs, width, 1, stride, bias=False), nn.BatchNorm2d(width)])

    def forward(self, x: Tensor) -> Tensor:
        changed: Tensor = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
        return torch.relu(changed + self.downsample(x))


def resnet18(input_shape: tuple[int, ...], num_classes: int) -> nn.Module:
    """Its layers have the names that timm and torchvision give them."""
    channels, *sides = input_shape
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    if (factor := _SMALLEST_SIDE // max(sides)) > 1:
        layers["enlarge"] = nn.Upsample(scale_factor=factor, mode="bilinear")
    layers.update(conv1=nn.Conv2d(channels, 64, 7, 2, 3, bias=False), bn1=nn.BatchNorm2d(64))
    layers.update(relu=nn.ReLU(), maxpool=nn.MaxPool2d(3, 2, 1))
    for number, (inputs, width) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], start=1):
        layers[f"layer{number}"] = nn.Sequential(_Block(inputs, width), _Block(width, width))
    layers.update(pool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), fc=nn.Linear(512, num_classes))
    return nn.Sequential(layers)


def load_pretrained(model: nn.Module, file: Path | None) -> None:
    """Fill all layers but the last from `file`, or else from the model hub."""
    file = file or _download()
    own = model.state_dict()
    try:
        weights = read_weights(file)
        if (channels := own["conv1.weight"].shape[1]) != 3:  # respond to grey as to the same grey in colour
            weights["conv1.weight"] = (
                weights["conv1.weight"].sum(1, keepdim=True).expand(-1, channels, -1, -1) / channels
            )
        kept = ("fc.weight", "fc.bias", "num_batches_tracked")
        model.load_state_dict({name: value if name.endswith(kept) else weights[name] for name, value in own.items()})
        if extra := [name for name in weights if name not in own]:
            raise KeyError(extra[0])
    except Exception as error:  # torch.load raises many kinds on a file of another format
        raise InputError(
            f"{file} cannot be read as ResNet-18's weights ({describe(error)}). Give the model.safetensors of "
            f"{HUB_MODEL}, or a state dict of timm's or torchvision's resnet18."
        ) from None


def read_weights(file: Path) -> dict[str, Tensor]:
    """From safetensors or a saved state dict, whatever the file is called, and without running code."""
    with file.open("rb") as opened:
        is_safetensors = opened.read(9)[8:] == b"{"
    if is_safetensors:
        return safetensors.torch.load_file(file)
    return dict(torch.load(file, map_location="cpu", weights_only=True))


def _download() -> Path:
    alternative = f"or download model.safetensors of {HUB_MODEL} yourself and pass --weights FILE"
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise InputError(f"--pretrained needs a package. Run: pip install huggingface_hub, {alternative}.") from None
    logger.info("Weights: %s, by Ross Wightman (Apache 2.0), from the Hugging Face Hub or its local cache", HUB_MODEL)
    try:
        return Path(hf_hub_download(HUB_MODEL, "model.safetensors"))
    except Exception as error:  # the hub's errors come from several HTTP libraries
        raise InputError(f"The download failed ({describe(error)}). Check the connection, {alternative}.") from None
