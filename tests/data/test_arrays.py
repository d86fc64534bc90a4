import numpy as np
import pytest
from data_sets import inputs_of, read_splits, reloaded
from scipy.io import savemat

from fulltilt.data.formats import arrays as array_files
from fulltilt.errors import InputError
from fulltilt.kinds.reading import read_to_predict, read_to_score

IMAGES = np.random.default_rng(0).integers(0, 256, (12, 3, 8, 10), dtype=np.uint8)
ROWS = np.random.default_rng(0).normal(size=(12, 5)).astype(np.float32)
LABELS = np.arange(12) % 3


@pytest.fixture
def npz(tmp_path):
    def write(**arrays):
        np.savez(tmp_path / "data.npz", **arrays)
        return tmp_path / "data.npz"

    return write


@pytest.mark.parametrize(("x", "y"), [("X", "y"), ("data", "labels"), ("arr_0", "arr_1"), ("values", "kind")])
@pytest.mark.parametrize("labels", [LABELS, LABELS[:, None].astype(float), np.eye(3)[LABELS], LABELS.astype("S")])
def test_usual_names_and_forms_of_labels(npz, x, y, labels):
    splits = read_splits(npz(**{x: ROWS, y: labels}))
    np.testing.assert_array_equal(inputs_of(splits.train), ROWS)
    assert (splits.encoding.kind, splits.train.labels.tolist()) == ("table", LABELS.tolist())


@pytest.mark.parametrize("pattern", ["{role}_{split}", "{split}{role}", "{split}_set_{role}"])
def test_splits_are_found_by_name(npz, pattern):
    counts = {"train": 12, "valid": 6, "test": 4}
    parts = {"x": ROWS, "Y": LABELS}
    path = npz(**{pattern.format(role=r, split=s): parts[r][:n] for s, n in counts.items() for r in parts})
    splits = read_splits(path)
    assert [len(splits.train), len(splits.val), len(splits.test)] == [12, 6, 4]
    assert len(read_to_score(path, splits.encoding)) == 4


@pytest.mark.parametrize(
    ("found", "kind", "shape"),
    [
        ((8, 10), None, (1, 8, 10)),
        ((8, 10, 3), None, (3, 8, 10)),
        ((3, 8, 10), None, (3, 8, 10)),
        ((50, 6), None, (6, 50)),
        ((50, 1), None, (1, 50)),
        ((), None, (1,)),
        ((64,), "image", (1, 8, 8)),
        ((64,), "signal", (1, 64)),
        ((8, 10), "table", (80,)),
    ],
)
def test_the_kind_follows_from_the_shape(npz, found, kind, shape):
    inputs = np.random.default_rng(0).random((12, *found))
    splits = read_splits(npz(x=inputs, y=LABELS), kind=kind)
    assert inputs_of(splits.train).shape == (12, *shape)
    np.testing.assert_array_equal(inputs_of(read_to_predict(npz(x=inputs), splits.encoding)), inputs_of(splits.train))
    np.testing.assert_array_equal(
        inputs_of(read_to_predict(npz(x=inputs[0]), splits.encoding)), inputs_of(splits.train)[:1]
    )


def test_matlab_keeps_samples_last_and_counts_from_one(tmp_path):
    savemat(tmp_path / "a.mat", {"X": IMAGES.transpose(2, 3, 1, 0), "T": np.eye(3)[LABELS].T})
    splits = read_splits(tmp_path / "a.mat")
    np.testing.assert_array_equal(inputs_of(splits.train), IMAGES)
    np.testing.assert_array_equal(inputs_of(read_to_predict(tmp_path / "a.mat", splits.encoding)), IMAGES)
    assert splits.train.labels.tolist() == (LABELS + 1).tolist()


def test_matlab_structs_and_cells_of_text(tmp_path):
    names = np.array(["cat", "horse", "ox"], dtype=object)[LABELS]
    savemat(tmp_path / "a.mat", {"train": {"x": ROWS, "y": names}, "test": {"x": ROWS[:4], "y": names[:4]}})
    splits = read_splits(tmp_path / "a.mat")
    assert (splits.train.labels.tolist(), len(splits.test)) == (names.tolist(), 4)


def test_matlab_v73(tmp_path):
    h5py = pytest.importorskip("h5py")
    with h5py.File(tmp_path / "a.mat", "w", userblock_size=512) as file:
        file["X"], file["y"] = IMAGES.transpose(2, 3, 1, 0).T, LABELS[None].astype(float)
    with (tmp_path / "a.mat").open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")
    np.testing.assert_array_equal(inputs_of(read_splits(tmp_path / "a.mat").train), IMAGES)


def test_the_chosen_labels_are_also_scored(npz):
    path = npz(x=ROWS, y=LABELS, coarse=LABELS // 2)
    assert read_to_score(path, read_splits(path, label="coarse").encoding).labels.max() == 1


def test_objects_are_never_unpickled(npz, tmp_path):
    class Marker:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    with pytest.raises(InputError, match="Objects are never loaded"):
        read_splits(npz(x=ROWS, y=np.array([Marker()] * 12)))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"x": ROWS, "y": LABELS[:7]}, r"shape \(12, 5\) and its labels \(7,\)"),
        ({"x": ROWS, "y": ROWS[:, :2]}, "Give one label"),
        ({"x": ROWS, "y": np.where(LABELS, LABELS, np.nan)}, "label is missing at index 0, 3"),
        ({"x": ROWS, "a": LABELS, "b": LABELS}, "--label NAME"),
        ({"x": ROWS * 1j, "y": LABELS}, "real numbers"),
        ({"x": IMAGES * np.nan, "y": LABELS}, "NaN or infinite pixels"),
    ],
)
def test_bad_arrays_are_refused(npz, arrays, cause):
    with pytest.raises(InputError, match=cause):
        read_splits(npz(**arrays))


@pytest.mark.parametrize("name", ["a.npz", "a.mat"])
def test_cut_off_and_oversized_files_are_refused(tmp_path, monkeypatch, name):
    path = tmp_path / name
    (savemat if name == "a.mat" else lambda path, arrays: np.savez(path, **arrays))(path, {"x": ROWS, "y": LABELS})
    with monkeypatch.context() as patch:
        patch.setattr(array_files, "MAX_BYTES", 100)
        with pytest.raises(InputError, match="over the limit"):
            read_splits(path)
    path.write_bytes(path.read_bytes()[:300])
    with pytest.raises(InputError, match="cannot be read"):
        read_splits(path)


def test_images_are_scored_against_the_labels_that_they_were_trained_on(npz, tmp_path):
    file = npz(x=IMAGES, y=LABELS, coarse=LABELS // 2)
    trained = read_splits(file, label="coarse").encoding
    encoding = reloaded(trained)
    for path in (file, tmp_path):
        assert read_to_score(path, encoding).labels.tolist() == (LABELS // 2).tolist()
    np.save(tmp_path / "new.npy", IMAGES)
    np.testing.assert_array_equal(inputs_of(read_to_predict(tmp_path / "new.npy", encoding)), IMAGES)


@pytest.mark.parametrize("axis", [0, -1])
@pytest.mark.parametrize("name", ["a.mat", "a.npz"])
@pytest.mark.parametrize(("kind", "found"), [("table", (8,)), ("signal", (8,)), ("image", (8, 8))])
def test_the_training_axis_settles_equal_sizes(tmp_path, axis, name, kind, found):
    path, inputs = tmp_path / name, np.random.default_rng(0).random((12, *found))
    write = savemat if name == "a.mat" else lambda path, arrays: np.savez(path, **arrays)
    write(path, {"x": np.moveaxis(inputs, 0, axis), "y": LABELS})
    splits = read_splits(path, kind=kind)
    encoding = reloaded(splits.encoding)
    write(path, {"x": np.moveaxis(inputs[:8], 0, axis), "y": LABELS[:8]})
    for samples in (read_to_predict(path, encoding), read_to_score(path, encoding)):
        np.testing.assert_array_equal(inputs_of(samples), inputs_of(splits.train)[:8])


def test_equal_sizes_are_never_guessed_in_silence(npz, tmp_path, caplog):
    trained = read_splits(npz(x=ROWS, y=LABELS)).encoding
    encoding = reloaded(trained, sample_axis=None)
    read_to_predict(npz(x=ROWS[:5]), encoding)
    assert "either end could count samples" in caplog.text
    savemat(tmp_path / "a.mat", {"x": ROWS[:5]})
    with pytest.raises(InputError, match="first or the last axis"):
        read_to_predict(tmp_path / "a.mat", encoding)
