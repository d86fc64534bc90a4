"""The closing summary of a training."""

from collections import defaultdict
from collections.abc import Sequence

from fulltilt.data.samples import Samples
from fulltilt.hardware.cores import available_cores
from fulltilt.tasks.result import Result
from fulltilt.text_layout import aligned
from fulltilt.training.runs.folder import RunFolder

_FEW_PHOTOS = 3000
_TIP = "with so few photos, --pretrained usually scores far higher"


def summary(run: RunFolder, results: Sequence[Result], train: Samples, before: dict[str, float]) -> str:
    """`before` has the seconds that were spent on the data, and on any other models, apart from this training."""
    seconds, elapsed = defaultdict(float, run.settings["timing"]["seconds"]), run.settings["timing"]["elapsed"]
    spent = before | {
        "data": before["data"] + seconds["data"],
        "compute": seconds["head"] + seconds["training"] - seconds["data"],
        "evaluation": seconds["evaluation"],
    }
    spent["start-up and saving"] = elapsed - sum(spent.values())
    rows, has_warned = {}, False
    for result in results:
        caveat = ["the same holds here"] if has_warned and result.caveat else result.caveat
        rows[result.heading], has_warned = [*result.summary(), *caveat], has_warned or bool(caveat)
    has_trained = seconds["training"] and (run.settings["recipe"]["trains_body"] or run.settings["steps_done"] > 1)
    others = {
        "Elapsed": f"{elapsed:.1f} s",
        **{f"  {activity}": f"{time:.1f} s ({time / elapsed:.0%})" for activity, time in spent.items()},
        **(_speed(run, seconds["training"]) if has_trained else {}),
        "Run": str(run.path),
        "Report": str(run.path / "report.html"),
        **({"Tip": _TIP} if _are_few_photos(run, train) else {}),
    }
    rows = rows or {"Accuracy": ["not measured: there is no test or validation data"]}
    return aligned(rows | {name: [value] for name, value in others.items()})


def _are_few_photos(run: RunFolder, train: Samples) -> bool:
    is_in_colour = train.manifest.origin.takes_any_size and train.shape[0] == 3
    return is_in_colour and len(train) < _FEW_PHOTOS and not run.settings["pretrained"]


def _speed(run: RunFolder, seconds: float) -> dict[str, str]:
    timing, workers, cores = run.settings["timing"], run.settings["training"]["workers"], available_cores()
    steps = "since resuming" if timing["resumed"] else f"over {run.settings['steps_done']:,} steps"
    busy = timing["cpu_seconds"] / seconds
    use = f"{busy / cores:.0%} of {cores} {'core' if cores == 1 else 'cores'} while training"
    return {
        "Speed": f"{timing['samples'] / seconds:,.0f} samples/s {steps}",
        "CPU use": use if workers == 1 else f"{busy:.0%} of a core in the first of {workers} workers",
    }
