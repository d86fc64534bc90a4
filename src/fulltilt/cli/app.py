"""The `fulltilt` command: its subcommands, notices and exit status."""

import io
import logging
import os
import sys
from typing import Annotated, NoReturn

import typer

from fulltilt import __version__
from fulltilt.cli.bench import bench
from fulltilt.cli.compare import compare
from fulltilt.cli.doctor import doctor
from fulltilt.cli.evaluate import evaluate
from fulltilt.cli.export import export
from fulltilt.cli.inspect import inspect
from fulltilt.cli.predict import predict
from fulltilt.cli.train import train
from fulltilt.errors import FulltiltError
from fulltilt.launchers import launched

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(inspect)
app.command()(train)
app.command()(predict)
app.command()(evaluate)
app.command()(compare)
app.command()(export)
app.command()(doctor)
app.command()(bench)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"fulltilt {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Train neural networks at the full speed of the hardware at hand."""


def main(arguments: list[str] | None = None) -> None:
    _make_stdout_take_any_name()
    logger, notices = logging.getLogger("fulltilt"), logging.StreamHandler()
    logger.addHandler(notices)
    try:
        is_echo = (launch := launched()) and launch.rank > 0  # the first worker speaks for all
        logger.setLevel(logging.ERROR if is_echo else logging.INFO)
        app(arguments, prog_name="fulltilt")
    except FulltiltError as error:
        _fail(str(error), error.exit_status)
    except OSError as error:  # such as a full disk
        _fail(str(error), 1)
    except MemoryError:
        _fail("Memory ran out. Use a part of the data, or a machine with more memory.", 1)
    finally:
        logger.removeHandler(notices)


def _make_stdout_take_any_name() -> None:
    """A label or a file's name need not fit the terminal's encoding. On Windows, a pipe's would lose whole scripts."""
    if not isinstance(sys.stdout, io.TextIOWrapper):
        return
    if sys.platform == "win32" and not sys.stdout.isatty() and "PYTHONIOENCODING" not in os.environ:
        sys.stdout.reconfigure(encoding="utf-8")
    if sys.stdout.errors == "strict" or sys.stdout.encoding != "utf-8":
        sys.stdout.reconfigure(errors="backslashreplace")


def _fail(message: str, status: int) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(status)
