"""The closing summary of `fulltilt train`."""

from fulltilt.hardware.cores import available_cores
from fulltilt.tasks.job import Outcome


def summary(outcome: Outcome, *, elapsed: float, reading_seconds: float) -> str:
    seconds, cpu_seconds = outcome.stopwatch.seconds, outcome.stopwatch.cpu_seconds
    training = seconds["data"] + seconds["compute"]
    cores = available_cores()
    cpu_share = (cpu_seconds["data"] + cpu_seconds["compute"]) / (training * cores)
    spent = {
        "data": reading_seconds + seconds["data"],
        "compute": seconds["compute"],
        "evaluation": seconds["evaluation"],
    }
    spent["start-up and saving"] = elapsed - sum(spent.values())

    rows = {
        f"{split} accuracy": f"{score.accuracy:.2%} of {score.samples:,} samples"
        for split, score in [("Test", outcome.test), ("Validation", outcome.val)]
        if score is not None
    } or {"Accuracy": "not measured: there is no test or validation data"}
    rows |= {
        "Elapsed": f"{elapsed:.1f} s",
        **{f"  {activity}": f"{time:.1f} s ({time / elapsed:.0%})" for activity, time in spent.items()},
        "Speed": f"{outcome.history.samples / training:,.0f} samples/s over {len(outcome.history.losses):,} steps",
        "CPU use": f"{cpu_share:.0%} of {cores} {'core' if cores == 1 else 'cores'} while training",
        "Run": str(outcome.run),
    }
    width = max(map(len, rows))
    return "\n".join(f"{name:<{width}}  {value}" for name, value in rows.items())
