"""Nested plain values and tensors as one safetensors file with a checksum. Reading one runs no code."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from fulltilt.json_files import require_known_format
from fulltilt.training.batches.fingerprints import checksum

FORMAT_VERSION = 1


def encode(state: Any) -> bytes:
    """Raises TypeError for a value of another kind."""
    tensors: dict[str, Tensor] = {}

    def plain(value: Any) -> Any:
        match value:
            case Tensor() if value.layout is torch.strided and not (value.is_quantized or value.is_complex()):
                # A copy, because safetensors refuses tied weights and strided tensors.
                tensors[name := str(len(tensors))] = value.detach().to("cpu", copy=True).contiguous()
                return {"tensor": name}
            case Tensor() if value.is_complex():
                return {"complex": plain(torch.view_as_real(value.detach().resolve_conj()))}
            case Tensor() if value.is_sparse:
                return {"sparse": [plain(value.to_dense()), value.sparse_dim()]}
            case Mapping():
                return {"dict": [[plain(key), plain(item)] for key, item in value.items()]}
            case tuple():
                return {"tuple": list(map(plain, value))}
            case list():
                return list(map(plain, value))
            case np.generic():
                return plain(value.item())
            case None | bool() | int() | float() | str():
                return value
        raise TypeError(f"a {type(value).__name__} cannot be stored without pickle")

    text = json.dumps(plain(state))
    metadata = {"format_version": str(FORMAT_VERSION), "state": text, "checksum": _checksum(text, tensors)}
    return safetensors.torch.save(tensors, metadata)


def decode(content: bytes, source: Path | str = "Another worker's state") -> Any:
    """Raises ValueError if the content is damaged, or InputError if its format is newer."""
    try:
        tensors = safetensors.torch.load(content)
        metadata = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])["__metadata__"]
        require_known_format(source, "checkpoint", int(metadata["format_version"]), FORMAT_VERSION)
        if metadata["checksum"] != _checksum(metadata["state"], tensors):
            raise ValueError("its checksum does not match")
        return _rebuilt(json.loads(metadata["state"]), tensors)
    except (safetensors.SafetensorError, LookupError, TypeError, RuntimeError) as error:
        raise ValueError(str(error)) from None


def _rebuilt(value: Any, tensors: dict[str, Tensor]) -> Any:
    match value:
        case {"tensor": name}:
            return tensors[name].clone()  # aligned as a fresh tensor is
        case {"complex": parts}:
            return torch.view_as_complex(_rebuilt(parts, tensors))
        case {"sparse": [dense, dimensions]}:
            return _rebuilt(dense, tensors).to_sparse(dimensions)
        case {"dict": items}:
            return {_rebuilt(key, tensors): _rebuilt(item, tensors) for key, item in items}
        case {"tuple": items}:
            return tuple(_rebuilt(items, tensors))
        case list():
            return [_rebuilt(item, tensors) for item in value]
    return value


def _checksum(text: str, tensors: dict[str, Tensor]) -> str:
    parts = [f"{name} {value.dtype} {list(value.shape)} {checksum(value)}" for name, value in sorted(tensors.items())]
    return f"{zlib.crc32(' '.join([text, *parts]).encode()):08x}"
