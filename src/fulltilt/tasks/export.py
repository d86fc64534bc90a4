"""Writes a run as an ONNX file that describes itself."""

import json
import logging
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

from fulltilt import __version__
from fulltilt.errors import InputError, describe
from fulltilt.tasks.classifier import Classifier
from fulltilt.training.runs.folder import write_whole

METADATA_VERSION = 1


class _Probabilities(nn.Module):
    """Standardising is part of the graph, so the file takes encoded inputs as they are."""

    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        self.model, self.standardise = classifier.model, classifier.task.standardise

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.softmax(self.model(self.standardise(inputs)), 1)


def export_onnx(classifier: Classifier, file: Path) -> None:
    try:
        import onnx
        import onnxscript  # noqa: F401 (PyTorch's exporter needs it)
    except ImportError:
        raise InputError("Exporting needs two more packages. Run: pip install onnx onnxscript") from None
    task, module = classifier.task, _Probabilities(classifier).eval().float()
    example = torch.zeros(2, *task.input_shape)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            names = {"input_names": ["inputs"], "output_names": ["probabilities"]}
            program = torch.onnx.export(module, (example,), dynamic_shapes=({0: "batch"},), verbose=False, **names)  # type: ignore[arg-type]
    except torch.onnx.OnnxExporterError as error:
        cause = describe(error.__cause__ or error)
        raise InputError(f"PyTorch cannot export this model ({cause}). Simplify that part, or use `predict`.") from None
    assert program is not None
    proto = program.model_proto
    for node in proto.graph.node:
        del node.metadata_props[:]  # stack traces, with the paths of this computer
    proto.doc_string = (
        f"A classifier of {task.encoding.describe()}. `inputs` is float32, encoded as the metadata's `preprocessing` "
        "says but not standardised. `probabilities` has a column for each of the metadata's `labels`."
    )
    stored = task.to_json()
    metadata = {"kind": task.kind, "metadata_version": str(METADATA_VERSION), "fulltilt_version": __version__}
    metadata |= {key: json.dumps(stored[key], ensure_ascii=False) for key in ("labels", "preprocessing")}
    onnx.helper.set_model_props(proto, metadata)
    write_whole(file, proto.SerializeToString())
