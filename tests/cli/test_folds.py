"""`--folds`, and comparing runs."""

import csv
import json
from collections import Counter
from pathlib import Path

import numpy as np
import pandas
import pytest
from example_data import write_signals

import fulltilt as ft
from fulltilt.data.hints import Hints
from fulltilt.data.splits import Splitting, divide, divide_into_folds
from fulltilt.errors import InputError
from fulltilt.kinds.reading import read_to_train
from fulltilt.tasks import folds
from fulltilt.tasks.task import Task


@pytest.fixture
def random():
    return np.random.default_rng(0)


def folds_of(frame, count, **flags):
    splits = read_to_train(frame, Hints(**flags)).splits
    divisions = divide_into_folds(divide(splits, Splitting(holds_out=False)), count, 0, None)
    return [(frame.iloc[each.train.rows], frame.iloc[each.held_out["val"].rows]) for each in divisions]


def people(random, count=40, each=10):
    """A person is easy to recognise, and their label has nothing to do with how they look."""
    person = np.arange(count).repeat(each)
    looks = random.normal(size=(count, 6))[person] + random.normal(0, 0.05, (len(person), 6))
    return pandas.DataFrame(looks, columns=list("abcdef")).assign(person=[f"p{n}" for n in person], label=person % 2)


def held_out(run="run"):
    return list(csv.DictReader(Path(run, "held-out.csv").read_text(encoding="utf-8").splitlines()))


def scores(run="run"):
    return json.loads(Path(run, "run.json").read_text())["scores"]


@pytest.mark.parametrize("count", [2, 5, 7])
def test_each_sample_is_scored_once_with_its_equals_and_the_classes_in_proportion(random, count):
    frame = pandas.DataFrame(
        {"x": random.normal(size=200), "y": random.normal(size=200), "label": random.choice(list("aaaabbc"), 200)}
    )
    frame = pandas.concat([frame, frame[:30]], ignore_index=True)
    found = folds_of(frame, count)
    assert sorted(index for _, held in found for index in held.index) == list(frame.index)
    for train, held in found:
        assert len(train) + len(held) == len(frame)
        assert not set(train.x) & set(held.x)
        assert (held.label.value_counts() - frame.label.value_counts() / count).abs().max() <= 2


def test_as_many_folds_as_groups_leave_each_out_in_turn(random):
    frame = people(random, 6)
    found = folds_of(frame, 6, group="person")
    assert sorted(set(held.person).pop() for _, held in found) == sorted(set(frame.person))
    assert all(len(held) == 10 and held.person.iloc[0] not in set(train.person) for train, held in found)
    with pytest.raises(InputError, match="needs as many groups"):
        folds_of(frame, 7, group="person")


def test_rows_in_time_order_are_scored_only_by_earlier_ones(random):
    days = pandas.date_range("2020-01-01", periods=240)
    found = folds_of(pandas.DataFrame({"day": days, "x": random.normal(size=240), "label": random.normal(size=240)}), 5)
    assert [(held.index[0], len(held)) for _, held in found] == [(start, 40) for start in range(40, 240, 40)]
    assert all(list(train.index) == list(range(held.index[0] - 2)) for train, held in found)


@pytest.mark.slow
def test_labels_that_depend_only_on_the_person_score_at_chance(cli, random):
    people(random).to_csv("people.csv", index=False)
    result = cli("train", "people.csv", "--group", "person", "--folds", 5, "--out", "run")
    assert "whole groups from the 40" in result.out
    low, high = scores()["folds"]["interval"]
    assert low < 0.5 < high
    assert high - low > 0.2  # 400 independent samples would give a tenth
    assert cli("train", "people.csv", "--ignore", "person", "--folds", 2, "--out", "leaky").status == 0
    assert scores("leaky")["folds"]["accuracy"] > 0.85


def test_the_run_holds_the_held_out_predictions_and_a_model_of_everything(cli, monkeypatch):
    write_signals()
    sizes, learn = [], Task.learn.__func__
    monkeypatch.setattr(Task, "learn", classmethod(lambda *given: sizes.append(len(given[2])) or learn(*given)))
    result = cli("train", "beats", "--folds", 4, "--out", "run")
    assert "over the 4 folds: mean" in result.out
    assert sizes[-5:] == [30, 30, 30, 30, 40]  # the standardisation is each fold's own
    rows, found = held_out(), scores()
    assert list(rows[0]) == ["input", "fold", "true", "predicted", "probability"]
    assert Counter(row["fold"] for row in rows) == dict.fromkeys("1234", 10)
    assert found["folds"].keys() >= found["test"].keys()
    assert found["folds"]["accuracy"] == np.mean([row["true"] == row["predicted"] for row in rows]) > 0.9
    assert json.loads(Path("run/run.json").read_text())["training"]["samples"] == 40


@pytest.mark.parametrize("task", ["regression", "multi-label", "classification"])
def test_each_task_is_scored_in_its_own_terms_even_if_a_fold_lacks_a_label(cli, random, task):
    x = random.normal(size=120)
    labels = (
        1000 + 50 * x
        if task == "regression"
        else ["a|low" if task == "multi-label" else "a", *np.where(x[1:] > 0, "high", "low")]
    )
    ft.train(pandas.DataFrame({"x": x, "label": labels}), task=task, folds=2, steps=40, out="run")
    found = scores()["folds"]
    assert found["mean"] == pytest.approx(np.mean(found["each"]))
    assert found["mean"] > 0.8
    assert ("probability" in held_out()[0]) == (task != "regression")


def test_stopped_folds_go_on_to_the_same_result(cli, random, monkeypatch):
    people(random, 12).to_csv("people.csv", index=False)
    command = "train", "people.csv", "--steps", 6, "--out"
    assert cli(*command, "whole", "--folds", 3).status == 0
    calls, train_model = [], folds.train_model

    def stopping(*given):
        calls.append(given)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return train_model(*given)

    monkeypatch.setattr(folds, "train_model", stopping)
    assert cli(*command, "run", "--folds", 3).status == 130
    cli(*command, "run", "--folds", 3, "--resume", "--seed", 1).assert_refused("cannot be resumed")
    assert cli(*command, "run", "--resume").status == 0
    assert len(calls) == 4
    assert (held_out(), scores()) == (held_out("whole"), scores("whole"))
    assert Path("run/weights.safetensors").read_bytes() == Path("whole/weights.safetensors").read_bytes()
    assert cli(*command, "run", "--resume").status == 0
    assert (len(calls), scores()) == (4, scores("whole"))


def test_compare_shows_what_differs_and_whether_it_matters(cli, python, random):
    x = random.normal(size=(600, 2))
    pandas.DataFrame({"tells": x[:, 0], "noise": x[:, 1], "label": x[:, 0] + random.normal(0, 0.3, 600) > 0}).to_csv(
        "rows.csv", index=False
    )
    for name, flags in {"a": [], "b": ["--lr", 0.0099], "blind": ["--ignore", "tells"], "c": ["--seed", 1]}.items():
        assert cli("train", "rows.csv", "--steps", 20, *flags, "--out", name).status == 0
    alike = python(
        "-c", "import sys; sys.modules['torch'] = None; from fulltilt.cli.app import main; main()", "compare", "a", "b"
    ).out
    assert f"{scores('a')['val']['accuracy']:.1%}" in alike
    assert ("learning rate" in alike, "seed" in alike, "within chance" in alike, "different samples" in alike) == (
        True,
        False,
        True,
        False,
    )
    blind = cli("compare", "blind", "a").out
    assert ("tells" in blind, "a leads blind" in blind, "more than chance" in blind, "different samples" in blind) == (
        True,
        True,
        True,
        False,
    )
    assert "different samples" in cli("compare", "a", "c").out
    Path("b/scored.json").unlink()
    assert "not recorded" in cli("compare", "a", "b").out
    Path("b/run.json").write_text('{"format_version": 3, "scores": {"val": []}}')
    cli("compare", "a", "b").assert_refused("run.json is damaged")
    cli("compare", "a", "absent").assert_refused("absent is not a run")
