"""Ask a short process what the parent cannot know without torch: GPUs, and valid settings."""

from collections.abc import Sequence
from dataclasses import asdict

from ..config.validation import adapter
from ..errors import BenchError, ConfigError
from ..files import read_json, write_json
from ..protocol import JOB_FILE, LOG_FILE, OUTCOME_FILE, WORKER_MODULE, Check, ProbeReport
from .logs import last_line
from .process import describe_exit, supervise
from .sandbox import sandbox

_TIMEOUT_S = 300


def probe(
    checks: Sequence[Check], *, gpus: Sequence[int] = (), python: str | None = None
) -> ProbeReport:
    """Run plugins' checks up to the first rejection, and look at the GPUs with these indices."""
    packages = {package for check in checks for package in check.recipe.packages}
    with sandbox(python, packages, {}, [check.recipe.options for check in checks]) as box:
        request = {"gpus": list(gpus), "checks": [asdict(check) for check in checks]}
        write_json(box.folder / JOB_FILE, request)
        command = [box.python, "-m", WORKER_MODULE, "probe", str(box.folder)]
        log = box.folder / LOG_FILE
        try:
            status = supervise(command, box.env, log, _TIMEOUT_S, secrets=box.secrets)
        except OSError as error:
            raise ConfigError(f"cannot run {box.python}: {error.strerror}") from None
        if not (box.folder / OUTCOME_FILE).exists():
            end = f"took over {_TIMEOUT_S} s" if status is None else describe_exit(status)
            raise BenchError(f"the check of torch under {box.python} {end}: {last_line(log)}")
        report: ProbeReport = adapter(ProbeReport).validate_python(
            read_json(box.folder / OUTCOME_FILE)
        )
    return report
