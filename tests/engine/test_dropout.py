import pytest
import torch

from fulltilt.engine.ops.dropout import Dropout

pytestmark = pytest.mark.usefixtures("any_size", "each_instruction_set")

SIZE = 400_003


@pytest.mark.parametrize("probability", [0.01, 0.5, 0.9])
def test_the_right_share_is_dropped_and_the_rest_scaled_up(probability):
    output = Dropout(probability)(torch.ones(SIZE))
    assert output.unique().tolist() == pytest.approx([0, 1 / (1 - probability)])
    assert (output == 0).float().mean() == pytest.approx(probability, abs=0.003)


def test_masks_are_unrelated_between_neighbours_and_between_calls():
    first, second = (Dropout(0.5)(torch.ones(SIZE)) - 1 for _ in range(2))
    others = [second, *(first.roll(shift) for shift in (1, 2, 16, 64, 1024, 65536))]
    assert max(abs(float((first * other).mean())) for other in others) < 0.007


def test_pytorchs_seed_fixes_the_mask():
    def mask(seed):
        torch.manual_seed(seed)
        return Dropout(0.5)(torch.ones(1001))

    assert torch.equal(mask(1), mask(1))
    assert not torch.equal(mask(1), mask(2))


@pytest.mark.parametrize("create_graph", [False, True])
def test_the_gradient_has_the_same_mask_whatever_its_layout(create_graph):
    x = (torch.rand(3, 7, 5, 5) + 1).contiguous(memory_format=torch.channels_last).requires_grad_()
    output, upstream = Dropout(0.3)(x), torch.randn(3, 7, 5, 5)
    (gradient,) = torch.autograd.grad(output, x, upstream, create_graph=create_graph)
    torch.testing.assert_close(gradient, upstream * (output != 0) / 0.7)


def test_a_dropped_nan_still_shows():
    assert Dropout(0.5)(torch.full((100,), float("nan"))).isnan().all()
