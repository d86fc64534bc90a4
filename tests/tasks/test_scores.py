import numpy as np

from fulltilt.tasks.scores import ClassScore, Score, Scores, draw_confusion
from fulltilt.tasks.task import UNKNOWN_CLASS

SCORES = Scores(("a", "$b", "c"), np.array([0, 0, 0, 1, UNKNOWN_CLASS]), np.array([0, 0, 1, 1, 1]))


def test_figures_by_class_with_an_absent_class_and_an_unknown_one():
    assert SCORES.overall() == Score(0.6, 5)
    assert SCORES.by_class() == [
        ClassScore("a", 3, precision=1.0, recall=2 / 3, f1=0.8),
        ClassScore("$b", 1, precision=1 / 3, recall=1.0, f1=0.5),
        ClassScore("c", 0, None, None, None),
    ]
    assert SCORES.confusion().tolist() == [[2, 1, 0], [0, 1, 0], [0, 0, 0]]


def test_labels_are_drawn_as_text_not_as_mathematics():
    assert draw_confusion((r"$\nonsense{$", "b", "c"), SCORES.confusion()).startswith(b"\x89PNG")
