"""Small models from other libraries, against float64. They run where those are installed, as with the newest torch."""

import copy
from collections import Counter
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from compare import assert_close, assert_same_state, fast_errors, logged, timings_where

import fulltilt as ft
from fulltilt.engine import timings

timm, transformers = pytest.importorskip("timm"), pytest.importorskip("transformers")

SDPA, RMS_NORM = "scaled_dot_product_attention", "pow+mean+add+rsqrt+mul+mul"
ROTARY = "mul+getitem+getitem+neg+cat+mul+add"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SIZES = {"vocab_size": 600, "num_hidden_layers": 2, "hidden_size": 128, "num_attention_heads": 4}


def check(model, run):
    """Returns how often each fused op, or each pass that joins several, ran on the kernels."""
    exact = copy.deepcopy(model.eval()).double()
    with logged() as log:
        found = run(ft.accelerate(model), torch.float32)
    ran = Counter({**Counter(log.steps), **Counter(log.ops)})  # of the forward pass
    ran["cross_entropy"] = log.kernels.count("cross_entropy")  # its mean is further ops
    wanted = run(exact, torch.float64)
    assert_close(found, wanted, 1e-4)
    upstream = torch.randn(found.shape)
    found.backward(upstream), wanted.backward(upstream.to(wanted.dtype))
    assert_same_state(model, exact)
    assert log.flushes == 1
    return ran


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


def test_fast_precision_on_a_pretrained_transformers_own_activations(any_size_is_timed):
    """They have outlying features, which take up much of the integers' range."""
    try:
        model, tokenizer = (
            kind.from_pretrained(MINILM) for kind in (transformers.AutoModel, transformers.AutoTokenizer)
        )
    except OSError:
        pytest.skip(f"{MINILM} cannot be downloaded")
    calls = []
    layers = [layer for layer in model.encoder.modules() if isinstance(layer, torch.nn.Linear)]
    for layer in layers:
        layer.register_forward_hook(lambda layer, inputs, output: calls.append((layer, inputs[0], output)))
    sentences = [
        line
        for line in (Path(__file__).parents[2] / "README.md").read_text(encoding="utf-8").splitlines()
        if len(line) > 100
    ]
    states = model(**tokenizer(sentences[:8], padding=True, return_tensors="pt")).last_hidden_state
    upstreams = torch.autograd.grad(states, [output for *_, output in calls], torch.randn(states.shape))
    with timings.adopting(timings_where("integers")):
        for (layer, x, _), upstream in zip(calls, upstreams, strict=True):
            assert 2e-6 < max(fast_errors(F.linear, x, layer.weight, upstream=upstream)) < 3e-3  # floats give less
