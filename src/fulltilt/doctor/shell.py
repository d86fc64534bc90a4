"""Commands for the shell of the examined machine: PowerShell on Windows, and a POSIX shell elsewhere."""

import re
import shlex
from dataclasses import dataclass

# What a snapshot has in place of private names. Right under /home or Users, <user> is somebody else.
_OWN_NAME = r"(?<!/home/)(?<![\\/]Users[\\/])<user>"
_POSIX_STAND_INS = re.compile(rf"((?<![^:])~(?![^/:])|{_OWN_NAME})")
_WINDOWS_STAND_INS = re.compile(rf"(^%USERPROFILE%|{_OWN_NAME})")
_POWERSHELL_QUOTES = re.compile("['\u2018-\u201b]")  # it takes the typographic ones for quotes too


@dataclass(frozen=True)
class Shell:
    is_windows: bool

    @property
    def library_variable(self) -> str:
        return "PATH" if self.is_windows else "LD_LIBRARY_PATH"

    @property
    def how_to_keep(self) -> str:
        if self.is_windows:
            return 'That is for this PowerShell window. To keep it, use "Edit environment variables" in the Start menu.'
        return "That is for this terminal. To keep it, put the same in ~/.bashrc."

    def quote(self, text: str) -> str:
        """Only the home folder and the user's name are expanded."""
        if not self.is_windows:
            variables = {"~": '"$HOME"', "<user>": '"$USER"'}
            parts = filter(None, _POSIX_STAND_INS.split(text))
            return "".join(variables.get(part) or shlex.quote(part) for part in parts) or "''"
        variables = {"%USERPROFILE%": "$env:USERPROFILE", "<user>": "$env:USERNAME"}
        terms = [
            variables.get(part) or "'" + _POWERSHELL_QUOTES.sub(r"\g<0>\g<0>", part) + "'"
            for part in filter(None, _WINDOWS_STAND_INS.split(text))
        ]
        return f"({' + '.join(terms)})" if len(terms) > 1 else "".join(terms) or "''"

    def join(self, folder: str, *parts: str) -> str:
        return ("\\" if self.is_windows else "/").join([folder.rstrip("/\\"), *parts])

    def set(self, name: str, value: str) -> str:
        return f"$env:{name} = {self.quote(value)}" if self.is_windows else f"export {name}={self.quote(value)}"

    def unset(self, name: str) -> str:
        return f"Remove-Item Env:{name}" if self.is_windows else f"unset {name}"

    def prepend(self, name: str, folder: str) -> str:
        if self.is_windows:
            return f"$env:{name} = {self.quote(folder + ';')} + $env:{name}"
        # An empty entry would mean the current folder.
        return f'export {name}={self.quote(folder)}"${{{name}:+:${name}}}"'

    def pip(self, action: str, *requirements: str, options: str = "") -> str:
        return " ".join(filter(None, ["python -m pip", action, *map(self._requirement, requirements), options]))

    def _requirement(self, text: str) -> str:
        if re.fullmatch(r"\w[\w-]*", text):
            return text
        return f'"{text}"' if re.fullmatch(r"\w[\w.*=<>,+\[\]-]*", text) else self.quote(text)  # cmd.exe knows only "
