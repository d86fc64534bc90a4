import numpy as np
import pytest
from data_sets import inputs_of, names_of, read_splits, reloaded
from hypothesis import given
from hypothesis import strategies as st

from fulltilt.errors import InputError
from fulltilt.kinds.reading import read_to_predict, read_to_score

WAVES = np.sin(np.arange(20) / 3 + np.arange(8)[:, None]).round(4).astype(np.float32)
LABELS = [-1, 1] * 4
TS = "#About\n@problemName T\n@classLabel true up down\n@data\n1,2,3:4,5,6:up\n3,?,1:0,6:down\n"


def rows(waves=WAVES, separator="\t", labels=LABELS):
    cells = (([] if label is None else [label]) + list(wave) for label, wave in zip(labels, waves, strict=False))
    return "".join(separator.join(map(str, row)) + "\n" for row in cells)


@pytest.fixture
def save(tmp_path):
    def write(content, name="Waves_TRAIN.txt"):
        (tmp_path / name).write_text(content)
        return tmp_path / name

    return write


def stored(splits):
    return reloaded(splits.encoding)


@pytest.mark.parametrize(
    "content",
    [
        *(rows(separator=separator) for separator in ("\t", ",", ";", " ", ", ")),
        rows(separator=";").replace(".", ","),
        "".join("".join(f"{value:16.7e}" for value in [y, *x]) + "\n" for y, x in zip(LABELS, WAVES, strict=True)),
        "Waves of May\n\n" + rows(),
    ],
    ids=range(8),
)
@pytest.mark.parametrize("name", ["Waves_TRAIN", "waves.csv"])
def test_rows_are_read_with_any_separator(save, content, name):
    train = read_splits(save(content, name)).train
    np.testing.assert_array_equal(inputs_of(train), WAVES[:, None])
    assert train.labels.tolist() == LABELS


def test_the_test_file_is_found_from_the_folder_or_the_train_file(save, tmp_path):
    save(rows(WAVES[:3]), "Waves_TEST.txt")
    save("A description", "Waves.txt")
    for path in (save(rows()), tmp_path):
        splits = read_splits(path)
        assert (len(splits.train), len(splits.test)) == (8, 3)
    assert len(read_to_score(tmp_path, splits.encoding)) == 3


@pytest.mark.parametrize("padding", ["", "\tNaN\tNaN\tNaN"])
def test_short_signals_are_stretched_and_gaps_filled(save, caplog, padding):
    splits = read_splits(save(f"1\t0\t4{padding}\n2\t1\t?\t3\t4\t5\n1\t5\t4\t3\t2\t1\n"))
    assert inputs_of(splits.train)[:2, 0].tolist() == [[0, 1, 2, 3, 4], [1, 2, 3, 4, 5]]
    assert "2 to 5 steps" in caplog.text
    assert "1 gaps" in caplog.text
    for row in ("2\t0.5\t4.5", "0.5\t4.5"):
        (values, stretch), *_ = inputs_of(read_to_predict(save(row), stored(splits))).tolist()
        assert (values, stretch) == ([0.5, 1.5, 2.5, 3.5, 4.5], pytest.approx([np.log(2 / 5)] * 5))


@pytest.mark.parametrize("labels", [LABELS, [None] * 8, ["?"] * 8])
@pytest.mark.parametrize("count", [1, 8])
def test_prediction_takes_rows_with_or_without_a_label(save, labels, count):
    encoding = stored(read_splits(save(rows())))
    inputs = inputs_of(read_to_predict(save(rows(WAVES[:count], ",", labels), "new.csv"), encoding))
    np.testing.assert_array_equal(inputs, WAVES[:count, None])


def test_scoring_needs_labels(save):
    encoding = read_splits(save(rows())).encoding
    with pytest.raises(InputError, match="has no labels"):
        read_to_score(save(rows(labels=[None] * 8)), encoding)


def test_the_label_may_come_last(save):
    path = save("".join(",".join(map(str, [*x, y])) + "\n" for x, y in zip(WAVES, LABELS, strict=True)), "beats.csv")
    splits = read_splits(path)
    np.testing.assert_array_equal(inputs_of(read_to_score(path, stored(splits))), WAVES[:, None])
    assert splits.train.labels.tolist() == LABELS


def test_a_table_with_a_header_and_ids_can_be_signals(save):
    path = save("id,t1,t2,class\n" + "".join(f"s{i},{i / 2},1.5,{'ab'[i % 2]}\n" for i in range(8)), "a.csv")
    samples = read_to_predict(path, stored(read_splits(path, kind="signal")))
    assert (names_of(samples)[1], inputs_of(samples)[1].tolist()) == ("s1", [[0.5, 1.5]])


def test_unrelated_columns_are_a_table(save):
    values = np.random.default_rng(0).normal(size=(8, 20))
    assert read_splits(save(rows(values), "a.tsv")).encoding.kind == "table"


def test_ts_has_channels_of_any_length(save):
    splits = read_splits(save(TS, "a.ts"))
    assert inputs_of(splits.train).tolist() == [[[1, 2, 3], [4, 5, 6]], [[3, 2, 1], [0, 3, 6]]]
    assert splits.train.labels.tolist() == ["up", "down"]
    for content in (TS, TS.replace(":up", "").replace(":down", ""), TS.partition("@data")[2]):
        np.testing.assert_array_equal(
            inputs_of(read_to_predict(save(content, "b.ts"), stored(splits))), inputs_of(splits.train)
        )
    with pytest.raises(InputError, match="3 channels, but the model was trained on 2"):
        read_to_predict(save("1,2:3,4:5,6:up", "b.ts"), splits.encoding)


def test_ts_time_stamps_give_the_order(save):
    content = (
        "@timeStamps true\n@classLabel true a b\n@data\n(2020-01-01 10:00,1),(2020-01-01 11:00,2):a\n(0,3),(1,4):b"
    )
    assert inputs_of(read_splits(save(content, "a.ts")).train).tolist() == [[[1, 2]], [[3, 4]]]


@pytest.mark.parametrize(
    ("content", "name", "cause"),
    [
        (TS + "1,2:3", "a.ts", "line 7 has 2 parts"),
        (TS + "1,x:3,4:up", "a.ts", "line 7: expected a number, but found 'x'"),
        (TS + "1,2:3,4:left", "a.ts", "line 7: the label 'left'"),
        ("@targetLabel true\n@data\n1,2:0.5", "a.ts", "same for every sample"),
        ("@classLabel false\n@data\n1,2:3,4", "a.ts", "has no labels"),
        ("1\t2\t3\n2\t3\t4\n2\tNaN\tNaN\n", "A_TRAIN.tsv", "line 3: the signal has no values"),
        (rows(labels=[None] * 8), "A_TRAIN.tsv", "continuous values"),
        ("1\tabout 2\t3\t4\n" + rows(WAVES[:, :3]), "A_TRAIN.tsv", "line 1 .* could be column names or data"),
    ],
    ids=range(8),
)
def test_bad_signals_are_refused(save, content, name, cause):
    with pytest.raises(InputError, match=cause):
        read_splits(save(content, name))


@given(st.text("12.,:?@ab \n", max_size=40))
def test_any_ts_rows_are_read_or_refused(tmp_path_factory, tail):
    path = tmp_path_factory.getbasetemp() / "any.ts"
    path.write_text(TS + tail)
    try:
        inputs = inputs_of(read_splits(path).train)
    except InputError:
        return
    assert np.isfinite(inputs).all()


@pytest.mark.parametrize(
    ("name", "shape", "tests"),
    [("ECG200", (100, 1, 96), 100), ("GunPoint", (50, 1, 150), 150), ("BasicMotions", (40, 6, 100), 40)],
)
def test_real_signals(shared_data, name, shape, tests):
    splits = read_splits(shared_data / "signals" / name)
    assert (inputs_of(splits.train).shape, len(splits.test)) == (shape, tests)
    assert set(splits.train.labels) == set(splits.test.labels)


@pytest.mark.parametrize("header", ["", "value\n"])
def test_one_column_is_one_signal(save, header):
    encoding = stored(read_splits(save(rows())))
    inputs = inputs_of(read_to_predict(save(header + "\n".join(map(str, WAVES[0])), "new.csv"), encoding))
    np.testing.assert_array_equal(inputs, WAVES[:1, None])


@pytest.mark.parametrize("waves", [WAVES[:, :5], np.tile(WAVES, 3)])
def test_a_length_far_from_the_only_training_length_is_refused(save, waves):
    encoding = stored(read_splits(save(rows())))
    with pytest.raises(InputError, match=r"new\.csv, line 1.*every training signal had 20"):
        read_to_predict(save(rows(waves), "new.csv"), encoding)
