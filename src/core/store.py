"""The output folder of a run, and `results.json` in it."""

import json
from dataclasses import asdict
from datetime import datetime
from itertools import count
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from .errors import BenchError, ConfigError
from .files import read_json, write_json
from .results import SCHEMA, Run

RESULTS_FILE = "results.json"
JOBS_FOLDER = "jobs"
_DEFAULT_PARENT = Path("bench-results")


def require_unused(folder: Path) -> None:
    if (folder / RESULTS_FILE).exists() or (folder / JOBS_FOLDER).exists():
        raise ConfigError(f"{folder} already holds a run; choose another --out")


def claim_folder(out: Path | None) -> Path:
    """Create the folder of a new run. Of two runs that start together, only one gets it."""
    stamp = datetime.now().strftime("%Y%m%d-%H%M%S")
    for attempt in count(1):
        folder = out or _DEFAULT_PARENT / (stamp if attempt == 1 else f"{stamp}-{attempt}")
        if out:
            require_unused(out)
        try:
            (folder / JOBS_FOLDER).mkdir(parents=True)
        except OSError as error:
            if not (folder / JOBS_FOLDER).exists():
                raise ConfigError(f"cannot write to {folder}: {error.strerror}") from None
        else:
            break
    return folder


def save_run(run: Run, folder: Path) -> None:
    data = asdict(run)
    del data["folder"]
    write_json(folder / RESULTS_FILE, data)


def load_run(path: Path) -> Run:
    """Read a stored run from its folder or its file."""
    file = path / RESULTS_FILE if path.is_dir() else path
    try:
        data = read_json(file)
    except OSError as error:
        raise BenchError(f"cannot read {file}: {error.strerror}") from None
    except ValueError as error:
        raise BenchError(f"{file} is damaged: {error}") from None
    schema = data.get("schema") if isinstance(data, dict) else None
    if not isinstance(schema, int):
        raise BenchError(f"{file} is not a result of bench-backends: it has no schema number")
    if schema > SCHEMA:
        raise BenchError(
            f"{file} has schema {schema}, and this version reads up to {SCHEMA}; "
            "upgrade bench-backends"
        )
    try:
        run = TypeAdapter(Run).validate_json(json.dumps(data))
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, problem["loc"]))
        raise BenchError(f"{file} is damaged: {key}: {problem['msg']}") from None
    if not run.results:
        raise BenchError(f"{file} is damaged: it has no rows")
    run.folder = file.parent
    return run
