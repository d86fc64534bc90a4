"""Checkpoint format 1 stays readable. This writes one, and its run, without our writer."""

import json
import zlib

import numpy as np
import safetensors.numpy
import torch
import torch.nn.functional as F
from torch import nn

import fulltilt as ft

IDENTITY = {
    "training samples": "2",
    "steps": "2",
    "learning rate": "0.5",
    "momentum": "0.5",
    "loss": "l1_loss",
    "layers": "checksum 189ae8bf",
    "training inputs": f"checksum {zlib.crc32(np.float32([1, 1]).tobytes()):08x}",
}


def mapping(items):
    return {"dict": list(map(list, items.items()))}


def test_a_run_in_format_1_is_resumed(tmp_path):
    tensors = {"0": np.float64([7]), "1": np.float32([[4]]), "2": np.float32([[2]])}
    group = {"lr": 0.5, "momentum": 0.5, "dampening": 0, "weight_decay": 0, "params": [0]}
    optimizer = {"state": mapping({0: mapping({"momentum_buffer": {"tensor": "2"}})}), "param_groups": [mapping(group)]}
    history = {"losses": {"tensor": "0"}, "epochs": [{"tuple": [1, 1, 7.0, None, None]}], "samples": 2}
    rest = {"beside_model": mapping({}), "optimizers": [mapping(optimizer)], "precision": mapping({}), "pieces": 1}
    state = json.dumps(mapping(history | {"model": mapping({"weight": {"tensor": "1"}})} | rest))
    parts = [
        f"{name} torch.{value.dtype} {list(value.shape)} checksum {zlib.crc32(value.tobytes()):08x}"
        for name, value in tensors.items()
    ]
    metadata = {
        "format_version": "1",
        "state": state,
        "checksum": f"{zlib.crc32(' '.join([state, *parts]).encode()):08x}",
    }
    (tmp_path / "checkpoints").mkdir()
    safetensors.numpy.save_file(tensors, tmp_path / "checkpoints/step-000000001.safetensors", metadata)
    (tmp_path / "run.json").write_text(json.dumps({"format_version": 1, "identity": IDENTITY}))

    model, data = nn.Linear(1, 1, bias=False), (torch.ones(2, 1), torch.zeros(2, 1))
    options = {"loss": F.l1_loss, "optimizer": lambda parameters: torch.optim.SGD(parameters, 0.5, momentum=0.5)}
    history = ft.fit(model, data, steps=2, out=tmp_path, resume=True, **options)
    assert (history.losses, model.weight.item()) == ([7, 4], 4 - 0.5 * (0.5 * 2 + 1))
