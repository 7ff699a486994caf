"""Who won, which differences are only noise, and what casts doubt on the whole run."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

from ..steering import steers_eager
from .model import Figures, Ranking, Row, Run, Verdict
from .stats import Estimate, differ, spread

SINGLE_PROCESS_FLOOR = 0.02
"""Identical processes differ by this much, which no interval from inside one of them shows."""

DRIFT_WARNING = 0.03

_DISTURBED = 2
_MOST_NAMED = 6


def noise_floor(*rows: Row) -> float:
    """The smallest relative difference between these rows that can be believed."""
    # With repeats, their intervals already include the drift between processes.
    return 0 if all(row.repeats > 1 for row in rows) else SINGLE_PROCESS_FLOOR


def beats(faster: Row, slower: Row) -> bool:
    """Whether a lower step time is more than noise, and more than the machine's drift."""
    assert faster.step
    assert slower.step
    floor = noise_floor(faster, slower)
    if not differ(faster.step.estimate, slower.step.estimate, floor=floor):
        return False
    if not floor or _software(faster) != _software(slower):
        return True
    # Drift moves a worker's eager too, so a real lead also shows in the speed-ups.
    ahead, behind = _speedup(faster), _speedup(slower)
    return ahead.value > behind.value and differ(ahead, behind, floor=floor)


def ties_with_baseline(row: Row) -> bool:
    """Whether the row's speed-up over eager in its own worker is within the noise."""
    return not differ(_speedup(row), Estimate(1, 1, 1), floor=noise_floor(row))


def may_pay_off(row: Row) -> bool:
    """Whether the step may be faster than eager's, and the generation is not clearly slower."""
    if not row.speedup_ci95 or row.speedup_ci95[1] < 1 + SINGLE_PROCESS_FLOOR:
        return False
    before, after = row.baseline and row.baseline.pipeline, row.pipeline
    if not before or not after or after.median_ms <= before.median_ms:
        return True
    return not differ(before.estimate, after.estimate, floor=noise_floor(row))


def share_eager(first: Row, second: Row) -> bool:
    """Whether only drift can make eager differ between their workers."""
    one, other = (
        (_software(row), row.workload, row.params, row.environment.get("variables"))
        for row in (first, second)
    )
    return one == other


def leading_baseline(ranking: Ranking, rows: Sequence[Row]) -> str | None:
    """Its label, if it is the fastest or ties with that. Then no backend has won."""
    leaders = {ranking.fastest, *ranking.ties}
    return next((row.label for row in rows if row.is_baseline and row.label in leaders), None)


def judge(run: Run) -> None:
    """Fill in the run's verdict and warnings."""
    cases = run.by_case()
    if len(cases) == 1:
        run.verdict, run.warnings = decide(run.results), run_warnings(run.results)
        return
    verdicts = {label: decide(rows) for label, rows in cases.items()}
    text = _tally(cases, verdicts) or _no_winner(run.results)
    if disturbed := sum(_eager_range(rows) > _DISTURBED for rows in cases.values()):
        text += f" Do not rely on {disturbed} of them: eager's own step varied too much."
    run.verdict = Verdict(text=text, cases=verdicts)
    run.warnings = [f"{label}: {w}" for label, rows in cases.items() for w in run_warnings(rows)]


def decide(rows: Sequence[Row]) -> Verdict:
    """Only `ok` rows compete, by step time, and lossy ones only with each other."""
    finishers = sorted((row for row in rows if row.status == "ok" and row.step), key=_step_ms)
    lossless = _leaders([row for row in finishers if not row.lossy])
    lossy = _leaders([row for row in finishers if row.lossy])
    sentences = []
    if lossless:
        sentences.append(_lossless_sentence(lossless, finishers, rows))
    if lossy:
        error = f", error {lossy[0].error:.2g}" if lossy[0].error is not None else ""
        sentences.append(f"Fastest lossy: {_describe(lossy, error)}.")
    if sentences and (times := _eager_range(rows)) > _DISTURBED:
        sentences.append(
            f"Do not rely on this: eager's own step was {times:.1f} times as slow in one worker "
            "as in another."
        )
    text = " ".join(sentences) or _no_winner(rows)
    return Verdict(text=text, lossless=_ranking(lossless), lossy=_ranking(lossy))


def run_warnings(rows: Sequence[Row]) -> list[str]:
    warnings = []
    for baselines in _like_baselines(rows):
        if warning := _step_drift(baselines) or _generation_drift(baselines):
            warnings.append(warning)
    if len({row.model["fingerprint"] for row in rows if "fingerprint" in row.model}) > 1:
        warnings.append("the workers built different weights, so their errors and images differ")
    return warnings


def _tally(cases: Mapping[str, Sequence[Row]], verdicts: Mapping[str, Verdict]) -> str | None:
    """Eager wins no case in which it is alone, as it often is when a budget ends."""
    rankings = {label: verdict.lossless for label, verdict in verdicts.items() if verdict.lossless}
    contested = {
        label: ranking
        for label, ranking in rankings.items()
        if any(r.status == "ok" and not (r.lossy or r.is_baseline) for r in cases[label])
    }
    if not contested:
        return "No case has a lossless result besides eager's." if rankings else None
    wins = Counter(leading_baseline(r, cases[label]) or r.fastest for label, r in contested.items())
    tally = ", ".join(f"{name} in {count}" for name, count in wins.most_common(_MOST_NAMED))
    if ties := sum(bool(ranking.ties) for ranking in contested.values()):
        tally += f" ({ties} of these in a tie)"
    if uncontested := len(cases) - len(contested):
        tally += f"; nothing to compare in {uncontested}"
    return f"Fastest lossless, of {len(cases)} cases: {tally}."


def _no_winner(rows: Sequence[Row]) -> str:
    if all(row.status in ("skipped", "interrupted") for row in rows):
        return "The run ended before any row here was measured."
    return "No backend finished with a correct result."


def _leaders(fastest_first: list[Row]) -> list[Row]:
    return [row for row in fastest_first if not beats(fastest_first[0], row)]


def _ranking(leaders: list[Row]) -> Ranking | None:
    names = [row.label for row in leaders]
    return Ranking(fastest=names[0], ties=names[1:]) if names else None


def _lossless_sentence(leaders: list[Row], finishers: list[Row], rows: Sequence[Row]) -> str:
    baseline = next((row for row in leaders if row.is_baseline), None)
    if baseline is None:
        return f"Fastest lossless: {_describe(leaders)}."
    time = f"{_step_ms(baseline):.4g} ms a step"
    if len(finishers) == 1:
        tried = [row for row in rows if row.status != "skipped"]
        verb = "was measured" if len(tried) == 1 else "finished with a correct result"
        return f"Only {baseline.label} {verb} ({time})."
    others = [row for row in leaders if row is not baseline]
    return f"No lossless backend clearly beats {baseline.label} ({time}){_ties(others)}."


def _describe(leaders: list[Row], extra: str = "") -> str:
    best = leaders[0]
    gain = f"{best.speedup:.2f}x"
    if _speedup(best).value < 1 or ties_with_baseline(best):
        gain += ": no faster than eager in its own worker"
    return (
        f"{best.label} ({_step_ms(best):.4g} ms a step, {gain}, "
        f"compiled in {best.compile_s:.0f} s{extra}){_ties(leaders[1:])}"
    )


def _ties(rows: list[Row]) -> str:
    names = [row.label for row in rows[:_MOST_NAMED]]
    names += [f"{len(rows) - _MOST_NAMED} more"] * (len(rows) > _MOST_NAMED)
    return f", in a tie with {' and '.join(names)}" if rows else ""


def _speedup(row: Row) -> Estimate:
    assert row.speedup
    assert row.speedup_ci95
    return Estimate(row.speedup, *row.speedup_ci95)


def _step_ms(row: Row) -> float:
    return row.step.median_ms if row.step else math.inf


def _software(row: Row) -> tuple[object, ...]:
    keys = ("torch", "diffusers", "device", "interpreter")
    own = row.environment.get("own_variables", {})
    variables = frozenset(item for item in own.items() if steers_eager(item[0]))
    return (variables, *(row.environment.get(key) for key in keys))


def _like_baselines(rows: Sequence[Row]) -> list[list[Figures]]:
    """The workers' eager figures, in groups that should agree."""
    groups: dict[tuple[object, ...], list[Figures]] = {}
    for row in rows:
        if row.baseline:
            groups.setdefault(_software(row), []).append(row.baseline)
    return list(groups.values())


def _step_medians(baselines: Sequence[Figures]) -> list[float]:
    return [median for b in baselines if b.step for median in b.step.repeat_medians_ms]


def _eager_range(rows: Sequence[Row]) -> float:
    """Eager's slowest step over its quickest."""
    groups = filter(None, map(_step_medians, _like_baselines(rows)))
    return max((max(medians) / min(medians) for medians in groups), default=1)


def _step_drift(baselines: Sequence[Figures]) -> str | None:
    medians = _step_medians(baselines)
    if not medians or spread(*medians) <= DRIFT_WARNING:
        return None
    return _drifted(min(medians), max(medians), "step")


def _generation_drift(baselines: Sequence[Figures]) -> str | None:
    """Generations have few samples, so only a difference beyond their intervals counts."""
    times = sorted(b.pipeline.estimate for b in baselines if b.pipeline)
    if not times or not differ(times[0], times[-1], floor=DRIFT_WARNING):
        return None
    return _drifted(times[0].value, times[-1].value, "generation")


def _drifted(least_ms: float, most_ms: float, what: str) -> str:
    return (
        f"the baseline drifted by {spread(least_ms, most_ms):.1%} between workers "
        f"({least_ms:.4g} to {most_ms:.4g} ms a {what}); quiet the machine, or raise --repeats"
    )
