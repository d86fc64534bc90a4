"""Takes names and secrets out of a snapshot, so that it can be posted in public."""

import re
from collections.abc import Callable
from typing import Any

import msgspec

from fulltilt.doctor.probe.machine import Machine
from fulltilt.doctor.snapshot import Snapshot

_MOST_ERROR_CHARACTERS = 1000
_FREE_TEXT = {"path", "error", "env", "linux_libraries_in_wsl", "build_error", "compiler_output"}
_MESSAGES = {"error", "build_error", "compiler_output"}
_SECRET_NAME = r"token|secret|passw(?:or)?d|credential|(?:api|access|private)_?key|_key\b|_pass\b|_pat\b"
# Stock accounts and hosts name nobody, and are also words in the paths and messages that must stay readable.
_STOCK_NAMES = {"root", "user", "admin", "nvidia", "cuda", "gpu", "ubuntu", "debian", "localhost", "conda", "python"}
_STOCK_NAMES |= {"torch", "pytorch", "tensorflow", "jax", "app", "dev", "lib", "bin", "local", "home", "opt", "usr"}
_ANYONES = [
    (r"(?<=://)[^/\s]*@", "<secret>@"),
    (rf"(?i)((?:{_SECRET_NAME})['\"]?\s*[=:]\s*['\"]?|\bBearer )[^\s'\"&,;]+", r"\1<secret>"),
    (r"\b(?:hf_|gh[pousr]_|github_pat_|sk-|AKIA)[A-Za-z0-9_-]{16,}", "<secret>"),
    (r"\b(GPU|MIG)-[0-9a-fA-F]+(?:-[0-9a-fA-F]+)*\b", r"\1-<uuid>"),
    (r"(?i)([\\/]Users[\\/]+)(?:[^\\/:;'\"\n]+(?=[\\/;]|$)|[^\\/:;'\"\s]+)", r"\1<user>"),
    (r"(/home/)[^/:;'\"\s]+", r"\1<user>"),
    (r"(?<![\w:\\])(\\\\)[\w.-]+(?=\\)", r"\1<host>"),
]


def without_private_details(snapshot: Snapshot, machine: Machine) -> Snapshot:
    clean = cleaner(machine)

    def visit(value: Any, key: str = "") -> Any:
        if isinstance(value, dict):
            return {name: visit(each, key if key == "env" else name) for name, each in value.items()}
        if isinstance(value, list):
            return [visit(each, key) for each in value]
        if not isinstance(value, str):
            return value
        text = (clean(value) if key in _FREE_TEXT else value).encode(errors="replace").decode()  # paths are any bytes
        # Cut only now, since half a secret would not be recognised.
        return text[:_MOST_ERROR_CHARACTERS] if key in _MESSAGES else text

    return msgspec.convert(visit(msgspec.to_builtins(snapshot)), Snapshot)


def cleaner(machine: Machine) -> Callable[[str], str]:
    """It gives the same for the same path, wherever that stands."""
    env = machine.env
    secrets = [value for name, value in env.items() if re.search(_SECRET_NAME, name, re.IGNORECASE) and len(value) > 5]
    steps = [(re.escape(secret), "<secret>") for secret in sorted(secrets, key=len, reverse=True)]

    users, hosts = machine.own_names()
    users += [env.get(name, "") for name in ("USER", "LOGNAME", "USERNAME", "SUDO_USER")]
    hosts += [env.get(name, "") for name in ("HOSTNAME", "COMPUTERNAME")]
    hosts += [host.partition(".")[0] for host in hosts]
    home = env.get("USERPROFILE" if machine.is_windows else "HOME", "").rstrip("\\/")
    if len(home) > len("C:"):
        for spelling in (home, machine.real(home)):
            folder = r"[\\/]+".join(map(re.escape, re.split(r"[\\/]", spelling)))
            steps.append(
                (rf"(?i)(?<![\w.~-]){folder}(?![\w-]|\.\w| \w+[\\/])", "%USERPROFILE%" if machine.is_windows else "~")
            )
    steps += _ANYONES

    stand_ins = {**dict.fromkeys(hosts, "<host>"), **dict.fromkeys(users, "<user>")}
    for name in sorted(stand_ins, key=len, reverse=True):
        if len(name) > 1 and name.lower() not in _STOCK_NAMES:
            # A number is a name only where it is a whole folder.
            word = rf"(?<=/){name}(?![^/:])" if name.isdigit() else rf"(?<![^\W_])(?<!<){re.escape(name)}(?![^\W_])"
            steps.append((f"(?i){word}", stand_ins[name]))

    def clean(text: str) -> str:
        for pattern, replacement in steps:
            text = re.sub(pattern, replacement, text)
        return text

    return clean
