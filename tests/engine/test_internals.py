"""A release of PyTorch that has changed, or a fault of our own, costs speed and gives one notice."""

import ast
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from compare import accelerated_and_exact, assert_close, assert_same_state, check_pass
from torch import nn

import fulltilt
from fulltilt.engine import fallback, internals
from fulltilt.engine.ops.convolution import Convolve

PACKAGE = Path(fulltilt.__file__).parent

TRAIN = """
import copy, torch, fulltilt as ft
from torch import nn
from torch.utils.checkpoint import checkpoint

class Net(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False).mean((2, 3))

torch.manual_seed(0)
plain = Net(nn.Conv2d(8, 32, 3), nn.BatchNorm2d(32), nn.Tanh(), nn.Conv2d(32, 4, 3))
x, y = torch.randn(8, 8, 20, 20), torch.randint(4, (8,))
optimizer = torch.optim.SGD(plain.parameters(), 0.1)
twin = copy.deepcopy(plain)
{change}
step = ft.TrainStep(ft.accelerate(twin), nn.functional.cross_entropy, torch.optim.SGD(twin.parameters(), 0.1))
for _ in range(3):
    step(x, y)
    optimizer.zero_grad()
    nn.functional.cross_entropy(plain(x), y).backward()
    optimizer.step()
torch.testing.assert_close(list(twin.parameters()), list(plain.parameters()))
ft.fit(twin, (x, y), epochs=1)
print(ft.explain(twin, x))
"""

# PyTorch's own code needs most of these names, so they are hidden only from the look-up that fulltilt makes.
HIDE = """
import pkgutil
resolve = pkgutil.resolve_name
pkgutil.resolve_name = lambda name: resolve(name + "_renamed" * {condition})
"""


def notices(result):
    assert result.status == 0, result.err
    return [line for line in result.err.splitlines() if line.startswith("fulltilt:")]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("del torch._C._swap_tensor_impl", "lacks torch._C._swap_tensor_impl"),
        (HIDE.format(condition="name.startswith('torch')"), "lacks torch._C."),
        ("torch._C._swap_tensor_impl = lambda a, b: None", "the engine"),
        ("torch._C._is_fwd_grad_enabled = lambda: True", "the engine"),
        ("nn.Module.register_forward_hook = lambda self, hook, **_: torch.no_grad()", "keeps hooks elsewhere"),
    ],
    ids=["one name", "every name", "a name that does nothing", "a check that sees nothing", "hooks that have moved"],
)
def test_pytorch_trains_the_model_with_one_notice(python, change, cause):
    result = python("-c", TRAIN.format(change=change))
    (notice,) = notices(result)
    assert cause in notice
    assert result.out.startswith("PyTorch runs the whole model: torch ")


def test_with_the_kernels_off_no_name_is_missed(python):
    change = HIDE.format(condition="name.startswith('torch')")
    assert notices(python("-c", TRAIN.format(change=change), FULLTILT_ISA="none")) == []


def test_a_checkpoint_that_no_longer_uses_the_name_we_wrap_runs_in_pytorch(python):
    change = (
        "from fulltilt.engine import internals; internals.CHECKPOINT_HOOKS = 'an_old_name'\n"
        "import torch.utils.checkpoint; torch.utils.checkpoint.an_old_name = None"
    )
    result = python("-c", TRAIN.format(change=change))
    assert notices(result) == []
    assert "PyTorch: under hooks on saved tensors" in result.out


def test_no_other_module_spells_a_private_name_that_is_not_its_own():
    def private_names(path):
        tree = ast.parse(path.read_text())
        attributes = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
        own = {
            node.attr for node in attributes if isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self"
        }
        own |= {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
        imports = [ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
        found = [name for line in imports if "torch" in line for name in re.findall(r"\b_\w+", line)]
        found += [node.attr for node in attributes if re.match(r"_[a-zA-Z]", node.attr) and node.attr not in own]
        return set(found) - {"_replace", "_asdict", "_exit"}  # of named tuples, and of os

    folders = ("engine", "training", "tasks", "bench", "cli")
    files = [path for folder in folders for path in (PACKAGE / folder).rglob("*.py")]
    assert [path.name for path in files if private_names(path)] == ["internals.py"]
    assert internals.missing == []


@pytest.fixture(params=["output_shape", "forward", "backward"], ids=["recording", "a forward plan", "a backward plan"])
def broken(request, monkeypatch):
    """A model whose convolutions the engine fails on, its twin in float64, and an input."""

    def fail(*arguments):
        raise KeyError("oops")

    monkeypatch.setattr(fallback, "_noticed", set())
    monkeypatch.setattr(Convolve, request.param, fail)
    model = nn.Sequential(nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.Conv2d(32, 32, 3))
    return *accelerated_and_exact(model), torch.randn(4, 3, 12, 12)


def test_a_fault_of_our_own_gives_one_notice_and_the_right_result(broken, monkeypatch, capsys):
    monkeypatch.delenv(fallback.STRICT)
    for _ in range(2):
        assert "batch_norm" in check_pass(*broken, None).kernels
    (notice,) = capsys.readouterr().err.splitlines()
    assert "KeyError: 'oops'" in notice


def test_a_fault_in_a_whole_step_gives_one_notice_and_the_right_result(broken, monkeypatch, capsys):
    monkeypatch.delenv(fallback.STRICT)
    model, exact, x = broken
    step, y = fulltilt.TrainStep(model, F.mse_loss, torch.optim.SGD(model.parameters(), 0)), torch.randn(4, 32, 8, 8)
    for _ in range(3):
        exact.zero_grad()
        (loss := F.mse_loss(exact(x.double()), y.double())).backward()
        assert_close(step(x, y), loss)
        assert_same_state(model, exact)
    (notice,) = capsys.readouterr().err.splitlines()
    assert "KeyError: 'oops'" in notice


def test_in_the_tests_a_fault_of_our_own_is_an_error(broken):
    model, _, x = broken
    with pytest.raises(KeyError, match="oops"):
        model(x)
