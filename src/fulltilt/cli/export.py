"""`fulltilt export`."""

from pathlib import Path
from typing import Annotated

import typer

from fulltilt.cli.arguments import Run, TrustCode
from fulltilt.cli.start_up import lasting_imports
from fulltilt.errors import InputError


def export(
    run: Run,
    file: Annotated[Path, typer.Argument(metavar="FILE.onnx", help="The file to write.")],
    trust_code: TrustCode = False,
) -> None:
    """Write a run as ONNX, with its labels and preprocessing."""
    if file.suffix.lower() != ".onnx" or file.is_dir():
        raise InputError(f"{file} is not the name of an ONNX file. Give one that ends in .onnx.")
    if not file.parent.is_dir():
        raise InputError(f"{file} cannot be written: there is no folder {file.parent}. Make it, or choose another.")
    with lasting_imports():
        from fulltilt.tasks.export import export_onnx
        from fulltilt.tasks.loading import load_classifier

    export_onnx(load_classifier(run, trust_code=trust_code), file)
    print(file)
