"""A score comes only from samples that the model has not seen."""

import shlex
import shutil
from datetime import datetime, timedelta

import numpy as np
import pytest
from data_sets import inputs_of, names_of, read_divided
from hypothesis import given
from hypothesis import strategies as st
from media import write_pictures

from fulltilt.data.hold_out import latest
from fulltilt.data.manifest import Manifest, Values
from fulltilt.data.origin import Origin
from fulltilt.errors import InputError

NOISE = np.random.default_rng(0).normal(size=4000).round(4)


def table(path, header, rows):
    path.write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]))
    return path


def firsts(samples):
    """The first column that is no date."""
    return inputs_of(samples)[:, len(samples.manifest.origin.features[0].parts)].tolist()


def test_repeated_rows_stay_on_one_side_whatever_their_ids(tmp_path):
    rows = [(row, NOISE[row % 100], NOISE[row % 100 + 100], "ab"[row % 2]) for row in range(400)]
    division = read_divided(table(tmp_path / "t.csv", "id,x,y,label", rows))
    assert (len(division.train), len(val := division.held_out["val"])) == (320, 80)
    assert not set(firsts(division.train)) & set(firsts(val))


def test_rows_that_repeat_by_chance_are_all_kept(tmp_path):
    rows = [("mf"[row % 2], "abc"[row % 3], ["no", "yes"][row % 5 == 0]) for row in range(400)]
    table(tmp_path / "test.csv", "sex,deck,label", rows[:60])
    table(tmp_path / "train.csv", "sex,deck,label", rows[60:])
    division = read_divided(tmp_path)
    assert (len(division.train), len(division.held_out["test"])) == (340, 60)


def test_only_a_row_of_rare_values_counts_as_a_copy(tmp_path):
    flags = (NOISE[:3600].reshape(600, 6) > 0) * 1
    rows = [(*each, "ab"[row % 2]) for row, each in enumerate(flags)]
    table(tmp_path / "train.csv", "a,b,c,d,e,f,label", [*rows[:400], rare := (7, 8, 0, 0, 0, 0, "a")])
    table(tmp_path / "test.csv", "a,b,c,d,e,f,label", [*rows[400:], rare])
    assert names_of(read_divided(tmp_path).train) == [f"{tmp_path / 'train.csv'}[{row}]" for row in range(400)]


def test_quiet_windows_are_no_copies_but_a_copied_recording_is(tmp_path):
    rows = [(abs(NOISE[row]) * (row // 100 % 2), "ab"[row // 600 % 2]) for row in range(4000)]
    table(tmp_path / "train.csv", "watts,label", rows[:3000])
    table(tmp_path / "test.csv", "watts,label", rows[3000:])
    division, alone = read_divided(tmp_path, window=60), read_divided(tmp_path / "train.csv", window=60)
    assert len(division.train) == len(alone.train) > 50
    table(tmp_path / "test.csv", "watts,label", rows[3:1000])
    assert len(read_divided(tmp_path, window=60).train) < len(alone.train) - 4


def test_a_copy_of_a_test_picture_leaves_training(tmp_path, caplog):
    write_pictures(tmp_path, [f"{split}/{name}/{n}.png" for split in ("train", "test") for name in "ab" for n in "123"])
    shutil.copy(tmp_path / "test/a/2.png", tmp_path / "train/b/copy.png")
    division = read_divided(tmp_path)
    assert (len(division.train), len(division.held_out["test"])) == (6, 6)
    assert "train/b/copy.png" not in names_of(division.train)
    assert "Left out 1 training samples that equal a test sample, such as train/b/copy.png" in caplog.text


def days(form, count=200):
    return [(datetime(2020, 12, 20) + timedelta(days=day, hours=7 * day % 24)).strftime(form) for day in range(count)]


@pytest.mark.parametrize("is_newest_first", [False, True])
@pytest.mark.parametrize(
    "form",
    [
        "%Y-%m-%d",
        "%Y-%m-%dT%H:%M:%SZ",
        "%d.%m.%Y",
        "%m/%d/%Y %I:%M %p",
        "%d-%b-%Y",
        "%Y%m%d",
        "%d/%m/%y",
        "%a %d %b %Y",
        "%d. %m. %Y",
        "%d%b%Y",
        "%F %T EST",
        "%B %d %Y",
    ],
)
def test_rows_in_time_order_are_validated_on_the_latest_after_a_gap(tmp_path, form, is_newest_first):
    rows = [(date, day + 0.5, "ab"[day % 2]) for day, date in enumerate(days(form))]
    division = read_divided(table(tmp_path / "t.csv", "date,x,label", rows[:: -1 if is_newest_first else 1]))
    assert (max(firsts(division.train)), min(firsts(division.held_out["val"]))) == (157.5, 160.5)


@pytest.mark.parametrize(
    ("header", "form"),
    [
        ("year,month,day", "%Y,%m,%d"),
        ("Time,Date", "%H:%M,%d/%m/%Y"),
        ("hour", "%H"),
        ("created_at", None),
        (None, "%F %T"),
    ],
)
def test_the_time_may_be_in_parts_in_seconds_or_without_a_name(tmp_path, header, form):
    step = timedelta(days=1) if header == "year,month,day" else timedelta(hours=1)
    moments = [datetime(2020, 12, 28) + row * step for row in range(200)]
    rows = [
        (each.strftime(form) if form else int(each.timestamp()), row + 0.5, "ab"[row % 2])
        for row, each in enumerate(moments)
    ]
    path = table(tmp_path / "t.csv", f"{header},x,label" if header else "", rows)
    assert inputs_of(read_divided(path, label="-1").held_out["val"])[:, -1].min() == 160.5


def test_dates_in_no_order_give_no_order(tmp_path):
    rows = [(2000 + int(7 * abs(NOISE[row])), row + 0.5, "ab"[row % 2]) for row in range(200)]
    assert read_divided(table(tmp_path / "t.csv", "year,x,label", rows)).method == "random"


def test_each_shops_latest_days_are_held_out(tmp_path):
    rows = [(date, day + shop / 8, "ab"[day % 2]) for shop in (1, 2, 3) for day, date in enumerate(days("%F", 50))]
    division = read_divided(table(tmp_path / "t.csv", "date,x,label", rows))
    assert (max(firsts(division.train)) < 40, min(firsts(division.held_out["val"]))) == (True, 40.125)


def test_split_overrides_the_order(tmp_path):
    dates, order = days("%F"), np.random.default_rng(0).permutation(200)
    rows = [(dates[day], day + 0.5, "ab"[day % 2]) for day in range(200)]
    ordered = table(tmp_path / "ordered.csv", "date,x,label", rows)
    mixed = table(tmp_path / "mixed.csv", "date,x,label", [rows[day] for day in order])

    def held(path, split):
        return firsts(read_divided(path, split=split).held_out["val"])

    assert min(held(ordered, "random")) < 50 > min(held(mixed, None))
    assert min(held(mixed, "time")) == 160.5
    assert held(mixed, "file-order") == (order[160:] + 0.5).tolist()
    with pytest.raises(InputError, match="--split file-order"):
        held(table(tmp_path / "none.csv", "x,label", [row[1:] for row in rows]), "time")


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 3)), min_size=2, max_size=80))
def test_the_latest_part_never_takes_a_whole_class_from_training(pairs):
    times, labels = np.array(pairs).T
    manifest = Manifest.of(Origin(kind="table"), Values("t", times), labels=labels, times=times)
    held, gap = latest(manifest, max(1, len(pairs) // 5))
    assert not (held & gap).any()
    assert set(labels[~held & ~gap]) == set(labels)


@pytest.mark.parametrize("window", [20, 25])
def test_windows_are_validated_on_the_latest_and_share_no_row_with_training(tmp_path, window):
    rows = [(row, NOISE[row], "ab"[row // 200 % 2]) for row in range(4000)]
    division = read_divided(table(tmp_path / "log.csv", "time,x,label", rows), window=window)
    train, val = (
        [list(map(int, name.rpartition(":")[2].split("-"))) for name in names_of(samples)]
        for samples in (division.train, division.held_out["val"])
    )
    assert max(last for _, last in train) < min(first for first, _ in val)


def test_a_column_of_splits_is_followed_unless_it_is_used(tmp_path):
    rows = [(NOISE[row], ["train", "test"][row >= 30], "ab"[row % 2]) for row in range(40)]
    division = read_divided(path := table(tmp_path / "t.csv", "x,set,label", rows))
    assert (division.train.shape, len(division.held_out["test"])) == ((1,), 10)
    assert read_divided(path, use=("set",)).train.shape == (3,)


@pytest.mark.parametrize(
    "form", ["{label}/{label}_{who}_{take}.png", "{label}/{who}/{take}.png", "{label}/{who}-{take}.png"]
)
def test_the_group_that_the_caveat_suggests_holds_people_out(tmp_path, form):
    people = ["anna", "ben", "cem", "dora", "eli"]
    names = [form.format(label=label, who=who, take=take) for label in "ab" for who in people for take in range(6)]
    *_, advice = read_divided(write_pictures(tmp_path, names)).caveat("val")
    division = read_divided(tmp_path, group=shlex.split(advice.partition("--group")[2])[0])
    sides = [
        set(people) & set(" ".join(names_of(each)).replace("/", " ").replace("_", " ").replace("-", " ").split())
        for each in (division.train, division.held_out["val"])
    ]
    assert (list(map(len, sides)), division.caveat("val")) == ([4, 1], [])


@pytest.mark.parametrize(
    ("form", "pattern"),
    [("{view}_patient{who}.png", "(patient[0-9]+)"), ("scan_00{who}_{take}.png", "^[^_]*_([^_.]+)")],
)
def test_a_field_that_numbers_people_is_suggested(tmp_path, form, pattern):
    views = list(enumerate(["front", "side", "back"]))
    names = [
        f"{label}/" + form.format(view=view, who=who, take=take)
        for label in "ab"
        for who in range(9)
        for take, view in views
    ]
    assert read_divided(write_pictures(tmp_path, names)).train.manifest.likely_group_flag == pattern


def test_numbered_files_get_no_caveat(tmp_path):
    write_pictures(tmp_path, [f"{label}/{label}_{take}.png" for label in ("cat", "dog", "fox") for take in range(20)])
    assert read_divided(tmp_path).caveat("val") == []
