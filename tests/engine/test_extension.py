"""Choosing the kernels, and doing without them. Each needs a fresh process."""

TRAIN = """
import torch, fulltilt as ft
model = ft.accelerate(torch.nn.Conv2d(8, 8, 3))
step = ft.TrainStep(model, torch.nn.functional.mse_loss, torch.optim.Adam(model.parameters(), 0.01))
x = torch.randn(8, 8, 20, 20)
losses = [step(x, x[:, :, 2:, 2:]) for _ in range(10)]
assert losses[-1] < losses[0]
print(ft.explain(model, x))
"""


def test_without_the_extension_pytorch_trains_and_one_notice_says_so(python):
    result = python("-c", "import sys; sys.modules['fulltilt._native'] = None" + TRAIN)
    assert result.status == 0, result.err
    assert len(result.err.splitlines()) == 1
    assert "cannot be loaded" in result.err
    assert result.out.startswith("PyTorch runs the whole model")


def test_the_switch_forces_an_instruction_set(python):
    assert python("-c", TRAIN, FULLTILT_ISA="portable").out.splitlines()[1].startswith("Kernels: portable")


def test_the_switch_turns_the_kernels_off(python):
    result = python("-c", TRAIN, FULLTILT_ISA="none")
    assert (result.err, "turns the kernels off" in result.out) == ("", True)


def test_an_instruction_set_that_cannot_run_is_refused_with_the_choices(python):
    message = python("-c", TRAIN, FULLTILT_ISA="altivec").err.splitlines()[-1]
    assert "FULLTILT_ISA=altivec" in message
    assert "portable, none" in message
