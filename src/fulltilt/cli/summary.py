"""The closing summary of `fulltilt train`."""

from fulltilt.cli.output import aligned
from fulltilt.hardware.cores import available_cores
from fulltilt.tasks.job import Outcome


def summary(outcome: Outcome, *, elapsed: float, reading_seconds: float) -> str:
    seconds = outcome.stopwatch.seconds
    spent = {
        "data": reading_seconds + seconds["data"],
        "compute": seconds["training"] - seconds["data"],
        "evaluation": seconds["evaluation"],
    }
    spent["start-up and saving"] = elapsed - sum(spent.values())

    rows = {
        f"{name} {scores.title}": scores.summary()
        for split, name in [("test", "Test"), ("val", "Validation")]
        if (scores := outcome.scores.get(split))
    } or {"Accuracy": ["not measured: there is no test or validation data"]}
    others = {
        "Elapsed": f"{elapsed:.1f} s",
        **{f"  {activity}": f"{time:.1f} s ({time / elapsed:.0%})" for activity, time in spent.items()},
        **_speed(outcome),
        "Run": str(outcome.run),
    }
    return aligned(rows | {name: [value] for name, value in others.items()})


def _speed(outcome: Outcome) -> dict[str, str]:
    if not (seconds := outcome.stopwatch.seconds["training"]):  # the run that was resumed had finished
        return {}
    speed = (outcome.history.samples - outcome.samples_before) / seconds
    steps = "since resuming" if outcome.samples_before else f"over {len(outcome.history.losses):,} steps"
    busy, cores = outcome.stopwatch.cpu_seconds["training"] / seconds, available_cores()
    workers = outcome.workers
    use = f"{busy / cores:.0%} of {cores} {'core' if cores == 1 else 'cores'} while training"
    return {
        "Speed": f"{speed:,.0f} samples/s {steps}",
        "CPU use": use if workers == 1 else f"{busy:.0%} of a core in the first of {workers} workers",
    }
