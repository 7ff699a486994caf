"""Carry out a plan: one fresh worker at a time, with the results saved after each."""

import re
from dataclasses import replace
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

from .launch import Attempt, launch
from .plan import Contender, Plan
from .progress import OnProgress, Progress
from .protocol import SAVED_FOLDER, Job
from .registry import DISTRIBUTION
from .results import Row, Run
from .rows import add_warm_start, build_row, empty_row
from .sandbox import Sandbox, sandbox
from .store import JOBS_FOLDER, save_run
from .verdict import decide, run_warnings

_ONLY_TIMING: dict[str, Any] = {"profile": False, "resolutions": (), "save": False}


class Runner:
    """Ctrl-C stops the run, keeps what finished and sets `interrupted`."""

    def __init__(self, plan: Plan, out: Path, on_progress: OnProgress) -> None:
        self.interrupted = False
        self._plan = plan
        self._out = out
        self._on_progress = on_progress
        self._attempts: dict[str, list[Attempt]] = {c.name: [] for c in plan.contenders}
        self._warm_starts: dict[str, Attempt] = {}
        self._launched = 0
        self._started = datetime.now(UTC).isoformat(timespec="seconds")

    def run(self) -> Run:
        try:
            self._save()
            # Backends take turns, so that slow drift of the machine reaches all of them alike.
            for repeat in range(1, self._plan.settings.repeats + 1):
                for contender in self._plan.contenders:
                    if not self.interrupted and self._is_in_the_race(contender):
                        self._measure(contender, repeat)
                        self._save()
        except KeyboardInterrupt:
            self.interrupted = True
        return self._save()

    def _is_in_the_race(self, contender: Contender) -> bool:
        faultless = all(a.outcome.status == "ok" for a in self._attempts[contender.name])
        return faultless and not contender.unavailable

    def _measure(self, contender: Contender, repeat: int) -> None:
        job = self._plan.job(contender)
        packages = job.backend.packages | job.workload.packages
        warm_start = self._plan.settings.warm_start and repeat == 1 and not job.is_baseline
        with sandbox(contender.python, packages, contender.env) as box:
            once = {} if repeat == 1 else _ONLY_TIMING
            attempt = self._launch(replace(job, **once), box, contender.name, repeat)
            saved = attempt.folder.absolute() / SAVED_FOLDER
            self._attempts[contender.name].append(attempt)
            if warm_start and attempt.outcome.status == "ok":
                self._save()
                # The same job on the caches that it left; only its start-up time is kept.
                load_from = str(saved) if saved.exists() else None
                again = replace(job, load_from=load_from, samples=6, generations=2, **_ONLY_TIMING)
                name = f"{contender.name} (warm start)"
                self._warm_starts[contender.name] = self._launch(again, box, name, repeat)

    def _launch(self, job: Job, box: Sandbox, name: str, repeat: int) -> Attempt:
        self._launched += 1
        turn = Progress(backend=name, repeat=repeat, repeats=self._plan.settings.repeats)
        slug = re.sub(r"[^A-Za-z0-9]+", "-", name)[:60].strip("-")
        attempt = launch(
            job,
            self._out / JOBS_FOLDER / f"{self._launched:02}-{slug}",
            box,
            self._plan.settings.timeout,
            lambda phase: self._on_progress(replace(turn, phase=phase)),
        )
        self.interrupted = attempt.outcome.status == "interrupted"
        self._on_progress(replace(turn, status=attempt.outcome.status))
        return attempt

    def _row(self, contender: Contender) -> Row:
        if attempts := self._attempts[contender.name]:
            row = build_row(self._plan, contender, attempts, self._out)
            if contender.name in self._warm_starts:
                add_warm_start(row, self._warm_starts[contender.name])
            return row
        if contender.unavailable:
            return empty_row(self._plan, contender, "unavailable", contender.unavailable)
        return empty_row(self._plan, contender, "interrupted", "the run did not get this far")

    def _save(self) -> Run:
        rows = [self._row(contender) for contender in self._plan.contenders]
        run = Run(
            version=version(DISTRIBUTION),
            started=self._started,
            config=self._plan.resolved_config(),
            verdict=decide(rows),
            warnings=run_warnings(rows),
            results=rows,
            folder=self._out,
        )
        save_run(run, self._out)
        return run
