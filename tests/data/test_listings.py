"""Pictures and clips whose labels and splits stand in tables and lists, in the layouts of well-known data sets."""

import logging
from pathlib import Path

import pytest
from data_sets import inputs_of, names_of, read_splits, reloaded
from media import levels, write_picture, write_pictures, write_tone

from fulltilt.errors import InputError
from fulltilt.kinds.reading import read_to_predict, read_to_score

LABELS = ["cat", "dog"] * 6
WANTED = sorted(zip(LABELS, range(12), strict=True))


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "fulltilt")
    monkeypatch.chdir(tmp_path)


def write_rows(name, *rows):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text("\n".join(rows) + "\n", encoding="utf-8")
    return Path(name)


def pets(
    file="set/images/p{i}.png", cell="p{i}.png", table="set/labels.csv", header="file,label", row="{cell},{label}"
):
    """Each picture's grey level is its number."""
    write_pictures(Path(), [file.format(i=i, fold=i % 3 + 1, label=label) for i, label in enumerate(LABELS)])
    values = [{"i": i, "fold": i % 3 + 1, "label": label} for i, label in enumerate(LABELS)]
    return write_rows(
        table, *filter(None, [header]), *(row.format(cell=cell.format(**each), **each) for each in values)
    )


def read(path="set", **hints):
    return read_splits(Path(path), **hints)


LAYOUTS = {
    "names": {},
    "no endings": {"cell": "p{i}"},
    "numbers": {"file": "set/train/{i}.png", "cell": "{i}", "header": "id,label"},
    "paths": {"cell": "images/p{i}.png"},
    "another computer's paths": {"cell": "C:\\Data\\Images\\P{i}.JPG"},
    "beside the files": {"file": "set/p{i}.png"},
    "no header": {"header": None},
    "spaces": {"table": "set/labels.txt", "header": None, "row": "{cell} {label}"},
    "any name for the label": {"header": "Bild;Tier", "row": "{cell};{label}"},
    "row numbers too": {
        "file": "set/x/{i}.png",
        "cell": "{i}.png",
        "header": ",file,class",
        "row": "{i},{cell},{label}",
    },
    "folds": {
        "file": "set/audio/fold{fold}/p{i}.png",
        "table": "set/metadata/clips.csv",
        "header": "slice_file_name,fold,classID,class",
        "row": "{cell},{fold},{fold},{label}",
    },
    "parts": {"file": "set/HAM_images_part_{fold}/p{i}.png", "cell": "p{i}"},
    "class folders that agree": {"file": "set/{label}/p{i}.png"},
}


@pytest.mark.parametrize("gives_the_table", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_table_labels_the_files(layout, gives_the_table):
    table = pets(**LAYOUTS[layout])
    splits = read(table if gives_the_table else "set")
    assert (sorted(levels(splits.train)), splits.val, splits.test) == (WANTED, None, None)
    encoding = reloaded(splits.encoding)
    assert sorted(levels(read_to_score(Path("set"), encoding))) == WANTED
    assert sorted(levels(read_to_score(table, encoding))) == WANTED
    assert inputs_of(read_to_predict(table, encoding))[:, 0, 0, 0].tolist() == list(range(12))


def test_a_table_of_clips_is_not_learned_in_their_place():
    rows = [f"c{i}.wav,{i % 2},{label},{i % 5}" for i, label in enumerate(LABELS)]
    table = write_rows("esc/meta/esc.csv", "filename,target,category,take", *rows)
    with pytest.raises(InputError, match=r"names files such as c11.wav, which are not in its folder.*--kind table"):
        read(table)
    for i in range(12):
        write_tone(Path(f"esc/audio/c{i}.wav"), seconds=0.1)
    assert (read(table).encoding.kind, read(table, kind="table").encoding.kind) == ("audio", "table")
    assert set(read(table, label="category").train.labels) == {"cat", "dog"}


@pytest.mark.parametrize(("column", "values"), [("Usage", ["Training", "PublicTest"]), ("is_test", ["False", "True"])])
def test_a_split_column_is_honoured(column, values):
    pets()
    write_rows("set/labels.csv", f"file,{column},label", *(f"p{i},{values[i > 8]},{x}" for i, x in enumerate(LABELS)))
    splits = read()
    assert (len(splits.train), sorted(level for _, level in levels(splits.test))) == (9, [9, 10, 11])


@pytest.mark.parametrize("path", ["set", "set/train.csv"])
def test_each_splits_table_finds_its_own_files_among_those_of_one_name(path):
    write_pictures(Path("set"), [f"{split}_images/{i}.png" for split in ("train", "test") for i in range(6)])
    for split in ("train", "test"):
        write_rows(f"set/{split}.csv", "id,label", *(f"{i},{LABELS[i]}" for i in range(6)))
    write_rows("set/sample_submission.csv", "id,label", *(f"{i},cat" for i in range(6)))
    splits = read(path)
    assert sorted(levels(splits.train) + levels(splits.test)) == WANTED
    assert min(level for _, level in levels(splits.test)) == 6


def test_files_of_one_name_are_told_apart_by_a_column_or_refused():
    write_pictures(Path("set"), [f"fold{i // 4 + 1}/{i % 4}.png" for i in range(12)])
    write_rows("set/t.csv", "file,fold,label", *(f"{i % 4}.png,{i // 4 + 1},{x}" for i, x in enumerate(LABELS)))
    assert sorted(levels(read().train)) == WANTED
    write_rows("set/t.csv", "file,label", *(f"{i % 4}.png,{label}" for i, label in enumerate(LABELS)))
    with pytest.raises(InputError, match=r"t.csv, line 2: '0.png' could be fold1/0.png or fold2/0.png"):
        read()


def test_missing_and_unlisted_files_are_named(caplog):
    pets()
    Path("set/images/p3.png").rename("set/images/stray.png")
    assert len(read().train) == 11
    assert "names but are missing: p3.png" in caplog.text
    assert "with no label: images/stray.png" in caplog.text


def test_folds_are_never_classes_unless_the_user_says_so():
    write_pictures(Path("set"), [f"fold{i % 2 + 1}/{i}.png" for i in range(4)])
    with pytest.raises(InputError, match=r"fold1, fold2 look like parts.*--label folder"):
        read()
    splits = read(label="folder")
    assert set(read_to_score(Path("set"), splits.encoding).labels) == set(splits.train.labels) == {"fold1", "fold2"}


def test_classes_inside_folds_are_joined():
    write_pictures(Path("set"), [f"fold_{i % 3}/{label}/{i}.png" for i, label in enumerate(LABELS)])
    assert sorted(levels(read().train)) == WANTED


def test_folders_and_a_table_that_disagree_need_a_flag():
    pets(file="set/camera {fold}/p{i}.png")
    with pytest.raises(InputError, match="Choose with --label 'label' or --label folder"):
        read()
    assert sorted(levels(read(label="label").train)) == WANTED
    assert len(set(read(label="folder").train.labels)) == 3


def test_a_table_of_other_facts_is_a_rival_to_the_folders():
    pets(file="set/{label}/p{i}.png", header="file,width", row="{cell},{fold}")
    with pytest.raises(InputError, match="--label 'width' or --label folder"):
        read()
    assert sorted(levels(read(label="folder").train)) == WANTED


def test_lists_give_the_splits_and_background_noise_is_no_class():
    write_pictures(
        Path("set"), [*(f"{label}/s{i // 2}.png" for i, label in enumerate(LABELS)), "_background_noise_/a.png"]
    )
    write_rows("set/validation_list.txt", "cat/s0.png", "dog/s0.png")
    write_rows("set/testing_list.txt", "dog/s1.png")
    splits = read()
    assert (len(splits.train), levels(splits.val), levels(splits.test)) == (9, [("cat", 0), ("dog", 1)], [("dog", 3)])
    assert levels(read_to_score(Path("set"), splits.encoding)) == [("dog", 3)]
    write_rows("set/meta/train.txt", "cat/s4", "dog/s5")
    assert levels(read().train) == [("cat", 8), ("dog", 11)]


def test_groups_come_from_a_column_or_from_the_files_names():
    pets(file="set/x/p{i}_s{fold}.png", cell="p{i}_s{fold}", header="file,who,label", row="{cell},{fold},{label}")
    for group in ("who", r"_s(\d)"):
        train = read(group=group).train
        assert train.manifest.groups.tolist() == [str(level % 3 + 1) for _, level in levels(train)]
    with pytest.raises(InputError, match=r"does not match x/p0_s1.png"):
        read(group="speaker")
    with pytest.raises(InputError, match="neither a column nor a regular expression"):
        read(group="(")


@pytest.mark.parametrize("plots", [[f"{number}.png" for number in range(12)], ["cat.png", "dog.png"]])
def test_a_table_whose_values_match_some_plots_stays_a_table(plots):
    write_pictures(Path("set/plots"), plots)
    rows = (f"{i},{i % 10},{i * i % 7}.5,{LABELS[i % 2]}" for i in range(36))
    assert read(write_rows("set/t.csv", "id,rating,x,label", *rows)).encoding.kind == "table"


def test_masks_of_the_same_names_are_not_taken_for_the_pictures():
    table = pets(cell="p{i}", table="set/annotations/trainval.csv")
    for i in range(12):
        write_picture(Path(f"set/annotations/trimaps/p{i}.png"), 200)
    assert sorted(levels(read(table).train)) == WANTED


def test_a_table_labels_a_flat_test_folder_beside_class_folders():
    write_pictures(Path("set"), ["Train/0/a.png", "Train/1/b.png", "Test/c.png", "Test/d.png"])
    write_rows("set/Test.csv", "Roi.X1,ClassId,Path", "0,1,Test/c.png", "1,0,Test/d.png")
    splits = read()
    assert levels(splits.test) == levels(read_to_score(Path("set"), splits.encoding)) == [("1", 2), ("0", 3)]


def birds(split_rows, name="train_test_split.txt"):
    files = [f"{label}/p{i}.png" for i, label in enumerate(LABELS)]
    write_pictures(Path("set/images"), files)
    write_rows("set/images.txt", *(f"{i + 1} {file}" for i, file in enumerate(files)))
    write_rows("set/image_class_labels.txt", *(f"{i + 1} {i % 2 + 1}" for i in range(12)))
    write_rows(f"set/{name}", *split_rows)


def numbers_in(samples):
    return sorted(int(Path(name).stem[1:]) for name in names_of(samples))


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("train_test_split.txt", [f"{i + 1} {int(i < 8)}" for i in reversed(range(12))]),
        ("train_test_split.txt", [f"p{i} {int(i < 8)}" for i in range(12)]),
        ("splits.csv", ["id,set", *(f"{i + 1},{'train' if i < 8 else 'test'}" for i in range(12))]),
        ("test.txt", [f"{LABELS[i]}/p{i}.png {LABELS[i]}" for i in range(8, 12)]),
    ],
    ids=["ids and flags", "names and flags", "ids and words", "a table for the test split"],
)
def test_a_table_divides_class_folders_into_splits(name, rows):
    birds(rows, name)
    splits = read()
    assert (numbers_in(splits.train), numbers_in(splits.test)) == (list(range(8)), [8, 9, 10, 11])
    assert numbers_in(read_to_score(Path("set"), splits.encoding)) == [8, 9, 10, 11]
    assert numbers_in(read_to_predict(Path("set"), splits.encoding)) == [8, 9, 10, 11]


@pytest.mark.parametrize(
    ("name", "flags"),
    [("partition.txt", "000011112222"), ("train_test_split.txt", "000000000011"), ("split.json", "111111110000")],
)
def test_a_split_file_that_is_not_understood_gets_a_warning(caplog, name, flags):
    birds([f"{i + 1} {flag}" for i, flag in enumerate(flags)], name)
    assert len(read().train) == 12
    assert f"the splits in {name} are not used" in caplog.text


def test_predict_takes_the_test_list():
    write_pictures(Path("set"), [f"{label}/p{i}.png" for i, label in enumerate(LABELS)])
    write_rows("set/validation_list.txt", "cat/p0.png")
    encoding = read().encoding
    assert len(read_to_predict(Path("set"), encoding)) == 12
    write_rows("set/testing_list.txt", "dog/p3.png", "cat/p2.png")
    assert names_of(read_to_predict(Path("set"), encoding)) == ["set/cat/p2.png", "set/dog/p3.png"]


def test_a_list_for_both_training_and_validation_is_for_training():
    pets()
    write_rows("set/train_val_list.txt", *(f"p{i}.png" for i in range(8)))
    write_rows("set/test_list.txt", *(f"p{i}.png" for i in range(8, 12)))
    assert numbers_in(read().train) == list(range(8))
