from dataclasses import replace

import numpy as np
import pytest
from data_sets import samples_of
from sklearn.metrics import average_precision_score, roc_auc_score

from fulltilt.targets.classification import Classification
from fulltilt.targets.figures import LabelScore, wilson_interval
from fulltilt.targets.multi_label import MultiLabel
from fulltilt.targets.plots import draw_confusion, draw_sheet
from fulltilt.targets.regression import Regression


def score(objective, labels, outputs):
    labels = np.array(labels)
    return objective.score(objective.condense(np.array(outputs, float)), samples_of(labels, labels))


def test_figures_by_class_with_an_absent_class_and_an_unknown_one():
    outputs = [[1, 0, 0], [1, 0, 0], [0.4, 0.6, 0], [0, 1, 0], [0.1, 0.9, 0]]
    scores = score(Classification(("a", "$b", "c")), ["a", "a", "a", "$b", "new"], outputs)
    figures = scores.figures()
    assert (figures["accuracy"], figures["samples"], figures["baseline"]) == (0.6, 5, 0.6)
    assert figures["balanced_accuracy"] == pytest.approx((2 / 3 + 1 + 0) / 3)
    assert scores.by_label() == [
        LabelScore(
            "a", 3, precision=1.0, recall=2 / 3, f1=0.8, roc_auc=pytest.approx(1), average_precision=pytest.approx(1)
        ),
        LabelScore("$b", 1, precision=1 / 3, recall=1.0, f1=0.5, roc_auc=1, average_precision=1),
        LabelScore("c", 0, None, None, None),
    ]
    assert scores.confusion().tolist() == [[2, 1, 0], [0, 1, 0], [0, 0, 0]]
    assert scores.mistakes() == [(4, "new", "$b", 0.9), (2, "a", "$b", 0.6)]


@pytest.mark.parametrize("classes", [2, 4])
def test_the_areas_are_scikit_learns_also_with_ties(classes):
    random = np.random.default_rng(classes)
    labels, outputs = random.integers(classes, size=200), random.integers(1, 6, (200, classes)).astype(float)
    outputs[np.arange(200), labels] += 1
    outputs /= outputs.sum(1, keepdims=True)
    figures = score(Classification(tuple("0123"[:classes])), labels, outputs).figures()
    ranked = (labels, outputs[:, 1]) if classes == 2 else (np.eye(classes)[labels], outputs)
    assert figures["roc_auc"] == pytest.approx(roc_auc_score(*ranked))
    assert figures["average_precision"] == pytest.approx(average_precision_score(*ranked))


@pytest.mark.parametrize("groups", [6, 30])
def test_an_interval_over_groups_holds_the_true_accuracy_as_often_as_it_says(groups):
    random, labels, held = np.random.default_rng(0), np.zeros(40 * groups, int), []
    samples = samples_of(labels, labels)
    samples = replace(samples, manifest=replace(samples.manifest, groups=np.arange(groups).repeat(40).astype(str)))
    for _ in range(150):
        is_right = random.random(len(labels)) < random.uniform(0.4, 1, groups).repeat(40)
        objective = Classification(("0", "1"))
        low, high = objective.score(objective.condense(np.eye(2)[1 - is_right]), samples).figures()["interval"]
        held.append(low < 0.7 < high)
    assert 0.9 < np.mean(held) < 1


def test_guessing_the_commonest_class_is_shown_up():
    lines = score(Classification(("no", "yes")), ["no"] * 96 + ["yes"] * 4, [[1, 0]] * 100).summary()
    assert lines[0] == "96.00% of 100 samples"
    assert "gives 96.0%, so this is no better" in lines[2]
    assert lines[3].startswith("balanced accuracy 50.0%")


def test_wilsons_interval_is_the_published_one():
    assert wilson_interval(81 / 263, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)  # Newcombe, 1998
    assert wilson_interval(0, 20) == pytest.approx((0, 0.1611), abs=1e-4)


def test_figures_of_numbers():
    scores = score(Regression(("value",), 0, 1), [3, -0.5, 2, 7], [[2.5], [0], [2], [8]])
    figures = scores.figures()
    assert [figures[name] for name in ("r2", "mae", "rmse")] == pytest.approx([0.94861, 0.5, 0.375**0.5], abs=1e-5)
    assert scores.mistakes()[0] == (3, "7", "8", 1.0)
    assert score(Regression(("value",), 0, 1), [2.0], [[3]]).figures()["r2"] == 0


@pytest.mark.parametrize("samples", [200, 5000])
def test_the_interval_of_r2_mostly_holds_the_true_figure(samples):
    random, held = np.random.default_rng(0), 0
    for _ in range(20):
        signal, noise = random.normal(size=(2, samples))
        low, high = score(Regression(("value",), 0, 1), signal + noise, signal[:, None]).figures()["interval"]
        held += low < 0.5 < high
        assert high - low < 5 / samples**0.5
    assert held >= 17


def test_figures_of_tags_count_an_unknown_one_as_missed():
    scores = score(MultiLabel(("a", "b")), ["a\nb\n", "a\n", "\n", "a\nz\n"], [[1, 0.2], [1, 0], [0, 0.6], [1, 0]])
    figures = scores.figures()
    assert (figures["f1"], figures["exact_match"], figures["baseline"]) == pytest.approx((6 / 9, 0.25, 6 / 9))
    assert [each[:3] for each in scores.mistakes()] == [(0, "a|b", "a"), (2, "", "b"), (3, "a|z", "a")]


def test_labels_are_drawn_as_text_not_as_mathematics():
    assert draw_confusion((r"$\nonsense{$", "b"), np.eye(2, dtype=int)).startswith(b"\x89PNG")
    assert draw_sheet(np.zeros((1, 2, 4, 4), np.uint8), [(r"$\nonsense{$",)]).startswith(b"\x89PNG")
