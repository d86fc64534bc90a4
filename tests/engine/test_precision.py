import copy
import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fulltilt as ft
from fulltilt.engine.step import SplitStep
from fulltilt.errors import InputError


def network():
    return nn.Sequential(nn.Linear(8, 16, bias=False), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 3))


def momentum(model):
    return torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)


def batch():
    return torch.randn(12, 8), torch.randint(3, (12,))


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_mixed_precision_trains_as_pytorchs_own_recipe_does(precision):
    plain = copy.deepcopy(model := network())
    step = ft.TrainStep(model, F.cross_entropy, momentum(model), precision=precision)
    optimizer, scaler = momentum(plain), torch.amp.GradScaler("cpu", enabled=precision == "float16")
    for x, y in [batch() for _ in range(6)]:
        optimizer.zero_grad()
        with torch.autocast("cpu", getattr(torch, precision)):
            loss = F.cross_entropy(plain(x), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        torch.testing.assert_close(step(x, y), loss.detach())
    torch.testing.assert_close(list(model.parameters()), list(plain.parameters()))


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
def test_the_forward_pass_computes_in_the_precision(precision):
    model = network()
    step = SplitStep(model, F.cross_entropy, momentum(model), precision)
    assert step.forward(batch()[0]).dtype == getattr(torch, precision)
    assert (step.precision.name, step.precision.may_overflow) == (precision, precision == "float16")


def test_an_overflow_changes_nothing_and_training_goes_on():
    model, (x, y) = network(), batch()
    optimizer = momentum(model)
    step = ft.TrainStep(model, F.cross_entropy, optimizer, precision="float16")
    first = step(x, y)
    before = copy.deepcopy((model.state_dict(), optimizer.state_dict()["state"]))
    assert step(x * 1e6, y).isnan()
    torch.testing.assert_close((model.state_dict(), optimizer.state_dict()["state"]), before, rtol=0, atol=0)
    assert [step(x, y) for _ in range(10)][-1] < first


def test_the_loss_scale_is_saved_as_json_and_applies_to_gradients_made_elsewhere():
    model, (x, y) = network(), batch()
    first, second = (SplitStep(model, F.cross_entropy, momentum(model), "float16") for _ in range(2))
    first.compute_gradients(x * 1e6, y)
    assert not first.update()
    second.precision.load_state_dict(json.loads(json.dumps(first.precision.state_dict())))
    second.clear_gradients()
    bias = model[3].bias
    before, bias.grad = bias.detach().clone(), torch.full_like(bias, 2.0**15)
    assert second.update()
    torch.testing.assert_close(bias.detach(), before - 0.1)


@pytest.mark.parametrize(
    ("model", "optimizer", "precision", "words"),
    [
        (network(), torch.optim.SGD, "fp16", "float32, fast, bfloat16, float16"),
        (network(), torch.optim.SGD, torch.float16, "no precision"),
        (network().half(), torch.optim.SGD, "float16", "float32 weights"),
        (network().to("meta"), torch.optim.SGD, "bfloat16", "no mixed precision on meta"),
        (network(), torch.optim.LBFGS, "float16", "LBFGS"),
    ],
)
def test_a_precision_that_cannot_work_is_refused(model, optimizer, precision, words):
    with pytest.raises(InputError, match=words):
        ft.TrainStep(model, F.cross_entropy, optimizer(model.parameters()), precision=precision)


@pytest.mark.parametrize("has_bfloat16", [False, True])
def test_a_processor_without_the_format_gets_a_notice_that_names_fast(monkeypatch, capsys, has_bfloat16):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_bfloat16}, raising=False)
    monkeypatch.setattr("fulltilt.engine.fallback._noticed", set())
    ft.TrainStep(model := network(), F.cross_entropy, momentum(model), precision="bfloat16")
    assert ('"fast"' in capsys.readouterr().err) != has_bfloat16


TF32_CHOICES = [
    "",
    "torch.set_float32_matmul_precision('high')",
    "torch.set_float32_matmul_precision('medium')",
    "cublas.allow_tf32 = True; cudnn.allow_tf32 = False",
    "cublas.fp32_precision = 'tf32'; cudnn.conv.fp32_precision = 'ieee'",
    "torch.backends.fp32_precision = 'ieee'",
]
TF32_SCRIPT = """
import os, pickle, sys, types
import torch
from fulltilt.engine.precision import Precision
from fulltilt.training.runtime import NumericSettings

cublas, cudnn, mkldnn = torch.backends.cuda.matmul, torch.backends.cudnn, torch.backends.mkldnn
NEWER = [f"{name}.fp32_precision" for name in ("cublas", "cudnn.conv", "cudnn.rnn", "mkldnn.matmul")]

def switches():
    found = []
    for name in ["cublas.allow_tf32", "cudnn.allow_tf32", *NEWER, "torch.get_float32_matmul_precision()"]:
        try:
            found.append(eval(name))
        except RuntimeError:
            found.append("unreadable")
    return found

def in_fresh_process(work):
    reading, writing = os.pipe()
    if not os.fork():
        os.write(writing, pickle.dumps(work()))
        os._exit(0)
    os.close(writing)
    return pickle.loads(os.read(reading, 1 << 16))

def as_the_user(choice):
    exec(choice)
    chosen, settings = switches(), NumericSettings.current()
    with Precision("fast", types.SimpleNamespace(device=torch.device("cuda"), is_cuda=True, is_cpu=False)).autocast():
        in_step = switches()
    return chosen, settings, in_step, switches()

for choice in sys.argv[1:]:
    chosen, settings, in_step, after_step = in_fresh_process(lambda: as_the_user(choice))
    assert in_fresh_process(lambda: settings.apply() or switches()) == chosen, choice
    assert after_step == chosen, choice
    assert in_step[2:5] == ["tf32"] * 3, choice
    assert all(now != "unreadable" or then == "unreadable" for now, then in zip(in_step, chosen)), choice
"""


def test_tf32_switches_reach_workers_as_they_are_and_change_only_for_the_step(python):
    result = python("-c", TF32_SCRIPT, *TF32_CHOICES)
    assert result.status == 0, result.err


def test_the_manuals_example_trains():
    page = (Path(__file__).resolve().parents[2] / "docs" / "gpu.md").read_text(encoding="utf-8")
    exec(page.partition("```python\n")[2].partition("```")[0], names := {})
    assert names["losses"][-1] < names["losses"][0]
