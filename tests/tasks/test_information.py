"""The defaults keep what is in the data, and their probabilities mean what they say."""

import json
import struct
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import soundfile
import torch
from data_sets import inputs_of, read_splits
from PIL import Image

import fulltilt as ft
from fulltilt.kinds.reading import read_to_predict
from fulltilt.targets.calibration import calibration_error
from fulltilt.tasks.ridge import ridge

pytestmark = pytest.mark.usefixtures("cli")  # for its empty folder


@pytest.fixture
def random():
    return np.random.default_rng(0)


def stored():
    return json.loads(Path("run/run.json").read_text())


def score(data, **flags):
    ft.train(data, out="run", **flags)
    figures = stored()["scores"]["val"]
    return figures.get("accuracy", figures.get("r2"))


def write_classes(write, count):
    for label in (0, 1):
        Path(f"data/{label}").mkdir(parents=True)
        for number in range(count):
            write(f"data/{label}/{number}", label)


def write_deep_png(path, pixels):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = struct.pack(">IIBBBBB", *pixels.shape[1::-1], 16, {3: 2, 4: 6}[pixels.shape[2]], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.tobytes() for row in pixels.astype(">u2")))
    Path(path).write_bytes(b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b""))


def test_a_label_that_mirroring_reverses_is_learned_with_mirroring_on(random):
    down, across = np.mgrid[:12, :12]
    waves = [np.sin((across + down * (-1) ** n) * random.uniform(0.6, 1) + random.uniform(0, 6.3)) for n in range(200)]
    assert score((np.stack(waves)[:, None].repeat(3, 1), np.arange(200) % 2), steps=40) > 0.9
    assert stored()["model"]["settings"]["mirrors"]


def test_a_label_that_is_a_shift_of_one_pixel_is_learned(random):
    pictures, labels = random.normal(0, 0.05, (200, 1, 16, 16)), np.arange(200) % 2
    pictures[np.arange(200), 0, :, 7 + labels] += 1
    assert score((pictures, labels), steps=30) > 0.9
    augmentation = stored()["recipe"]["augmentation"]
    assert (augmentation["shift_rows"], augmentation["shift_columns"]) == (1, 0)


def test_a_pictures_proportions_reach_the_model(random):
    def write(name, label):
        Image.fromarray(random.integers(200, 256, [(24, 12), (12, 24)][label], np.uint8)).save(f"{name}.png")

    write_classes(write, 40)
    assert score("data", steps=20) > 0.9


@pytest.mark.parametrize("channels", [3, 4])
def test_deep_colour_keeps_every_bit(random, channels):
    pixels = random.integers(0, 65536, (5, 6, channels))
    pixels[..., 3:] = 65535
    write_classes(lambda name, label: write_deep_png(f"{name}.png", pixels), 1)
    found = inputs_of(read_splits("data").train)[0]
    np.testing.assert_array_equal((found * 257).round(), pixels[..., :3].transpose(2, 0, 1))


@pytest.mark.parametrize("difference", ["level", "high pitch", "quiet end"])
def test_all_of_a_clip_reaches_the_model(random, difference):
    rate, length = {"level": (8000, 1400), "high pitch": (48000, 6000), "quiet end": (1000, 15_000)}[difference]

    def write(name, label):
        clip = random.normal(0, 0.01 + 0.1 * label * (difference == "level"), length)
        if difference != "level":
            clip[: length // 2] *= 8
            clip[-length // 8 :] += 0.05 * np.sin(np.arange(length // 8) * (2 + 0.6 * label))
        soundfile.write(f"{name}.wav", clip, rate)

    write_classes(write, 40)
    assert score("data", steps=24, batch_size=8) > 0.85


def test_a_clip_that_is_longer_than_the_training_ones_keeps_its_quiet_event(random):
    write_classes(lambda name, label: soundfile.write(f"{name}.wav", random.normal(0, 0.1, 4000), 8000), 1)
    clip = np.zeros(40_000)
    clip[:2000], clip[-2000:] = 0.5 * np.sin(np.arange(2000) * 0.3), 0.005 * np.sin(np.arange(2000) * 2.8)
    (spectrogram,) = inputs_of(read_to_predict(clip, read_splits("data").encoding))[0]
    assert (spectrogram[:20].max(), spectrogram[30:].max()) == pytest.approx((-6, -46), abs=2.5)


@pytest.mark.parametrize("difference", ["length", "level", "place"])
def test_a_signals_length_level_and_timing_reach_the_closed_form_head(random, difference):
    signals, labels = np.full((120, 1, 90), np.nan), np.arange(120) % 2
    for signal, label in zip(signals, labels, strict=True):
        steps = 40 * (1 + label) + random.integers(9) if difference == "length" else 90
        own = np.sin(np.linspace(0, 6.3, steps)) if difference == "length" else random.normal(0, 0.1, steps)
        own[30 + 30 * label :][:3] += 2 * (difference == "place")
        signal[0, :steps] = own * random.uniform(0.5, 1.5) + label * (difference == "level")
    assert score((signals, labels), kind="signal") > 0.9
    assert stored()["model"] == {"network": "random-kernels"}


def test_the_ridges_left_out_predictions_are_those_of_refitting():
    features, targets = torch.randn(12, 30, dtype=torch.float64) / 5, torch.randn(12, 2, dtype=torch.float64)
    features, targets = features - features.mean(0), targets - targets.mean(0)
    penalty, _, left_out = ridge(features @ features.T, targets)
    x, y = features[1:] - features[1:].mean(0), targets[1:] - targets[1:].mean(0)
    weights = torch.linalg.solve(x.T @ x + penalty * torch.eye(30), x.T @ y)
    torch.testing.assert_close(
        left_out[0], (features[0] - features[1:].mean(0)) @ weights + targets[1:].mean(0), atol=1e-5, rtol=0
    )


def table_of(random, sort):
    labels = random.integers(2, size=1500)
    if sort == "towns":
        towns = random.integers(50, size=1500) * 2 + labels
        return {"town": [f"town {each}" for each in random.permutation(100)[towns]], "label": labels}
    if sort == "text":
        words = random.choice(["the", "card", "was", "my", "bank", "today", "fee", "sent"], (1500, 6)).tolist()
        return {
            "text": [" ".join([*each, ("awful", "superb")[n]]) for each, n in zip(words, labels, strict=True)],
            "label": labels,
        }
    if sort == "weekday":
        days = pd.Timestamp("2001") + pd.to_timedelta(random.permutation(1500), "D")
        return {"day": days.strftime("%d.%m.%Y"), "label": days.weekday > 3}
    values = {
        "gap": np.where(labels, np.nan, random.normal(size=1500)),
        "offset": 1.7e9 + 9 * labels + random.random(1500),
    }
    return {"x": values[sort], "noise": random.normal(size=1500), "label": labels}


@pytest.mark.parametrize("sort", ["towns", "text", "weekday", "gap", "offset"])
def test_what_a_column_says_is_learned_and_exported(random, cli, sort):
    frame = pd.DataFrame(table_of(random, sort))
    assert score(frame, label="label", steps=100) > 0.9
    onnxruntime = pytest.importorskip("onnxruntime")
    assert cli("export", "run", "run.onnx").status == 0
    run = ft.load("run")
    inputs = inputs_of(read_to_predict(frame[:5], run._trained.task.encoding))
    (found,) = onnxruntime.InferenceSession("run.onnx").run(None, {"inputs": inputs})
    np.testing.assert_allclose(found, [list(each.probabilities.values()) for each in run.predict(frame[:5])], atol=1e-4)


@pytest.mark.parametrize("sort", ["towns", "text"])
def test_another_network_gets_them_spread_out(random, sort):
    assert score(pd.DataFrame(table_of(random, sort)), label="label", model="table-mlp", steps=150) > 0.9


def test_columns_of_noise_are_not_trusted(random):
    towns, noise = table_of(random, "towns"), table_of(random, "text")["text"]
    score(pd.DataFrame(towns | {"seller": random.choice(towns["town"], 1500), "note": noise}), steps=1)
    settings = stored()["model"]["settings"]
    (*_, town), (*_, seller), (*_, note) = *settings["categories"], *settings["texts"]
    assert max(seller, note) < 0.4 < 0.7 < town


def test_large_values_stay_apart(random):
    amounts = np.where(random.random(1000) < 0.015, random.uniform(200, 1000, 1000), random.uniform(1, 5, 1000))
    run = ft.train((amounts[:, None], 3 * amounts), out="run")
    assert [each.value for each in run.predict(np.array([[250.0], [950]]))] == pytest.approx([750, 2850], rel=0.2)


def test_several_numbers_are_predicted_at_once_each_in_its_own_units(random, cli):
    x = random.normal(size=300)
    pd.DataFrame({"x": x, "mass": [f"{5000 + 100 * each:.1f} g" for each in x], "=tilt": -x / 10}).to_csv(
        "t.csv", index=False
    )
    assert "mass: 0.9" in cli("train", "t.csv", "--label", "mass,=tilt", "--out", "run").out
    Path("new.csv").write_text("x\n1\n")
    header, row = cli("predict", "run", "new.csv").out.splitlines()
    assert header == "input,mass,'=tilt"
    (prediction,) = ft.load("run").predict({"x": 1})
    assert list(map(float, row.split(",")[1:])) == pytest.approx(list(prediction.values.values()))
    assert prediction.values == {"mass": pytest.approx(5100, abs=20), "=tilt": pytest.approx(-0.1, abs=0.02)}
    figures = json.loads(cli("evaluate", "run", "t.csv", "--json", "--mistakes", "wrong.csv").out)
    assert figures["r2"] == pytest.approx(np.mean([each["r2"] for each in figures["numbers"].values()]))


@pytest.mark.parametrize("kind", ["table", "image", "signal"])
def test_a_rare_event_is_predicted_at_its_rate(random, kind):
    x = random.normal(size=(6000, *{"table": [3], "image": [1, 4, 4], "signal": [1, 8]}[kind]))
    events = random.random(6000) < 1 / (1 + np.exp(4 - 1.5 * x.reshape(6000, -1)[:, 0]))
    run = ft.train((x[:2000], events[:2000].astype(int)), kind=kind, steps=None if kind == "signal" else 60, out="run")
    assert np.mean([each.probabilities["1"] for each in run.predict(x[2000:])]) == pytest.approx(
        events.mean(), rel=0.35
    )


def test_smoothing_is_undone_on_the_validation_samples(random):
    labels = np.arange(400) % 2
    pictures = random.normal(size=(400, 1, 6, 6)) + 2 * labels[:, None, None, None]
    run = ft.train((pictures, labels), kind="image", steps=40, out="run")
    assert stored()["recipe"]["label_smoothing"] == 0.2
    assert 0.97 < np.mean([each.probability for each in run.predict(pictures)]) < 0.999


@pytest.mark.parametrize(("gap", "steps", "most"), [(6, 20, 0.03), (0, 200, 0.1)], ids=["too timid", "too sure"])
def test_a_small_table_with_a_test_split_is_calibrated_and_trained_on_whole(random, gap, steps, most):
    Path("data").mkdir()
    for split, rows in {"train": 300, "test": 1000}.items():
        labels = np.arange(rows) % 2
        columns = {f"x{each}": random.normal(size=rows) + gap * labels * (each < 2) for each in range(20)}
        pd.DataFrame(columns | {"label": np.array(["a", "b"])[labels]}).to_csv(f"data/{split}.csv", index=False)
    ft.train("data", steps=steps, out="run")
    assert list(stored()["scores"]) == ["test"]
    assert stored()["scores"]["test"]["calibration_error"] < most


def test_the_calibration_error_weighs_each_bin_by_its_samples():
    confidences, are_right = np.array([0.95, 0.95, 0.95, 1, 0.55]), np.array([1, 1, 1, 0, 1])
    assert calibration_error(confidences, are_right) == pytest.approx((0.85 + 0.45) / 5)


def test_a_small_run_never_loads_the_compiler(python):
    write_classes(lambda name, label: Image.new("RGB", (8, 8), 99 * label).save(f"{name}.png"), 2)
    code = "import sys, fulltilt; fulltilt.train('data', steps=2); print('torch._dynamo' in sys.modules)"
    done = python("-c", code)
    assert done.out.strip() == "False"
    assert "--pretrained usually scores" in done.err
