"""The output folder of a run, and `results.json` in it."""

import errno
import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import NoReturn, TypeVar

from filelock import FileLock, Timeout
from pydantic import ValidationError

from ..config.validation import adapter
from ..errors import BenchError, ConfigError, unknown
from ..files import write_text
from .comparison import drift_between
from .model import SCHEMA, Row, Run, labelled
from .ranking import eager_row
from .soundness import require_sound
from .speedups import add_pipeline_speedup, link_baseline

T = TypeVar("T")

RESULTS_FILE = "results.json"
PAGE_FILE = "report.html"
JOBS_FOLDER = "jobs"
_LOCK_FILE = ".lock"
_PAGE_START = re.compile(rb'<!doctype html>\n<html lang="en">\n(<.*>\n)+<title>bench-backends: ')
_DEFAULT_PARENT = Path("bench-results")
_MOST_ROWS_INDENTED = 100  # indenting is ten times as slow, and the file is rewritten often


def require_unused(folder: Path) -> None:
    if os.path.lexists(folder / RESULTS_FILE):
        raise ConfigError(f"{folder} already holds a run; choose another --out, or --resume")
    if os.path.lexists(folder / JOBS_FOLDER):
        raise ConfigError(
            f"{folder} already holds a run's folder {JOBS_FOLDER}; choose another --out"
        )
    if os.path.lexists(folder / PAGE_FILE):
        raise _in_the_way(folder / PAGE_FILE)


def may_write_page(folder: Path) -> bool:
    """Whether there is none yet, or one that bench-backends wrote."""
    page = folder / PAGE_FILE
    if page.is_symlink() or not page.is_file():
        return not os.path.lexists(page)
    with page.open("rb") as file:
        return bool(_PAGE_START.match(file.read(1000).lstrip()))


def require_usable(out: Path, resume: bool) -> None:
    """What `claimed_folder` would refuse, found without writing."""
    if not (resume and _is_begun(out)):
        require_unused(out)
    if not may_write_page(out):
        raise _in_the_way(out / PAGE_FILE)
    # Locking empties the file.
    if (lock := out / _LOCK_FILE).is_symlink() or (lock.exists() and lock.stat().st_size):
        raise _in_the_way(lock)
    nearest = next(path for path in (out, *out.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir():
        raise ConfigError(f"cannot write to {out}: {os.strerror(errno.ENOTDIR)}")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise ConfigError(f"cannot write to {out}: {os.strerror(errno.EACCES)}")


@contextmanager
def claimed_folder(out: Path | None, resume: bool) -> Iterator[Path]:
    """The folder of a run, which no other process may work in meanwhile."""
    folder = out if out and resume and _is_begun(out) else claim_folder(out)
    try:
        lock = FileLock(folder / _LOCK_FILE).acquire(blocking=False)
    except Timeout:
        raise ConfigError(f"another run is working in {folder}") from None
    with lock:
        (folder / JOBS_FOLDER).mkdir(exist_ok=True)
        yield folder


def claim_folder(out: Path | None) -> Path:
    """Create the folder of a new run. Of two runs that start together, only one gets it."""
    stamp = datetime.now().strftime("%Y%m%d-%H%M%S")
    for attempt in count(1):
        folder = out or _DEFAULT_PARENT / (stamp if attempt == 1 else f"{stamp}-{attempt}")
        if out:
            require_unused(out)
        elif os.path.lexists(folder):
            continue
        try:
            (folder / JOBS_FOLDER).mkdir(parents=True)
        except OSError as error:
            if not (folder / JOBS_FOLDER).exists():
                raise ConfigError(f"cannot write to {folder}: {error.strerror}") from None
        else:
            break
    return folder


def save_run(run: Run, folder: Path) -> None:
    write_text(folder / RESULTS_FILE, as_json(run))


def as_json(run: Run) -> str:
    data = {key: value for key, value in vars(run).items() if key != "folder"}
    if run.schema > 1:
        data["results"] = [{k: v for k, v in vars(row).items() if k != "baseline"} for row in run]
    indent = 1 if len(run.results) <= _MOST_ROWS_INDENTED else None
    return json.dumps(data, default=vars, indent=indent, allow_nan=False) + "\n"


def load_run(path: Path) -> Run:
    """Read a stored run from its folder or its file."""
    file = path / RESULTS_FILE if path.is_dir() else path
    run = read_versioned(file, Run, SCHEMA, "a result", require_sound)
    run.folder = file.parent
    for rows in run.by_case().values():
        if run.schema > 1:
            link_baseline(rows)
        else:
            _complete_schema_1(rows)
    return run


def _complete_schema_1(rows: Sequence[Row]) -> None:
    """Its rows keep their own baselines, and the speed-ups over those."""
    for row in rows:
        if row.pipeline_speedup is None:
            add_pipeline_speedup(row)
        if row.baseline and row.baseline.step:
            row.eager_step_ms = row.baseline.step.repeat_medians_ms
    if eager := eager_row(rows):
        for row in rows:
            row.drift = drift_between(row, eager)


def read_versioned(
    file: Path, kind: type[T], newest: int, what: str, check: Callable[[T], None] = lambda _: None
) -> T:
    with as_damage_to(file):
        data = json.loads(file.read_bytes(), parse_constant=_refuse_constant)
    schema = data.get("schema") if isinstance(data, dict) else None
    if not isinstance(schema, int):
        raise BenchError(f"{file} is not {what} of bench-backends: it has no schema number")
    if schema > newest:
        raise BenchError(
            f"{file} has schema {schema}, and this version reads up to {newest}; "
            "upgrade bench-backends"
        )
    with as_damage_to(file):
        loaded: T = adapter(kind).validate_python(data)
        check(loaded)
    return loaded


@contextmanager
def as_damage_to(file: Path) -> Iterator[None]:
    """Turns what goes wrong in reading and checking a stored file into a message."""
    try:
        yield
    except OSError as error:
        raise BenchError(f"cannot read {file}: {error.strerror}") from None
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, problem["loc"]))
        cause = f"{key}: {problem['msg']}".removeprefix(": ")
        raise BenchError(f"{file} is damaged: {cause}") from None
    except (ValueError, RecursionError) as error:
        raise BenchError(f"{file} is damaged: {error}") from None


def file_of(run: Run, relative: str | None) -> Path | None:
    """A row's file, if it is there. A result from elsewhere must not lead out of its folder."""
    if not run.folder or not relative or not relative.isprintable():
        return None
    file = (run.folder / relative).resolve()
    return file if file.exists() and file.is_relative_to(run.folder.resolve()) else None


def pick_row(run: Run, name: str) -> Row:
    """By its id, or by its name where that is enough."""
    rows = [row for row in run if row.is_called(name)]
    rows = rows or [row for row in run if row.backend == name]
    if run.winner and name == run.winner.backend:
        return run.winner
    if run.tuning:  # a confirmation comes after its row in the search
        rows = [row for row in rows if row.case == rows[-1].case]
    if not rows:
        raise ConfigError(unknown("row", name, {row.label for row in run}))
    if len(rows) > 1:
        some = "; ".join(f"{r.id} for {labelled(r.backend, r.swept | r.case)}" for r in rows[:4])
        raise ConfigError(f"{len(rows)} rows are called {name}; give an id, such as {some}")
    return rows[0]


def _in_the_way(file: Path) -> ConfigError:
    return ConfigError(f"this run would overwrite {file}; move it, or choose another --out")


def _is_begun(out: Path) -> bool:
    jobs = out / JOBS_FOLDER
    # An empty jobs folder is a run that was killed before its first save.
    return (out / RESULTS_FILE).exists() or (jobs.is_dir() and not any(jobs.iterdir()))


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is no figure")
