"""A run's answer in one short sentence."""

from .. import Run
from ..toolkit.results import Comparison, generation_vs_eager, winner
from .content import counted, printable


def headline(run: Run) -> str:
    verdict, cases = run.verdict, run.by_case()
    if not any(row.status == "ok" for row in run):
        return "No backend finished with a correct result."
    if run.tuning and not run.winner:
        return "The search ended without a recipe."
    if len(cases) > 1 and not run.tuning:
        return f"The fastest backend in each of {counted(len(cases), 'case')}."
    rankings = (verdict.lossless, verdict.lossy) if verdict else ()
    best = run.winner or next(filter(None, (winner(each, run.results) for each in rankings)), None)
    if not best or best.is_baseline:
        return "Nothing clearly beats eager."
    speedup = best.pipeline_speedup or best.speedup
    loss = ", and is lossy" if best.lossy else ""
    if generation_vs_eager(best) is Comparison.TOO_NOISY:
        return printable(f"{best.backend} is probably faster than eager{loss}.")
    return printable(f"{best.backend} is {speedup:.2f}x as fast as eager{loss}.")
