"""The life of a worker that `local.py` started. It lasts until its parent ends it, or is gone."""

import gc
import logging
import os
import pickle
import shutil
import signal
import sys
import threading
import traceback
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import psutil

from fulltilt.errors import DivergedError, describe


def main(folder: Path, rank: int, parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the parent too, which asks all to stop
    logging.getLogger("fulltilt").setLevel(logging.ERROR)  # the parent gives the same notices
    threading.Thread(target=_end_with_parent, args=[folder, parent], daemon=True).start()
    try:
        _work(folder, rank)
    except BaseException as error:
        _report(folder, rank, error)


def _work(folder: Path, rank: int) -> None:
    gc.disable()  # as in cli/start_up.py
    import torch

    from fulltilt.engine.internals import load_compiler
    from fulltilt.training.workers import local, shipping
    from fulltilt.training.workers.process_group import LostWorkerError
    from fulltilt.training.workers.signals import Signals, StoppedError
    from fulltilt.training.workers.watchdog import Watchdog

    load_compiler()
    gc.freeze()
    gc.enable()
    placement, numerics = pickle.loads((folder / f"settings-{rank}").read_bytes())
    numerics.apply()
    torch.set_num_threads(placement.threads)
    if placement.device.type == "cuda":
        torch.cuda.set_device(placement.device)
    train = shipping.unpack(folder)
    watchdog, signals = Watchdog(), Signals()
    watchdog.start(lambda error: _report(folder, rank, error))
    with signals.deferred():
        (folder / f"ready-{rank}").touch()
        group = local.join(folder, placement, watchdog)
        try:
            train(placement, group, signals)
        except (DivergedError, StoppedError, LostWorkerError):
            pass  # the parent knows these first hand
        finally:
            sys.stdout.flush()
        threading.Event().wait()  # leaving first would break connections that others still read from


def _report(folder: Path, rank: int, error: BaseException) -> NoReturn:
    try:
        try:
            import cloudpickle

            pickled = cloudpickle.dumps(error) if isinstance(error, Exception) else b""
        except Exception:
            pickled = b""
        trace = "".join(traceback.format_exception(error))
        (folder / f"error-{rank}").write_bytes(pickle.dumps((describe(error), trace, pickled)))
    finally:
        os._exit(1)


def _end_with_parent(folder: Path, parent: int) -> None:
    if sys.platform == "win32":  # a thread that waits on stdin keeps other threads from loading libraries there
        with suppress(psutil.NoSuchProcess):
            psutil.Process(parent).wait()
    else:
        os.read(sys.stdin.fileno(), 1)  # the parent never writes, so this returns when it is gone
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
