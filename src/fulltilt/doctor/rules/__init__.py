"""The rules: pure functions from a snapshot to findings. docs/doctor.md lists the codes."""

from collections.abc import Iterable
from dataclasses import replace
from typing import get_args

from fulltilt.doctor.finding import Finding, Severity, steps
from fulltilt.doctor.machine import Machine
from fulltilt.doctor.rules import (
    builds,
    compiling,
    cpu_kernels,
    driver,
    fabric,
    jetson,
    libraries,
    notes,
    other_vendors,
    packages,
    trials,
)
from fulltilt.doctor.snapshot import Snapshot

_ONCE_A_CARD_IS_REACHED = (*driver.RULES, *fabric.RULES, *jetson.RULES, *builds.RULES, *libraries.RULES)
_ALWAYS = (*packages.RULES, *other_vendors.RULES, *compiling.RULES, *notes.RULES)


def diagnose(snapshot: Snapshot) -> list[Finding]:
    """Errors, then warnings, then notes; among them, in the order in which to fix them."""
    machine = Machine(snapshot)
    blocker = driver.find_blocker(machine)
    findings = [blocker] if blocker else [finding for rule in _ONCE_A_CARD_IS_REACHED for finding in rule(machine)]
    findings += [finding for rule in _ALWAYS for finding in rule(machine)]
    findings += trials.unexplained_failures(machine, findings)
    findings[:0] = notes.verdict(machine, findings)
    findings += [finding for rule in cpu_kernels.RULES for finding in rule(machine)]  # no part of the GPU's verdict
    return sorted(_one_for_each_code(findings), key=lambda finding: get_args(Severity).index(finding.severity))


def _one_for_each_code(findings: Iterable[Finding]) -> Iterable[Finding]:
    merged: dict[tuple[str, str], Finding] = {}
    for finding in findings:
        first = merged.setdefault((finding.code, finding.severity), finding)
        merged[finding.code, finding.severity] = replace(
            first,
            message=first.message if finding.message in first.message else f"{first.message} {finding.message}",
            fix=first.fix if finding.fix in first.fix else steps(first.fix, finding.fix),
            about=tuple(dict.fromkeys(first.about + finding.about)),
        )
    return merged.values()
