"""Stores how a run was trained and how it ended."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fulltilt.engine.optimizers import members_of
from fulltilt.errors import DivergedError, WorkerError
from fulltilt.training.callbacks import Training
from fulltilt.training.job import Job
from fulltilt.training.replica import Replica
from fulltilt.training.reports.curves import draw_curves
from fulltilt.training.runs.claims import Claim
from fulltilt.training.runs.folder import RunFolder
from fulltilt.training.runs.history import History
from fulltilt.training.runs.identity import name_of_optimizer
from fulltilt.training.step.losses import modules_in
from fulltilt.training.workers.placement import Placement
from fulltilt.training.workers.signals import StoppedError

logger = logging.getLogger(__name__)


@contextmanager
def storing_outcome(claim: Claim, training: Training, settings: dict[str, object]) -> Iterator[None]:
    """However training ends, the folder gets the weights, the curves and the outcome."""
    run, checkpoints, history, status = claim.run, claim.checkpoints, training.history, "failed"
    assert run is not None
    assert checkpoints is not None
    run.update(status="running", training=settings)
    written = list(run.path.iterdir()) if run.is_new else []
    try:
        yield
        status = "finished"
    except DivergedError as error:
        status = "diverged"
        raise DivergedError(f"{run.path}: {error}", error.step) from None
    except (KeyboardInterrupt, StoppedError):
        status = "interrupted"
        logger.warning(f"Interrupted after {len(history.losses):,} steps. {_how_to_resume(claim)}")
        raise
    except WorkerError:
        logger.warning(_how_to_resume(claim))
        raise
    finally:
        if status == "failed" and not history.losses and run.is_new:
            run.discard([*written, run.path / "metrics.csv", run.path / "tensorboard"])  # so that a new try can have it
        else:
            checkpoints.making_room(lambda: run.save_weights(training.model))
            if (loss := modules_in(training.loss)) and list(loss.parameters()):
                run.save_weights(loss[0], "loss.safetensors")
            run.update(status=status, steps_done=len(history.losses), stop_reason=training.stop_reason)
            _draw(run, history)


def _draw(run: RunFolder, history: History) -> None:
    try:
        if history.losses:
            run.write("curves.png", draw_curves(history))
    except OSError as error:
        logger.warning(f"{error.filename} cannot be written: {error.strerror}.")


def _how_to_resume(claim: Claim) -> str:
    assert claim.run is not None
    step = claim.checkpoints and claim.checkpoints.saved_step
    saved = f"has a checkpoint of step {step:,}" if step else "has the weights, but no checkpoint yet"
    return f"{claim.run.path} {saved}. To go on, train again with --resume (in Python, resume=True)."


def settings_of(job: Job, replica: Replica, placement: Placement) -> dict[str, object]:
    rate = members_of(replica.optimizer)[0].defaults.get("lr")
    return {
        "samples": job.train.source.samples,
        "batch_size": job.plan.order.batch_size,
        "steps": job.plan.steps,
        "seed": job.plan.seed,
        "optimizer": name_of_optimizer(replica.optimizer),
        "learning_rate": None if rate is None else float(rate),
        "schedule": replica.schedule.name,
        "precision": job.precision,
        "strategy": job.strategy,
        "workers": placement.ranks.size,
        "device": str(placement.device),
        "threads": torch.get_num_threads(),
        "torch_version": str(torch.__version__),
    }
