import json
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fulltilt.bench import comparison, tables
from fulltilt.bench.report import read_report
from fulltilt.errors import InputError


def report(torch="2.13.0", name="Some CPU", **rates):
    """In format 1, written without our writer."""
    stored = {row: dict(zip(("low", "value", "high"), rate, strict=True), unit="GB/s") for row, rate in rates.items()}
    return {
        "format": 1,
        "created": "2026-01-01T00:00:00+00:00",
        "machine": {"processor": name, "cores": 2, "memory_bytes": 2**30, "system": "Linux"},
        "versions": {"torch": torch},
        "devices": {"cpu": {"name": name, "rates": stored}},
    }


@pytest.fixture
def two(cli):
    old = report(a=(9, 10, 11), b=(9, 10, 13), c=(10, 10, 10), gone=(1, 1, 1))
    new = report("2.14.1", a=(19, 20, 21), b=(12, 13, 14), c=(10.3, 10.3, 10.3), added=(1, 1, 1))
    Path("old.json").write_text(json.dumps(old))
    Path("new.json").write_text(json.dumps(new), encoding="utf-16")  # as PowerShell redirects
    return "old.json", "new.json"


def test_reports_stand_side_by_side_with_the_noise_marked(cli, two):
    lines = [" ".join(line.split()) for line in cli("bench", "--compare", *two).out.splitlines()]
    assert lines[:2] == ["old.json new.json", "torch 2.13.0 2.14.1"]
    assert lines[4:9] == [
        "cpu: a GB/s 10.0 20.0 2.00x",
        "cpu: b GB/s 10.0 13.0 ~1.30x",
        "cpu: c GB/s 10.0 10.3 ~1.03x",
        "cpu: gone GB/s 1.00 -",
        "cpu: added GB/s - 1.00",
    ]
    assert Path("fulltilt-bench.png").is_file()


def test_a_comparison_as_json_needs_no_torch(cli, two, python):
    done = python("-X", "importtime", "-m", "fulltilt", "bench", "--compare", *two, "--json")
    assert [row["cells"][1]["within_noise"] for row in json.loads(done.out)["rows"][:3]] == [False, True, True]
    assert "| torch" not in done.err


def test_text_in_a_report_stays_text(cli):
    Path("odd.json").write_text(json.dumps(report(**{"\x1b[2J $\\frac$ 速": (1, 1, 1)})))
    done = cli("bench", "--compare", "odd.json", "odd.json")
    assert (done.status, "?[2J $\\frac$ 速" in done.out) == (0, True)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "is damaged"),
        (json.dumps(report())[:-20], "is damaged"),
        ('{"format": 1, "os": {"system": "Linux"}}', "is no benchmark report"),
        (json.dumps(report(a=(0, 0, 0))), "rates"),
        (json.dumps(report(a=(1, float("nan"), 1))), "NaN"),
        ('{"format": 2}', "from a newer fulltilt"),
        ("[" * 100_000, "is damaged"),
        (" " * 5_000_000, "larger than 4 MiB"),
    ],
    ids=range(8),
)
def test_a_damaged_report_is_named(cli, content, words):
    Path("bad.json").write_text(content)
    cli("bench", "--compare", "bad.json").assert_refused("bad.json", words)


@pytest.mark.parametrize(
    "flags", [["--compare"], ["a.json"], ["--compare", "a.json", "--peers"], ["--chart", "a.json"]]
)
def test_flags_that_do_not_fit_are_refused(cli, flags):
    cli("bench", *flags).assert_refused()


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.data())
def test_any_value_anywhere_gives_a_table_or_a_clear_error(tmp_path, data):
    place = stored = report(a=(1, 2, 3))
    while isinstance(place[key := data.draw(st.sampled_from(sorted(place)))], dict) and data.draw(st.booleans()):
        place = place[key]
    place[key] = data.draw(st.none() | st.integers() | st.floats() | st.text() | st.just({}) | st.just([]))
    (file := tmp_path / "report.json").write_text(json.dumps(stored))
    try:
        found = read_report(file)
    except InputError as error:
        message = str(error)
    else:
        message = tables.comparison_text(comparison.compare([str(file)] * 2, [found] * 2))
    assert str(file) in message
