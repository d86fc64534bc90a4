"""The installed package as a user meets it, in real processes. These run on every system, also from each wheel."""

import csv
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import safetensors.torch
import torch
from media import write_picture
from torch import nn

import fulltilt as ft
from fulltilt.engine import extension

COMMAND = [sys.executable, "-m", "fulltilt"]


@pytest.fixture(autouse=True)
def _in_an_awkward_folder(tmp_path, monkeypatch):
    (folder := tmp_path / "my données 数据").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder / "cache"))


def fulltilt(*arguments, status=0, **environment):
    command = [*COMMAND, *map(str, arguments)]
    done = subprocess.run(command, input=b"", capture_output=True, env=os.environ | environment, timeout=600)
    assert done.returncode == status, done.stderr.decode(errors="replace")
    return done.stdout.decode(errors="replace") if status == 0 else done.stderr.decode(errors="replace")


def settings(run):
    return json.loads(Path(run, "run.json").read_text(encoding="utf-8"))


def test_the_kernels_use_the_best_instructions_that_pytorch_finds():
    assert extension.load() is None
    from fulltilt import _native

    expected = {"AVX512": "avx512", "AVX2": "avx2"}.get(torch.backends.cpu.get_cpu_capability())
    assert _native.usable_kernels()[0].name in ([expected] if expected else ["neon", "portable"])


def test_doctor_finds_the_kernels():
    done = subprocess.run([*COMMAND, "doctor"], input="", capture_output=True, text=True, errors="replace")
    assert extension.load() is None
    assert extension.kernels.name in done.stdout.lower().replace("-", ""), done.stdout + done.stderr


def test_the_demo_learns_in_its_first_steps():
    pytest.importorskip("mlxtend")
    assert "Test accuracy" in fulltilt("train", "--demo", "--steps", 60, "--out", "run")
    assert settings("run")["scores"]["test"]["accuracy"] > 0.8


def test_names_in_other_scripts_survive_a_console_that_is_not_utf8():
    for index in range(8):
        write_picture(Path("фото 1", ["猫", "naïve dog"][index % 2], f"{index} é.png"), 200 * (index % 2) + index)
    fulltilt("train", "фото 1", "--steps", 30, "--out", "运行 1", PYTHONIOENCODING="cp437")
    rows = list(csv.DictReader(fulltilt("predict", "运行 1", "фото 1").splitlines()))
    assert (
        [row["label"] for row in rows]
        == [Path(row["input"]).parent.name for row in rows]
        == ["naïve dog"] * 4 + ["猫"] * 4
    )
    assert "100.00%" in fulltilt("evaluate", "运行 1", "фото 1", "--mistakes", "错.csv", PYTHONIOENCODING="cp437")
    assert any(Path("cache", "fulltilt").iterdir())


def test_a_run_that_is_killed_is_locked_until_then_and_goes_on_to_the_same_weights(stripes):
    command = [
        "train",
        stripes,
        "--model",
        "mlp",
        "--steps",
        1500,
        "--checkpoint-every",
        20,
        "--threads",
        1,
        "--resume",
    ]
    with subprocess.Popen([*COMMAND, *map(str, command), "--out", "run"], stdin=subprocess.PIPE) as process:
        try:
            while not any(Path("run").glob("checkpoints/*.safetensors")):
                assert process.poll() is None
                time.sleep(0.02)
            for each in (family := [*psutil.Process(process.pid).children(True), psutil.Process(process.pid)]):
                each.suspend()
            assert "Another process is training" in fulltilt(*command, "--out", "run", status=2)
        finally:
            for each in psutil.Process(process.pid).children(True):
                each.kill()
            process.kill()
    psutil.wait_procs(family, 30)
    assert settings("run")["status"] == "running"
    for run in ("run", "unbroken"):
        fulltilt(*command, "--out", run)
    resumed, unbroken = (
        safetensors.torch.load(Path(run, "weights.safetensors").read_bytes()) for run in ("run", "unbroken")
    )
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)


def trained(**options):
    torch.manual_seed(0)
    images, model = (
        torch.randn(64, 3, 12, 12),
        nn.Sequential(nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Flatten(), nn.Linear(3200, 2)),
    )
    data = images, (images[:, 0].mean((1, 2)) > 0).long()
    return ft.fit(model, data, epochs=4, batch_size=16, optimizer=lambda each: torch.optim.SGD(each, 0.01), **options)


def test_two_workers_train_as_one_does():
    assert trained(workers=2).losses == pytest.approx(trained().losses, rel=1e-3)


def test_two_workers_share_memory():
    first, *_, last = trained(workers=2, strategy="hogwild").epochs
    assert last.train_loss < 0.8 * first.train_loss


def test_ctrl_c_saves_the_run():
    class CtrlC(ft.Callback):
        def on_step_end(self, training):
            if training.step == 3 and is_pressed:
                signal.raise_signal(signal.SIGINT)

    is_pressed = True
    with pytest.raises(KeyboardInterrupt):
        trained(out="run", callbacks=[CtrlC()])
    assert settings("run")["status"] == "interrupted"
    is_pressed = False
    assert trained(out="run", resume=True, callbacks=[CtrlC()]).losses == trained().losses
