"""Which workers keep a run folder, and which checkpoint all of them go on from.

The first worker of each host keeps a whole run, unless it sees that of an earlier host at the same path. So a job can
be resumed from whichever hosts are left.
"""

import logging
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fulltilt.errors import InputError
from fulltilt.launchers import slurm_command
from fulltilt.training.batches.samplers import ORDER_SETTING
from fulltilt.training.runs import state_file
from fulltilt.training.runs.checkpoints import Checkpoints
from fulltilt.training.runs.folder import RunFolder, new_numbered_run, numbered_runs
from fulltilt.training.runs.identity import LENGTHS, MAY_CHANGE, Identity
from fulltilt.training.runs.settings import damaged
from fulltilt.training.workers.process_group import ProcessGroup

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Destination:
    """With `numbered`, the run is path-1, path-2 and so on: the first that is free or, to resume, the last in use."""

    path: Path
    resume: bool = False
    numbered: bool = False
    annotate: Callable[[RunFolder], None] = lambda run: None  # stores what only the caller knows

    def to_resume(self) -> Path | None:
        return None if not self.resume else next(iter(numbered_runs(self.path)), None) if self.numbered else self.path

    def resolved(self) -> Path:
        """A new numbered folder is made here, so that no other run takes its number."""
        return self.to_resume() or (new_numbered_run(self.path) if self.numbered else self.path)

    def stored_seed(self) -> int | None:
        """None also for a folder that `claim` will refuse, or start anew."""
        with suppress(InputError, LookupError, TypeError, ValueError):
            return int(RunFolder.open(path).settings["identity"]["seed"]) if (path := self.to_resume()) else None
        return None


@dataclass
class Claim:
    run: RunFolder | None = None  # None on a worker that keeps no folder
    checkpoints: Checkpoints | None = None
    state: dict[str, Any] | None = None
    is_stored: bool = False
    is_on_several_hosts: bool = False

    def close(self) -> None:
        if self.run is not None:
            self.run.unlock()


def require_same_job(identity: Identity, group: ProcessGroup) -> None:
    """For workers that each read their own data and flags."""
    first = state_file.decode(group.broadcast_bytes(state_file.encode(identity.fingerprint)))
    for rank, found in enumerate(group.all_gather(list(identity.differences_from(first).values()))):
        if found:
            raise InputError(
                f"Workers 0 and {rank} were given different jobs: {'; '.join(found)}. "
                "Give every host the same data and the same command or, to train a model in each process, one worker."
            )


def claim(destination: Destination | None, identity: Identity, group: ProcessGroup, claimed: Claim) -> None:
    """Fills `claimed`, which the caller closes. Every worker calls this; only the first needs a destination."""
    leads_host = destination is not None and group.ranks.local_rank == 0
    path = destination.resolved() if destination and group.rank == 0 else None
    offers = group.all_gather([leads_host, path and path.name, uuid.uuid4().hex])
    _, name, launch = offers[0]
    if name is None:
        return
    newest = None
    for rank in (rank for rank, offer in enumerate(offers) if offer[0]):
        if rank == group.rank and destination is not None:
            path = destination.path.with_name(name) if destination.numbered else destination.path
            if not _is_kept_already(path, launch):
                newest = _keep(path, destination, identity, launch, claimed)
        group.barrier()

    steps = group.all_gather(None if claimed.run is None else newest[0] if newest else 0)
    claimed.is_stored, claimed.is_on_several_hosts = True, any(step is not None for step in steps[1:])
    if latest := max(step or 0 for step in steps):
        content = group.broadcast_bytes(newest[1] if newest else b"", steps.index(latest))
        claimed.state = state_file.decode(content)
        if claimed.checkpoints and steps[group.rank] < latest:
            claimed.checkpoints.save(latest, content)


def _is_kept_already(path: Path, launch: str) -> bool:
    with suppress(InputError):
        return RunFolder.open(path).settings.get("launch") == launch
    return False


def _keep(
    path: Path, destination: Destination, identity: Identity, launch: str, claimed: Claim
) -> tuple[int, bytes] | None:
    run = claimed.run = RunFolder.reopen(path) if destination.resume else RunFolder.create(path)
    run.lock()
    longer = _require_same_run(run, identity)
    claimed.checkpoints = Checkpoints(run)
    newest = claimed.checkpoints.newest() if "identity" in run.settings else None
    if newest is None and run.settings.get("status") == "finished" and run.has_weights:
        raise InputError(
            f"{run.path} is finished and has no checkpoint left, so starting it again would replace its weights. "
            "Choose another folder, or delete it."
        )
    if longer and newest and not identity.schedule_can_go_on(state_file.decode(newest[1]), run.settings["identity"]):
        raise InputError(
            f"{run.path} cannot be resumed with another length ({longer}): its schedule would have given other "
            "learning rates for the steps that are done. Give the same length, or start a new run from its weights."
        )
    destination.annotate(run)
    stored = run.settings.get("identity")
    run.update(identity=stored if stored and not longer else identity.fingerprint, launch=launch)
    if command := slurm_command():
        run.update(slurm_command=command)
    return newest


def _require_same_run(run: RunFolder, identity: Identity) -> str | None:
    """It may have become longer. Returns a phrase that says so."""
    if "identity" not in run.settings:
        return None
    stored, now = run.settings["identity"], identity.fingerprint
    try:
        found = {name: phrase for name, phrase in identity.differences_from(stored).items() if name not in MAY_CHANGE}
        longer = next((found.pop(n) for n in LENGTHS if n in found and int(str(now[n])) > int(stored[n])), None)
    except (AttributeError, TypeError, ValueError) as error:
        raise damaged(run.settings_file, error) from None
    if longer:  # a scheduler's settings may follow from the length, so its rates decide
        found = {name: phrase for name, phrase in found.items() if not name.startswith("schedule ")}
    is_reordered = found.pop(f"training {ORDER_SETTING}", None)
    if found:
        raise InputError(
            f"{run.path} cannot be resumed, as it was started with other data or settings: "
            f"{'; '.join(found.values())}. Give the same ones, or start a new run in another folder."
        )
    if is_reordered:
        logger.warning(
            f"The sampler gives another order than when {run.path} was started, so the result will not be that of an "
            "unbroken run. If it has a generator of its own, seed that."
        )
    return longer
