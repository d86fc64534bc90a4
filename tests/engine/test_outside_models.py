"""Small models from other libraries, against float64. They run where those are installed, as with the newest torch."""

import copy
from collections import Counter

import pytest
import torch
from compare import assert_close, assert_same_state, logged

import fulltilt as ft

timm, transformers = pytest.importorskip("timm"), pytest.importorskip("transformers")

SDPA, RMS_NORM = "scaled_dot_product_attention", "pow+mean+add+rsqrt+mul+mul"
ROTARY = "mul+getitem+getitem+neg+cat+mul+add"
SIZES = {"vocab_size": 600, "num_hidden_layers": 2, "hidden_size": 128, "num_attention_heads": 4}


def check(model, run):
    """Returns how often each op ran on the kernels."""
    exact = copy.deepcopy(model.eval()).double()
    with logged() as log:
        found = run(ft.accelerate(model), torch.float32)
    wanted = run(exact, torch.float64)
    assert_close(found, wanted, 1e-4)
    upstream = torch.randn(found.shape)
    found.backward(upstream), wanted.backward(upstream.to(wanted.dtype))
    assert_same_state(model, exact)
    return Counter(log.kernels)


@pytest.mark.parametrize(
    ("name", "options", "ops"),
    [
        ("vit_tiny_patch16_224", {"depth": 2}, {SDPA: 2, "add+layer_norm": 4, "linear+gelu": 2}),
        ("convnext_atto", {"depths": (1, 1, 1, 1)}, {"conv2d": 12, "conv2d+gelu": 4, "layer_norm": 9, "mul+add": 4}),
        ("efficientnet_b0", {}, {"conv2d": 49, "conv2d+silu": 16, "batch_norm+silu": 32}),
    ],
)
def test_timm(name, options, ops):
    x = torch.randn(4, 3, 224, 224)
    ran = check(timm.create_model(name, num_classes=10, **options), lambda model, dtype: model(x.to(dtype)))
    assert {op: ran[op] for op in ops} == ops


@pytest.mark.parametrize(
    ("kind", "options", "ops"),
    [
        ("gpt2", {}, {SDPA: 2, "addmm": 8, "mul+pow+mul+add+mul+tanh+add+mul": 2, "cross_entropy": 1}),
        (
            "llama",
            {"intermediate_size": 96, "num_key_value_heads": 2},
            {SDPA: 2, f"add+{RMS_NORM}": 4, ROTARY: 4, "silu+mul": 2},
        ),
        ("bert", {"intermediate_size": 96, "is_decoder": True}, {SDPA: 2, "add+layer_norm": 4}),
    ],
)
def test_language_models_on_padded_batches(kind, options, ops):
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **SIZES, **options))
    tokens = torch.randint(1, 600, (8, 70))
    mask = torch.arange(70) < torch.randint(5, 71, (8, 1))
    labels = tokens.masked_fill(~mask, -100)
    ran = check(model, lambda model, _: model(input_ids=tokens, attention_mask=mask.long(), labels=labels).loss)
    assert {op: ran[op] for op in ops} == ops
