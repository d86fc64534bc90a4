"""What torchrun or Slurm's srun tells a process that it has started as one of several."""

import hashlib
import os
import re
import sys
from dataclasses import dataclass

from fulltilt.errors import InputError

# Below the ports that Linux hands out by itself.
_FIRST_PORT, _PORTS = 20_000, 12_000


@dataclass(frozen=True)
class Launch:
    launcher: str
    rank: int
    size: int
    local_rank: int  # torchrun's --virtual-local-rank makes it 0 for all
    local_size: int
    host: int  # the same for the workers of one host
    first_host: str
    port: int
    cpus: int | None = None  # that Slurm has set aside for this process


def launched() -> Launch | None:
    """torchrun comes first, since srun may have started that. A batch script or a shell is no task of several."""
    try:
        if "TORCHELASTIC_RUN_ID" in os.environ:
            return _by_torchrun()
        if _number("SLURM_STEP_NUM_TASKS", 1) > 1 and "SLURM_PTY_PORT" not in os.environ:
            return _by_srun()
    except (LookupError, ValueError) as error:
        raise InputError(
            f"This process seems to be one of torchrun's or srun's, but their variables are incomplete ({error}). "
            "Pass them all on, also into a container, or ask for one worker."
        ) from None
    return None


def slurm_command() -> str | None:
    """Stands for this command in this job of Slurm's, and stays the same when that is requeued."""
    job = os.environ.get("SLURM_JOB_ID")
    return job and f"{job}-{hashlib.sha256(ascii(sys.argv).encode()).hexdigest()[:12]}"


def is_requeued() -> bool:
    return os.environ.get("SLURM_RESTART_COUNT", "0") not in ("", "0")


def _by_torchrun() -> Launch:
    rank, size, local_rank, local_size = map(_number, ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"))
    meeting = os.environ.get("MASTER_ADDR", ""), _number("MASTER_PORT", 0)
    return Launch("torchrun", rank, size, local_rank, local_size, _number("GROUP_RANK", 0), *meeting)


def _by_srun() -> Launch:
    rank, size, local_rank, host = (_number(f"SLURM_{n}") for n in ("PROCID", "STEP_NUM_TASKS", "LOCALID", "NODEID"))
    local_size = tasks_by_node(os.environ["SLURM_STEP_TASKS_PER_NODE"])[host]
    # Jobs that share a node, and the steps of one job, get ports of their own.
    port = _FIRST_PORT + (_number("SLURM_JOB_ID") + 997 * _number("SLURM_STEP_ID")) % _PORTS
    meeting = os.environ.get("MASTER_ADDR") or first_node(os.environ["SLURM_STEP_NODELIST"])
    cpus = _number("SLURM_CPUS_ON_NODE", 0) // local_size
    return Launch("srun", rank, size, local_rank, local_size, host, meeting, _number("MASTER_PORT", port), cpus or None)


def tasks_by_node(counts: str) -> list[int]:
    """From Slurm's "2(x3),1"."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", counts)
    return [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]


def first_node(nodes: str) -> str:
    """Of Slurm's "gpu[07-09,12],login". A container often lacks the scontrol that would tell."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0]


def _number(name: str, default: int | None = None) -> int:
    return int(os.environ[name] if default is None else os.environ.get(name) or default)
