import numpy as np
import pytest
import soundfile
from data_sets import inputs_of, read_splits, reloaded
from hypothesis import given
from hypothesis import strategies as st
from media import write_tone

from fulltilt.data.origin import Origin
from fulltilt.errors import InputError
from fulltilt.kinds.audio.encoding import AudioEncoding
from fulltilt.kinds.reading import read_to_predict, read_to_score

ENCODING = AudioEncoding(input_shape=(1, 40, 56), origin=Origin(kind="audio"), sample_rate=16000, window=400, hop=160)


def read(path):
    return inputs_of(read_to_predict(path, ENCODING))[0, 0]


@pytest.mark.parametrize("hertz", [440, 880, 5000])
def test_a_tone_lies_in_the_band_that_the_mel_scale_gives(tmp_path, hertz):
    features = read(write_tone(tmp_path / "a.wav", hertz))
    band, frame = np.unravel_index(features.argmax(), features.shape)
    assert abs(band + 1 - 41 * np.log10(1 + hertz / 700) / np.log10(1 + 8000 / 700)) < 0.6
    assert (frame in (27, 28), features.min(), features.max()) == (True, -60, 0)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *[("a.WAV", {"subtype": subtype}) for subtype in ("PCM_U8", "PCM_24", "PCM_32", "FLOAT", "DOUBLE", "ULAW")],
        *[("a.wav", {"format": format}) for format in ("WAVEX", "RF64", "FLAC", "MP3")],
        *[(f"a.{suffix}", {}) for suffix in ("flac", "ogg", "mp3", "aiff")],
        *[("a.wav", {"rate": rate}) for rate in (8000, 44100, 48000)],
        *[("a.wav", {"channels": channels}) for channels in (2, 6)],
        ("a.opus", {"format": "OGG", "subtype": "OPUS"}),
        ("a.wav", {"level": 0.01}),
        ("a.wav", {"level": 30000, "subtype": "FLOAT"}),
    ],
)
def test_one_tone_gives_the_same_features_however_it_is_saved(tmp_path, name, options):
    expected = read(write_tone(tmp_path / "plain.wav"))
    features = read(write_tone(tmp_path / name, **options))
    assert np.abs(features - expected)[expected > -30].max() < 1.5
    assert features[expected < -59].max() < -35


@pytest.mark.parametrize("before", [0, 1, 29])
def test_a_long_clip_is_cropped_to_its_sound(tmp_path, before):
    sound, rate = soundfile.read(write_tone(tmp_path / "short.wav", rate=48000))
    soundfile.write(tmp_path / "long.wav", np.pad(sound, (before * rate + 9000, rate)) + 0.1, rate)
    expected = read(tmp_path / "short.wav")
    assert np.abs(read(tmp_path / "long.wav") - expected)[expected > -20].max() < 1


def test_silent_and_tiny_clips_give_finite_features(tmp_path):
    assert (read(write_tone(tmp_path / "silent.wav", level=0)) == -60).all()
    for seconds in (0.01, 1 / 48000):
        assert np.isfinite(read(write_tone(tmp_path / "tiny.wav", rate=48000, seconds=seconds))).all()


@pytest.mark.parametrize(
    ("clips", "rate", "sides", "seconds"),
    [
        ([(8000, 0.5, 1)] * 2, 8000, (40, 56), 0.575),
        ([(48000, 0.01, 2)] * 2, 48000, (80, 16), 0.175),
        ([(44100, 0.1, 2), (8000, 30, 6), (16000, 1, 1)], 8000, (40, 256), 27.26),
    ],
)
def test_the_rate_and_length_follow_the_training_clips(tmp_path, clips, rate, sides, seconds):
    files = [write_tone(tmp_path / f"{label}/1.wav", 440, *clip) for label, clip in enumerate(clips)]
    splits = read_splits(tmp_path)
    stored = reloaded(splits.encoding)
    assert (stored.sample_rate, inputs_of(splits.train).shape) == (rate, (len(clips), 1, *sides))
    assert stored.length / rate == pytest.approx(seconds, rel=0.002)
    np.testing.assert_array_equal(inputs_of(read_to_predict(files[1], stored))[0], inputs_of(splits.train)[1])
    np.testing.assert_array_equal(inputs_of(read_to_score(tmp_path, stored)), inputs_of(splits.train))


def test_unreadable_clips_are_named_with_their_cause(tmp_path, caplog):
    whole = write_tone(tmp_path / "a/good.wav").read_bytes()
    write_tone(tmp_path / "b/header.wav", seconds=0)
    write_tone(tmp_path / "b/nan.wav", level=np.nan, subtype="FLOAT")
    write_tone(tmp_path / "b/long.wav", rate=100, seconds=601)
    (tmp_path / "b/streamed.wav").write_bytes(whole[:40] + b"\xff" * 4 + whole[44:])
    for name, content in {"empty": b"", "half": whole[:8000], "memo": b"\0\0\0 ftypM4A ", "text": b"words"}.items():
        (tmp_path / f"b/{name}.wav").write_bytes(content)
    assert read_splits(tmp_path).train.labels.tolist() == ["a", "b"]
    causes = {"header": "no sound", "nan": "NaN", "long": "10 minutes", "empty": "is empty", "half": "cut off"}
    for name, cause in (causes | {"memo": "M4A", "text": "not WAV"}).items():
        assert any(f"{name}.wav" in line and cause in line for line in caplog.text.splitlines()), name
        with pytest.raises(InputError, match=f"{name}.wav.*{cause}"):
            read(tmp_path / f"b/{name}.wav")


@pytest.mark.parametrize("change", [{"hop": 0}, {"window": "400"}, {"input_shape": [2, 40, 8]}, {"input_shape": [8]}])
def test_impossible_settings_are_refused(change):
    with pytest.raises(ValueError, match="Expected"):
        reloaded(ENCODING, **change)


@given(st.sampled_from(["wav", "flac", "ogg", "mp3"]), st.integers(0, 60) | st.integers(0, 4000), st.binary(max_size=2))
def test_a_damaged_clip_is_decoded_or_refused(tmp_path_factory, suffix, place, damage):
    path = write_tone(tmp_path_factory.getbasetemp() / f"damaged.{suffix}", seconds=0.1)
    content = path.read_bytes()
    place %= len(content)
    path.write_bytes(content[:place] + (damage and damage + content[place + len(damage) :]))
    try:
        features = read(path)
    except InputError:
        return
    assert np.isfinite(features).all()


def test_reading_clips_needs_neither_torch_nor_a_program_on_the_path(tmp_path, python):
    script = f"""
import sys
from fulltilt.kinds.encoding import stored_encoding
from fulltilt.kinds.reading import read_to_predict
read_to_predict("a.wav", stored_encoding("audio", {ENCODING.stored()}))
print(sorted({{"torch", "PIL"}} & set(sys.modules)))"""
    write_tone(tmp_path / "a.wav")
    assert python("-c", script, PATH="").out == "[]\n"


@pytest.mark.parametrize("suffix", ["wav", "aiff", "flac"])
def test_half_a_lossless_clip_is_refused(tmp_path, suffix):
    path = write_tone(tmp_path / f"a.{suffix}", seconds=2)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(InputError, match=r"cut off|damaged"):
        read(path)
