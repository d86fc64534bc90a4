import json

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

import fulltilt as ft
from fulltilt.errors import InputError

SETTINGS = {
    "format_version": 1,
    "status": "finished",
    "model": {"network": "mlp"},
    "task": {
        "kind": "image",
        "preprocessing": {"input_shape": [1, 1, 2], "mean": [100.0], "std": [50.0], "white": 255.0},
        "labels": ["left", "=right"],
    },
}
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=4,
)


def write_run(folder, settings=SETTINGS):
    """A run written from the documented format, not by our code. Its scores are its two standardised pixels."""
    weights = {"fc1.weight": np.eye(32, 2), "fc1.bias": np.zeros(32), "fc2.weight": np.eye(2, 32)}
    folder.mkdir(exist_ok=True)
    safetensors.numpy.save_file(weights | {"fc2.bias": np.zeros(2)}, folder / "weights.safetensors")
    (folder / "run.json").write_text(json.dumps(settings))
    return folder


@pytest.fixture
def run(tmp_path):
    return write_run(tmp_path / "run")


@pytest.fixture
def images(tmp_path, write_idx):
    return write_idx(tmp_path / "pairs", np.array([[[200, 100]], [[100, 150]]], np.uint8))


def test_a_format_1_run_predicts_with_its_preprocessing_and_labels(run, images):
    predictor = ft.load(run)
    assert predictor.labels == ("left", "=right")
    assert not predictor.model.training
    first, second = predictor.predict(images)
    assert (first.input, first.label, second.label) == (f"{images}[0]", "left", "=right")
    assert [first.probability, second.probability] == pytest.approx(1 / (1 + np.exp([-2, -1])))


def test_csv_cells_stay_text(cli, run, images):
    images.rename('=a,"b"')
    assert cli("predict", run, '=a,"b"').out.splitlines() == [
        "input,label,probability",
        '"\'=a,""b""[0]",left,0.880797',
        '"\'=a,""b""[1]",\'=right,0.731059',
    ]


def test_thousands_of_samples_get_one_prediction_each_in_order(run, images, tmp_path, write_idx):
    is_left = np.random.default_rng(0).random(2049) < 0.5
    many = write_idx(tmp_path / "many", np.where(is_left[:, None, None], [200, 100], [100, 200]).astype(np.uint8))
    predictions = ft.load(run).predict([many, images])
    assert [prediction.label == "left" for prediction in predictions] == [*is_left, True, False]


def test_an_unfinished_run_loads_with_a_warning(tmp_path, caplog):
    ft.load(write_run(tmp_path, SETTINGS | {"status": "diverged"}))
    assert "did not finish" in caplog.text


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (SETTINGS | {"format_version": 99}, "Upgrade fulltilt"),
        (SETTINGS | {"model": {"network": "future"}}, "Upgrade fulltilt"),
        (SETTINGS | {"task": SETTINGS["task"] | {"labels": ["a", "b", "c"]}}, "weights.safetensors is damaged"),
        ({"format_version": 1}, r"made by fit\(\)"),
        ([], "run.json is damaged"),
    ],
)
def test_a_run_that_cannot_be_used_says_why(tmp_path, settings, cause):
    with pytest.raises(InputError, match=cause):
        ft.load(write_run(tmp_path, settings))


@pytest.mark.parametrize("name", ["run.json", "weights.safetensors"])
def test_a_cut_off_or_missing_file_is_named(cli, run, images, name):
    (run / name).write_bytes((run / name).read_bytes()[:-5])
    cli("predict", run, images).assert_refused(name, "damaged")
    (run / name).unlink()
    cli("predict", run, images).assert_refused(name)


@given(st.data(), JSON)
def test_any_value_anywhere_in_the_settings_loads_or_is_refused(tmp_path_factory, data, value):
    parent = settings = json.loads(json.dumps(SETTINGS))
    while True:
        key = data.draw(st.sampled_from(list(parent) if isinstance(parent, dict) else range(len(parent))))
        if not isinstance(parent[key], dict | list) or data.draw(st.integers(0, 3)) == 0:
            break
        parent = parent[key]
    parent[key] = value
    try:
        predictor = ft.load(write_run(tmp_path_factory.getbasetemp() / "edited-run", settings))
    except InputError:
        return
    assert len(predictor.labels) == predictor.model.fc2.out_features == 2
