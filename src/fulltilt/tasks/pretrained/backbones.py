"""The networks that come with trained weights: our own ResNet-18, and those of timm."""

import difflib
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fulltilt.engine.modes import model_mode
from fulltilt.errors import InputError, describe
from fulltilt.kinds.image.resnet import load_pretrained, read_weights

logger = logging.getLogger(__name__)

TIMM_PREFIX = "timm:"

_AUXILIARY = "aux_"  # starts the name of a head that only adds to the main one, as VOLO's does

_SMALLEST_SIZE = 128

OutputLayer = nn.Linear | nn.Conv2d


@dataclass(frozen=True)
class Backbone:
    """The pictures that its weights were trained on: `size` pixels square, standardised from a scale of 0-255."""

    name: str
    size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    smallest_size: int = _SMALLEST_SIZE
    test_size: int | None = None  # at which the unchanged weights score best, if their authors name one


RESNET18 = Backbone("resnet18", 224, (123.675, 116.28, 103.53), (58.395, 57.12, 57.375), test_size=288)


def backbone_named(name: str) -> Backbone:
    """`name` is resnet18 or timm:NAME."""
    if name == RESNET18.name:
        return RESNET18
    config = _timm_config(name)
    mean, std = (tuple(255.0 * value for value in values) for values in (config.mean, config.std))
    size = int(config.input_size[-1])
    is_flexible = not (config.fixed_input_size or config.min_input_size)
    return Backbone(
        name,
        size,
        mean,
        std,
        _SMALLEST_SIZE if is_flexible else size,
        config.test_input_size and int(config.test_input_size[-1]),
    )


def build_timm(name: str, input_shape: tuple[int, ...], outputs: int) -> nn.Module:
    """With random weights, and with no download."""
    config = _timm_config(name)
    channels, *sides = input_shape
    arguments: dict[str, Any] = {"num_classes": outputs, "in_chans": channels}
    if config.fixed_input_size and tuple(sides) != tuple(config.input_size[1:]):
        arguments["img_size"] = sides[0] if len(set(sides)) == 1 else tuple(sides)
    try:
        model = _create(name, **arguments)
        with model_mode(model, training=False), torch.no_grad():
            model(torch.zeros(1, *input_shape))
    except Exception as error:  # each family checks its input in its own way
        shape, own_shape = ("x".join(map(str, sizes)) for sizes in (input_shape, config.input_size))
        raise InputError(
            f"The model {name} cannot take {shape} inputs ({describe(error)}). It was made for {own_shape}: "
            f"give --size {config.input_size[-1]}, or choose another model."
        ) from None
    vars(model)["_timm_arguments"] = arguments
    return model


def load_backbone(name: str, model: nn.Module, file: Path | None) -> None:
    """Fill all of `model` but its head from `file`, or else from the model hub. No code in the weights is run."""
    if name == RESNET18.name:
        load_pretrained(model, file)
        return
    head = {
        f"{path}.{key}": value
        for path, layer in _named_output_layers(model).items()
        for key, value in layer.state_dict().items()
    }
    # timm adapts weights to other sizes and channels only while it builds a model, so it builds a second one.
    arguments = vars(model)["_timm_arguments"]
    with torch.random.fork_rng([]):
        trained = _from_hub(name, arguments) if file is None else _from_file(name, arguments, file, head)
    silenced = {key: torch.zeros_like(value) for key, value in head.items() if key.startswith(_AUXILIARY)}
    model.load_state_dict(trained.state_dict() | head | silenced)


def head_of(model: nn.Module) -> nn.Module:
    """The last layer. A distilled model has two, which come as a list."""
    layers = output_layers(model)
    return layers[0] if len(layers) == 1 else nn.ModuleList(layers)


def output_layers(model: nn.Module) -> list[OutputLayer]:
    """The linear layers or 1x1 convolutions whose mean is the model's output."""
    return [layer for path, layer in _named_output_layers(model).items() if not path.startswith(_AUXILIARY)]


def _named_output_layers(model: nn.Module) -> dict[str, OutputLayer]:
    layers = {path: layer for path, layer in model.named_modules() if isinstance(layer, OutputLayer)}
    named = getattr(model, "pretrained_cfg", {}).get("classifier") or ()
    paths = [path for path in ([named] if isinstance(named, str) else named) if path in layers]
    return {path: layers[path] for path in paths or list(layers)[-1:]}


def _from_hub(name: str, arguments: dict[str, Any]) -> nn.Module:
    config = _timm_config(name)
    if not config.has_weights:
        raise InputError(f"timm has no trained weights for {name}. Choose another model, or pass --weights FILE.")
    source, licence = config.hf_hub_id or config.url, config.license or "not stated"
    logger.info("Weights: %s (licence: %s), downloaded or from the local cache", source, licence)
    try:
        return _create(name, pretrained=True, **arguments)
    except Exception as error:  # the hub's errors come from several HTTP libraries
        raise InputError(
            f"The weights of {name} could not be loaded ({describe(error)}). Check the connection, "
            f"or download those of {source} yourself and pass --weights FILE."
        ) from None


def _from_file(name: str, arguments: dict[str, Any], file: Path, head: dict[str, Tensor]) -> nn.Module:
    try:
        # Given a head of the right size, timm insists on every other weight. Otherwise it would skip missing ones.
        source = {"state_dict": read_weights(file) | head, "num_classes": arguments["num_classes"], "label_offset": 0}
        return _create(name, pretrained=True, pretrained_cfg_overlay=source, **arguments)
    except Exception as error:  # torch.load raises many kinds on a file of another format
        is_mismatch = "loading state_dict" in str(error)
        cause = "its layers have other names or sizes" if is_mismatch else describe(error)
        raise InputError(
            f"{file} cannot be read as the weights of {name} ({cause}). Give that model's model.safetensors or "
            "state dict, or name the file's own model with --model."
        ) from None


def _create(name: str, **arguments: Any) -> nn.Module:
    model: nn.Module = _timm().create_model(name.removeprefix(TIMM_PREFIX), **arguments)
    return model


def _timm_config(name: str) -> Any:
    """Only for names in timm's own registry: hf-hub: and local-dir: ones would let a stored run choose what is read."""
    if not name.startswith(TIMM_PREFIX):
        raise InputError(f"There is no pretrained model {name!r}. Choose {RESNET18.name}, or {TIMM_PREFIX}NAME.")
    timm, wanted = _timm(), name.removeprefix(TIMM_PREFIX)
    plain, tagged = timm.list_models(), timm.list_models(include_tags=True)
    if wanted not in plain and wanted not in tagged:
        known = tagged if "." in wanted else plain
        completed = [other for other in known if other.startswith(wanted)] if wanted else []
        near = completed[:3] or difflib.get_close_matches(wanted, known)
        advice = f"Did you mean {' or '.join(TIMM_PREFIX + match for match in near)}? " if near else ""
        raise InputError(
            f"timm {timm.__version__} has no model {wanted!r}. {advice}Choose a name from timm.list_models(), "
            "or upgrade timm."
        )
    return timm.models.get_pretrained_cfg(wanted) or timm.models.PretrainedCfg()


def _timm() -> Any:
    try:
        import timm
    except Exception as error:  # a torchvision that was built for another torch raises a RuntimeError
        if isinstance(error, ModuleNotFoundError) and error.name == "timm":
            raise InputError(f"A {TIMM_PREFIX} model needs a package. Run: pip install timm") from None
        raise InputError(
            f"timm is installed but does not import ({describe(error)}). It needs the torchvision that was built for "
            f"torch {torch.__version__}, so install the two together: pip install --upgrade torch torchvision"
        ) from None
    return timm
