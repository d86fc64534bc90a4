"""What doctor says of fulltilt's own compiled kernels."""

import json

import pytest
from set_ups import faults_of, findings_of, set_up
from stand_in_machines import StandIn

from fulltilt.doctor.probe import take_snapshot
from fulltilt.doctor.rules import diagnose
from fulltilt.json_files import as_json

WORKING = """
from types import SimpleNamespace
usable_kernels = lambda: [SimpleNamespace(name=name) for name in ("avx2", "portable")]
"""
SETS = {"instruction_sets": ["avx2", "portable"]}


@pytest.fixture
def machine(tmp_path):
    """Its environment has a fulltilt without the extension, and no torch."""
    machine = StandIn(tmp_path, "Linux", HOME="/home/ada")
    machine.real_scripts.add("cpu_kernels")
    machine.install("fulltilt", "0.1.0", fulltilt="")
    return machine


def add(machine, name, text):
    (machine.site_packages / "fulltilt" / name).write_text(text)


def warning(machine):
    (finding,) = [finding for finding in diagnose(machine.snapshot()) if finding.severity != "info"]
    assert (finding.code, finding.severity) == ("cpu-kernels-missing", "warning")
    assert "python -m pip install --force-reinstall --no-deps --no-cache-dir ." in finding.fix
    return finding.message


def test_a_failed_build_gives_its_reason_and_its_last_words(machine):
    output = "note: in a template\n" * 500 + "/home/ada/csrc/conv.cpp:7: error: no member named span\n1 error.\n"
    add(machine, "_native_error.txt", f"The compiler failed with status 1:\n{output}")
    message = warning(machine)
    assert "The compiler failed with status 1" in message
    assert "~/csrc/conv.cpp:7: error: no member named span" in message
    assert len(message) < 1000
    assert "ada" not in as_json(machine.snapshot().cpu_kernels)


@pytest.mark.parametrize(
    ("extension", "reason"),
    [
        (None, "No module named 'fulltilt._native'"),
        ("raise ImportError('GLIBCXX_3.4.32 not found')", "GLIBCXX_3.4.32"),
        ("import os; os.abort()", "SIGABRT"),
        ("import os, signal; usable_kernels = lambda: os.kill(os.getpid(), signal.SIGILL)", "SIGILL"),
        ("", "usable_kernels"),
    ],
)
def test_an_extension_that_does_not_load_cannot_crash_doctor(machine, extension, reason):
    if extension is not None:
        add(machine, "_native.py", extension)
    assert reason in warning(machine)


def test_an_extension_that_loads_outweighs_an_old_note(machine):
    add(machine, "_native.py", WORKING)
    add(machine, "_native_error.txt", "No compiler.")
    assert machine.snapshot().cpu_kernels.instruction_sets == ["avx2", "portable"]
    assert [finding.code for finding in diagnose(machine.snapshot())] == ["no-gpu"]


def test_an_environment_without_fulltilt_gets_no_remark(tmp_path):
    machine = StandIn(tmp_path, "Linux")
    machine.real_scripts.add("cpu_kernels")
    assert machine.snapshot().cpu_kernels is None


def test_the_real_extension_is_asked(monkeypatch):
    native = pytest.importorskip("fulltilt._native")
    monkeypatch.setenv("FULLTILT_ISA", "portable")
    snapshot = take_snapshot(trials=False)
    assert snapshot.cpu_kernels.instruction_sets == [kernels.name for kernels in native.usable_kernels()]
    assert snapshot.env["FULLTILT_ISA"] == "portable"


@pytest.mark.parametrize(
    ("setting", "in_use", "shown"),
    [("", "avx2", "avx2"), (" Portable", "portable", "portable, chosen by"), ("none", None, "turned off by")],
)
def test_the_report_names_the_instruction_set(cli, tmp_path, setting, in_use, shown):
    (tmp_path / "in.json").write_text(json.dumps(set_up(cpu_kernels=SETS, env={"FULLTILT_ISA": setting})))
    result = cli("doctor", "--from", "in.json")
    assert (result.status, "warning" in result.out) == (0, False)
    assert f"CPU kernels  {shown}" in result.out
    assert json.loads(cli("doctor", "--json", "--from", "in.json").out)["instruction_set"] == in_use


def test_a_setting_that_the_processor_lacks_is_a_warning():
    snapshot = set_up(cpu_kernels=SETS, env={"FULLTILT_ISA": "avx512"})
    assert faults_of(snapshot) == ["cpu-kernels-setting"]
    assert "unset FULLTILT_ISA" in findings_of(snapshot)["cpu-kernels-setting"].fix
