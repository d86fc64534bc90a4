import json
import logging
import sys
from pathlib import Path

import msgspec
import pytest
from set_ups import CPU_TORCH, card, driver, set_up

from fulltilt.doctor import fallback, probe
from fulltilt.doctor.snapshot import Snapshot, read_snapshot
from fulltilt.doctor.tables import TABLES


@pytest.fixture
def saved(tmp_path):
    def save(snapshot, encoding="utf-8"):
        (tmp_path / "in.json").write_text(json.dumps(snapshot), encoding=encoding)
        return tmp_path / "in.json"

    return save


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_and_the_status_for_an_error(cli, saved, encoding):
    result = cli("doctor", "--json", "--from", saved(set_up(driver=driver("470.86")), encoding))
    report = json.loads(result.out)
    assert (result.status, report["format"]) == (1, 1)
    assert [list(finding) for finding in report["findings"]] == [["code", "severity", "message", "fix"]]
    assert report["findings"][0]["code"] == "driver-too-old"


def test_a_warning_leaves_the_status_at_0_and_a_null_is_an_absence(cli, saved):
    snapshot = set_up(toolkits=[{"version": "11.8", "on_path": True}], cudnn=None, env={"CUDA_VISIBLE_DEVICES": None})
    result = cli("doctor", "--from", saved(snapshot))
    assert result.status == 0
    assert "warning nvcc-torch-mismatch" in result.out


def test_the_report_keeps_text_as_text_and_commands_on_one_line(cli, saved, monkeypatch):
    monkeypatch.setenv("COLUMNS", "60")
    gpus = [card(name="[red]A[/b]\x1b[2J:smile:")] * 2
    out = cli("doctor", "--from", saved(set_up({"torch": CPU_TORCH}, gpus=gpus))).out
    assert r"2 x [red]A[/b]\x1b[2J:smile:" in out
    assert "\x1b" not in out
    assert f'python -m pip install "torch==2.5.1" --index-url {TABLES.links.torch_wheels}/cu124\n' in out


@pytest.mark.parametrize("content", ["", "{", "[]", '{"format": 1}', '{"format": 1, "os": {"system": 3}}'])
def test_a_damaged_snapshot_is_refused(cli, content):
    Path("bad.json").write_text(content)
    cli("doctor", "--from", "bad.json").assert_refused("bad.json", "damaged")


def test_bad_usage_is_refused(cli, saved):
    cli("doctor", "--from", saved(set_up(format=2))).assert_refused("newer fulltilt")
    cli("doctor", "--from", "absent.json").assert_refused("absent.json")
    cli("doctor", "--from", "x", "--python", "y").assert_refused("not both")
    cli("doctor", "--for", "torch", "--save", "x").assert_refused("--for")
    for request in ("keras", "torch>=2", "torch==two", "torch==2", ""):
        cli("doctor", "--for", request).assert_refused("tensorflow==2.3")


def test_save_replaces_a_snapshot_and_nothing_else(cli, saved):
    source = saved(set_up())
    for _ in range(2):
        assert "healthy" in cli("doctor", "--from", source, "--save", "out.json").out
    assert read_snapshot(Path("out.json")) == read_snapshot(source)
    Path("thesis.txt").write_text("mine")
    cli("doctor", "--from", source, "--save", "thesis.txt").assert_refused("thesis.txt", "no snapshot")
    assert Path("thesis.txt").read_text() == "mine"
    cli("doctor", "--save", "nowhere/out.json").assert_refused("no folder")
    cli("doctor", "--save", ".").assert_refused("is a folder")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_does_not_lose_the_report(cli, saved):
    result = cli("doctor", "--from", saved(set_up()), "--save", "/dev/full")
    assert result.status == 2
    assert "healthy" in result.out
    assert "cannot be written" in result.err


def test_this_machine_is_judged_as_its_saved_snapshot_is(cli):
    here = cli("doctor", "--json", "--python", sys.executable, "--save", "here.json")
    again = cli("doctor", "--json", "--from", "here.json")
    assert (here.status, here.out) == (again.status, again.out)
    assert read_snapshot(Path("here.json")).packages["torch"].trial.outcome == "finished"


@pytest.mark.parametrize(
    ("release", "versions", "install"),
    [
        ("tensorflow==2.3", ["418.39", "10.1", "7.6", "3.5 to 3.8"], '"tensorflow==2.3.*"'),
        ("tensorflow==1.15.0", ["410.48", "10.0", "7.6", "3.5 to 3.7"], '"tensorflow-gpu==1.15.0"'),
        ("tensorflow==2.0", ["410.48", "10.0", "7.6", "3.5 to 3.7"], '"tensorflow-gpu==2.0.*"'),
        ("TensorFlow", ["525.60.13", "12.5", "9.10", "3.10 to 3.14"], '"tensorflow[and-cuda]==2.22.*"'),
        ("torch==2.11", ["525.60.13", "12.6 or 12.8 or 13.0", "9.10.2 or 9.19.0", "3.10 to 3.14"], "whl/cu130"),
        ("torch", ["580", "13.2", "9.28.1", "3.11 to 3.15"], '"torch==2.16.*"'),
        ("jax", ["525.60.13", "12.x or 13.x", "9.10 or a later 9.x for CUDA 12; 9.12", "3.12"], "==0.12.*"),
        ("torch==2.1.2", ["450.80.02", "11.8 or 12.1", "8.7.0 or 8.9.2", "3.8 to 3.11"], "whl/cu121"),
        ("jax==0.5.3", ["525.60.13", "12.x", "as the plugin", "3.10"], '"jax[cuda12]==0.5.3"'),
    ],
)
def test_for_lists_the_needs_in_install_order(cli, release, versions, install):
    *needs, last = json.loads(cli("doctor", "--json", "--for", release).out)["needs"]
    assert [need["component"] for need in needs] == ["NVIDIA driver", "CUDA", "cuDNN", "Python"]
    assert [need["version"][: len(start)] for need, start in zip(needs, versions, strict=True)] == versions
    assert install in last["how"]
    assert install in cli("doctor", "--for", release).out


@pytest.mark.parametrize("release", ["tensorflow==2.99", "tensorflow==1.16", "torch==3.0", "jax==0.2.1"])
def test_a_release_outside_the_tables_is_unknown_and_no_error(cli, release):
    result = cli("doctor", "--for", release)
    assert result.status == 0
    assert "info unknown-version" in result.out


@pytest.mark.parametrize("arguments", [["--help"], ["--from", "in.json"], ["--for", "torch"]], ids=str)
def test_nothing_heavy_is_imported(python, saved, arguments):
    saved(set_up())
    result = python("-X", "importtime", "-m", "fulltilt", "doctor", *arguments)
    imported = {line.rpartition("|")[2].strip() for line in result.err.splitlines()}
    assert result.status == 0
    assert "typer" in imported
    assert not imported & {"torch", "numpy", "scipy", "matplotlib", "psutil", "fulltilt.doctor.probe"}


@pytest.fixture
def idle_gpu(monkeypatch):
    """Stands in for the machine: a card, and whatever `take_snapshot` is given."""
    monkeypatch.setattr("torch.accelerator.current_accelerator", lambda **_: None)
    monkeypatch.setattr(fallback, "has_gpu", lambda: True)
    return lambda take_snapshot: monkeypatch.setattr(probe, "take_snapshot", take_snapshot)


def notices_in(result):
    assert result.status == 0
    return [line for line in result.err.splitlines() if "fulltilt doctor" in line]


def test_train_gives_the_reason_for_an_idle_gpu_in_one_line(cli, stripes, idle_gpu):
    snapshot = set_up({"tensorflow": "2.16.1", "torch": CPU_TORCH})
    idle_gpu(lambda **_: msgspec.convert(snapshot, Snapshot))
    (line,) = notices_in(cli("train", stripes, "--steps", 1))
    assert "torch 2.5.1+cpu is built without CUDA" in line
    assert "tensorflow" not in line
    assert notices_in(cli("train", stripes, "--steps", 1, "--device", "cpu")) == []


def test_train_goes_on_when_the_probe_fails(cli, stripes, idle_gpu):
    idle_gpu(lambda **_: 1 / 0)
    assert len(notices_in(cli("train", stripes, "--steps", 1))) == 1


def test_with_no_gpu_nothing_is_probed(monkeypatch, caplog):
    probed = []
    monkeypatch.setattr(fallback, "has_gpu", lambda: False)
    monkeypatch.setattr(probe, "take_snapshot", lambda **how: probed.append(how))
    with caplog.at_level(logging.INFO, "fulltilt"):
        fallback.explain_cpu_fallback()
    assert (probed, caplog.text) == ([], "")
