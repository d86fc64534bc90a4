"""Everything in a folder is accounted for, and the advice in an error works."""

import json
import re

import numpy as np
import pytest
from data_sets import inputs_of, read_divided, read_splits, reloaded
from media import levels, write_pictures

from fulltilt.errors import InputError
from fulltilt.kinds.reading import read_to_score

IN_FOLDERS = [f"{label}/{label}{number}.png" for label in ("cat", "dog") for number in range(4)]


def test_a_table_of_the_same_name_in_each_split_with_one_hot_columns(tmp_path):
    files = {"train": "abcd", "valid": "ef", "test": "gh"}
    write_pictures(tmp_path, [f"{split}/{name}.png" for split, names in files.items() for name in names])
    for split, names in files.items():
        rows = (f"{name}.png, {1 - place % 2}, {place % 2}" for place, name in enumerate(names))
        (tmp_path / split / "_classes.csv").write_text("\n".join(["filename, cat, dog", *rows]))
    splits = read_splits(tmp_path)
    assert levels(splits.train) == [("cat", 0), ("cat", 2), ("dog", 1), ("dog", 3)]
    assert (levels(splits.val), levels(splits.test)) == ([("cat", 4), ("dog", 5)], [("cat", 6), ("dog", 7)])


def test_labels_in_names_beside_masks(tmp_path, caplog):
    names = [f"{breed}_{number}" for breed in ("Bengal", "great_dane") for number in (1, 2)]
    write_pictures(tmp_path, [f"{folder}/{name}.png" for folder in ("images", "annotations/trimaps") for name in names])
    with pytest.raises(InputError, match="--label-from"):
        read_splits(tmp_path)
    splits = read_splits(tmp_path, label_from=r"([^/]+)_\d+\.png")
    expected = [("Bengal", 0), ("Bengal", 1), ("great_dane", 2), ("great_dane", 3)]
    assert levels(splits.train) == levels(read_to_score(tmp_path, reloaded(splits.encoding))) == expected
    assert "left out 4 masks" in caplog.text


@pytest.mark.parametrize(
    ("pattern", "words"), [("(fox)", "matches no path"), ("(", "no regular"), ("(cat)[01]", "only 2 of 8")]
)
def test_a_pattern_must_label_most_files(tmp_path, pattern, words):
    with pytest.raises(InputError, match=words):
        read_splits(write_pictures(tmp_path, IN_FOLDERS), label_from=pattern)


def test_the_pattern_that_is_offered_for_numbered_trials_works(tmp_path):
    write_pictures(tmp_path, [f"{trial}/{n}.png" for trial in ("walk_1", "walk_2", "run_3", "run_4") for n in "12"])
    with pytest.raises(InputError) as refusal:
        read_splits(tmp_path)
    pattern = re.search("--label-from '(.+?)'", str(refusal.value))[1]
    assert read_splits(tmp_path, label_from=pattern).train.labels.tolist() == ["run"] * 4 + ["walk"] * 4


@pytest.mark.parametrize("person", ["patient_{}", "{}00"])
def test_folders_of_people_are_not_taken_for_classes(tmp_path, person):
    write_pictures(
        tmp_path, [f"{person.format(n)}/{label}/1.png" for n in (88, 89, 93) for label in ("clear", "tumour")]
    )
    with pytest.raises(InputError, match="may be people") as refusal:
        read_splits(tmp_path)
    pattern = re.search("--label-from '(.+?)'", str(refusal.value))[1]
    assert set(read_splits(tmp_path, label_from=pattern).train.labels) == {"clear", "tumour"}


def test_lists_that_divide_the_files_in_several_ways_are_not_merged(tmp_path):
    write_pictures(tmp_path, IN_FOLDERS)
    for number in (1, 2):
        (tmp_path / f"test{number}.txt").write_text(f"cat/cat0.png\ndog/dog{number}.png\n")
    with pytest.raises(InputError, match=r"test1\.txt and test2\.txt"):
        read_splits(tmp_path)
    (tmp_path / "test2.txt").unlink()
    (tmp_path / "train.txt").write_text("\n".join(IN_FOLDERS))
    assert levels(read_splits(tmp_path).test) == [("cat", 0), ("dog", 5)]


def test_a_row_for_each_box_asks_for_the_task(tmp_path):
    write_pictures(tmp_path, [f"{number}.png" for number in range(12)])
    rows = (f"{number // 2}.png,{'abc'[number % 3]}" for number in range(24))
    (tmp_path / "boxes.csv").write_text("\n".join(["filename,class", *rows]))
    with pytest.raises(InputError, match="--task multi-label"):
        read_splits(tmp_path)
    assert read_splits(tmp_path, task="multi-label").train.labels[0] == "a\nb\n"


def test_numbers_with_spaces_in_one_cell_do_not_make_space_the_separator(tmp_path):
    rows = (f"{row % 2},{' '.join(str(row + n) for n in range(60))}" for row in range(40))
    (path := tmp_path / "faces.csv").write_text("\n".join(["emotion,pixels", *rows]))
    with pytest.raises(InputError, match="no column to learn from"):
        read_splits(path, label="1")


def test_json_lines_label_the_files(tmp_path):
    write_pictures(tmp_path, [f"train/{name}.png" for name in "abcd"])
    rows = ({"file_name": f"{name}.png", "label": "xy"[place // 2]} for place, name in enumerate("abcd"))
    (tmp_path / "train/metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert levels(read_splits(tmp_path).train) == [("x", 0), ("x", 1), ("y", 2), ("y", 3)]


def test_a_json_file_that_names_the_pictures_is_not_passed_over(tmp_path):
    images = [{"id": place, "file_name": name} for place, name in enumerate(IN_FOLDERS)]
    (write_pictures(tmp_path, IN_FOLDERS) / "coco.json").write_text(json.dumps({"images": images, "annotations": []}))
    with pytest.raises(InputError, match=r"coco\.json names these pictures.*--label folder"):
        read_splits(tmp_path)
    assert len(read_splits(tmp_path, label="folder").train) == 8


def test_a_table_of_few_of_the_pictures_stops_until_it_is_the_data(tmp_path):
    write_pictures(tmp_path, [f"{number}.png" for number in range(12)])
    (tmp_path / "labels.csv").write_text("file,label\n0.png,a\n1.png,b\n2.png,a\n")
    with pytest.raises(InputError, match=r"only 3 of 12 pictures.*labels\.csv as the data"):
        read_splits(tmp_path)
    assert len(read_splits(tmp_path / "labels.csv").train) == 3


def test_a_table_of_missing_files_is_not_learned_from(tmp_path):
    (tmp_path / "t").mkdir()
    (path := tmp_path / "t/t.csv").write_text(
        "file,fold,label\n" + "".join(f"{n}.wav,{n % 3},{n % 2}\n" for n in range(30))
    )
    with pytest.raises(InputError, match="--kind table"):
        read_splits(path)
    assert read_splits(path, kind="table").train.shape == (1,)


@pytest.mark.parametrize("header", ["Input,Label", "My labels\n\ninput,label", "path,species"])
def test_a_table_may_give_whole_paths_to_files_anywhere(tmp_path, header):
    write_pictures(tmp_path / "pictures", IN_FOLDERS)
    (path := tmp_path / "far/from/them/t.csv").parent.mkdir(parents=True)
    path.write_text("\n".join([header, *(f"{tmp_path / 'pictures' / name},{name[0]}" for name in IN_FOLDERS)]))
    assert levels(read_splits(path).train) == list(zip("ccccdddd", range(8), strict=True))


def test_labels_and_subjects_in_files_of_their_own(tmp_path):
    values, rows = np.random.default_rng(0).normal(size=(130, 5)).round(3), np.arange(130)
    for split, part in [("train", slice(100)), ("test", slice(100, None))]:
        (tmp_path / split).mkdir()
        for name, cells in {"X": values, "y": rows % 3 + 1, "subject": rows // 10}.items():
            np.savetxt(tmp_path / split / f"{name}_{split}.txt", cells[part], "%g")
    splits = read_splits(tmp_path)
    np.testing.assert_allclose(inputs_of(splits.test), values[100:], rtol=1e-6)
    assert splits.test.labels.tolist() == (rows[100:] % 3 + 1).tolist()
    assert read_divided(tmp_path).caveat("test") == []
    assert len(set(read_divided(tmp_path, group="subject").held_out["val"].manifest.groups)) == 2
    np.savetxt(tmp_path / "train/y_train.txt", rows[:97] % 3, "%g")
    with pytest.raises(InputError, match=r"y_train\.txt has 97 lines, but .*X_train\.txt has 100"):
        read_splits(tmp_path)


def test_a_file_of_labels_is_matched_by_its_ids(tmp_path):
    (tmp_path / "train_values.csv").write_text("id,x\n" + "".join(f"{n},{n / 8}\n" for n in range(30)))
    (tmp_path / "train_labels.csv").write_text(
        "id,state\n" + "".join(f"{n},{'ab'[n < 10]}\n" for n in range(29, -1, -1))
    )
    assert read_splits(tmp_path).train.labels.tolist() == ["b"] * 10 + ["a"] * 20


def test_inputs_and_labels_in_two_npy_files(tmp_path):
    np.save(tmp_path / "X.npy", values := np.arange(24.0).reshape(6, 4))
    np.save(tmp_path / "y.npy", [0, 1] * 3)
    train = read_splits(tmp_path).train
    assert (inputs_of(train).tolist(), train.labels.tolist()) == (values.tolist(), [0, 1] * 3)


def test_shards_of_a_text_table_are_joined_by_the_columns_names(tmp_path):
    (tmp_path / "part-0.csv").write_text("x,label\n0.5,a\n1.5,b\n")
    (tmp_path / "part-1.csv").write_text("label,x\na,2.5\nb,3.5\n")
    (tmp_path / "part-00.csv").write_text("x,label\n")
    assert inputs_of(read_splits(tmp_path).train)[:, 0].tolist() == [0.5, 1.5, 2.5, 3.5]
    (tmp_path / "part-2.csv").write_text("z,label\n0.5,a\n")
    with pytest.raises(InputError, match=r"part-2\.csv has other columns"):
        read_splits(tmp_path)
