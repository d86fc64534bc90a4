import csv
import gzip
import io
import logging

import numpy as np
import openpyxl
import pytest
from data_sets import inputs_of, names_of, read_splits, reloaded
from hypothesis import given
from hypothesis import strategies as st

from fulltilt.data import table
from fulltilt.data.cells import parse_number
from fulltilt.data.formats import delimited, text
from fulltilt.errors import InputError
from fulltilt.kinds.reading import read_to_predict, read_to_score

HEADER = ["body_mass", "depth", "town", "label"]
TOWNS = ["Köln", "Le Havre, port", "Malmö"]
ROWS = [[f"{1000 + 37.5 * (7 * i % 24)}", f"{i / 4 - 2}", TOWNS[i % 3], ["no", "yes"][i % 2]] for i in range(24)]
INPUTS = np.array([[float(mass), float(depth), *(town == t for t in TOWNS)] for mass, depth, town, _ in ROWS])
LABELS = [row[-1] for row in ROWS]


def as_csv(rows, **dialect):
    out = io.StringIO()
    csv.writer(out, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return out.getvalue()


def with_numbers(change, **dialect):
    return as_csv([HEADER, *([change(mass), change(depth), *rest] for mass, depth, *rest in ROWS)], **dialect)


CLEAN = as_csv([HEADER, *ROWS])


@pytest.fixture(autouse=True, params=["small", "large"])
def _size(request, monkeypatch):
    """A large file is mapped, and its measurements are parsed as numbers at once."""
    if request.param == "large":
        monkeypatch.setattr(delimited, "_LARGE_BYTES", 0)
        monkeypatch.setattr(text, "_PIECE", 8)
        monkeypatch.setattr("fulltilt.data.table._LONG_ROWS", 2)


@pytest.fixture
def save(tmp_path, caplog):
    caplog.set_level(logging.INFO)

    def write(content, name="data.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


@pytest.fixture
def read(save):
    return lambda content, **hints: read_splits(save(content), **hints)


@pytest.fixture
def trained(read):
    return reloaded(read(CLEAN).encoding)


SAVED_AS = {
    "clean": CLEAN,
    "semicolons and decimal commas": with_numbers(lambda number: number.replace(".", ","), delimiter=";"),
    "quoted decimal commas": with_numbers(lambda number: number.replace(".", ",")),
    "thousands": with_numbers(lambda number: f"{float(number):,}"),
    "units": with_numbers(lambda number: number + " mm"),
    "typographic minus": with_numbers(lambda number: number.replace("-", "\u2212")),
    "tabs": as_csv([HEADER, *ROWS], delimiter="\t"),
    "spaces": as_csv([HEADER, *ROWS], delimiter=" "),
    "all quoted": as_csv([HEADER, *ROWS], quoting=csv.QUOTE_ALL),
    "mark and CRLF": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "CR": CLEAN.replace("\n", "\r"),
    "cp1252": CLEAN.encode("cp1252"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 with no mark": CLEAN.encode("utf-16-be"),
    "gzip": gzip.compress(CLEAN.encode()),
    "titles": "Survey, spring\n\nRows:,24,,\n# from the lab\n" + CLEAN,
    "separator line": "sep=;\n" + as_csv([HEADER, *ROWS], delimiter=";"),
    "group names": "Size,,Other,\n" + CLEAN,
    "units row": as_csv([HEADER, ["g", "mm", "", ""], *ROWS]),
    "empty rows": CLEAN.replace("\n", "\n\n,,,\n  \n"),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "stray spaces": as_csv([[f" {cell} " for cell in row] for row in [HEADER, *ROWS]]),
    "letter case": CLEAN.replace("label", "LABEL").replace("yes", "Yes", 1).replace("Köln", "KÖLN", 2),
    "joined files": as_csv([HEADER, *ROWS[:9], HEADER, *ROWS[9:]]),
    "totals": CLEAN + "Total,21,,\n",
    "totals under the label": CLEAN + "24000,21,,Total\n",
    "row names": as_csv([HEADER, *([f"r{i}", *row] for i, row in enumerate(ROWS))]),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_table_reads_the_same_however_it_was_saved(form, trained, read, save):
    for samples in (
        read(SAVED_AS[form]).train,
        *([] if form == "units" else [read_to_score(save(SAVED_AS[form]), trained)]),
    ):
        np.testing.assert_array_equal(inputs_of(samples), INPUTS)
        assert samples.labels.tolist() == LABELS


def test_what_was_detected_is_said(read, caplog):
    read(SAVED_AS["semicolons and decimal commas"].encode("utf-16"))
    assert "utf-16 text, semicolon-separated, decimal comma, with a header" in caplog.text
    assert "the label is 'label'" in caplog.text


def test_a_mark_does_not_stick_to_a_first_label_without_a_header(read):
    splits = read(as_csv([row[::-1] for row in ROWS], lineterminator="\r\n").encode("utf-8-sig"), label="1")
    assert splits.train.labels.tolist() == LABELS


@pytest.mark.parametrize(
    ("encoding", "words"), [("cp1251", ["здоровый человек", "больной"]), ("shift_jis", ["りんごの木", "みかん"])]
)
def test_other_scripts_can_be_named(read, encoding, words):
    content = as_csv([["x", "label"], *([i / 2, words[i % 2]] for i in range(30))]).encode(encoding)
    assert read(content, encoding=encoding).train.labels[:2].tolist() == words


@pytest.mark.parametrize(
    ("encoding", "words"),
    [
        ("cp1252", ["défectueux", "très bon"]),
        ("cp1251", ["здоровый человек", "больной"]),
        ("cp932", ["りんごの木", "みかんジュース"]),
        ("gb18030", ["合格的产品", "不合格"]),
        ("cp949", ["정상 제품", "불량품"]),
    ],
)
def test_an_encoding_is_found_and_named_however_late_its_letters_come(read, encoding, words):
    labels = ["a", "b"] * 100 + words * 10
    splits = read(as_csv([["x", "label"], *([i / 2, label] for i, label in enumerate(labels))]).encode(encoding))
    assert (splits.train.labels.tolist(), splits.encoding.origin.dialect.encoding) == (labels, encoding)


def test_a_quoted_cell_may_span_lines_and_blocks(read):
    note = '"one, two\n' + "three\n" * 9 + 'and ""four"""'
    rows = [f"{i / 7:.4f},{note if i % 5 else 'short'},{'ab'[i % 2]}" for i in range(40)]
    splits = read("\n".join(["x,kind,label", *rows]))
    assert splits.train.labels.tolist() == ["a", "b"] * 20
    np.testing.assert_array_equal(np.asarray(inputs_of(splits.train))[:, 2], [i % 5 == 0 for i in range(40)])


def test_numbers_as_column_names_are_a_header(read):
    assert len(read(as_csv([[0, 1, 2, "kind"], *([i / 2, i / 3, i / 7, "ab"[i % 2]] for i in range(30))])).train) == 30


def test_doubts_name_the_flag_that_settles_them(read):
    thousands = "x;label\n" + "".join(f"{i % 9 + 1},{i % 7}00;{'ab'[i % 2]}\n" for i in range(30))
    with pytest.raises(InputError, match=r"line 2.*1,000.*--decimal"):
        read(thousands)
    assert inputs_of(read(thousands, decimal=",").train)[1, 0] == np.float32(2.1)
    assert inputs_of(read(thousands, decimal=".").train)[1, 0] == 2100
    lone = "0.5,rare\n" + "".join(f"{i / 3},{'ab'[i % 2]}\n" for i in range(30))
    with pytest.raises(InputError, match="--header or --no-header"):
        read(lone)
    assert [len(read(lone, header=header).train) for header in (True, False)] == [30, 31]
    with pytest.raises(InputError, match=r"--label one of: 'town' \(3 values\), 'paid'"):
        read(CLEAN.replace("label", "paid"))


@pytest.mark.parametrize(
    "labels", ["1 2 3", "-1 1", "0 5 100", "1.0 2.0", "yes no", "-100 0", "007 08", "+ -", "None x"]
)
def test_labels_keep_their_spelling(read, labels):
    cells = labels.split() * 10
    splits = read(as_csv([["x", "label"], *([i / 2, cell] for i, cell in enumerate(cells))]))
    assert splits.train.labels.astype(str).tolist() == cells


def test_later_files_get_the_training_spelling(read, save):
    encoding = read("x,label\n0.5,1\n1.5,2\n2.5,1.0\n3.5,1\n").encoding
    assert read_to_score(save("X,Label\n1,2.0\n2,1.00\n"), encoding).labels.tolist() == [2, 1]


def test_an_alphabet_keeps_both_cases(read):
    splits = read(as_csv([["x", "label"], *([i / 2, letter] for i, letter in enumerate("abcdeABCDE" * 2))]))
    assert len(set(splits.train.labels)) == 10


def test_rows_without_a_label_are_named(read, caplog):
    assert len(read(CLEAN + "1,2,Malmö,\n1,2,Malmö,NA\n").train) == 24
    assert "2 rows with no label, on line 26, 27" in caplog.text


def test_prediction_copes_with_gaps_new_categories_and_another_order(trained, save, caplog):
    samples = read_to_predict(save("Town,extra,Depth,Body Mass\nOslo,a,,5\n malmö,b,NA,?\n"), trained)
    np.testing.assert_array_equal(inputs_of(samples), [[5, np.nan, 0, 0, 0], [np.nan, np.nan, 0, 0, 1]])
    assert "Oslo" in caplog.text


@pytest.mark.parametrize("row", ["7,1.5,Köln", "7,1.5,Köln,no", "7,1.5,Köln,", "7;1,5;Köln"])
def test_one_bare_row_is_predicted(trained, save, row):
    assert inputs_of(read_to_predict(save(row), trained))[:].tolist() == [[7, 1.5, 1, 0, 0]]


def test_a_lone_column_keeps_its_decimal_commas(read, save):
    encoding = read("x;label\n0,5;1\n1,5;0\n2,5;1\n").encoding
    assert inputs_of(read_to_predict(save("x\n3,5\n4,5\n"), encoding)).tolist() == [[3.5], [4.5]]


def test_quotes_between_tabs_may_be_plain_text(read):
    assert read('x\tlabel\n0.5\t"Big" one\n1.5\tsmall\n').train.labels.tolist() == ['"Big" one', "small"]


def test_a_missing_column_is_named(trained, save):
    with pytest.raises(InputError, match=r"lacks columns.*'depth'"):
        read_to_predict(save("body_mass,town\n1,Köln\n"), trained)


def test_ids_are_left_out_and_name_the_predictions(read, save, caplog):
    random = np.random.default_rng(0)
    weights = random.choice(5000, 40, replace=False)
    rows = [[i, f"P{i}", 900 + 3 * i, weights[i], 7, i // 20] for i in range(40)]
    content = as_csv([["", "patient", "record_id", "weight", "fixed", "label"], *rows])
    splits = read(content)
    assert inputs_of(splits.train)[:, 0].tolist() == weights.tolist()
    assert splits.encoding.input_shape == (1,)
    assert "'record_id' (an id), 'fixed' (constant)" in caplog.text
    assert names_of(read_to_predict(save(content), splits.encoding))[:2] == ["900", "903"]
    assert inputs_of(read(content, use=("Record ID",), ignore=("weight",)).train)[:2].tolist() == [[900], [903]]


@pytest.mark.parametrize(
    ("content", "hints", "cause"),
    [
        (CLEAN, {"label": "depth", "task": "classification"}, "'depth' holds continuous values"),
        (CLEAN, {"label": "colour"}, "no column 'colour'.*body_mass"),
        (CLEAN, {"encoding": "rot13"}, "--encoding rot13 is unknown"),
        (CLEAN, {"separator": "::"}, "--separator takes one character"),
        (CLEAN, {"kind": "audio"}, "cannot be read as audio"),
        (CLEAN + "1,2\n", {}, "line 26 has 2 cells where 4"),
        (CLEAN + "1,2,Le Havre, port,no\n", {}, "line 26 has 5 cells where 4"),
        (CLEAN + '1,2,"Malmö,no\n1,2,Köln,no\n', {}, "line 26: a quoted cell"),
        (CLEAN + "1,about 2,Köln,no\n", {}, "line 26, column 'depth'.*'about 2'"),
        ("x,label\nsome,a\n" + "".join(f"{i / 3},{'ab'[i % 2]}\n" for i in range(20)), {}, "line 2.*'some'"),
        (CLEAN.replace("yes", "no"), {}, "only one class"),
        (as_csv([HEADER]), {}, "no rows of data"),
        ("", {}, "is empty"),
        ("<html>Not found</html>", {}, "web page"),
        (bytes(range(256)), {}, "binary data"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_bad_input_is_refused_with_its_cause(read, content, hints, cause):
    with pytest.raises(InputError, match=cause):
        read(content, **hints)


@pytest.mark.parametrize(("module", "limit"), [(text, "MAX_TEXT_BYTES"), (table, "MAX_CELLS")])
def test_limits_hold(read, monkeypatch, module, limit):
    monkeypatch.setattr(module, limit, 50)
    with pytest.raises(InputError, match="limit"):
        read(CLEAN)


def test_a_workbook_is_read_from_the_sheet_with_the_data(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes on the survey"])
    sheet = book.create_sheet("Spring")
    for row in [["Survey"], [], HEADER, *([float(mass), depth, *rest] for mass, depth, *rest in ROWS)]:
        sheet.append([None, *row])
    book.save(tmp_path / "a.xlsx")
    np.testing.assert_array_equal(inputs_of(read_splits(tmp_path / "a.xlsx").train), INPUTS)
    book.copy_worksheet(sheet).title = "Autumn"
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(InputError, match=r"Spring, Autumn.*--sheet"):
        read_splits(tmp_path / "a.xlsx")
    encoding = read_splits(tmp_path / "a.xlsx", sheet="autumn").encoding
    assert read_to_score(tmp_path / "a.xlsx", encoding).labels.tolist() == LABELS


def test_a_damaged_workbook_is_refused(save):
    with pytest.raises(InputError, match="cannot be read as an Excel workbook"):
        read_splits(save(b"PK\3\4 cut off", "a.xlsx"))


@pytest.mark.parametrize(
    "change", [{"input_shape": [9]}, {"features": []}, {"columns": "x"}, {"dialect": {"decimal": "x"}}]
)
def test_a_damaged_stored_encoding_is_noticed(trained, change):
    with pytest.raises((ValueError, TypeError, LookupError)):
        reloaded(trained, **change)


@given(st.decimals(-(10**9), 10**9, places=2), st.sampled_from([",.", ".,", " ,", "'."]))
def test_numbers_survive_any_marks(number, marks):
    assert parse_number(f"{number:,f}".translate(str.maketrans(",.", marks)), marks[1]) == float(number)


@given(content=st.text('ab1.,;\t "\n#-', max_size=60) | st.builds(lambda n: CLEAN[:n], st.integers(0, len(CLEAN))))
def test_any_text_is_read_or_refused(tmp_path_factory, content):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_bytes(content.encode())
    for kind in ("table", "signal"):
        try:
            splits = read_splits(path, kind=kind)
        except InputError:
            continue
        assert inputs_of(splits.train).shape == (len(splits.train.labels), *splits.encoding.input_shape)


@pytest.mark.parametrize(
    ("name", "shape", "classes"),
    [("penguins", (344, 10), 3), ("penguins-raw", (344, 30), 3), ("winequality-red", (1599, 11), 6)],
)
def test_real_tables_need_no_flags(shared_data, name, shape, classes):
    train = read_splits(shared_data / "tables" / f"{name}.csv").train
    assert (inputs_of(train).shape, len(set(train.labels))) == (shape, classes)


RATED = "id,rating,a,b,label\n" + "".join(
    f"P {i},{['Good', 'Average', 'Poor'][i % 3]},{i / 7},{i / 3},{'ny'[i % 2]}\n" for i in range(24)
)


@pytest.mark.parametrize("header", ["id,rating,a,b\n", ""])
@pytest.mark.parametrize("row", ["P 3,,,", "#3,,,", "-,-,-,-", ",Average,0.9,1", "Total,Good,1,2"])
@pytest.mark.parametrize("place", [0, 1, 2])
def test_a_row_that_could_be_data_is_predicted(read, save, header, row, place):
    rows = ["P 1,Good,0.1,1", "P 2,Poor,1.0,2"]
    rows.insert(place, row)
    encoding = read(RATED).encoding
    assert len(read_to_predict(save(header + "\n".join(rows)), encoding)) == 3


def test_a_category_called_average_is_no_total_in_training(read):
    assert len(read(RATED + ",average,1,2,y\n").train) == 25


def test_a_header_of_only_the_needed_categories_is_a_header(read, save):
    rows = "".join(f"{i},n{i},7,{'SM'[i % 2]},{['red', 'blue'][i % 3 > 0]},{'ny'[i % 2]}\n" for i in range(24))
    encoding = read("id,name,fixed,size,colour,label\n" + rows).encoding
    assert inputs_of(read_to_predict(save("colour,size\nred,S\nblue,M\n"), encoding))[:].tolist() == [
        [0, 1, 0, 1],
        [1, 0, 1, 0],
    ]


@pytest.mark.parametrize("offset", [0, 1_700_000_000])
def test_a_large_offset_is_taken_off_before_float32(read, save, offset):
    content = "a,b,label\n" + "".join(f"{offset + i % 2 * 20 + i % 3},{i / 7},{i % 2}\n" for i in range(24))
    splits = read(content)
    taken_off = splits.encoding.origin.features[0].offset
    assert bool(taken_off) == bool(offset)
    for samples in (splits.train, read_to_predict(save(content), splits.encoding)):
        assert (inputs_of(samples)[:4, 0].astype(float) + taken_off - offset).tolist() == [0, 21, 2, 20]


def test_fractions_may_be_labels_and_a_late_slip_is_found(save):
    rows = [f"{i / 7:.4f},{['0.5', '1.5', '2.0'][i % 3]}" for i in range(300)]
    rows[200] = "NA,2.0"
    for blank_lines in range(5):
        train = read_splits(save("\n".join(["x,stars", *rows, *[""] * blank_lines]))).train
    assert train.labels.tolist() == ["0.5", "1.5", "2.0"] * 100
    np.testing.assert_array_equal(inputs_of(train)[199:202, 0], np.float32([28.4286, np.nan, 28.7143]))
    with pytest.raises(InputError, match=r"line 302, column 'x': expected a number, but found '1O.5'"):
        read_splits(save("\n".join(["x,stars", *rows, "1O.5,0.5"])))
