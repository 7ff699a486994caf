"""Ask a short process what the parent cannot know without torch: GPUs, and valid settings."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from contextvars import ContextVar
from dataclasses import asdict

from ..config.validation import adapter
from ..errors import BenchError, ConfigError
from ..files import read_json
from ..protocol import LOG_FILE, OUTCOME_FILE, Check, FactoryRef, ProbeReport
from .logs import last_line
from .process import describe_exit
from .workers import Standby, WorkerSpec

_TIMEOUT_S = 300
_for_checks: ContextVar[Standby] = ContextVar("standby")


def probe(
    checks: Sequence[Check], *, gpus: Sequence[int] = (), python: str | None = None
) -> ProbeReport:
    """Run plugins' checks up to the first rejection, and look at the GPUs with these indices."""
    standby = _for_checks.get(Standby()) if checks else Standby()
    with standby.take(_spec([check.factory_ref for check in checks], python)) as worker:
        folder, python = worker.box.folder, worker.box.python
        request = {"gpus": list(gpus), "checks": [asdict(check) for check in checks]}
        try:
            status = worker.run(request, folder, _TIMEOUT_S)
        except OSError as error:
            raise ConfigError(f"cannot run {python}: {error.strerror}") from None
        if not (folder / OUTCOME_FILE).exists():
            end = f"took over {_TIMEOUT_S} s" if status is None else describe_exit(status)
            last_words = last_line(folder / LOG_FILE)
            raise BenchError(f"the check of torch under {python} {end}: {last_words}")
        report: ProbeReport = adapter(ProbeReport).validate_python(read_json(folder / OUTCOME_FILE))
    return report


@contextmanager
def checks_started_ahead(expected: Sequence[FactoryRef]) -> Iterator[None]:
    """Start the process for the block's first checks now. Those will include `expected`."""
    with closing(Standby()) as standby:
        standby.start(_spec(expected, None))
        token = _for_checks.set(standby)
        try:
            yield
        finally:
            _for_checks.reset(token)


def _spec(checks: Sequence[FactoryRef], python: str | None) -> WorkerSpec:
    return WorkerSpec(
        mode="probe",
        python=python,
        packages={package for check in checks for package in check.packages},
        options=[check.options for check in checks],
        # Most compilers' checks need Dynamo.
        imports=["torch._dynamo", *(check.factory.partition(":")[0] for check in checks)],
    )
