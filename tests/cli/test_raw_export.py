"""`export --raw`: the graph's preprocessing against the one that `predict` uses."""

import re
from dataclasses import replace
from pathlib import Path

import example_data
import numpy as np
import onnx
import onnxruntime
import pandas
import pytest
import soundfile
from PIL import Image

import fulltilt as ft
from fulltilt.data.hints import Hints
from fulltilt.data.origin import Origin
from fulltilt.kinds.audio import raw as audio
from fulltilt.kinds.audio.encoding import AudioEncoding
from fulltilt.kinds.graph import DOUBLE, Graph
from fulltilt.kinds.image import raw as image
from fulltilt.kinds.image.encoding import ImageEncoding
from fulltilt.kinds.reading import read_to_predict, read_to_train
from fulltilt.kinds.signal import raw as signal
from fulltilt.kinds.signal.encoding import SignalEncoding
from fulltilt.kinds.table import raw as table

MANUAL = (Path(__file__).resolve().parents[2] / "docs" / "onnx.md").read_text(encoding="utf-8")
SHARED_LINES, *EXAMPLES = re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)


@pytest.fixture
def random():
    return np.random.default_rng(0)


def encoder(kind, encoding):
    """The preprocessing alone, in onnxruntime."""
    statistics = np.ones(encoding.input_shape[0])
    encoded = kind.raw_inputs(graph := Graph("inner/"), encoding, statistics, statistics).encoded
    output = onnx.helper.make_tensor_value_info(encoded.name, DOUBLE, None)
    opsets = [onnx.helper.make_opsetid("", 20), onnx.helper.make_opsetid("ai.onnx.ml", 2)]
    model = onnx.helper.make_model(
        onnx.helper.make_graph(graph.nodes, "raw", graph.inputs, [output]), opset_imports=opsets, ir_version=10
    )
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return lambda feed: session.run(None, feed)[0]


def as_predict_would(given, encoding):
    return read_to_predict(given, encoding).take(slice(None))


@pytest.mark.parametrize("fitting", [{}, {"crop": True}, {"pad": True}], ids=["stretch", "crop", "pad"])
@pytest.mark.parametrize("channels", [1, 3])
def test_pictures_of_any_size_and_mode_get_pillows_pixels(random, fitting, channels):
    encoding = ImageEncoding(
        input_shape=(channels, 20, 27), origin=Origin(kind="image"), resize_arrays=True, exact=True, **fitting
    )
    encode, wrong = encoder(image, encoding), []
    for size in [(20, 27), (1, 1), (3, 90), *random.integers(5, 200, (12, 2)).tolist()]:
        pixels = random.integers(0, 256, (*size, random.integers(1, 5)), np.uint8)
        picture = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
        wrong.append(np.abs(encode({"picture": pixels}) - as_predict_would(picture, encoding)))
    assert np.max(wrong) <= 1  # where a sum ends in nearly a half
    assert np.mean(wrong) < 0.001


def test_predict_decodes_a_large_jpeg_as_any_reader_does(random, tmp_path):
    encoding = ImageEncoding(input_shape=(3, 20, 27), origin=Origin(kind="image"), resize_arrays=True, exact=True)
    Image.fromarray(random.integers(0, 256, (40, 50, 3), np.uint8)).resize((803, 601)).save(file := tmp_path / "a.jpg")
    found = encoder(image, encoding)({"picture": np.asarray(Image.open(file))})
    assert found == pytest.approx(as_predict_would(file, encoding))


def test_a_deep_picture_keeps_its_levels(random):
    encoding = ImageEncoding(input_shape=(1, 9, 9), origin=Origin(kind="image"), resize_arrays=True, deep=True)
    pixels = random.integers(1000, 1100, (31, 17), np.uint16)
    found = encoder(image, encoding)({"picture": pixels[..., None]})
    assert found == pytest.approx(as_predict_would(Image.fromarray(pixels), encoding), abs=1e-5)


@pytest.mark.parametrize("whole", [True, False], ids=["squeezed", "cropped"])
def test_clips_of_any_length_get_the_same_spectrogram(random, whole):
    sizes = {"sample_rate": 8000, "window": 200, "hop": 80, "range_db": 80}
    encoding = AudioEncoding(input_shape=(1, 40, 24), origin=Origin(kind="audio"), whole=whole, **sizes)
    encode = encoder(audio, encoding)
    for length in [200, 1001, encoding.length, encoding.length + 1, 9000]:
        clips = np.float32(random.normal(0.1, 0.1, (3, length)) * np.sin(np.arange(length) / 500) * [[1], [0.01], [0]])
        assert encode({"waveform": clips}) == pytest.approx(as_predict_would(clips, encoding), abs=1e-3)


@pytest.mark.parametrize("length_channel", [False, True])
def test_signals_with_gaps_and_of_any_length_are_stretched_alike(random, length_channel):
    encoding = SignalEncoding(
        input_shape=(2 + length_channel, 30), origin=Origin(kind="signal"), length_channel=length_channel
    )
    encode = encoder(signal, encoding)
    for steps in (9, 30, 71):
        signals = np.float32(np.where(random.random((6, 2, steps)) < 0.3, np.nan, random.normal(size=(6, 2, steps))))
        signals[:, 0, 3], signals[0, 1], signals[1, :, 6:] = 1, np.nan, np.nan
        assert encode({"signal": signals}) == pytest.approx(as_predict_would(signals, encoding), abs=1e-5)


def awkward_table(random, rows=400):
    return pandas.DataFrame(
        {
            "value": np.float32(random.normal(size=rows)),
            "reading": 1.7e9 + random.normal(size=rows),
            "place": random.choice(["NEAR BAY", "<1H Ocean", "Évry", "McDonald's", "admin."], rows),
            "genotype": random.choice(["Aa", "aa", "AA"], rows),
            "shop": [f"Shop {chr(65 + each % 26)}{chr(97 + each // 26)}" for each in random.integers(40, size=rows)],
            "postcode": random.choice([1067, 10115, 80331, 50667], rows).astype(float),
            "when": pandas.to_datetime(random.integers(-2e9, 4e9, rows), unit="s"),
            "label": random.normal(size=rows),
        }
    )


def with_gaps_and_strangers(frame):
    frame = frame.drop(columns="label").head(40).copy()
    frame.loc[0, ["value", "reading", "postcode", "when"]] = None
    frame.loc[1:7, "place"] = ["", "Mars", " near  bay ", "ÉVRY", "MCDONALD\u2019S", "near bay area", "near"]
    frame.loc[1:2, ["shop", "genotype", "postcode"]] = [["Shop new", "aA", 99999], ["", "", 1067.5]]
    seconds = (frame["when"] - pandas.Timestamp(0)).dt.total_seconds()
    feed = {
        name: np.asarray(column, None if column.dtype.kind == "f" else object)
        for name, column in frame.assign(when=seconds).items()
    }
    return frame, feed


@pytest.mark.parametrize("network", ["table-net", "mlp"])
def test_columns_with_gaps_and_unseen_categories_give_the_same_row(random, network):
    encoding = read_to_train(frame := awkward_table(random), Hints(label="label"), network=network).encoding
    frame, feed = with_gaps_and_strangers(frame)
    found = encoder(table, encoding)(feed)
    assert found == pytest.approx(as_predict_would(frame, encoding), rel=1e-6, nan_ok=True)


def test_arrays_that_are_no_pictures_are_refused():
    encoding = ImageEncoding(input_shape=(3, 9, 9), origin=Origin(kind="image"))
    for refused, mean in [(encoding, -5.0), (replace(encoding, input_shape=(5, 9, 9)), 100.0)]:
        with pytest.raises(ft.errors.InputError, match="without --raw"):
            image.raw_inputs(Graph(""), refused, np.full(3, mean), np.ones(3))


def test_free_text_is_refused(cli, random):
    texts = [" ".join(random.choice(list("abcdefgh"), 6)) for _ in range(60)]
    ft.train(pandas.DataFrame({"note": texts, "label": ["a", "b"] * 30}), steps=2, out="run")
    cli("export", "run", "text.onnx", "--raw").assert_refused("'note'", "--ignore")
    assert not Path("text.onnx").exists()


@pytest.mark.slow
def test_a_regression_takes_a_column_that_is_named_like_its_output(cli, random):
    run = ft.train(frame := awkward_table(random), steps=20, out="run")
    assert "Checked" in cli("export", "run", "run.onnx", "--raw").err
    onnx.checker.check_model("run.onnx", full_check=True)
    frame, feed = with_gaps_and_strangers(frame)
    (found,) = onnxruntime.InferenceSession("run.onnx").run(["predicted value"], feed)
    assert found[:, 0] == pytest.approx([each.value for each in run.predict(frame)], abs=1e-4)


@pytest.mark.slow
def test_a_file_that_disagrees_with_predict_is_not_written(cli):
    example_data.write_table()
    Path("net.py").write_text(
        "import torch\n"
        "class Net(torch.nn.Linear):\n"
        "    def forward(self, x):\n"
        "        return super().forward(x) * (-1 if torch.onnx.is_in_onnx_export() else 1)\n"
        "def build(input_shape, num_classes):\n"
        "    return Net(input_shape[0], num_classes)\n"
    )
    assert cli("train", "birds.csv", "--model", "net.py:build", "--steps", 30, "--out", "run").status == 0
    result = cli("export", "run", "run.onnx")
    assert (result.status, "differ from `predict`" in result.err, Path("run.onnx").exists()) == (1, True, False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("example", "data", "write"),
    [
        (0, "pets", example_data.write_pictures),
        (1, "words", example_data.write_clips),
        (2, "beats", example_data.write_signals),
        (3, "birds.csv", example_data.write_table),
    ],
)
def test_the_manuals_example_needs_no_fulltilt(cli, python, example, data, write):
    expected = [label.lstrip("'") for label in write()]
    soundfile.write(
        "new.wav",
        0.3 * np.sin(np.arange(7000) * 2 * np.pi * 880 / 16_000) + example_data.RANDOM.normal(0, 0.015, 7000),
        16_000,
    )
    assert cli("train", data, *["--steps", 40] * (data != "beats"), "--out", "run").status == 0
    assert "Checked" in cli("export", "run", f"{Path(data).stem}.onnx", "--raw").err
    result = python(
        "-c", f"import sys; sys.modules.update(fulltilt=None, torch=None)\n{SHARED_LINES}{EXAMPLES[example]}"
    )
    assert result.out.strip() == str(expected), result.err
