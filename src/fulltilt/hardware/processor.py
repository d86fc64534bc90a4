"""The name of this machine's CPU."""

import contextlib
import platform
import re
import subprocess
import sys
from pathlib import Path


def processor_name() -> str:
    """Such as "AMD EPYC 7R13 Processor"; only the architecture where the system gives no name."""
    name = None
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        name = _ask_the_system()
    return " ".join((name or "").split()) or platform.machine() or "unknown"


def name_in_listing(text: str) -> str | None:
    """From /proc/cpuinfo or lscpu, whose key for it depends on the architecture."""
    for key in ("model name", "cpu model", "cpu", "hardware", "uarch"):
        if found := re.search(rf"^[ \t]*{key}[ \t]*:[ \t]*(\w.*)", text, re.IGNORECASE | re.MULTILINE):
            return found[1].strip()
    return None


def _ask_the_system() -> str | None:
    if sys.platform == "win32":
        import winreg

        with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, r"HARDWARE\DESCRIPTION\System\CentralProcessor\0") as key:
            return str(winreg.QueryValueEx(key, "ProcessorNameString")[0])
    if sys.platform == "darwin":
        return _output("/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string")
    # On Arm, cpuinfo has only part numbers, which lscpu can name.
    return name_in_listing(Path("/proc/cpuinfo").read_text(errors="replace")) or name_in_listing(_output("lscpu"))


def _output(*command: str) -> str:
    english = {"LC_ALL": "C", "PATH": "/usr/bin:/bin"}
    return subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=5, env=english).stdout
