import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]


def examples_in(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL))


@pytest.mark.parametrize("page", ["README.md", "docs/training.md", "docs/workers.md", "docs/kernels.md"])
def test_the_examples_train(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "example"}
    exec(examples_in(page), names)
    first, *_, last = names["history"].epochs
    assert last.train_loss < first.train_loss


def test_the_engine_example_trains(capsys):
    exec(examples_in("docs/engine.md"), names := {"__name__": "example"})
    assert names["losses"][-1] < names["losses"][0]
    assert "one fused pass" in capsys.readouterr().out


def test_the_example_model_file_trains(cli, stripes):
    Path("net.py").write_text(examples_in("docs/cli.md"))
    assert "100.00% of 31" in cli("train", stripes, "--model", "net.py:build", "--steps", 30, "--lr", 0.01).out


def test_links_lead_to_pages_and_headings_that_exist():
    broken = []
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for name, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text(encoding="utf-8")):
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.name}: {name}#{anchor}")
    assert broken == []


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.slow
def test_the_walk_through_works_as_written(cli, python):
    exec(examples_in("docs/walk-through.md"), {})
    page = (ROOT / "docs/walk-through.md").read_text(encoding="utf-8")
    results = [cli(*line.split()) for line in re.findall(r"^fulltilt (.*)", page, re.MULTILINE)]
    assert [result.status for result in results] == [0] * 5, results
    assert results[3].out.splitlines()[1].split(",")[1] == "7"
    assert all(Path(name).stat().st_size for name in ("runs/digits/report.html", "wrong.html"))
    assert python("-c", re.findall(r"```py\n(.*?)```", page, re.DOTALL)[0]).out.strip() == "7"
