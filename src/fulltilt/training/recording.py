"""Running a trainer with its progress shown and, given a folder, its results stored."""

import logging
from contextlib import closing
from dataclasses import asdict

import torch
from tensorboard.compat.proto.graph_pb2 import GraphDef

from fulltilt.errors import DivergedError, WorkerError, describe
from fulltilt.training.claims import Claim
from fulltilt.training.curves import draw_curves
from fulltilt.training.history import History
from fulltilt.training.metrics_log import MetricsLog
from fulltilt.training.model_graph import model_graph
from fulltilt.training.preparation import Prepared
from fulltilt.training.progress import ProgressReport
from fulltilt.training.run_folder import RunFolder
from fulltilt.training.runtime import seeded
from fulltilt.training.signals import StoppedError
from fulltilt.training.trainer import Trainer
from fulltilt.training.workers.placement import Placement

logger = logging.getLogger(__name__)


def run_and_record(trainer: Trainer, placement: Placement, claim: Claim) -> None:
    """However training ends, the folder gets the weights, the curves and the outcome."""
    prepared, history, run = trainer.prepared, trainer.history, claim.run
    progress = ProgressReport(trainer.plan, history, placement.describe())
    if run is None:
        with progress:
            return trainer.run([progress])

    run.update(status="running", training=_settings_of(prepared, placement))
    with closing(MetricsLog(run, prepared, _graph_of(prepared))) as metrics:
        status = "failed"
        try:
            metrics.after_round(history)
            with progress:
                trainer.run([progress, metrics])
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
            assert claim.checkpoints is not None
            claim.checkpoints.making_room(lambda: run.save_weights(prepared.job.model))
            run.update(status=status, steps_done=len(history.losses))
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


def _graph_of(prepared: Prepared) -> GraphDef | None:
    try:
        with seeded(prepared.job.plan.seed, prepared.device):
            return model_graph(prepared.job.model, prepared.trial.batch[0])
    except Exception as error:  # a picture is no reason to refuse a model that trains
        logger.warning("TensorBoard will not show this model's graph (%s).", describe(error))
        return None


def _settings_of(prepared: Prepared, placement: Placement) -> dict[str, object]:
    job, options = prepared.job, prepared.optimizer.defaults
    return {
        **asdict(job.plan),
        "optimizer": type(prepared.optimizer).__name__,
        "learning_rate": float(options["lr"]) if options.get("lr") is not None else None,
        "schedule": getattr(job.schedule, "__name__", "constant"),
        "precision": job.precision,
        "strategy": job.strategy,
        "workers": placement.seat.size,
        "device": str(prepared.device),
        "threads": torch.get_num_threads(),
        "torch_version": str(torch.__version__),
    }
