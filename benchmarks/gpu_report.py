"""Tests and measures fulltilt on a machine with a GPU, and writes one report. `scripts/gpu` installs and starts it.

Each part replaces its own section of the report, so the parts can be run as separate jobs. Further arguments go to the
benchmark of the part `step`.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from xml.etree import ElementTree

import psutil

from fulltilt.hardware.cores import available_cores

ROOT = Path(__file__).resolve().parents[1]
MOST_SECONDS = 450  # for each part
MOST_TEST_PROCESSES = 6  # each holds a CUDA context
TEST_RESULTS = "results.xml"
SKIPPED = 77  # the status of a benchmark that lacks its hardware, as in Automake


def parts(scratch: Path, step_arguments: list[str]) -> dict[str, list[str]]:
    """Python's arguments for each. Those that need a GPU come first."""
    processes = str(max(1, min(MOST_TEST_PROCESSES, available_cores() // 2)))
    pytest = ["-m", "pytest", "-q", "-rfEs", "--tb=short", "--numprocesses", processes, "--dist", "loadgroup"]
    pytest += ["--junit-xml", str(scratch / TEST_RESULTS)]
    return {
        "tests": [*pytest, "tests/gpu", "-m", "gpu"],
        "kernels": [*pytest, "tests/compute", "-m", "gpu"],
        "fit": ["benchmarks/gpu_fit.py"],
        "step": ["benchmarks/gpu.py", *step_arguments],
        "train": ["benchmarks/gpu_fit.py", "--command", "--rounds", "1"],
        "doctor": ["-m", "fulltilt", "doctor"],
        "bench": ["-m", "fulltilt", "bench", "--chart", str(scratch / "bench.png")],
        "cpu": ["benchmarks/threads.py"],
    }


def run(arguments: list[str], scratch: Path) -> tuple[str, str]:
    """How it ended, and what it printed."""
    log, results = scratch / "log", scratch / TEST_RESULTS
    results.unlink(missing_ok=True)
    with log.open("w", encoding="utf-8") as output:
        process = psutil.Popen([sys.executable, "-u", *arguments], cwd=ROOT, stdout=output, stderr=subprocess.STDOUT)
        try:
            outcome = {0: "passed", SKIPPED: "skipped"}.get(process.wait(MOST_SECONDS), "failed")
        except psutil.TimeoutExpired:
            outcome = "timed out"
            for each in [*process.children(recursive=True), process]:
                with suppress(psutil.NoSuchProcess):
                    each.kill()
    if outcome == "passed" and results.exists():
        outcome = outcome_of_tests(results)
    return outcome, log.read_text(encoding="utf-8", errors="replace").strip()


def outcome_of_tests(results: Path) -> str:
    """For a run without failures. pytest's own status is the same whether its tests passed or skipped."""
    skipped = [test.find("skipped") is not None for test in ElementTree.parse(results).iter("testcase")]
    return "skipped" if all(skipped) else "partly skipped" if any(skipped) else "passed"


def store(report: Path, name: str, section: str, order: list[str]) -> None:
    text = report.read_text(encoding="utf-8") if report.exists() else ""
    found = re.finditer(r"^## (\w+): .*?^~~~~$", text, re.MULTILINE | re.DOTALL)
    sections = {match[1]: match[0] for match in found} | {name: section}
    ordered = [sections[each] for each in order if each in sections]
    report.write_text("\n\n".join(["# fulltilt on a GPU", *ordered]) + "\n", encoding="utf-8")


def main() -> None:
    names = list(parts(Path(), []))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=names, default=names)
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"))
    options, step_arguments = parser.parse_known_args()
    outcomes = []
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.parts:
            started = time.monotonic()
            outcome, printed = run(parts(Path(scratch), step_arguments)[name], Path(scratch))
            heading = f"{name}: {outcome} after {time.monotonic() - started:.0f} s"
            store(options.report, name, f"## {heading}\n\n~~~~text\n{printed}\n~~~~", names)
            print(heading, flush=True)
            outcomes.append(outcome)
    print(f"The report is in {options.report}.")
    sys.exit(set(outcomes) != {"passed"})


if __name__ == "__main__":
    main()
