"""Starts the other workers on this host, and watches over them. The calling process is worker 0.

They are fresh interpreters that never run the caller's script, so it needs no main guard and may have used CUDA.
"""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import psutil
import torch.distributed as dist

from fulltilt.errors import InputError, WorkerError, describe
from fulltilt.hardware.cores import PLACE_LISTS, openmp_places, unbound
from fulltilt.training.runtime import NumericSettings
from fulltilt.training.workers import shipping
from fulltilt.training.workers.backends import LOOPBACK, connect
from fulltilt.training.workers.placement import Placement
from fulltilt.training.workers.process_group import ProcessGroup
from fulltilt.training.workers.signals import Signals
from fulltilt.training.workers.watchdog import TICK_SECONDS, Watchdog

_SUSPENDED_SECONDS = 5
_SECONDS_TO_NOTICE = 2


class UnshippableError(InputError):
    """The job cannot be sent to another process."""


@contextmanager
def packed(job: object) -> Iterator[Path]:
    """A private folder with the job as it is now."""
    with tempfile.TemporaryDirectory(prefix="fulltilt-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        try:
            shipping.pack(job, folder)
        except OSError as error:
            raise UnshippableError(
                f"The data cannot be handed to the workers through {folder.parent}: {error.strerror}. "
                "Make room there, or set TMPDIR to a folder on another disk."
            ) from None
        except Exception as error:
            raise UnshippableError(
                f"The model, data, loss and optimizer cannot be sent to other workers ({describe(error)}). "
                "Open files, locks and connections on first use and leave them out in __getstate__, or use one worker."
            ) from error
        yield folder


@contextmanager
def local_group(folder: Path, placement: Placement, signals: Signals) -> Iterator[ProcessGroup]:
    """Each further worker calls the packed function with (placement, group, signals). None outlives this block."""
    watchdog, subprocesses = Watchdog(), _Subprocesses(folder, signals)
    try:
        subprocesses.start(placement)
        watchdog.start(subprocesses.fail)
        with watchdog.patient(), watchdog.waiting():
            subprocesses.wait_until_ready()
        group = subprocesses.group = join(folder, placement, watchdog)
        group.first_failure = subprocesses.first_failure
        yield group
    finally:
        watchdog.close()
        subprocesses.close()


def join(folder: Path, placement: Placement, watchdog: Watchdog) -> ProcessGroup:
    # The workers find each other through a file, so that nothing but Gloo listens.
    store = dist.FileStore(str(folder / "store"), -1)
    return ProcessGroup(
        placement.ranks, placement.device, connect(store, placement.ranks, placement.device, LOOPBACK), watchdog
    )


class _Subprocesses:
    def __init__(self, folder: Path, signals: Signals) -> None:
        self.group: ProcessGroup | None = None
        self._folder, self._signals = folder, signals
        self._workers: dict[int, subprocess.Popen[bytes]] = {}
        self._failure: BaseException | None = None
        self._failed, self._closed = threading.Event(), threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="fulltilt-workers", daemon=True)

    def start(self, placement: Placement) -> None:
        threads = str(placement.threads)
        environment = os.environ | {"OMP_NUM_THREADS": threads, "MKL_NUM_THREADS": threads}
        environment["PYTHONPATH"] = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
        if openmp_places():  # each worker gets a part of them, to which such a list would not keep
            environment = {name: value for name, value in environment.items() if name not in PLACE_LISTS}
            environment |= {"OMP_PLACES": "cores", "OMP_PROC_BIND": "close"}
        for rank in range(1, placement.ranks.size):
            own = replace(placement, ranks=replace(placement.ranks, rank=rank, local_rank=rank))
            (self._folder / f"settings-{rank}").write_bytes(pickle.dumps((own, NumericSettings.current())))
            command = [
                sys.executable,
                "-P",
                "-m",
                "fulltilt.training.workers",
                str(self._folder),
                str(rank),
                str(os.getpid()),
            ]
            with unbound(rank, placement.ranks.size):
                self._workers[rank] = subprocess.Popen(command, stdin=subprocess.PIPE, env=environment)
        self._watcher.start()

    def wait_until_ready(self) -> None:
        while not all((self._folder / f"ready-{rank}").exists() for rank in self._workers):
            if self._failed.wait(0.01) and self._failure:
                raise self._failure

    def first_failure(self) -> BaseException | None:
        self._failed.wait(_SECONDS_TO_NOTICE)
        self._signals.call_off_interruption()
        return self._failure

    def fail(self, failure: BaseException) -> None:
        """Ends all workers, which also breaks any wait for them."""
        if self._failed.is_set():
            return
        self._failure = failure
        self._signals.interrupt_unless_called_off(failure, _SECONDS_TO_NOTICE)
        self._failed.set()
        self._kill()
        if self.group is not None:
            self.group.backends.abort()

    def close(self) -> None:
        self._closed.set()
        if self._watcher.is_alive():
            self._watcher.join()
        self._signals.call_off_interruption()
        self._kill()
        for worker in self._workers.values():
            worker.communicate()
        if self.group is not None:
            self.group.close()

    def _kill(self) -> None:
        for worker in self._workers.values():
            if worker.poll() is None:
                with suppress(psutil.Error):  # a Dataset may have started processes of its own
                    for descendant in psutil.Process(worker.pid).children(recursive=True):
                        descendant.kill()
                worker.kill()

    def _watch(self) -> None:
        suspended_ticks = dict.fromkeys(self._workers, 0)
        while not self._closed.wait(TICK_SECONDS) and not self._failed.is_set():
            for rank, worker in self._workers.items():
                suspended_ticks[rank] = suspended_ticks[rank] + 1 if _is_suspended(worker.pid) else 0
                if worker.poll() is not None:
                    self.fail(self._cause_of_exit(rank, worker.returncode))
                elif suspended_ticks[rank] * TICK_SECONDS > _SUSPENDED_SECONDS:
                    self.fail(WorkerError(f"Worker {rank} is stuck: it has been suspended for {_SUSPENDED_SECONDS} s."))

    def _cause_of_exit(self, rank: int, status: int) -> BaseException:
        report = self._folder / f"error-{rank}"
        if report.exists():
            summary, trace, pickled = pickle.loads(report.read_bytes())
            try:
                error: BaseException = pickle.loads(pickled)
            except Exception:  # not every exception can be made again from its arguments
                error = WorkerError(f"Worker {rank} failed ({summary}).")
            error.add_note(f"It was raised in worker {rank}:\n{trace}")
            return error
        if status >= 0:
            return WorkerError(f"Worker {rank} exited with status {status}.")
        hint = " The system does that when memory runs out." if -status == getattr(signal, "SIGKILL", None) else ""
        return WorkerError(f"Worker {rank} was ended by signal {-status} ({signal.strsignal(-status)}).{hint}")


def _is_suspended(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() == psutil.STATUS_STOPPED
    except psutil.Error:
        return False
