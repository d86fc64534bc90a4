"""Recordings in EDF, WFDB and MATLAB files, and in a file for each sensor."""

import sys

import edfio
import numpy as np
import pytest
import scipy.io
import wfdb
from data_sets import inputs_of, read_splits, reloaded

from fulltilt.errors import InputError
from fulltilt.kinds.reading import read_to_predict

WAVES = np.random.default_rng(0).uniform(-1, 1, (8, 400))
TAKES = [f"{label}/take{number}" for label in ("run", "walk") for number in range(3)]


def write_edf(path, wave, annotations=()):
    signals = [edfio.EdfSignal(wave, 20, label="EEG"), edfio.EdfSignal(np.arange(200.0) % 50, 10, label="Resp")]
    edfio.Edf(signals, annotations=annotations).write(path := path.with_suffix(".edf"))
    return path


def write_wfdb(path, wave):
    channels = np.stack([wave, -wave], 1)
    wfdb.wrsamp(path.name, 20, ["mV"] * 2, ["I", "II"], channels, fmt=["16"] * 2, write_dir=str(path.parent))
    return path.with_suffix(".hea")


def write_mat(path, wave):
    scipy.io.savemat(path := path.with_suffix(".mat"), {"vibration": np.stack([wave, -wave], 1), "rate": 20})
    return path


@pytest.mark.parametrize("write", [write_edf, write_wfdb, write_mat])
def test_recordings_in_class_folders(tmp_path, write):
    for take, wave in zip(TAKES, WAVES, strict=False):
        (tmp_path / take).parent.mkdir(exist_ok=True)
        last = write(tmp_path / take, wave)
    splits = read_splits(tmp_path)
    assert (splits.train.labels.tolist(), splits.train.shape) == (["run"] * 3 + ["walk"] * 3, (2, 400))
    np.testing.assert_allclose(inputs_of(splits.train)[:, 0], WAVES[:6], atol=1e-4)
    windows = read_to_predict(last, reloaded(read_splits(tmp_path, window=50).encoding))
    np.testing.assert_allclose(inputs_of(windows)[:, 0].ravel(), WAVES[5], atol=1e-4)


def annotated_edf(folder):
    stages = [edfio.EdfAnnotation(0, 10, "N"), edfio.EdfAnnotation(10, 10, "AFIB")]
    return write_edf(folder / "night", WAVES[0], stages)


def annotated_wfdb(folder):
    wfdb.wrann("night", "atr", np.array([0, 200]), ["+"] * 2, aux_note=["(N", "(AFIB"], write_dir=str(folder))
    return write_wfdb(folder / "night", WAVES[0])


def edf_beside_annotations(folder):
    for name, stages in {"night-stages": ["N", "AFIB"], "other-stages": ["X", "Y"]}.items():
        notes = [edfio.EdfAnnotation(10 * place, 10, stage) for place, stage in enumerate(stages)]
        edfio.Edf([], annotations=notes).write(folder / f"{name}.edf")
    return write_edf(folder / "night-signals", WAVES[0])


def test_a_beats_label_covers_the_stretch_around_it(tmp_path):
    marks, notes = np.array([5, 50, 150, 250, 350]), ["(N", "", "", "", ""]
    wfdb.wrann("night", "atr", marks, ["+", "N", "V", "N", "A"], aux_note=notes, write_dir=str(tmp_path))
    train = read_splits(write_wfdb(tmp_path / "night", WAVES[0]), window=100).train
    assert train.labels.tolist() == ["N", "V", "N", "A"]
    np.testing.assert_allclose(inputs_of(train)[1, 0], WAVES[0, 100:200], atol=1e-4)


def test_a_files_own_number_in_its_arrays_names_does_not_part_the_channels(tmp_path):
    for number, name in enumerate(["ball_0", "ball_1", "inner_0", "inner_1"]):
        scipy.io.savemat(
            tmp_path / f"{name}.mat", {f"X{97 + number:03}_DE": WAVES[number], f"X{97 + number:03}RPM": 1797}
        )
    assert inputs_of(read_splits(tmp_path, label_from="([a-z]+)_").train).shape == (4, 1, 400)


@pytest.mark.parametrize("write", [annotated_edf, edf_beside_annotations, annotated_wfdb])
def test_annotations_are_the_labels(tmp_path, write):
    with pytest.raises(InputError, match="--window N"):
        read_splits(path := write(tmp_path))
    train = read_splits(path, window=100).train
    assert train.labels.tolist() == ["N"] * 3 + ["AFIB"] * 3
    np.testing.assert_allclose(inputs_of(train)[3, 0], WAVES[0, 200:300], atol=1e-4)


@pytest.mark.parametrize(("write", "package"), [(annotated_edf, "edfio"), (annotated_wfdb, "wfdb")])
def test_a_damaged_file_and_a_missing_package_are_named(tmp_path, monkeypatch, write, package):
    (path := write(tmp_path)).write_bytes(b"night 2 x\n\xff")
    with pytest.raises(InputError, match=f"{path.name} cannot be read as"):
        read_splits(path, window=100)
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(InputError, match=f"pip install {package}"):
        read_splits(path, window=100)


def write_takes(folder, names):
    """The second sensor has half the rate, and gives the time plus the take's number."""
    for number, take in enumerate(TAKES):
        (folder / take).mkdir(parents=True)
        fast, slow = np.arange(101) / 100, np.arange(51) / 50
        for name, columns in zip(names, [(fast, WAVES[number, :101]), (slow, np.cos(9 * slow) + number)], strict=True):
            np.savetxt(folder / take / name, np.stack(columns, 1), "%.5f", ",", header="time,x", comments="")


def test_a_takes_sensors_are_its_channels_at_the_same_times(tmp_path):
    write_takes(tmp_path, ["Accelerometer.csv", "Gyroscope.csv"])
    splits = read_splits(tmp_path)
    expected = [WAVES[4, :101], np.cos(9 * np.arange(101) / 100) + 4]
    np.testing.assert_allclose(inputs_of(splits.train)[4], expected, atol=0.01)
    np.testing.assert_allclose(
        inputs_of(read_to_predict(tmp_path / TAKES[4], reloaded(splits.encoding)))[0], expected, atol=0.01
    )
    assert read_splits(tmp_path, use=("Gyroscope.csv",)).train.shape == (1, 51)


def test_files_that_may_be_sensors_or_people_need_a_flag(tmp_path):
    write_takes(tmp_path, ["left.csv", "right.csv"])
    with pytest.raises(InputError, match=r"--use 'left\.csv' --use 'right\.csv'.*--group '\(\.\+\)\[\.\]'"):
        read_splits(tmp_path)
    assert len(read_splits(tmp_path, use=("left.csv", "right.csv")).train) == 6
    assert len(read_splits(tmp_path, group="(.+)[.]").train) == 12
