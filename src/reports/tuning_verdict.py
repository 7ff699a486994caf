"""What a tune found, in words."""

import re
import textwrap
from collections.abc import Iterator, Sequence

from .. import Row, Run
from ..toolkit.results import CUT_SHORT, Comparison, Tuning, closeness, confirmations_of, fits

_LONGEST_CAUSE = 100


def tuning_sentences(run: Run) -> Iterator[str]:
    assert run.tuning
    eager, *_ = run.results
    tuning, winner = run.tuning, run.winner
    if winner and not winner.is_baseline:
        yield f"Use {winner.label}."
        yield from _confirmed(run, winner.label, is_winner=True)
    elif winner:
        yield f"Keep {winner.label}."
        yield "No stack that was tried is clearly faster within the limits, by 3 % for each stage."
    elif tuning.recipe:
        yield f"The earlier recipe stays, and there is no new one: {_why_none(run)}."
    else:
        yield f"There is no recipe: {_why_none(run)}."
    if tuning.too_noisy and not winner:
        yield (
            f"It is too noisy to say whether {' or '.join(tuning.too_noisy)} beats eager; "
            "tune again on a quieter machine, or raise --repeats."
        )
    for label in dict.fromkeys(row.label for row in run if row.case and not row.is_baseline):
        if not winner or label != winner.label:
            yield from _confirmed(run, label, is_winner=False)
    if eager.model.get("random_weights"):
        yield "On random weights, quality and a cache's gain mean nothing, so no cache was tried."
    if tuning.unavailable:
        yield _unavailable(tuning)
    if tuning.untried and eager.status == "ok":
        budget = f" --budget {tuning.resume_budget_s}" if tuning.resume_budget_s else ""
        untried = ", ".join(tuning.untried)
        yield f"There was no time to try {untried}; --resume{budget} goes on from here."


def _why_none(run: Run) -> str:
    assert run.tuning
    (eager, *searched), *_ = run.by_case().values()
    most_gib = run.tuning.max_memory_gib
    if eager.status not in ("ok", *CUT_SHORT):
        return f"{eager.label} itself ended {eager.status}"
    if eager.step and not any(row.status == "ok" and fits(row, most_gib) for row in run):
        return f"nothing that was tried fits {most_gib:g} GiB"
    if any(row.status == "failed" for row in searched) and not any(row.step for row in searched):
        return "every stack that could run failed"
    if run.tuning.too_noisy:
        return "the question is still open"
    return "the search ended before a stack was confirmed"


def _confirmed(run: Run, label: str, is_winner: bool) -> Iterator[str]:
    """How each confirmation of a stack ended. The quality is the worst of them all."""
    assert run.tuning
    confirmations = confirmations_of(run, label)
    if timed := [each for each in confirmations if each.comparison]:
        rows, subject = [each.row for each in timed], "it" if is_winner else label
        *earlier, last = (f"{row.pipeline_speedup or row.speedup:.2f}x" for row in rows)
        times = f"{', '.join(earlier)} and {last}" if earlier else last
        sentence = f"On inputs that the search did not use, {subject} is {times} as fast as eager"
        if earlier:
            sentence += f" in {len(rows)} confirmations"
        if scores := _worst_limited_scores(rows):
            sentence += f", with a worst {' and '.join(scores)}"
        yield f"{sentence}."
        if timed[-1].comparison is Comparison.TOO_NOISY:
            search = ", but in the search it was clearly faster" if is_winner else ""
            yield f"That time is too noisy to be sure of{search}."
        held_out = run.tuning.prompts_held_out
        if (used := max(run.tuning.prompts_used.get(row.id, held_out) for row in rows)) < held_out:
            yield f"There was time for {used} of the {held_out} prompts that were held out."
    for row, eager, comparison in confirmations:
        if comparison:
            continue
        if faulty := next((each for each in (row, eager) if each.status != "ok"), None):
            who = "eager" if faulty is eager else "it"
            cause = f" ({_short(faulty.reason)})" if faulty.reason else ""
            yield f"In a confirmation of {label}, {who} ended {faulty.status}{cause}."
        else:
            yield f"In a confirmation, {label} needed more than {run.tuning.max_memory_gib:g} GiB."
    if sum(row.label == label for row in run if row.case) > len(confirmations):
        yield f"A confirmation of {label} was cut short."


def _worst_limited_scores(rows: Sequence[Row]) -> list[str]:
    texts = []
    for name, score in rows[-1].quality.scores.items() if rows[-1].quality else ():
        if score.limit is not None:
            values = [each for row in rows if (each := closeness(row, name)) is not None]
            texts.append(f"{name} of {(min if score.higher_is_better else max)(values):.4g}")
    return texts


def _unavailable(tuning: Tuning) -> str:
    by_cause: dict[str, list[str]] = {}
    for name, cause in tuning.unavailable.items():
        by_cause.setdefault(_short(cause.removeprefix(f"{name} ")), []).append(name)
    groups = (f"{', '.join(names)} ({cause})" for cause, names in by_cause.items())
    return f"These stages were unavailable: {'; '.join(groups)}."


def _short(reason: str) -> str:
    """Without the advice that follows the cause."""
    cause = re.split(r"[;.]\s", reason)[0].rstrip(".")
    return textwrap.shorten(cause, _LONGEST_CAUSE, placeholder="...")
