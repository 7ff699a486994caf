"""Ask a short process what the parent cannot know without torch: GPUs, and valid settings."""

from collections.abc import Mapping
from dataclasses import asdict

from pydantic import TypeAdapter

from .errors import BenchError, ConfigError
from .files import write_json
from .launch import WORKER_MODULE
from .process import describe_exit, last_line, supervise
from .protocol import JOB_FILE, LOG_FILE, OUTCOME_FILE, ProbeReport, Recipe
from .sandbox import sandbox

_TIMEOUT_S = 300


def probe(
    checks: Mapping[str, Recipe], *, device: str = "cpu", python: str | None = None
) -> ProbeReport:
    """Run plugins' checks, named by their configuration key, and look at `device`."""
    packages = {package for recipe in checks.values() for package in recipe.packages}
    with sandbox(python, packages, {}) as box:
        request = {"device": device, "checks": {key: asdict(c) for key, c in checks.items()}}
        write_json(box.folder / JOB_FILE, request)
        command = [box.python, "-m", WORKER_MODULE, "probe", str(box.folder)]
        try:
            status = supervise(command, box.env, box.folder / LOG_FILE, _TIMEOUT_S)
        except OSError as error:
            raise ConfigError(f"cannot run {box.python}: {error.strerror}") from None
        if not (box.folder / OUTCOME_FILE).exists():
            end = f"took over {_TIMEOUT_S} s" if status is None else describe_exit(status)
            raise BenchError(
                f"the check of torch under {box.python} {end}: {last_line(box.folder / LOG_FILE)}"
            )
        report = TypeAdapter(ProbeReport).validate_json((box.folder / OUTCOME_FILE).read_bytes())
    for key, reason in report.rejections.items():
        raise ConfigError(f"{key}: {reason}")
    return report
