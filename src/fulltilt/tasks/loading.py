"""`fulltilt.load`."""

import logging
from pathlib import Path

import torch

from fulltilt.errors import FulltiltError, InputError
from fulltilt.tasks.architecture import rebuild_model, stored_architecture
from fulltilt.tasks.predictor import Predictor, StrPath
from fulltilt.tasks.stored_run import open_run
from fulltilt.tasks.task import Task
from fulltilt.tasks.trained_model import TrainedModel
from fulltilt.training.runs.settings import damaged
from fulltilt.training.runtime import seeded

logger = logging.getLogger(__name__)


def load(run: StrPath, *, trust_code: bool = False) -> Predictor:
    """The model that `fulltilt train` stored in the folder `run`, on the CPU.

    A run of a built-in network is only data. A run made with `--model FILE.py:FUNCTION` holds a copy of that file,
    which loading must run: it does so if you have trained with the same file on this machine, or if `trust_code`.
    """
    return Predictor(Path(run).absolute(), load_trained(Path(run), trust_code=trust_code))


def load_trained(run: Path, *, trust_code: bool) -> TrainedModel:
    folder = open_run(run)
    if "task" not in folder.settings:
        raise InputError(
            f"{run} was made by fit(), so it has weights but no network or label names. Build the model, then call "
            "model.load_state_dict(safetensors.torch.load_file(...)) on its weights.safetensors."
        )
    try:
        task = Task.from_stored(folder.settings["task"])
        architecture = stored_architecture(folder)
        with seeded(0, torch.device("cpu")):  # initialising the layers must not move the caller's generators
            model = rebuild_model(architecture, task, trust_code=trust_code)
    except FulltiltError:
        raise
    except (ValueError, TypeError, LookupError, OverflowError) as error:
        raise damaged(folder.settings_file, error) from None
    folder.load_weights(model)
    if (status := folder.settings.get("status")) != "finished":
        logger.warning("%s did not finish training (its status is %r), so it may predict poorly.", run, status)
    return TrainedModel(model, task)
