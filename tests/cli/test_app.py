import pytest

import fulltilt


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["-c", "import fulltilt; print(dir(fulltilt))"], "accelerate"),
        (["-m", "fulltilt", "--version"], f"fulltilt {fulltilt.__version__}"),
        (["-m", "fulltilt", "--help"], "evaluate"),
        (["-m", "fulltilt", "train", "--help"], "--batch-size"),
    ],
)
def test_it_starts_without_importing_torch(python, arguments, expected):
    result = python("-X", "importtime", *arguments)
    imported = {line.rpartition("|")[2].strip() for line in result.err.splitlines()}
    assert result.status == 0
    assert expected in result.out
    assert "fulltilt" in imported
    assert "torch" not in imported


def test_an_unknown_command_is_bad_usage(cli):
    cli("trian").assert_refused("trian")


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="fitt"):
        fulltilt.fitt  # noqa: B018
