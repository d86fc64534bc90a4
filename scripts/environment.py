"""Installs this checkout, editable, into the active virtual environment or else into .venv. It runs on any system."""

import hashlib
import os
import signal
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENV = Path(os.environ.get("VIRTUAL_ENV") or ROOT / ".venv")
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")

_TESTED_TORCH = "2.13.0"


def prepare(extra: str) -> None:
    """It skips the work when nothing has changed. The extra "dev" includes the others."""
    stamp, wanted = VENV / "fulltilt-setup.stamp", _fingerprint()
    is_current = stamp.is_file() and stamp.read_text().split() in ([wanted, extra], [wanted, "dev"])
    if is_current and _has("fulltilt._native"):
        return
    if not PYTHON.exists():
        _create()
    if not _has("pip"):
        _require([PYTHON, "-m", "ensurepip"], "pip cannot be installed. On Debian, run: sudo apt install python3-venv")
    print(f"Installing fulltilt into {VENV}. The first time takes a few minutes.", file=sys.stderr, flush=True)
    # Left to itself, pip takes the newest torch.
    packages = ["--editable", f"{ROOT}[{extra}]", *([] if _has("torch") else [f"torch=={_TESTED_TORCH}"])]
    if extra == "dev":  # without the kernels, the tests would fail with no word of why
        os.environ.setdefault("FULLTILT_KERNELS", "required")
    # Most of torch's modules are never imported, so compiling them all would only delay the start.
    lazily = [] if os.environ.get("PYTHONDONTWRITEBYTECODE") else ["--no-compile"]
    pip = [PYTHON, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", *lazily]
    _require([*pip, *packages], "fulltilt cannot be installed. The lines above say why.")
    stamp.write_text(f"{wanted} {extra}")


def run(*arguments: str) -> None:
    """Hands over to the environment's Python."""
    os.environ["PATH"] = os.pathsep.join([str(PYTHON.parent), os.environ.get("PATH", "")])
    if os.name != "nt":
        os.execv(PYTHON, [PYTHON, *arguments])
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C reaches the child too, which saves its work first
    sys.exit(subprocess.call([PYTHON, *arguments]))


def _create() -> None:
    base = os.environ.get("PYTHON") or sys.executable
    is_new_enough = [base, "-c", "import sys; sys.exit(sys.version_info < (3, 11))"]
    _require(
        is_new_enough, f"fulltilt needs Python 3.11 or newer, and {base} is not. Install one, or name it in PYTHON."
    )
    _require([base, "-m", "venv", VENV], f"{VENV} cannot be made. On Debian, run: sudo apt install python3-venv")


def _fingerprint() -> str:
    """Changes with the checkout's place and with every file that the build reads."""
    files = [ROOT / "pyproject.toml", ROOT / "setup.py", *sorted(ROOT.glob("csrc/**/*.*"))]
    contents = (file.read_bytes() for file in files if file.suffix != ".pyc")
    return hashlib.sha256(b"".join([os.fsencode(ROOT), *contents])).hexdigest()


def _has(module: str) -> bool:
    code = f"import importlib.util, sys; sys.exit(not importlib.util.find_spec({module!r}))"
    return PYTHON.exists() and subprocess.call([PYTHON, "-c", code], stderr=subprocess.DEVNULL) == 0


def _require(command: "list[str | Path]", problem: str) -> None:
    try:
        has_failed = subprocess.call(command, stdout=sys.stderr) != 0
    except OSError:
        has_failed = True
    if has_failed:
        sys.exit(f"error: {problem}")
