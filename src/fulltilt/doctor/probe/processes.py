"""Runs a program that may hang, print without end or start others."""

import contextlib
import io
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import psutil

_MOST_OUTPUT_BYTES = 1 << 20


@dataclass(frozen=True)
class Ran:
    status: int | None  # None if it ran out of time
    output: str = ""  # the end of stdout and stderr together

    def ending(self, seconds: float) -> str:
        """In words, for one that had so long to finish and did not."""
        if self.status is None:
            return f"No answer within {seconds:g} seconds"
        if (number := -self.status) > 0:
            return f"Killed by {next((each.name for each in signal.Signals if each == number), f'signal {number}')}"
        return f"Ended with status {self.status:#x}" if self.status > 255 else f"Ended with status {self.status}"


def run_program(command: Sequence[str], env: Mapping[str, str], seconds: float) -> Ran:
    """Whatever it started has ended when this returns. A program that cannot start has status 127, as in a shell."""
    try:
        process = subprocess.Popen(
            command,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            bufsize=0,
            start_new_session=True,
        )
    except (OSError, ValueError) as error:
        return Ran(127, getattr(error, "strerror", None) or str(error))
    output = bytearray()
    reader = threading.Thread(target=_keep_the_end, args=(process.stdout, output), daemon=True)
    reader.start()
    try:
        status = process.wait(seconds)
    except subprocess.TimeoutExpired:
        status = None
    finally:
        _end_family(process)
    reader.join(1)
    return Ran(status, output.decode(errors="replace").replace("\r\n", "\n"))


def _keep_the_end(pipe: io.FileIO, output: bytearray) -> None:
    with pipe:
        while chunk := pipe.read(1 << 16):
            output += chunk
            del output[:-_MOST_OUTPUT_BYTES]


def _end_family(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        with contextlib.suppress(psutil.Error):
            for child in psutil.Process(process.pid).children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    child.kill()
        process.kill()
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
    with contextlib.suppress(subprocess.TimeoutExpired):  # one that is stuck inside a driver cannot be killed
        process.wait(2)
