"""Messages along a graph's edges, as PyTorch Geometric spells them."""

import pytest
import torch
from compare import check_function
from hypothesis import given, settings
from hypothesis import strategies as st

import fulltilt as ft
from fulltilt.engine.lazy import patterns

pytestmark = pytest.mark.usefixtures("each_instruction_set")


def scattered(x, weights, sources, targets):
    messages = weights.view(-1, 1) * x.index_select(0, sources)
    return x.new_zeros(len(x) + 3, x.shape[1]).scatter_add_(0, targets.view(-1, 1).expand_as(messages), messages)


def added(x, weights, sources, targets):
    return x.sin().index_add(0, targets, x[sources - len(x)]) * weights[0]


@settings(max_examples=40)
@given(
    st.sampled_from([scattered, added]),
    st.sampled_from([37, 3001]),
    st.sampled_from([2, 100, 20_011]),
    st.sampled_from([3, 16, 45]),
    st.booleans(),
)
def test_values_and_gradients(spelling, nodes, edges, width, twice):
    torch.manual_seed(nodes + edges)
    floats = torch.randn(nodes, width, requires_grad=True), torch.randn(edges, requires_grad=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(patterns, "FEWEST_MESSAGE_VALUES", 1)
        log = check_function(spelling, *floats, *torch.randint(nodes, (edges, 2)).T, twice=twice, scale=10)
    assert [each for each in log.ops if "index_select+mul+scatter_add" in each or "getitem+index_add" in each]


def test_no_thread_count_changes_the_bits():
    given, found = (torch.randn(3000, 40), torch.randn(50_000), *torch.randint(3000, (2, 50_000))), []
    before = torch.get_num_threads()
    try:
        for threads in (1, 5):
            torch.set_num_threads(threads)
            found.append(ft.accelerate(scattered)(*given))
    finally:
        torch.set_num_threads(before)
    assert torch.equal(*found)


def test_a_place_out_of_range_raises_pytorchs_error():
    with pytest.raises((RuntimeError, IndexError), match="out of"):
        ft.accelerate(scattered)(torch.randn(9, 40), torch.randn(5000), *torch.full((2, 5000), 12))
