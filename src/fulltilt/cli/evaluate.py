"""`fulltilt evaluate`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from fulltilt.cli.arguments import Run, TrustCode
from fulltilt.cli.start_up import lasting_imports


def evaluate(
    run: Run,
    data: Annotated[Path, typer.Argument(metavar="DATA", help="A folder of IDX files. Its test split is scored.")],
    as_json: Annotated[bool, typer.Option("--json", help='Print {"accuracy": 0 to 1, "samples": N}.')] = False,
    trust_code: TrustCode = False,
) -> None:
    """Measure a run's accuracy on labelled data."""
    with lasting_imports():
        from fulltilt.data.reading import read_test_samples
        from fulltilt.tasks.loading import load_classifier
        from fulltilt.training.runtime import thread_count

    classifier = load_classifier(run, trust_code=trust_code)
    with thread_count():
        score = classifier.score(read_test_samples(data))
    print(json.dumps(asdict(score)) if as_json else f"Accuracy  {score.accuracy:.2%} of {score.samples:,} samples")
