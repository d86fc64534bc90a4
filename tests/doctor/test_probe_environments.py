"""Real Python environments, with real frameworks and with stand-ins that misbehave."""

import ast
import contextlib
import ctypes.util
import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from stand_in_machines import StandIn

from fulltilt.doctor.probe import scripts, take_snapshot
from fulltilt.doctor.snapshot import DeviceTrial, Package, Trial, read_snapshot
from fulltilt.errors import InputError
from fulltilt.json_files import as_json

# A JAX with a CPU and a GPU, whose GPU does as it is told.
JAX = """
import os, signal, subprocess, sys, time
from types import SimpleNamespace

class Matrix(list):
    def __matmul__(self, other):
        if self.platform == "gpu":
            {on_gpu}
        return Matrix([7, 10, 15, 22])
    ravel = tolist = lambda self: self

def devices():
    return [SimpleNamespace(platform=platform, id=0) for platform in ("cpu", "gpu")]

def device_put(values, device):
    Matrix.platform = device.platform
    return Matrix(values)
"""
CPU = DeviceTrial("cpu:0", is_gpu=False)


@pytest.fixture
def machine(tmp_path):
    return StandIn(tmp_path, "Linux")


def jax_trial(machine, on_gpu):
    machine.install("jax", "0.5.3", jax=JAX.format(on_gpu=on_gpu), numpy="array = lambda values, kind: values")
    return machine.snapshot(only=None).packages["jax"].trial


def test_this_machine(tmp_path):
    """In a process of its own, to see what it imports and what it leaves behind."""
    code = (
        "import sys; from fulltilt.doctor.probe import take_snapshot; from fulltilt.json_files import as_json;"
        "print(as_json(take_snapshot())); assert not {'torch', 'cupy', 'pyopencl', 'pynvml'} & set(sys.modules)"
    )
    home = tmp_path / "home"
    home.mkdir()
    env = {**os.environ, **dict.fromkeys(["HOME", "TMPDIR", "XDG_CACHE_HOME"], str(home))}
    with (tmp_path / "snapshot.json").open("w") as file:
        subprocess.run([sys.executable, "-B", "-c", code], env=env, cwd=home, stdout=file, check=True)
    assert list(home.iterdir()) == []

    snapshot = read_snapshot(tmp_path / "snapshot.json")
    torch = snapshot.packages["torch"]
    assert torch.version.startswith(importlib.metadata.version("torch"))
    assert torch.trial.devices[0] == DeviceTrial("cpu", is_gpu=False)
    assert snapshot.cpu.cores >= snapshot.cpu.available_cores >= 1
    if snapshot.opencl_platforms:
        assert {device.error for device in snapshot.packages["pyopencl"].trial.devices} == {None}
    if shutil.which("nvcc"):
        banner = subprocess.run(["nvcc", "--version"], capture_output=True, text=True).stdout
        assert f"release {snapshot.toolkits[0].version}," in banner
        assert snapshot.toolkits[0].newest_compiler["gcc"].isdigit()


@pytest.mark.skipif(not ctypes.util.find_library("OpenCL"), reason="there is no OpenCL loader")
def test_opencl_without_pyopencl(machine, tmp_path, monkeypatch):
    names = [platform.name for platform in pytest.importorskip("pyopencl").get_platforms()]
    snapshot = take_snapshot(machine.python)
    assert (snapshot.packages, snapshot.opencl_platforms) == ({}, names)
    monkeypatch.setenv("OCL_ICD_VENDORS", str(tmp_path))
    assert take_snapshot(machine.python).opencl_platforms == []


def test_what_is_no_python_is_refused(tmp_path):
    (tmp_path / "notes.txt").write_text("hello")
    (tmp_path / "notes.txt").chmod(0o755)
    for python in ("", tmp_path / "absent", tmp_path, tmp_path / "notes.txt", shutil.which("true")):
        with pytest.raises(InputError, match=f"{re.escape(str(python))}.*Give --python"):
            take_snapshot(str(python))


def test_scripts_keep_to_python_3_5():
    for script in set(Path(scripts.__file__).parent.glob("*.py")) - {Path(scripts.__file__).with_name("nvml.py")}:
        tree = ast.parse(script.read_text(), feature_version=(3, 5))
        assert not any(isinstance(node, ast.JoinedStr) for node in ast.walk(tree)), script


def test_packages_are_read_without_importing(machine):
    machine.install("Nvidia-cuDNN-cu12", "9.1.0.70")
    machine.install("private-project", "1.0")
    machine.install("jax", "0.5.3", jax="import os; os.abort()")
    (machine.site_packages / "cupy_cuda102-9.6.0-py3.8.egg-info").write_text("Name: cupy-cuda102\nVersion: 9.6.0\n")
    (machine.site_packages / "tensorflow").mkdir()
    versions = {"cupy-cuda102": "9.6.0", "jax": "0.5.3", "nvidia-cudnn-cu12": "9.1.0.70"}
    assert machine.snapshot(only=["torch"]).packages == {name: Package(each) for name, each in versions.items()}


def test_broken_torch_still_shows_its_build(machine):
    machine.env.update(HOME="/data/ana", USER="ana")
    machine.install("torch", "2.4.0", torch="raise OSError('/data/ana/lib/libcudnn.so.9: file too short')")
    source = "__version__ = '2.4.0+cu121'\ncuda: Optional[str] = '12.1'\nhip: Optional[str] = None\n"
    (machine.site_packages / "torch/version.py").write_text(source)
    trial = Trial("import-failed", "OSError: ~/lib/libcudnn.so.9: file too short")
    assert machine.snapshot(only=None).packages == {"torch": Package("2.4.0+cu121", "12.1", trial=trial)}


def test_tensorflow_build_outlives_a_crash(machine):
    source = """
        import os
        class sysconfig:
            get_build_info = lambda: dict(is_cuda_build=True, cuda_version="64_101", cudnn_version="64_7")
        def ConfigProto(**options):
            print("F cuda_driver.cc:351] Check failed", flush=True)
            os.abort()
    """
    machine.install("tensorflow-gpu", "2.3.0", tensorflow=source)
    trial = Trial("crashed", "Killed by SIGABRT while looking for devices.\nF cuda_driver.cc:351] Check failed")
    assert machine.snapshot(only=None).packages == {"tensorflow-gpu": Package("2.3.0", "10.1", "7", trial=trial)}


def test_files_in_the_current_folder_are_not_imported(machine, tmp_path, monkeypatch):
    for name in ("torch", "random", "json", "re"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('a file of the user')")
    monkeypatch.chdir(tmp_path)
    machine.env["PYTHONPATH"] = ":."
    assert machine.snapshot(only=None).packages == {}


def test_chatter_changes_nothing(machine):
    trial = jax_trial(machine, r"""os.write(1, b'{"done": false}\n\xff' * 200_000); sys.stdin.read()""")
    assert trial == Trial("finished", None, [CPU, DeviceTrial("gpu:0", is_gpu=True)])
    assert not list(machine.site_packages.rglob("__pycache__"))


@pytest.mark.parametrize(
    ("on_gpu", "outcome", "error"),
    [
        ("return Matrix([7, 10, 15, 0])", "finished", "ArithmeticError: a wrong result"),
        ("return Matrix([float('nan')] * 4)", "finished", "ArithmeticError: a wrong result"),
        ("raise RuntimeError('no kernel image ' * 999)", "finished", "RuntimeError: no kernel image"),
        ("os.kill(os.getpid(), signal.SIGSEGV)", "crashed", "Killed by SIGSEGV"),
        ("os._exit(0)", "crashed", "Ended with status 0"),
        ("sys.exit('no licence')", "finished", "SystemExit: no licence"),
    ],
)
def test_failure_on_one_device_keeps_the_others(machine, on_gpu, outcome, error):
    trial = jax_trial(machine, on_gpu)
    assert (trial.outcome, trial.devices[0]) == (outcome, CPU)
    assert trial.devices[1].error.startswith(error)
    assert len(as_json(trial)) < 2000


@pytest.mark.parametrize(("then", "outcome"), [("time.sleep(60)", "timed-out"), ("pass", "finished")])
def test_no_process_is_left(machine, tmp_path, then, outcome):
    machine.trial_seconds = 2 if outcome == "timed-out" else 60
    child = "subprocess.Popen([sys.executable, '-c', 'import time; time.sleep(60)'])"
    trial = jax_trial(machine, f"open({str(tmp_path / 'pids')!r}, 'w').write(str({child}.pid)); {then}")
    assert (trial.outcome, trial.devices[0]) == (outcome, CPU)
    with contextlib.suppress(psutil.NoSuchProcess):  # raised for a zombie too
        assert not psutil.Process(int((tmp_path / "pids").read_text())).cmdline()
