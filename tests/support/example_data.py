"""Small made-up data for the manual's examples, written to the current folder. Each returns the labels to predict."""

from pathlib import Path

import numpy as np
import soundfile
from PIL import Image

RANDOM = np.random.default_rng(0)


def write_pictures():
    def picture(path, colour):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.uint8(RANDOM.integers(0, 120, (20, 20, 3)) + colour)).save(path)

    for index in range(30):
        picture(f"pets/cat/{index}.png", (130, 0, 0))
        picture(f"pets/=dog/{index}.JPG", (0, 0, 130))
    picture("new.jpg", (0, 0, 130))
    return ["'=dog"]


def write_clips():
    def tone(path, pitch, rate=16_000, level=0.3):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        time = np.arange(int(rate * RANDOM.uniform(0.3, 0.5))) / rate
        soundfile.write(
            path, level * np.sin(2 * np.pi * pitch * time) + level * RANDOM.normal(0, 0.05, len(time)), rate
        )

    for index in range(30):
        tone(f"words/no/{index}.wav", 440, level=0.3 * (index > 0))  # one is silent
        tone(f"words/yes/{index}.wav", 880)
    tone("new.flac", 880, rate=44_100)
    return ["yes"]


def write_signals():
    def rows(path, labels):
        waves = [
            [label, *np.sin(np.arange(40) * (0.3 if label < 0 else 1.2) + RANDOM.uniform(0, 6))] for label in labels
        ]
        np.savetxt(path, waves, "%g", "\t")

    Path("beats").mkdir()
    rows("beats/beats_TRAIN.tsv", [-1, 1] * 20)
    rows("beats/beats_TEST.tsv", [1, -1, -1])
    return ["1", "-1", "-1"]


def write_table():
    lines = ["id;length;constant;island;species"]
    for index in range(120):
        length = f"{RANDOM.normal(30 + 10 * (index % 2)):.2f}".replace(".", ",")
        lines.append(f"{index};{length};7;{RANDOM.choice(['North', 'South'])};{['Adélie', 'Gentoo'][index % 2]}")
    Path("birds.csv").write_text("\n".join(lines), encoding="utf-8")
    Path("new.csv").write_text("island,constant,length,id\nWest,NA,41.5,900\n,7,29.0,901\n")
    return ["Gentoo", "Adélie"]
