"""Who won, which differences are only noise, and how far to rely on that, in words."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from .. import Ranking, Row, Run, Verdict
from ..toolkit.results import (
    Comparison,
    compare_generations,
    compare_rows,
    competitors,
    eager_row,
    eager_steps_ms,
    rankable,
    row_vs_eager,
)
from .content import printable
from .tuning_verdict import tuning_sentences

_DISTURBED = 2
_MOST_NAMED = 6


def render(run: Run) -> str:
    """The stored sentences or, for a run that is being judged, new ones."""
    if not run.verdict or run.verdict.text:
        return f"{printable(run.verdict.text)}\n" if run.verdict else ""
    if run.tuning:
        return " ".join(tuning_sentences(run))
    if not run.verdict.cases:
        return " ".join(_sentences(run.results, run.verdict)) or _no_winner(run.results)
    cases = run.by_case()
    text = _tally(cases, run.verdict.cases) or _no_winner(run.results)
    if disturbed := sum(_eager_range(rows) > _DISTURBED for rows in cases.values()):
        text += f" Do not rely on {disturbed} of them: eager's own step varied too much."
    return text


def _sentences(rows: Sequence[Row], verdict: Verdict) -> list[str]:
    finishers = [row for row in rows if row.status == "ok" and row.step]
    lossless_rows, lossy_rows = competitors(rows)
    sentences: list[str] = []
    if verdict.lossless and (eager := _unbeaten_eager(verdict.lossless, lossless_rows)):
        sentences += _eager_sentences(eager, verdict.lossless, finishers, rows)
    elif verdict.lossless:
        sentences += _leader_sentences(verdict.lossless, lossless_rows, rows)
    if verdict.lossy:
        sentences += _leader_sentences(verdict.lossy, lossy_rows, rows)
    ranked = {row.id for rivals in (lossless_rows, lossy_rows) for row in rankable(rivals)}
    if unranked := [row.label for row in (*lossless_rows, *lossy_rows) if row.id not in ranked]:
        sentences.append(f"Not ranked, for taking one length of prompt: {', '.join(unranked)}.")
    if any(row.skips_on_random_weights for row in finishers):
        sentences.append(
            "On random weights, quality and a cache's gain mean nothing, so no row that skips work "
            "is recommended."
        )
    elif any(row.quality and row.model.get("random_weights") for row in rows):
        sentences.append("On random weights, quality means nothing.")
    if sentences and (times := _eager_range(rows)) > _DISTURBED:
        sentences.append(
            f"Do not rely on this: eager's own step was {times:.1f} times as slow in one worker "
            "as in another."
        )
    return sentences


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
    wins: Counter[str] = Counter()
    ties = 0
    for label, ranking in contested.items():
        rows = [row for row in cases[label] if row.status == "ok" and not row.lossy]
        best = _named(ranking.fastest, rows)
        is_unsure = not best.is_baseline and row_vs_eager(best) is Comparison.TOO_NOISY
        if not (ranking.too_noisy or is_unsure):
            wins[(_unbeaten_eager(ranking, rows) or best).label] += 1
            ties += bool(ranking.ties)
    tally = ", ".join(f"{name} in {count}" for name, count in wins.most_common(_MOST_NAMED))
    parts = [tally + (f" ({ties} of these in a tie)" if ties else "")]
    if noisy := len(contested) - wins.total():
        parts.append(f"too noisy to say in {noisy}")
    if uncontested := len(cases) - len(contested):
        parts.append(f"nothing to compare in {uncontested}")
    return f"Fastest lossless, of {len(cases)} cases: {'; '.join(filter(None, parts))}."


def _no_winner(rows: Sequence[Row]) -> str:
    if all(row.status in ("skipped", "interrupted") for row in rows):
        return "The run ended before any row here was measured."
    return "No backend finished with a correct result."


def _named(label: str, rows: Sequence[Row]) -> Row:
    return next(row for row in rows if row.label == label)


def _unbeaten_eager(ranking: Ranking, rows: Sequence[Row]) -> Row | None:
    if not (eager := eager_row(rows)) or eager.label == ranking.fastest:
        return eager
    is_leader = eager.label in (*ranking.ties, *ranking.too_noisy)
    is_beaten = any(compare_rows(row, eager) is Comparison.FASTER for row in rows)
    return eager if is_leader and not is_beaten else None


def _eager_sentences(
    eager: Row, ranking: Ranking, finishers: Sequence[Row], rows: Sequence[Row]
) -> Iterator[str]:
    if len(finishers) == 1:
        yield f"Only {_sole_finisher(eager, rows)}."
        return
    if all(row is eager or row.lossy for row in finishers):
        lossless = [row for row in rows if not row.lossy]
        yield f"Of the lossless backends, only {_sole_finisher(eager, lossless)}."
        return
    yield f"No lossless backend clearly beats {eager.label} ({_time(eager)})."
    leaders = {ranking.fastest, *ranking.ties, *ranking.too_noisy} - {eager.label}
    comparisons = {row.label: compare_rows(row, eager) for row in finishers if row.label in leaders}
    if tied := [label for label in comparisons if comparisons[label] is Comparison.TIED]:
        yield f"{_joined([*_some(tied), eager.label], 'and')} are tied."
    if noisy := [label for label in comparisons if comparisons[label] is Comparison.TOO_NOISY]:
        yield _too_noisy(noisy, [eager.label])


def _sole_finisher(eager: Row, rows: Sequence[Row]) -> str:
    tried = [row for row in rows if row.status != "skipped"]
    verb = "was measured" if len(tried) == 1 else "passed"
    return f"{eager.label} {verb} ({_time(eager)})"


def _leader_sentences(
    ranking: Ranking, rivals: Sequence[Row], rows: Sequence[Row]
) -> Iterator[str]:
    best, eager = _named(ranking.fastest, rivals), eager_row(rows)
    if best.lossy and eager and compare_rows(best, eager) is Comparison.SLOWER:
        yield f"The fastest lossy backend, {best.label}, is slower than {eager.label}."
        return
    speedup = best.pipeline_speedup if best.pipeline else best.speedup
    gain = f", {speedup:.2f}x as fast as eager" if speedup else ""
    kind = "lossy" if best.lossy else "lossless"
    cost = f"{best.compile_s:.0f} s" if best.compile_s and best.compile_s >= 1 else "under a second"
    yield (
        f"The fastest {kind} backend is {best.label}: {_time(best)}{gain}, "
        f"after {cost} of compiling."
    )
    if losses := list(_losses(best)) if best.lossy else []:
        yield f"It {' and '.join(losses)}."
    if not best.takes_any_length:
        yield "It takes only one length of prompt."

    others = [*rivals, eager] if eager and best.lossy else rivals
    if by_targets := [row.label for row in others if _wins_by_targets(best, row)]:
        yield (
            f"Its generation is tied with that of {_joined(_some(by_targets), 'and')}, "
            "but it spends less time in the targets."
        )
    ties, noisy = list(ranking.ties), list(ranking.too_noisy)
    if not eager:
        yield "Eager was not measured, so it is not known to be faster than that."
    elif (comparison := row_vs_eager(best)) is Comparison.SLOWER:
        yield f"It is slower than {eager.label}."
    elif comparison is not Comparison.FASTER and eager.label not in (*ties, *noisy):
        (ties if comparison is Comparison.TIED else noisy).append(eager.label)
    if ties:
        yield f"{_joined([best.label, *_some(ties)], 'and')} are tied."
    if noisy:
        yield _too_noisy([best.label], noisy)


def _losses(row: Row) -> Iterator[str]:
    if row.skipped_share is not None:  # its error is that of a step that skips nothing
        yield f"skips {row.skipped_share:.0%} of the work"
    elif row.error is not None:
        yield f"has an error of {row.error:.2g}"
    for name, score in list(row.quality.scores.items())[:1] if row.quality else ():
        yield f"reaches a worst {name} of {score.worst:.3g}"


def _wins_by_targets(best: Row, other: Row) -> bool:
    return (
        other is not best
        and compare_generations(best, other) is Comparison.TIED
        and compare_rows(best, other) is Comparison.FASTER
    )


def _too_noisy(these: Sequence[str], those: Sequence[str]) -> str:
    first, second = (_joined(_some(names), "or") for names in (these, those))
    return f"It is too noisy to say whether {first} is faster than {second}."


def _some(names: Sequence[str]) -> list[str]:
    rest = len(names) - _MOST_NAMED
    return [*names[:_MOST_NAMED], *([f"{rest} more"] if rest > 0 else [])]


def _joined(names: Sequence[str], word: str) -> str:
    return f"{', '.join(names[:-1])} {word} {names[-1]}" if len(names) > 1 else names[0]


def _time(row: Row) -> str:
    if row.new_length:
        return f"{row.new_length.median_ms / 1000:.4g} s a generation, on prompts of new lengths"
    if row.pipeline:
        return f"{row.pipeline.median_ms / 1000:.4g} s a generation"
    assert row.step
    return f"{row.step.median_ms:.4g} ms a step"


def _eager_range(rows: Sequence[Row]) -> float:
    """Eager's slowest step over its quickest."""
    return max((max(times) / min(times) for times in eager_steps_ms(rows)), default=1)
