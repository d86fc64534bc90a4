"""A run remembers what it was trained on."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from example_data import write_pictures

NOISE = np.random.default_rng(0).normal(size=(3000, 2)).round(4)


def write_rows(name, rows, header="x,y,label", extra=lambda _: ""):
    Path(name).write_text("\n".join([header, *(f"{NOISE[n, 0]},{NOISE[n, 1]},{'ab'[n % 2]}{extra(n)}" for n in rows)]))


def scored(cli, *arguments):
    figures = json.loads(cli("evaluate", *arguments, "--json").out)
    return figures["samples"], figures["seen"], figures["training_score"]


def stored(run):
    return json.loads(Path(run, "run.json").read_text())


def test_evaluate_leaves_out_what_was_trained_on_and_names_a_training_score(cli):
    write_rows("rows.csv", range(100))
    write_rows("more.csv", range(129, -1, -1))
    cli("train", "rows.csv", "--steps", 2, "--out", "run")
    assert scored(cli, "run", "more.csv") == (50, 80, False)
    assert "80 of 130" in cli("evaluate", "run", "more.csv").err
    cli("train", "rows.csv", "--steps", 2, "--batch-size", 100, "--out", "all")
    assert scored(cli, "all", "rows.csv") == (100, 100, True)
    assert cli("evaluate", "all", "rows.csv").out.startswith("Training accuracy")


def test_pictures_are_known_under_other_names(cli):
    write_pictures()
    cli("train", "pets", "--steps", 2, "--out", "run")
    for file in shutil.copytree("pets", Path("copy")).glob("*/*"):
        file.rename(file.with_stem(f"other {file.stem}"))
    assert scored(cli, "run", "copy") == (12, 48, False)


@pytest.mark.parametrize("window", [20, 25])
def test_windows_are_known_however_they_are_cut(cli, window):
    lines = [f"{row},{NOISE[row, 0]},{'ab'[row // 300 % 2]}" for row in range(3000)]
    Path("log.csv").write_text("\n".join(["time,x,label", *lines]))
    Path("start.csv").write_text("\n".join(["time,x,label", *lines[7:2000]]))
    cli("train", "log.csv", "--window", window, "--steps", 2, "--out", "run")
    samples, seen, _ = scored(cli, "run", "start.csv")
    assert samples == seen > 70


def test_from_holds_out_only_what_no_earlier_run_has_seen(cli):
    write_rows("first.csv", range(100))
    write_rows("second.csv", range(100, 200))
    write_rows("both.csv", range(200))
    cli("train", "first.csv", "--steps", 2, "--out", "one")
    cli("train", "second.csv", "--steps", 2, "--from", "one", "--out", "two")
    assert scored(cli, "two", "both.csv") == (40, 160, False)
    cli("train", "both.csv", "--steps", 2, "--from", "two", "--seed", 3, "--out", "three")
    assert scored(cli, "three", "both.csv")[0] == stored("three")["scores"]["val"]["samples"] == 20


def test_rows_of_common_values_are_known_by_their_order_and_not_in_new_data(cli):
    def write(name, rows):
        lines = (
            ",".join(["01"[int(each > 0)] for each in NOISE[3 * n : 3 * n + 3].ravel()] + ["ab"[n % 2]]) for n in rows
        )
        Path(name).write_text("\n".join(["a,b,c,d,e,f,label", *lines]))

    write("old.csv", range(400))
    write("longer.csv", range(450))
    write("new.csv", range(500, 900))
    cli("train", "old.csv", "--steps", 2, "--out", "run")
    assert scored(cli, "run", "longer.csv") == (130, 320, False)
    assert scored(cli, "run", "new.csv") == (400, 0, False)


def test_from_does_not_validate_between_the_rows_of_an_earlier_random_split(cli):
    write_rows("rows.csv", range(200), "x,y,label,date", lambda n: f",{1800 + n}-01-01")
    cli("train", "rows.csv", "--steps", 2, "--split", "random", "--out", "random")
    cli("train", "rows.csv", "--steps", 2, "--out", "time")
    for run in ("random", "time"):
        cli("train", "rows.csv", "--steps", 2, "--from", run, "--out", f"after-{run}")
    assert (list(stored("after-random")["scores"]), list(stored("after-time")["scores"])) == ([], ["val"])


def test_only_scoring_needs_the_hashes(cli):
    write_rows("rows.csv", range(100))
    cli("train", "rows.csv", "--steps", 2, "--out", "run")
    Path("run/seen.safetensors").write_bytes(b"damaged")
    assert cli("predict", "run", "rows.csv").status == cli("export", "run", "model.onnx").status == 0
    cli("evaluate", "run", "rows.csv").assert_refused("seen.safetensors", "delete")
    Path("run/seen.safetensors").unlink()
    assert "no record" in cli("evaluate", "run", "rows.csv").err
    assert scored(cli, "run", "rows.csv") == (100, 0, False)


def test_a_resumed_run_keeps_its_splits(cli):
    write_rows("rows.csv", range(100), "x,y,label,set", lambda n: ",train" if n < 70 else ",test")
    command = "train", "rows.csv", "--steps", 2, "--out", "run"
    assert cli(*command).status == 0
    result = cli(*command, "--resume")
    assert (result.status, stored("run")["scores"]["test"]["samples"]) == (0, 30), result.err


def test_a_stopped_run_of_an_earlier_release_goes_on_with_its_random_split(cli):
    write_rows("rows.csv", range(100), "x,y,label,date", lambda n: f",{2000 + n}-01-01")
    command = "train", "rows.csv", "--steps", 2, "--out", "run"
    assert cli(*command, "--split", "random").status == 0
    Path("run/run.json").write_text(json.dumps({key: value for key, value in stored("run").items() if key != "split"}))
    result = cli(*command, "--resume")
    assert (result.status, "80 training, 20 validation" in result.err) == (0, True), result.err
