"""What a table's dates, text, codes and categories become."""

from datetime import datetime, timedelta

import numpy as np
import pandas as pd
import pytest
from data_sets import inputs_of, read_splits, reloaded
from hypothesis import given
from hypothesis import strategies as st

from fulltilt.data.tokens import tokens_of
from fulltilt.errors import InputError
from fulltilt.kinds.reading import read_to_predict

RANDOM = np.random.default_rng(0)
MOMENTS = [datetime(2019, 12, 25) + timedelta(hours=31 * step, minutes=30) for step in range(120)]


def read(column, name="c", **hints):
    frame = pd.DataFrame({"x": RANDOM.normal(size=len(column)), name: column, "label": np.arange(len(column)) % 2})
    return read_splits(frame, **hints)


def feature_of(*arguments, **hints):
    features = read(*arguments, **hints).encoding.origin.features
    return features[1] if len(features) > 1 else None


@pytest.mark.parametrize("form", [None, "%F %T", "%d.%m.%Y %H:%M", "%m/%d/%y %I:%M %p", "%a, %d %b %Y %H:%M +0900"])
def test_a_date_gives_its_parts_however_it_is_written(form):
    splits = read([each.strftime(form) if form else each for each in MOMENTS])
    expected = [
        [
            (each - datetime(1970, 1, 1)) / timedelta(1),
            each.timetuple().tm_yday,
            each.day,
            each.weekday(),
            each.hour + 0.5,
        ]
        for each in MOMENTS
    ]
    np.testing.assert_allclose(inputs_of(splits.train)[:, 1:], expected, rtol=1e-6)


def test_a_later_date_is_read_in_the_training_order_and_a_wrong_one_is_a_gap(caplog):
    encoding = reloaded(read([each.strftime("%m/%d/%Y") for each in MOMENTS]).encoding)
    assert encoding.origin.features[1].parts == ("days", "day of year", "day of month", "weekday")
    rows = inputs_of(
        read_to_predict(pd.DataFrame({"x": 0.5, "c": ["02/03/2021", "2021-02-03", "13/01/2021", ""]}), encoding)
    )
    assert rows[:2, 2:].tolist() == [[34, 3, 2]] * 2
    assert np.isnan(rows[2:, 1:]).all()
    assert "column 'c'" in caplog.text
    assert "13/01/2021" in caplog.text


@pytest.mark.parametrize(
    ("values", "categories"),
    [
        (["AA", "Aa", "aa"] * 10, ("AA", "Aa", "aa")),
        (["North"] * 14 + ["south"] * 14 + ["NORTH", "South."], ("north", "south")),
        (["Yes", "yes", "No"] * 10, ("no", "yes")),
    ],
)
def test_case_tells_categories_apart_only_where_each_is_common(values, categories):
    splits = read(values)
    assert splits.encoding.origin.features[1].categories == categories
    assert (inputs_of(splits.train)[:, 1:].sum(1) == 1).all()


def test_any_number_of_categories_takes_one_place():
    splits = read([f"town {n % 40_000:x}y" if n else "" for n in range(120_000)], category=("c",))
    assert splits.encoding.input_shape == (2,)
    assert np.unique(inputs_of(splits.train)[:, 1]).tolist() == list(range(-1, 40_000))


@pytest.mark.parametrize(
    ("name", "values", "flags", "is_number", "has_categories"),
    [
        ("area", RANDOM.integers(10_000, 99_999, 40).repeat(10), {}, True, True),
        ("zip code", np.arange(400) % 30 + 98_000, {}, True, True),
        ("grams", np.arange(400) % 60 * 25, {}, True, False),
        ("grams", np.arange(400) % 60 * 25, {"category": ("Grams",)}, False, True),
    ],
)
def test_codes_are_also_categories(name, values, flags, is_number, has_categories):
    feature = feature_of(values, name, **flags)
    assert (feature.is_number, feature.categories is not None) == (is_number, has_categories)


@pytest.mark.parametrize(
    ("name", "values", "is_kept"),
    [
        ("temperature", RANDOM.permutation(np.arange(20, 120)), True),
        ("dose", np.arange(100), True),
        ("smiles", [f"CC(=O){'N' * n}c1" for n in range(100)], True),
        ("flagged", [1, None] * 50, True),
        ("Sample Number", RANDOM.permutation(100), False),
        ("tag", [f"N{n}A1" for n in range(100)], False),
    ],
)
def test_only_what_cannot_be_a_measurement_is_left_out(name, values, is_kept):
    assert (feature_of(values, name) is not None) == is_kept


def test_the_hashes_of_text_never_change():
    assert tokens_of(["Hi!"], 1000, 9).tolist() == [[560, 245, 787, 676, 513, 67, 82, 457, 0]]


@given(st.lists(st.text(max_size=30), min_size=1, max_size=5))
def test_a_texts_tokens_are_distinct_and_its_own(texts):
    together = tokens_of(texts, 4096, 64)
    for text, row in zip(texts, together.tolist(), strict=True):
        assert row == tokens_of([text], 4096, 64)[0].tolist()
        used = row[: np.count_nonzero(row)]
        assert len(set(used)) == len(used)
        assert all(0 < token < 4096 for token in used)


def test_tokens_ignore_case_and_spacing_and_know_a_misspelt_word():
    card, same, typo, other = (
        set(row) - {0} for row in tokens_of(["my card", " MY\tCard", "my carde", "tübingen"], 1 << 16, 40)
    )
    assert card == same
    assert len(card & typo) > len(card) / 2
    assert not card & other


@pytest.mark.parametrize(("cells", "message"), [(["1", "x"], "'b' must be a number"), (["", ""], "no labels")])
def test_several_numbers_name_what_is_wrong(cells, message):
    frame = pd.DataFrame({"x": RANDOM.normal(size=20), "a": RANDOM.normal(size=20), "b": cells * 10})
    with pytest.raises(InputError, match=message):
        read_splits(frame, label="a,b", task="regression")
