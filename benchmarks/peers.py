"""Prints the test score of what an expert would try first on a folder with a training file and a test file.

That is MiniRocket for .ts files, TF-IDF with logistic regression for one column of text, and otherwise CatBoost.
It needs aeon, catboost, pandas and scikit-learn, but not fulltilt.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas


def mini_rocket(folder: Path, seed: int) -> float:
    from aeon.classification.convolution_based import MiniRocketClassifier
    from aeon.datasets import load_from_ts_file

    (x, y), (test_x, test_y) = (load_from_ts_file(str(*folder.glob(f"*_{split}.ts"))) for split in ("TRAIN", "TEST"))
    longest = max(signal.shape[1] for signal in [*x, *test_x])

    def padded(signals: list[np.ndarray]) -> np.ndarray:
        return np.stack([np.pad(signal, [(0, 0), (0, longest - signal.shape[1])]) for signal in signals])

    return MiniRocketClassifier(random_state=seed, n_jobs=-1).fit(padded(x), y).score(padded(test_x), test_y)


def on_a_table(folder: Path, label: str, seed: int) -> float:
    from catboost import CatBoostClassifier, CatBoostRegressor
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegressionCV
    from sklearn.pipeline import make_pipeline

    x, test_x = (pandas.read_csv(folder / f"{split}.csv") for split in ("train", "test"))
    y, test_y = x.pop(label), test_x.pop(label)
    words = list(x.select_dtypes(exclude="number"))
    if list(x) == words[:1]:
        model = make_pipeline(TfidfVectorizer(sublinear_tf=True), LogisticRegressionCV(Cs=[1, 10, 100], cv=3))
        return model.fit(x[words[0]], y).score(test_x[words[0]], test_y)
    trees = CatBoostRegressor if y.nunique() > 20 else CatBoostClassifier
    model, gaps = trees(random_seed=seed, verbose=False, allow_writing_files=False), dict.fromkeys(words, "")
    return model.fit(x.fillna(gaps), y, words).score(test_x.fillna(gaps), test_y)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--label")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    print(on_a_table(given.folder, given.label, given.seed) if given.label else mini_rocket(given.folder, given.seed))


if __name__ == "__main__":
    main()
