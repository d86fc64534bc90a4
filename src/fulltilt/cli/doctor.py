"""`fulltilt doctor`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from fulltilt.errors import InputError


def doctor(
    *,
    json: Annotated[bool, typer.Option("--json", help="Print the findings as JSON.")] = False,
    python: Annotated[str | None, typer.Option(metavar="EXE", help="Examine the environment of this Python.")] = None,
    save: Annotated[
        Path | None, typer.Option(metavar="SNAPSHOT", help="Also write what was found to a file that can be shared.")
    ] = None,
    source: Annotated[
        Path | None, typer.Option("--from", metavar="SNAPSHOT", help="Judge a saved snapshot, not this machine.")
    ] = None,
    release: Annotated[
        str | None,
        typer.Option("--for", metavar="NAME==VERSION", help="List what a release of tensorflow, torch or jax needs."),
    ] = None,
) -> None:
    """Say why the GPU is unused, and how to fix it."""
    if release is not None and (python, save, source) != (None, None, None):
        raise InputError("--for examines no machine, so it does not go with --python, --save or --from.")
    if python is not None and source is not None:
        raise InputError("Give --python or --from, not both.")
    if release is not None:
        _list_needs(release, json=json)
        return

    from fulltilt.doctor.instruction_sets import instruction_set_in_use
    from fulltilt.doctor.report import print_report, report_as_json
    from fulltilt.doctor.rules import diagnose
    from fulltilt.doctor.snapshot import check_may_write, read_snapshot, write_snapshot

    if save is not None:
        check_may_write(save)  # before the wait
    if source is not None:
        snapshot = read_snapshot(source)
    else:
        from fulltilt.doctor.probe import take_snapshot

        if sys.stderr.isatty():
            print("Examining the machine and trying each framework...", file=sys.stderr)
        snapshot = take_snapshot(python)

    findings = diagnose(snapshot)
    if json:
        print(report_as_json(findings, instruction_set=instruction_set_in_use(snapshot)))
    else:
        print_report(snapshot, findings)
    if python is not None and any("python -m pip" in finding.fix for finding in findings):
        print(f"In these commands, python means that of {python}.", file=sys.stderr)
    if save is not None:
        write_snapshot(snapshot, save)
        print(f"Saved the snapshot as {save}.", file=sys.stderr)
    raise typer.Exit(int(any(finding.severity == "error" for finding in findings)))


def _list_needs(release: str, *, json: bool) -> None:
    from fulltilt.doctor.needs import needs_of
    from fulltilt.doctor.report import print_needs, report_as_json

    needs = needs_of(release)
    if json:
        print(report_as_json(needs.findings, release=needs.release, needs=needs.needs))
    else:
        print_needs(needs)
