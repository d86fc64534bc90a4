"""`fulltilt export`."""

from pathlib import Path
from typing import Annotated

import typer

from fulltilt.cli.arguments import Run, TrustCode, require_writable
from fulltilt.cli.start_up import lasting_imports


def export(
    run: Run,
    file: Annotated[Path, typer.Argument(metavar="FILE.onnx", help="The file to write.")],
    raw: Annotated[
        bool, typer.Option("--raw", help="Put the preprocessing in too, so that it takes pictures, clips or columns.")
    ] = False,
    trust_code: TrustCode = False,
) -> None:
    """Write a run as ONNX, with its labels and preprocessing."""
    require_writable(file, ".onnx", "an ONNX file")
    with lasting_imports():
        from fulltilt.tasks.export import export_onnx
        from fulltilt.tasks.loading import load_trained

    export_onnx(load_trained(run, trust_code=trust_code), file, raw=raw)
    print(file)
