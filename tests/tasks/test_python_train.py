"""`fulltilt.train`."""

import logging
import re
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from example_data import write_pictures, write_table

import fulltilt as ft
from fulltilt.errors import InputError

CLASSES = np.arange(80) % 2
VALUES = np.random.default_rng(0).normal(size=(80, 3)) + 6 * CLASSES[:, np.newaxis]
COLUMNS = {"mass": VALUES[:, 0], "island": ["x", "y", "z", "x"] * 20, "species": np.array(["Adélie", "NA"])[CLASSES]}

pytestmark = pytest.mark.usefixtures("cli")  # for its empty folder


def test_it_gives_the_commands_weights(cli):
    write_table()
    assert cli("train", "birds.csv", "--label", "species", "--steps", 5, "--seed", 3, "--out", "theirs").status == 0
    run = ft.train(Path("birds.csv"), label="species", steps=5, seed=3)
    assert Path("runs/birds-1/weights.safetensors").read_bytes() == Path("theirs/weights.safetensors").read_bytes()
    assert run.predict("new.csv") == ft.load("theirs").predict("new.csv")


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, pa.table])
def test_a_data_frame(make):
    run = ft.train(frame := make(COLUMNS), label="species", steps=40)
    assert [each.label for each in run.predict(frame)] == COLUMNS["species"].tolist()


@pytest.mark.parametrize(
    "pair",
    [
        (VALUES, CLASSES),
        (torch.tensor(VALUES), torch.tensor(CLASSES)),
        (VALUES.tolist(), CLASSES.astype(str).tolist()),
        (VALUES, np.eye(2)[CLASSES]),
        (pd.DataFrame(VALUES), pd.Series(CLASSES, name="kind")),
    ],
)
def test_a_pair_of_inputs_and_labels(pair):
    run = ft.train(pair, steps=40)
    assert [each.label for each in run.predict(VALUES[:4])] == ["0", "1", "0", "1"]


def test_a_row_is_predicted_by_its_names_and_an_index_of_dates_is_the_time():
    frame = pd.DataFrame(VALUES * [1, -1, 1], pd.date_range("2020", periods=80), ["a", "b", "c"])
    run = ft.train((frame, CLASSES[:, np.newaxis]), ignore=frame.columns[2:], steps=40, out="run")
    row = frame.iloc[1]
    assert [run.predict(each)[0].label for each in (row, row[["b", "a"]], row.to_dict())] == ["1"] * 3
    assert '"method": "time"' in Path("run/run.json").read_text()


@pytest.mark.parametrize("inputs", [VALUES, pd.DataFrame(VALUES)])
def test_lists_of_tags(inputs):
    run = ft.train((inputs, [["low"], ["high", "odd"]] * 40), steps=40)
    assert [each.label for each in run.predict(VALUES[:2])] == ["low", "high|odd"]


def test_numbers_are_predicted():
    run = ft.train((VALUES, 100 * VALUES[:, 0]), steps=200)
    errors = [each.value for each in run.predict(VALUES)] - 100 * VALUES[:, 0]
    assert np.abs(errors).mean() < 100 * VALUES[:, 0].std() / 4


def test_a_list_of_files():
    write_pictures()
    files = sorted(Path("pets").absolute().glob("*/*"))
    run = ft.train((files, [["blue", "red"][file.parent.name == "cat"] for file in files]), steps=30)
    assert run.predict("new.jpg")[0].label == "blue"


def test_the_manuals_example(capsys):
    page = (Path(__file__).resolve().parents[2] / "docs/cli.md").read_text(encoding="utf-8")
    signals = np.sin(np.arange(30) * (0.2 + CLASSES[:, np.newaxis]) + VALUES[:, :1])[:, np.newaxis]
    names = {"frame": pd.DataFrame(COLUMNS), "signals": signals, "labels": CLASSES}
    exec(re.search(r"```py\n(.*?)```", page, re.DOTALL)[1], names)
    assert re.findall(r"label='(.)'", capsys.readouterr().out) == ["0", "1", "0"]


def test_threads_and_logging_are_left_as_they_were(monkeypatch):
    logger = logging.getLogger("fulltilt")
    monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.setattr(logger, "propagate", False)
    before = torch.get_num_threads(), logger.level, []
    ft.train((VALUES, CLASSES), steps=2, threads=1, out="run")
    assert (torch.get_num_threads(), logger.level, logger.handlers) == before
    assert '"threads": 1' in Path("run/run.json").read_text()


@pytest.mark.parametrize(
    ("data", "keywords", "error", "words"),
    [
        ((VALUES, CLASSES), {"epoch": 3}, TypeError, "'epoch'"),
        ((VALUES, CLASSES), {"epochs": 0}, InputError, "epochs"),
        ((VALUES, CLASSES), {"split": "latest"}, InputError, "split"),
        ((VALUES, CLASSES[1:]), {}, InputError, "80 inputs and 79 labels"),
        ((VALUES, ["u", None, "v", np.nan] * 20), {}, InputError, "missing at index 1, 3"),
        ((pd.DataFrame(VALUES), pd.Series(CLASSES)[::-1]), {}, InputError, "different orders"),
        ((VALUES, CLASSES), {"group": CLASSES}, InputError, "a column's name"),
        (pd.DataFrame(COLUMNS)[:0], {}, InputError, "no rows"),
        (VALUES, {}, TypeError, "a pair of inputs and labels"),
    ],
)
def test_what_cannot_be_used_is_refused_before_a_folder_is_made(data, keywords, error, words):
    with pytest.raises(error, match=words):
        ft.train(data, **keywords)
    assert not Path("runs").exists()
