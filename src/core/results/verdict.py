"""Rank a run's rows, and find what casts doubt on the whole run."""

from collections.abc import Callable, Mapping, Sequence

from .comparison import software
from .model import Row, Run, Verdict
from .ranking import rank
from .stats import spread

DRIFT_WARNING = 0.03


def share_eager(first: Row, second: Row) -> bool:
    """Whether only drift can make eager differ between their workers."""
    one, other = (
        (software(row), row.workload, row.params, row.environment.get("variables"))
        for row in (first, second)
    )
    return one == other


def judge(run: Run, word: Callable[[Run], str]) -> None:
    """Fill in the run's verdict and warnings. `word` puts a run's verdict into sentences."""
    cases = run.by_case()
    if len(cases) == 1 and not run.tuning:
        run.verdict, run.warnings = decide(run.results, word), run_warnings(run.results)
        return
    verdicts = {} if run.tuning else {label: decide(rows, word) for label, rows in cases.items()}
    run.verdict, run.warnings = Verdict(text="", cases=verdicts), _warnings_by_case(cases)
    run.verdict.text = word(run)


def decide(rows: Sequence[Row], word: Callable[[Run], str]) -> Verdict:
    lossless, lossy = map(rank, competitors(rows))
    verdict = Verdict(text="", lossless=lossless, lossy=lossy)
    verdict.text = word(Run(results=list(rows), verdict=verdict))
    return verdict


def competitors(rows: Sequence[Row]) -> tuple[list[Row], list[Row]]:
    """The lossless and the lossy ones. Only `ok` rows compete, and only with their own class."""
    finishers = [row for row in rows if row.status == "ok" and row.step]
    lossy = [row for row in finishers if row.lossy and not row.skips_on_random_weights]
    return [row for row in finishers if not row.lossy], lossy


def run_warnings(rows: Sequence[Row]) -> list[str]:
    warnings = [
        f"the baseline drifted by {spread(*times):.1%} between workers ({min(times):.4g} to "
        f"{max(times):.4g} ms a step); quiet the machine, or raise --repeats"
        for times in eager_steps_ms(rows)
        if spread(*times) > DRIFT_WARNING
    ]
    if len({row.model["fingerprint"] for row in rows if "fingerprint" in row.model}) > 1:
        warnings.append("the workers built different weights, so their errors and images differ")
    return warnings


def _warnings_by_case(cases: Mapping[str, Sequence[Row]]) -> list[str]:
    return [f"{label}: {each}" for label, rows in cases.items() for each in run_warnings(rows)]


def eager_steps_ms(rows: Sequence[Row]) -> list[list[float]]:
    """Those of the workers, in groups that should agree."""
    groups: dict[tuple[object, ...], list[float]] = {}
    for row in rows:
        groups.setdefault(software(row), []).extend(row.eager_step_ms)
    return [times for times in groups.values() if times]
