"""Writes a run as an ONNX file that describes itself, and checks it against `predict`."""

import json
import logging
import warnings
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from fulltilt import __version__
from fulltilt.data.terms import Array
from fulltilt.errors import FulltiltError, InputError, describe
from fulltilt.kinds.reading import read_to_predict
from fulltilt.progress import only_errors
from fulltilt.tasks.trained_model import TrainedModel
from fulltilt.training.runs.folder import write_whole

if TYPE_CHECKING:
    from onnx import ModelProto

    from fulltilt.kinds.graph import Graph, RawInputs

logger = logging.getLogger(__name__)

METADATA_VERSION = 3
_OPSET, _OPSET_FOR_CATEGORIES = 20, 2
_INNER = "fulltilt/"  # starts the name of each value inside a raw graph, so that no column has the same
_TOLERANCE = 0.005  # in a probability, or in deviations of a number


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


def export_onnx(trained: TrainedModel, file: Path, *, raw: bool = False) -> None:
    if not (find_spec("onnx") and find_spec("onnxscript")):
        raise InputError("Exporting needs two more packages. Run: pip install onnx onnxscript")
    import onnx

    from fulltilt.kinds.graph import Graph

    task, graph, stored = trained.task, Graph(_INNER), trained.task.stored()
    statistics = np.array(task.mean), np.array(task.std)
    inputs = (
        import_module(f"fulltilt.kinds.{task.kind}.raw").raw_inputs(graph, task.encoding, *statistics) if raw else None
    )
    proto = _exported(trained)
    if inputs:
        _put_first(graph, inputs, proto)
    taken = "`inputs` is float32, encoded as the metadata's `preprocessing` says but not standardised."
    proto.doc_string = (
        f"A {task.objective.name} model for {task.encoding.describe()}. {inputs.description if inputs else taken} "
        f"`{proto.graph.output[0].name}` has a column for each of `labels`."
    )
    metadata = {
        "kind": task.kind,
        "task": task.objective.name,
        "metadata_version": str(METADATA_VERSION),
        "fulltilt_version": __version__,
        "raw": json.dumps(raw),
    } | ({"sample_rate": str(stored["preprocessing"]["sample_rate"])} if task.kind == "audio" else {})
    metadata |= {key: json.dumps(stored[key], ensure_ascii=False) for key in ("labels", "preprocessing")}
    onnx.helper.set_model_props(proto, metadata)
    _check(content := proto.SerializeToString(), trained, inputs)
    write_whole(file, content)


def _exported(trained: TrainedModel) -> "ModelProto":
    module, example = _EndToEnd(trained).eval().float(), torch.zeros(2, *trained.task.input_shape)
    names: dict[str, Any] = {"input_names": ["inputs"], "output_names": [trained.task.objective.output_name]}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            shapes = ({0: "batch"},)
            program = torch.onnx.export(
                module, (example,), dynamic_shapes=shapes, opset_version=_OPSET, verbose=False, **names
            )
    except torch.onnx.OnnxExporterError as error:
        cause = describe(error.__cause__ or error)
        raise InputError(f"PyTorch cannot export this model ({cause}). Simplify that part, or use `predict`.") from None
    assert program is not None
    proto = program.model_proto
    for node in proto.graph.node:
        del node.metadata_props[:]  # stack traces, with the paths of this computer
    return proto


def _put_first(graph: "Graph", inputs: "RawInputs", proto: "ModelProto") -> None:
    import onnx

    output = proto.graph.output[0].name
    output = f"predicted {output}" if any(each.name == output for each in graph.inputs) else output
    onnx.compose.add_prefix(proto, _INNER, inplace=True)
    first = onnx.helper.make_node("Cast", [inputs.encoded.name], [proto.graph.input[0].name], to=onnx.TensorProto.FLOAT)
    nodes = [
        *graph.nodes,
        first,
        *proto.graph.node,
        onnx.helper.make_node("Identity", [proto.graph.output[0].name], [output]),
    ]
    proto.graph.output[0].name = output
    for field, items in ((proto.graph.node, nodes), (proto.graph.input, graph.inputs)):
        count = len(field)
        field.extend(items)
        del field[:count]
    if any(node.domain for node in graph.nodes):
        proto.opset_import.append(onnx.helper.make_opsetid("ai.onnx.ml", _OPSET_FOR_CATEGORIES))


def _check(content: bytes, trained: TrainedModel, inputs: "RawInputs | None") -> None:
    if not find_spec("onnxruntime"):
        logger.info("The file is not checked against `predict`. For that, run: pip install onnxruntime")
        return
    import onnxruntime

    feeds, expected = _examples(trained, inputs)
    try:
        session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
        found = np.concatenate([session.run(None, feed)[0] for feed in feeds]).reshape(expected.shape)
    except Exception as error:  # it has a class for each status, with no common base
        raise FulltiltError(
            f"onnxruntime {onnxruntime.__version__} cannot run the exported model ({describe(error)}), so it is not "
            "written. Upgrade onnxruntime, or simplify that part."
        ) from None
    rounding = np.spacing(np.abs(expected).astype(np.float32))
    difference = float(
        ((np.abs(found - expected) - rounding).clip(0) / getattr(trained.task.objective, "std", 1)).max()
    )
    if not difference <= _TOLERANCE:
        raise FulltiltError(
            f"The exported model's outputs differ from `predict`'s by {difference:.2g}, so it is not written. "
            "A model of your own must not draw at random or branch on its inputs' values."
        )
    logger.info(f"Checked: onnxruntime agrees with `predict` to within {max(difference, 1e-7):.0e}, on made-up inputs.")


def _examples(trained: TrainedModel, inputs: "RawInputs | None") -> tuple[list[dict[str, Array]], Array]:
    task = trained.task
    if inputs:
        with only_errors():  # about their gaps and new categories
            outputs = [trained.outputs(read_to_predict(each, task.encoding)) for each in inputs.given]
        return inputs.feeds, np.concatenate(outputs)
    standard = np.random.default_rng(0).random((3, *task.input_shape))  # 0 as an index or a token
    encoded = (standard * task.standardise.std.numpy() + task.standardise.mean.numpy()).astype(np.float32)
    return [{"inputs": encoded}], task.objective.decode(
        trained.scores_of(task.prepare(encoded), "made-up inputs")
    ).numpy()
