"""Writes a run as an ONNX file that describes itself."""

import json
import logging
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

from fulltilt import __version__
from fulltilt.errors import InputError, describe
from fulltilt.tasks.trained_model import TrainedModel
from fulltilt.training.runs.folder import write_whole

METADATA_VERSION = 3


class _EndToEnd(nn.Module):
    """Standardising and decoding are part of the graph, so the file takes encoded inputs as they are."""

    def __init__(self, trained: TrainedModel) -> None:
        super().__init__()
        self.model, self.standardise, self.decode = (
            trained.model,
            trained.task.standardise,
            trained.task.objective.decode,
        )

    def forward(self, inputs: Tensor) -> Tensor:
        return self.decode(self.model(self.standardise(inputs)))


def export_onnx(trained: TrainedModel, file: Path) -> None:
    try:
        import onnx
        import onnxscript  # noqa: F401 (PyTorch's exporter needs it)
    except ImportError:
        raise InputError("Exporting needs two more packages. Run: pip install onnx onnxscript") from None
    task, module = trained.task, _EndToEnd(trained).eval().float()
    example = torch.zeros(2, *task.input_shape)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            names = {"input_names": ["inputs"], "output_names": [task.objective.output_name]}
            program = torch.onnx.export(module, (example,), dynamic_shapes=({0: "batch"},), verbose=False, **names)  # type: ignore[arg-type]
    except torch.onnx.OnnxExporterError as error:
        cause = describe(error.__cause__ or error)
        raise InputError(f"PyTorch cannot export this model ({cause}). Simplify that part, or use `predict`.") from None
    assert program is not None
    proto = program.model_proto
    for node in proto.graph.node:
        del node.metadata_props[:]  # stack traces, with the paths of this computer
    proto.doc_string = (
        f"A {task.objective.name} model for {task.encoding.describe()}. `inputs` is float32, encoded as the metadata's "
        f"`preprocessing` says but not standardised. `{task.objective.output_name}` has a column for each of `labels`."
    )
    stored = task.stored()
    metadata = {
        "kind": task.kind,
        "task": task.objective.name,
        "metadata_version": str(METADATA_VERSION),
        "fulltilt_version": __version__,
    }
    metadata |= {key: json.dumps(stored[key], ensure_ascii=False) for key in ("labels", "preprocessing")}
    onnx.helper.set_model_props(proto, metadata)
    write_whole(file, proto.SerializeToString())
