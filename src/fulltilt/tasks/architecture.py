"""Which network a run uses: how it is named on the command line, built, stored and found again."""

import logging
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, get_args

from torch import Tensor, nn

from fulltilt.data.formats.endings import Kind
from fulltilt.engine.copying import frozen_copy
from fulltilt.errors import InputError
from fulltilt.kinds.learning import learning_for
from fulltilt.tasks.pretrained.backbones import TIMM_PREFIX, backbone_named, build_timm
from fulltilt.tasks.task import Task
from fulltilt.tasks.trust import trust, trusted_origin
from fulltilt.tasks.user_model import UserModel
from fulltilt.training.runs.folder import RunFolder
from fulltilt.training.step.calling import blaming_the_inputs

logger = logging.getLogger(__name__)

_MODEL_FILE = "model.py"
_NETWORKS = list(dict.fromkeys(name for kind in get_args(Kind) for name in learning_for(kind).networks))


@dataclass(frozen=True)
class Named:
    """A built-in network, or one of timm's."""

    name: str
    settings: dict[str, Any] = field(default_factory=dict)


Architecture = Named | UserModel


def parse_architecture(option: str) -> Architecture:
    if option in _NETWORKS:
        return Named(option)
    if option.startswith(TIMM_PREFIX):
        return Named(backbone_named(option).name)
    file, _, function = option.rpartition(":")
    if not (file.lower().endswith(".py") and function.isidentifier()):
        raise InputError(f"There is no model {option!r}. Choose {', '.join(_NETWORKS)}, timm:NAME or FILE.py:FUNCTION.")
    return UserModel.read(Path(file).expanduser(), function)


def build_model(architecture: Architecture, task: Task, outputs: int | None = None) -> nn.Module:
    outputs = outputs or len(task.labels)
    if not isinstance(architecture, Named):
        return architecture.build(task.input_shape, outputs)
    if (name := architecture.name).startswith(TIMM_PREFIX) and len(task.input_shape) == 3:
        return build_timm(name, task.input_shape, outputs)
    if name not in (networks := task.learning.networks):
        raise InputError(
            f"The model {name} cannot take {task.kind} data. Choose {', '.join(networks)}, or FILE.py:FUNCTION."
        )
    return networks[name](task.input_shape, outputs, **architecture.settings)


def trial_output(model: nn.Module, inputs: Tensor, name: str = "The model", *, training: bool = True) -> Any:
    """From a copy of the model, or an error that says what it was given. Lazy layers get their sizes."""
    with frozen_copy(model, training) as twin, blaming_the_inputs(inputs, name):
        return twin(inputs)


def store_architecture(architecture: Architecture, run: RunFolder) -> None:
    if isinstance(architecture, Named):
        settings = {"settings": architecture.settings} if architecture.settings else {}
        run.update(model={"network": architecture.name, **settings})
    else:
        architecture = architecture.with_imports()
        run.write(_MODEL_FILE, architecture.source)
        run.update(model={"function": architecture.function, "imports": architecture.imports})
        trust(architecture)


def stored_architecture(run: RunFolder) -> Architecture:
    """Runs no code. Raises TypeError or LookupError where the settings are not what store_architecture wrote."""
    stored = run.settings["model"]
    if "function" in stored:
        imports = {str(name): str(digest) for name, digest in dict(stored["imports"]).items()}
        return replace(UserModel.read(run.path / _MODEL_FILE, str(stored["function"])), imports=imports)
    if stored["network"] not in _NETWORKS and not str(stored["network"]).startswith(TIMM_PREFIX):
        raise InputError(f"{run.path} uses {stored['network']!r}, a network unknown to this version. Upgrade fulltilt.")
    return Named(str(stored["network"]), dict(stored.get("settings", {})))


def rebuild_model(architecture: Architecture, task: Task, *, trust_code: bool) -> nn.Module:
    """Build a stored run's network, running its code only if that is trusted."""
    model = build_model(architecture := trusted(architecture, trust_code=trust_code), task)
    if not isinstance(architecture, Named) and (changed := architecture.changed_imports()):
        logger.warning(
            f"{architecture.file} imports {', '.join(changed)}, which has changed since training. If its layers have, "
            "the predictions are wrong: restore it, or train again."
        )
    return model


def trusted(architecture: Architecture, *, trust_code: bool) -> Architecture:
    """A stored run's network, if it may be built."""
    if isinstance(architecture, Named):
        return architecture
    origin = trusted_origin(architecture)
    if origin is None and not trust_code:
        raise InputError(
            f"Loading this run would run {architecture.file}, Python code that you have not trained with here. "
            "Read it and, if you trust it, pass --trust-code (in Python, trust_code=True)."
        )
    if origin is not None:
        logger.info("Building the network with %s, a copy of %s.", architecture.file, origin)
        # Run as if from where it was trained, so that it imports the modules there and none from the run folder.
        architecture = replace(architecture, file=origin)
    return architecture
