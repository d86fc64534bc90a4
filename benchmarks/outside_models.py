"""Models from torchvision, timm and transformers, and recurrent ones, with random weights.

The kernels were tuned on TUNED_ON. FURTHER was chosen afterwards, to show what other models can expect.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

VOCABULARY = 5000
TEXT = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


class Model(NamedTuple):
    build: Callable[[], nn.Module]
    batch_shape: tuple[int, ...]
    takes_tokens: bool = False

    def batch(self) -> Tensor:
        return torch.randint(3, VOCABULARY, self.batch_shape) if self.takes_tokens else torch.randn(self.batch_shape)


def vision(name: str, *shape: int) -> Model:
    def build() -> nn.Module:
        import torchvision

        return torchvision.models.get_model(name, num_classes=10)

    return Model(build, shape)


def from_timm(name: str, *shape: int) -> Model:
    def build() -> nn.Module:
        import timm

        return timm.create_model(name, num_classes=10)

    return Model(build, shape)


class TextClassifier(nn.Module):
    def __init__(self, kind: str, settings: dict[str, int]) -> None:
        from transformers import AutoConfig, AutoModelForSequenceClassification

        super().__init__()
        self.body = AutoModelForSequenceClassification.from_config(
            AutoConfig.for_model(kind, num_labels=10, **settings)
        )

    def forward(self, tokens: Tensor) -> Tensor:
        return self.body(tokens).logits


def text(kind: str, *shape: int, **settings: int) -> Model:
    return Model(lambda: TextClassifier(kind, settings), shape, takes_tokens=True)


class LastStep(nn.Module):
    def __init__(self, layers: nn.RNNBase, words: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(words, layers.input_size) if words else nn.Identity()
        self.layers, self.head = layers, nn.Linear(layers.hidden_size * (1 + layers.bidirectional), 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.layers(self.embedding(x))[0][:, -1])


def recurrent(kind: type[nn.RNNBase], sizes: tuple[int, ...], *shape: int, words: int = 0, **options: object) -> Model:
    return Model(lambda: LastStep(kind(*sizes, batch_first=True, **options), words), shape, takes_tokens=words > 0)


DECODER = {"hidden_size": 256, "intermediate_size": 688, "num_attention_heads": 8, "num_key_value_heads": 4, **TEXT}
TUNED_ON = {
    "Convolutional": {
        "resnet50": vision("resnet50", 8, 3, 128, 128),
        "resnext50": vision("resnext50_32x4d", 8, 3, 96, 96),
        "regnet-y": vision("regnet_y_400mf", 16, 3, 128, 128),
        "mobilenet-v3": vision("mobilenet_v3_small", 32, 3, 128, 128),
        "efficientnet-b0": vision("efficientnet_b0", 16, 3, 96, 96),
        "shufflenet": vision("shufflenet_v2_x1_0", 32, 3, 96, 96),
        "convnext": from_timm("convnext_atto", 16, 3, 128, 128),
        "densenet121": vision("densenet121", 8, 3, 96, 96),
        "video-3d": vision("r3d_18", 2, 3, 8, 56, 56),
    },
    "Transformers": {
        "vit-tiny": from_timm("vit_tiny_patch16_224", 4, 3, 224, 224),
        "minilm": text("bert", 8, 128, hidden_size=384, num_hidden_layers=6, intermediate_size=1536),
        "gpt2": text("gpt2", 4, 256, n_embd=256, n_layer=4, n_head=4, **TEXT),
        "llama": text("llama", 4, 256, num_hidden_layers=4, **DECODER),
    },
    "Recurrent": {
        "gru": recurrent(nn.GRU, (40, 128, 2), 32, 100, 40),
        "text-bilstm": recurrent(nn.LSTM, (100, 128), 32, 120, words=20_000, bidirectional=True),
    },
}
FURTHER = {
    "Convolutional": {
        "resnet26d": from_timm("resnet26d", 8, 3, 128, 128),
        "hrnet-w18": from_timm("hrnet_w18_small", 8, 3, 128, 128),
        "mobilenet-v4": from_timm("mobilenetv4_conv_small", 32, 3, 128, 128),
    },
    "Transformers": {
        "pit-tiny": from_timm("pit_ti_224", 4, 3, 224, 224),
        "roberta": text("roberta", 8, 128, hidden_size=240, num_hidden_layers=4, intermediate_size=960),
        "mistral": text("mistral", 2, 512, num_hidden_layers=3, **DECODER),
    },
    "Recurrent": {
        "deep-bilstm": recurrent(nn.LSTM, (80, 160, 2), 16, 100, 80, bidirectional=True, dropout=0.1),
        "text-gru": recurrent(nn.GRU, (200, 256), 32, 50, words=10_000),
    },
}
MODELS = {name: model for group in (TUNED_ON, FURTHER) for family in group.values() for name, model in family.items()}
