"""Each benchmark runs to its end at a tiny size. They call internals that can change under them."""

import ast
import importlib.util
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

pytestmark = pytest.mark.slow

FOLDER = Path(__file__).parents[1] / "benchmarks"
# What every one gets: short races, and one small network in place of each large one.
SHRINKING = """
import contestants, networks
contestants.race.__defaults__ = (0,)
tiny = networks.Network(lambda: networks.deep_mnist((3, 8, 8), 10), (4, 3, 8, 8))
for table in (networks.NETWORKS, networks.TUNED_ON):
    table.update(dict.fromkeys(table, tiny))
"""
# The arguments, and the module's constants that are made smaller.
TINY = {
    "accuracy": ("data --seeds 1 --steps=2", {}),
    "busy_core": ("vgg", {"ROUNDS": 1, "SECONDS_IN_A_ROUND": 0.01}),
    "fast_accuracy": ("data --seeds 1 --steps=2", {}),
    "fit_speed": ("--rounds 1", {"SMALL_BATCHES": 2, "SMALL_EPOCHS": 1, "PHOTOS": 8, "STEPS": 3}),
    "linear_layers": ("8x16x8 --turns 2", {"ROTATED_FLOATS": 1000, "MULTIPLICATIONS_IN_A_TURN": 1000}),
    "mnist": ("digits --steps 2", {}),
    "products": ("--device cpu --size 16 --turns 2", {"GOAL": 1e9}),
    "reading": ("20", {"REPEATS": 1}),
    "scaling": ("", {"STEPS": 8}),
    "single_kernels": ("", {"REPEATS": 1}),
    "small": ("mlp dqn --seconds 0", {"FEWEST_ROUNDS": 1}),
    "strategies": ("data --steps 2", {"SETTINGS": {"sync": ["--workers", 2]}}),
    "strategy_speeds": ("vgg --rounds 1", {"STRATEGIES": ["sync"], "UNTIMED_STEPS": 1, "STEPS": 3}),
    "tables": ("--rounds 1", {"SHAPES": [(50, 3)]}),
    "threads": ("vgg", {}),
    "time_to_accuracy": ("photos --epochs 1 --chart chart.png", {}),
    "training": ("tiny-mlp --no-compile", {}),
    "user_kernels": (
        "",
        {"VALUES": 5120, "SIDE": 16, "ROUNDS": 1, "MOST_TIMES_NUMPY": 1e9, "MOST_LAUNCH_MICROSECONDS": 1e9},
    ),
    "workers": ("vgg --rounds 1", {}),
}
# Those whose libraries are not in the `dev` extra. scripts/test-release has some of them.
WITH_OTHER_LIBRARIES = {
    "fast_curves": ("transformers", "--steps 11", {}),
    "fast_speed": ("timm", "", {"FAMILIES": "{'Tiny': {'tiny': benchmark.Model(*tiny)}}"}),
    "few_photos": ("sklearn huggingface_hub", "photos --seeds 1 --photos 6", {}),
    "fine_tuning": ("timm transformers accelerate", "--steps 2", {}),
    "half_precision": ("peft", "--steps 2 --tokens 4", {}),
    "other_layers": ("timm transformers", "dcgan", {}),
    "outside": ("timm transformers", "gru", {}),
    "peers": ("catboost sklearn", "tables --label y", {}),
    "reinforcement": ("stable_baselines3", "SAC --steps 110", {}),
}
WEIGHTS = {
    "fast_curves": "sentence-transformers/all-MiniLM-L6-v2",
    "few_photos": "timm/resnet18.a1_in1k",
    "fine_tuning": "timm/resnet50.a1_in1k",
    "half_precision": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
ON_A_GPU = {"gpu", "gpu_fit", "gpu_report"}  # tests/gpu runs these


@pytest.fixture
def run(python, stripes, write_idx, tmp_path, monkeypatch):
    shutil.copytree(stripes, tmp_path / "data")
    (tmp_path / "tables").mkdir()
    (tmp_path / "digits").mkdir()
    for split, name in (("train", "train"), ("test", "t10k")):
        pixels = np.random.default_rng(len(split)).integers(256, size=(60, 28, 28), dtype="u1")
        for number, picture in enumerate(pixels[:12]):
            (folder := tmp_path / "photos" / split / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(picture).save(folder / f"{number}.png")
        write_idx(tmp_path / "digits" / f"{name}-images-idx3-ubyte", pixels)
        write_idx(tmp_path / "digits" / f"{name}-labels-idx1-ubyte", np.arange(60, dtype="u1") % 10)
        (tmp_path / "tables" / f"{split}.csv").write_text("x,y\n" + "".join(f"{n},{n // 5}\n" for n in range(10)))
    monkeypatch.setenv("PYTHONPATH", str(FOLDER), prepend=os.pathsep if "PYTHONPATH" in os.environ else None)

    def run(name, arguments, constants):
        changes = "".join(f"benchmark.{key}; benchmark.{key} = {value}\n" for key, value in constants.items())
        done = python(
            "-c", f"{SHRINKING}import {name} as benchmark\n{changes}exit(benchmark.main())", *arguments.split()
        )
        assert done.status == 0, done.err
        assert re.search(r"\d[.,]\d", done.out.strip().splitlines()[-1]), done.out

    return run


def test_no_benchmark_is_left_out():
    def is_program(path):
        return any(getattr(each, "name", "") == "main" for each in ast.parse(path.read_text(encoding="utf-8")).body)

    assert {path.stem for path in FOLDER.glob("*.py") if is_program(path)} == {*TINY, *WITH_OTHER_LIBRARIES, *ON_A_GPU}


@pytest.mark.parametrize("name", TINY)
def test_a_benchmark_prints_its_figures(run, name):
    run(name, *TINY[name])


@pytest.mark.parametrize("name", WITH_OTHER_LIBRARIES)
def test_a_benchmark_with_other_libraries_prints_its_figures(run, name, monkeypatch):
    libraries, *how = WITH_OTHER_LIBRARIES[name]
    if missing := [each for each in libraries.split() if not importlib.util.find_spec(each)]:
        pytest.skip(f"{missing[0]} is not installed")
    if name in WEIGHTS and not pytest.importorskip("huggingface_hub").try_to_load_from_cache(
        WEIGHTS[name], "model.safetensors"
    ):
        pytest.skip(f"{WEIGHTS[name]} is not in the Hugging Face cache")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    run(name, *how)
