"""The report, as a real browser shows it."""

import os
import shutil
from pathlib import Path

import example_data
import numpy as np
import pandas
import pytest
from PIL import Image

import fulltilt as ft
from fulltilt.kinds.reading import read_to_score
from fulltilt.tasks.loading import load_trained
from fulltilt.tasks.report import exhibits

HOSTILE = '<img src=x onerror="document.title=1">{{7*7}}$_$'
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        (pytest.fail if os.environ.get("FULLTILT_TEST_ALL_BACKENDS") else pytest.skip)("Chromium is not installed.")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium, args=QUIET) as started:
        yield started


@pytest.fixture
def show(browser):
    def show(file):
        page, requests = browser.new_page(offline=True, viewport={"width": 420, "height": 800}), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(address := Path(file).resolve().as_uri())
        assert {url for url in requests if not url.startswith("data:")} == {address}
        assert page.evaluate("[...document.images].every(each => each.naturalWidth > 0)")
        assert page.evaluate("document.documentElement.scrollWidth") <= 420  # it fits a phone
        return page

    return show


def test_a_runs_report_shows_labels_as_text_and_no_sample(cli, show):
    random = np.random.default_rng(0)
    x = random.normal(size=(300, 2))
    columns = {"id": [f"secret{n}" for n in range(300)], "noise": x[:, 1], HOSTILE: x[:, 0]}
    columns |= {"patient": random.choice([f"private {letter}" for letter in "abcdefgh"], 300)}
    columns |= {"label": np.where(x[:, 0] + random.normal(0, 0.4, 300) > 0, HOSTILE, "plain")}
    pandas.DataFrame(columns).to_csv("rows.csv", index=False)
    assert "private" in cli("train", "rows.csv", "--steps", 30, "--out", "run").out  # as people on both sides
    page = show("run/report.html")
    assert page.title() == "Report on run"
    assert page.locator("#reliance td").first.inner_text() == HOSTILE
    assert page.locator("td", has_text=HOSTILE).count() == 2
    assert page.locator("img").count() == 3
    text = page.inner_text("body")
    assert all(words in text for words in ["240 samples", "clearly beats", "same people", "area under the ROC curve"])
    assert not any(word in text for word in ["secret", "private", str(Path.cwd())])

    assert cli("evaluate", "run", "rows.csv", "--report", "wrong.html").status == 0
    first = show("wrong.html").locator(".mistake").first.inner_text()
    assert all(word in first for word in ["secret", "private", HOSTILE])


def test_mistakes_can_be_seen_and_heard(cli, show):
    example_data.write_pictures(), example_data.write_clips(), example_data.write_signals()
    for data, file in [("pets", "new.jpg"), ("words", "new.flac")]:
        (folder := Path(f"more-{data}", "cat" if data == "pets" else "no")).mkdir(parents=True)
        shutil.copy(file, folder)
        shutil.copytree(
            next(each for each in Path(data).iterdir() if each.name != folder.name), folder.with_name("other")
        )
    np.savetxt("more-beats_TEST.tsv", np.loadtxt("beats/beats_TEST.tsv") * ([-1] + [1] * 40), "%g", "\t")
    pages = {}
    for data, more in [("pets", "more-pets"), ("words", "more-words"), ("beats", "more-beats_TEST.tsv")]:
        assert cli("train", data, *["--steps", 30] * (data != "beats"), "--out", f"runs/{data}").status == 0
        assert not show(f"runs/{data}/report.html").locator(".mistake, .heat, audio").count()
        assert cli("evaluate", f"runs/{data}", more, "--report", f"{data}.html").status == 0
        pages[data] = show(f"{data}.html")
    assert pages["pets"].locator(".mistake img").count() > 0
    assert pages["pets"].locator(".heat img").count() == 8
    pages["words"].locator("audio").first.evaluate(
        "each => each.readyState || new Promise(done => each.onloadedmetadata = done)"
    )
    assert 0.3 <= pages["words"].locator("audio").first.evaluate("each => each.duration") <= 0.5
    assert pages["beats"].locator(".mistake polyline").count() == 3


def test_a_heat_map_is_red_where_the_label_is(cli, monkeypatch):
    pictures, labels = np.random.default_rng(0).integers(0, 60, (80, 16, 16), np.uint8), np.arange(80) % 2
    pictures[labels == 1, 2:5, 11:14] = 255
    np.savez("spots.npz", x=pictures, y=labels)
    ft.train("spots.npz", steps=30, out="run")
    trained = load_trained(Path("run"), trust_code=False)
    monkeypatch.setattr(exhibits, "_picture", lambda colours: colours)
    _, heat = exhibits.heat_map(trained, read_to_score(Path("spots.npz"), trained.task.encoding), 1)
    row, column = np.unravel_index((heat[..., 0] - heat[..., 2]).argmax(), (16, 16))
    assert (1 <= row <= 5, 10 <= column <= 14) == (True, True)


def test_a_report_never_replaces_another_file_or_lands_in_the_run(cli):
    example_data.write_table()
    assert cli("train", "birds.csv", "--steps", 2, "--out", "run").status == 0
    Path("mine.html").write_text("<p>mine")
    cli("evaluate", "run", "birds.csv", "--report", "mine.html").assert_refused("mine.html", "no report")
    cli("evaluate", "run", "birds.csv", "--report", "run/report.html").assert_refused("samples of the data")
    assert [cli("evaluate", "run", "birds.csv", "--report", "new.html").status for _ in range(2)] == [0, 0]


def test_a_run_with_nothing_held_out_says_so(cli):
    for index in range(8):
        (folder := Path("few", "ab"[index % 2])).mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), 30 * index).save(folder / f"{index}.png")
    assert cli("train", "few", "--steps", 2, "--out", "run").status == 0
    assert "That was not measured" in Path("run/report.html").read_text(encoding="utf-8")
