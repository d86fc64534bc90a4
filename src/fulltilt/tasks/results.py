"""From a trained model to what its run says of it: calibrated scores, what is familiar to it, and the report."""

import logging
import time

from fulltilt.data.splits import Division
from fulltilt.json_files import as_json
from fulltilt.tasks.evidence import EVIDENCE_FILE, Evidence, evidence_of
from fulltilt.tasks.familiar import FAMILIAR_FILE, familiar_as_bytes
from fulltilt.tasks.folds import HELD_OUT_FILE, HeldOutScores
from fulltilt.tasks.job import Trained
from fulltilt.tasks.rehearsal import Rehearsed
from fulltilt.tasks.report.page import report_page
from fulltilt.tasks.result import Result

logger = logging.getLogger(__name__)


def store_results(
    trained: Trained, division: Division, folds: HeldOutScores | None, rehearsed: Rehearsed | None
) -> dict[str, Result]:
    """The one that says most about new data comes first. The test split is scored only here."""
    (run, model, loss), val, started = trained, division.held_out.get("val"), time.perf_counter()
    if scored := folds or rehearsed:
        model = model.calibrated_by(scored.scores, scored.samples, loss)
    elif val:
        model = model.calibrated(val, loss)
    found = {
        split: Result(split, samples, model.score(samples), division.caveat(split))
        for split, samples in division.held_out.items()
    } | ({"folds": folds.result(model.task.objective)} if folds else {})
    results: dict[str, Result] = {split: found[split] for split in ("test", "folds", "val") if split in found}
    run.update(task=model.task.stored(), scores={split: each.figures() for split, each in results.items()})
    evidence = {split: evidence_of(each.samples, each.scores.ratio_terms()) for split, each in results.items()}
    run.write(EVIDENCE_FILE, as_json(Evidence(splits=evidence)).encode())
    run.write(FAMILIAR_FILE, familiar_as_bytes(model, val, division.train))
    if folds:
        run.write(HELD_OUT_FILE, folds.as_csv(model.task.objective))
    unseen = division.held_out.get("test") or val
    try:
        if plot := next((each.scores.plot() for each in results.values()), None):
            run.write(*plot)
        page = report_page(run, model, list(results.values()), unseen or division.train, plot, is_unseen=bool(unseen))
        run.write("report.html", page)
    except OSError as error:
        logger.warning(f"{error.filename} cannot be written: {error.strerror}.")
    seconds = run.settings["timing"]["seconds"]
    seconds["evaluation"] = seconds.get("evaluation", 0) + time.perf_counter() - started
    return results
