"""Once imported, the second device is its process's accelerator for good. So its tests get a process of their own."""

from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]


@pytest.mark.slow
def test_training_on_the_second_device(python):
    arguments = "-q", "-p", "second_device", "-p", "no:cacheprovider", TESTS / "gpu" / "test_any_accelerator.py"
    result = python("-m", "pytest", *arguments, PYTHONPATH=str(TESTS / "support"))
    assert result.status == 0, result.out[-6000:] + result.err[-2000:]
    assert "skipped" not in result.out.splitlines()[-1]
