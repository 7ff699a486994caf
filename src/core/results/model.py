"""The contents of `results.json`: a run, its rows and its verdict."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from .figures import Facts, Figures, Findings, NewShape, named_shapes

SCHEMA = 2
SAVED_FOLDER = "compiled"
BUILT_FOR_FILE = "built-for.json"
RECIPE_FILE = "recipe.toml"

Status = Literal["ok", "inaccurate", "unavailable", "failed", "timeout", "skipped", "interrupted"]
CUT_SHORT: tuple[Status, ...] = ("skipped", "interrupted")


def labelled(name: str, values: Mapping[str, Any]) -> str:
    """A name with the values that a sweep gave it, such as `inductor [mode=default]`."""
    shown = (f"{k}={v if isinstance(v, str) else json.dumps(v)}" for k, v in values.items())
    return f"{name} [{', '.join(shown)}]" if values else name


@dataclass(kw_only=True)
class Row(Figures, Findings, Facts):
    id: str
    backend: str
    use: str
    """The registered backend or stack behind the name."""
    workload: str
    params: dict[str, Any]
    options: dict[str, Any]
    case: dict[str, Any] = field(default_factory=dict)
    """Its values from `[sweep]`. Rows compete with those of the same case."""
    swept: dict[str, Any] = field(default_factory=dict)
    """Its values from the backend's own sweep."""
    lossy: bool
    is_baseline: bool = False
    status: Status
    reason: str | None = None
    repeats: int = 0
    compile_s: float | None = None
    repeat_compile_s: list[float] = field(default_factory=list)
    warm_start_s: float | None = None
    break_even_generations: int | None = None
    baseline: Figures | None = field(default=None, compare=False, repr=False)
    """Those of the eager row of its case, and not stored again. In schema 1, each row's own."""
    eager_step_ms: list[float] = field(default_factory=list)
    """Eager's step in each of its workers, before the backend was applied."""
    drift: float | None = None
    """That time over the eager row's. None if their eager differs by more than the machine."""
    speedup: float | None = None
    speedup_ci95: tuple[float, float] | None = None
    pipeline_speedup: float | None = None
    pipeline_speedup_ci95: tuple[float, float] | None = None
    tflops: float | None = None
    peak_share: float | None = None
    image: str | None = None
    video: str | None = None
    saved: str | None = None
    """The folder with what was compiled, for `export`."""
    phases_s: dict[str, float] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    log: str | None = None

    @property
    def label(self) -> str:
        """Its name among the rows of its case."""
        return labelled(self.backend, self.swept)

    @property
    def skips_on_random_weights(self) -> bool:
        """What it skips on random weights says nothing about trained ones."""
        return self.skipped_share is not None and bool(self.model.get("random_weights"))

    @property
    def takes_any_length(self) -> bool:
        return self.other_prompt_length is None or self.other_prompt_length.status == "ok"

    @property
    def worker_s(self) -> float:
        """Without a calibration, which other workers do not repeat."""
        return sum(seconds for phase, seconds in self.phases_s.items() if phase != "calibration")

    @property
    def applied_to(self) -> list[str]:
        """Its targets. A stack may have no compiler, and so compile none of them."""
        return [name for name, t in self.targets.items() if t.compiled or t.compile_s is not None]

    def is_called(self, name: str) -> bool:
        """By its id or label, with a stack's stages in any order."""
        return name == self.id or sorted(name.split("+")) == sorted(self.label.split("+"))

    @property
    def new_shapes(self) -> dict[str, NewShape]:
        return named_shapes(self.resizes, self.other_prompt_length)

    @property
    def case_label(self) -> str:
        return labelled(self.workload, {k: v for k, v in self.case.items() if k != "workload"})


@dataclass(kw_only=True)
class Ranking:
    """The fastest of a class of backends, and those that cannot be told from it."""

    fastest: str
    ties: list[str]
    too_noisy: list[str] = field(default_factory=list)
    """Measured too roughly to be called slower than it, or tied with it."""


@dataclass(kw_only=True)
class Verdict:
    text: str
    lossless: Ranking | None = None
    lossy: Ranking | None = None
    cases: dict[str, "Verdict"] = field(default_factory=dict)
    """With several cases, each has its own verdict, and this one ranks nothing."""


class Choice(NamedTuple):
    """A stage, with places in the `strengths` and the `alternatives` of its spec."""

    name: str
    strength: int = 0
    alternatives: tuple[int, ...] = ()


@dataclass(kw_only=True)
class Contribution:
    """The ids of two rows that differ only in one stage of the winner."""

    stage: str
    without: str
    added: str


@dataclass(kw_only=True)
class Tuning:
    max_memory_gib: float | None = None
    tried: dict[str, list[Choice]] = field(default_factory=dict)
    """By row id."""
    untried: list[str] = field(default_factory=list)
    """The stages, and the next stack, that the budget left no time for."""
    resume_budget_s: int | None = None
    """What a resumed tune needs for the next stack and its confirmation."""
    winner: str | None = None
    """A row's id."""
    contributions: list[Contribution] = field(default_factory=list)
    recipe: str | None = None
    """The text of `recipe.toml`."""
    replaced_recipe: str | None = None
    """What `recipe.toml` may still hold, if the tune was killed as it replaced that."""
    unavailable: dict[str, str] = field(default_factory=dict)
    """The stages that could not run, each with the cause."""
    too_noisy: list[str] = field(default_factory=list)
    """The labels of the stacks that could be called neither faster than eager nor no faster."""
    prompts_held_out: int = 0
    prompts_used: dict[str, int] = field(default_factory=dict)
    """By the id of a confirmation's row, how many of the held-out prompts it had time for."""


@dataclass(kw_only=True)
class Run:
    schema: int = SCHEMA
    version: str = ""
    started: str = ""
    config: dict[str, Any] = field(default_factory=dict)
    """The resolved `bench.toml`, without the values of `env` tables."""
    setup: dict[str, str] = field(default_factory=dict)
    """What else must be the same for the run to be resumed."""
    cut_short_s: dict[str, float] = field(default_factory=dict)
    """By row id, the longest that a worker ran before the budget ended it."""
    verdict: Verdict | None = None
    tuning: Tuning | None = None
    warnings: list[str] = field(default_factory=list)
    results: list[Row]
    folder: Path | None = field(default=None, compare=False)
    """Where it is stored; logs and images are relative to it. Not itself stored."""

    def __getitem__(self, backend: str) -> Row:
        matches = [row for row in self.results if row.is_called(backend)]
        if len(matches) != 1:
            raise KeyError(f"{backend} names {len(matches)} rows" if matches else backend)
        return matches[0]

    def __iter__(self) -> Iterator[Row]:
        return iter(self.results)

    def by_case(self) -> dict[str, list[Row]]:
        cases: dict[str, list[Row]] = {}
        for row in self.results:
            cases.setdefault(row.case_label, []).append(row)
        return cases

    @property
    def winner(self) -> Row | None:
        """Of a tune."""
        return next((row for row in self if self.tuning and row.id == self.tuning.winner), None)

    @property
    def succeeded(self) -> bool:
        if self.tuning:  # rows that fail are part of a search, and a dry run has no folder
            return self.winner is not None or not self.folder
        return all(row.status in ("ok", "skipped") for row in self.results)
