"""Which model files may run when a run is loaded: those that this user has trained with.

The record lies outside the run, so a run from someone else cannot vouch for itself.
"""

import logging
import os
from pathlib import Path

from platformdirs.unix import Unix

from fulltilt.errors import describe
from fulltilt.tasks.user_model import UserModel

logger = logging.getLogger(__name__)


def trust(model: UserModel) -> None:
    try:
        record = _record_of(model)
        record.parent.mkdir(parents=True, exist_ok=True)
        record.write_bytes(os.fsencode(model.file.resolve()))
    except (OSError, RuntimeError) as error:
        logger.warning("Loading this run will need --trust-code: its model could not be noted (%s).", describe(error))


def trusted_origin(model: UserModel) -> Path | None:
    """The file from which this very source and function were trained; None if they never were."""
    try:
        return Path(os.fsdecode(_record_of(model).read_bytes()))
    except (OSError, RuntimeError):
        return None


def _record_of(model: UserModel) -> Path:
    # Unix on every system, since that is where the records of earlier releases are.
    return Unix("fulltilt").user_state_path / "trusted-models-v1" / model.digest
