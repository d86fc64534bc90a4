"""The report of `scripts/gpu` must not call a part passed that did not run."""

import sys

import gpu_report
import pytest

PASSES, SKIPS, FAILS = "pass", "pytest.skip()", "pytest.fail()"


@pytest.mark.parametrize(
    ("bodies", "outcome"),
    [([PASSES], "passed"), ([SKIPS], "skipped"), ([PASSES, SKIPS], "partly skipped"), ([FAILS, SKIPS], "failed")],
)
def test_the_outcome_of_tests(tmp_path, bodies, outcome):
    tests = (f"def test_{number}(): {body}\n" for number, body in enumerate(bodies))
    (file := tmp_path / "test_some.py").write_text("".join(["import pytest\n", *tests]))
    arguments = ["-m", "pytest", str(file), "--junit-xml", str(tmp_path / gpu_report.TEST_RESULTS)]
    assert gpu_report.run(arguments, tmp_path)[0] == outcome


@pytest.mark.slow
@pytest.mark.parametrize("part", ["tests", "kernels", "fit", "step"])
def test_without_a_gpu_its_parts_are_skipped_and_the_command_fails(tmp_path, monkeypatch, part):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(gpu_report, "MOST_TEST_PROCESSES", 1)
    monkeypatch.setattr(sys, "argv", ["", "--parts", part, "--report", str(report := tmp_path / "report.md")])
    with pytest.raises(SystemExit) as stop:
        gpu_report.main()
    assert f"## {part}: skipped after" in report.read_text()
    assert stop.value.code
