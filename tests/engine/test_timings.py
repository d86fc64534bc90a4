"""Each product's method follows from the machine's timings, which are measured once."""

import json
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from compare import Call, accelerated_and_exact, check_pass, timings_where
from torch import nn

import fulltilt as ft
from fulltilt.engine import arithmetic, extension, timings
from fulltilt.engine.ops import choosing, methods, probing
from fulltilt.engine.ops.methods import Goal
from fulltilt.errors import InputError

LENT = "with PyTorch's product"

MODELS = {
    "linear": (lambda: nn.Sequential(nn.Linear(301, 270), nn.GELU(), nn.Linear(270, 333)), (410, 301)),
    "convolutions": (
        lambda: nn.Sequential(nn.Conv2d(3, 50, 3, 2), nn.Tanh(), nn.Conv2d(50, 70, 3), nn.Conv2d(70, 90, 1)),
        (5, 3, 70, 67),
    ),
    "transformer": (lambda: nn.TransformerEncoderLayer(96, 2, 200, 0.0, "gelu", batch_first=True), (3, 290, 96)),
    "recurrent": (lambda: Call(lambda x, layers: layers(x)[0], nn.GRU(70, 130, bidirectional=True)), (30, 9, 70)),
    "batched": (lambda: Call(lambda x: (x @ x.mT).tanh() @ x), (3, 190, 130)),
}


@pytest.mark.parametrize("name", MODELS)
def test_where_pytorchs_product_is_quicker_it_takes_every_large_one(name):
    make, shape = MODELS[name]
    (model, exact), x = accelerated_and_exact(make()), 0.3 * torch.randn(shape)
    assert LENT not in ft.explain(model, x)
    usual = model(x)
    with timings.adopting(timings_where("pytorch")):
        rows = [row for row in ft.explain(model, x).splitlines() if any(kind in row for kind in KERNELS)]
        assert rows
        assert all(LENT in row for row in rows), rows
        check_pass(model, exact, x, None)
        assert not torch.equal(model(x), usual) or name != "linear"  # short sums may well be added in the same order
    assert torch.equal(model(x), usual)


KERNELS = "matrix product", "convolution", "attention in tiles", "recurrence"


@pytest.mark.parametrize(("factor", "wins"), [(0.97, False), (0.9, True)])
def test_a_method_has_to_win_by_a_margin(factor, wins):
    with timings.adopting(timings_where("floats in other blocks", factor)):
        method = choosing.choose_method(methods.plain_problem(2000, 700, 900), Goal.sources)
    assert method.cached_floats == methods.block_sizes()[wins]


@pytest.mark.parametrize(("targets", "rounds"), [(32, False), (64, True)])
def test_fast_precision_leaves_a_narrow_product_in_floats(targets, rounds):
    with timings.adopting(timings_where("integers")), arithmetic.fast():
        method = choosing.choose_method(methods.plain_problem(20_000, 784, targets), Goal.targets)
    assert ("integers" in method.arithmetic()) == (rounds and extension.kernels.has_integers())


def test_winograd_gives_way_where_it_is_slow():
    problem, own = probing.PROBES["many channels"]._replace(batch=9), timings.current()
    assert "Winograd" in str(choosing.choose_method(problem, Goal.targets))
    slower = {name: seconds * (9 if "winograd" in name else 1) for name, seconds in own.seconds.items()}
    with timings.adopting(timings.Timings(own.version, own.machine, slower).to_json()):
        assert str(choosing.choose_method(problem, Goal.targets)) == "direct"


@pytest.mark.parametrize("stored", ["", "{}", "no JSON", '{"version": 1, "machine": "another", "seconds": {}}'])
def test_only_timings_of_this_machine_are_adopted(stored):
    own = timings.current()
    with timings.adopting(stored):
        assert timings.current() is own


@pytest.mark.parametrize(("cache_bytes", "floats"), [(None, 149_796), (1 << 19, 149_796), (2 << 20, 299_593)])
def test_blocks_follow_the_size_of_the_cache(monkeypatch, cache_bytes, floats):
    monkeypatch.setattr(extension, "cpu_features", lambda: {"l2_cache_size": cache_bytes})
    assert methods.block_sizes.__wrapped__()[0] == floats


def test_measuring_tries_each_way_and_draws_no_random_number(monkeypatch):
    monkeypatch.setattr(probing, "MOST_SECONDS", 600)
    monkeypatch.setattr(probing, "MOST_ROUNDS", 1)
    monkeypatch.setattr(probing, "PROBES", {"few rows": methods.plain_problem(5, 300, 300)})
    monkeypatch.setattr(extension, "cpu_features", lambda: {"amx_bf16": True})
    state, seconds = torch.get_rng_state(), probing.measure()
    assert torch.equal(state, torch.get_rng_state())
    assert {name.split(", ")[-1] for name in seconds} >= {
        "floats",
        "floats in other blocks",
        "pytorch",
        "torch.bfloat16",
    }
    assert f"{probing.CONVERSION}, torch.bfloat16" in seconds
    assert min(seconds.values()) > 0


def test_without_time_to_measure_the_estimates_choose(monkeypatch):
    monkeypatch.setattr(probing, "MOST_SECONDS", 0)
    own = timings.current()
    with timings.adopting(timings.Timings(own.version, own.machine, probing.measure()).to_json()):
        assert choosing.choose_method(methods.plain_problem(2000, 700, 900), Goal.sources) == methods.DIRECT


SCRIPT = """
import sys, torch, fulltilt as ft
from fulltilt.engine import timings
ft.accelerate(torch.nn.Linear(400, 400))(torch.ones(int(sys.argv[1]), 400))
print(timings.known() and timings.known().to_json())
"""


@pytest.mark.slow
def test_they_are_measured_once_and_only_for_a_large_product(tmp_path):
    def run(rows):
        environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path), timings.SWITCH: ""}
        done = subprocess.run(
            [sys.executable, "-c", SCRIPT, str(rows)], env=environment, capture_output=True, text=True
        )
        assert not done.stderr
        return done.stdout

    assert run(8) == "None\n"
    assert json.loads(first := run(500))["seconds"]
    assert run(900) == first
    (kept,) = tmp_path.rglob("compiled")
    kept.write_text("{")
    assert json.loads(run(500))["seconds"]


def test_a_file_of_the_users_is_made_and_then_read(tmp_path, monkeypatch):
    monkeypatch.setattr(probing, "measure", lambda: {"a trial": 1.0})
    monkeypatch.setenv(timings.SWITCH, str(file := tmp_path / "timings.json"))
    assert timings.current().seconds == json.loads(file.read_text())["seconds"] == {"a trial": 1.0}
    assert list(tmp_path.iterdir()) == [file]


@pytest.mark.parametrize("contents", ["notes", '{"version": 7, "machine": "", "seconds": {}}', None])
def test_a_file_that_cannot_be_used_is_named_and_left_alone(tmp_path, monkeypatch, contents):
    monkeypatch.setattr(probing, "measure", dict)
    monkeypatch.setenv("FULLTILT_STRICT", "")
    file = tmp_path / ("timings.json" if contents else "missing/timings.json")
    if contents:
        file.write_text(contents)
    monkeypatch.setenv(timings.SWITCH, str(file))
    with pytest.raises(InputError, match=r"timings\.json"):
        ft.accelerate(nn.Linear(400, 400))(torch.ones(500, 400))
    assert not contents or file.read_text() == contents


class Interrupt(ft.Callback):
    def on_step_end(self, training):
        if training.step == 2:
            raise KeyboardInterrupt


def weights_after(**settings):
    torch.manual_seed(0)
    model, data = (
        nn.Sequential(nn.Linear(300, 400), nn.Linear(400, 5)),
        (torch.randn(600, 300), torch.randint(5, (600,))),
    )
    ft.fit(model, data, loss=F.cross_entropy, epochs=2, batch_size=600, seed=1, device="cpu", **settings)
    return model[0].weight


def test_a_resumed_run_keeps_the_choices_that_it_started_with(tmp_path):
    with timings.adopting(timings_where("pytorch")):
        unbroken = weights_after()
        with pytest.raises(KeyboardInterrupt):
            weights_after(out=tmp_path, callbacks=[Interrupt()], checkpoint_every=1)
    assert not torch.equal(weights_after(), unbroken)
    assert torch.equal(weights_after(out=tmp_path, resume=True), unbroken)


@pytest.mark.slow
def test_workers_take_the_first_ones_choices(tmp_path, monkeypatch):
    with timings.adopting(stored := timings_where("pytorch")):
        adopted = weights_after(workers=2)
    (file := tmp_path / "timings.json").write_text(stored)
    monkeypatch.setenv(timings.SWITCH, str(file))
    assert torch.equal(weights_after(workers=2), adopted)
