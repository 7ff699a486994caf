"""The places where jobs run: one for each GPU, or this machine's CPU."""

import hashlib
import os
import platform
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

from ..config.settings import RunSettings
from ..errors import BenchError, ConfigError
from ..files import remove_folder
from ..machine import cpu_name, usable_cores
from ..planning.plan import BackendConfig
from ..processes.preflight import probe
from ..processes.workers import Standby, WorkerSpec
from ..progress import OnProgress, Progress
from ..protocol import FIRST_PHASE, FactoryRef, Gpu, Job, job_imports
from ..results.model import SAVED_FOLDER
from .attempts import Attempt, JobMetadata
from .contention import passive_waiting
from .gpu_lock import holding_gpu, require_lockable
from .launch import launch

_VISIBLE = "CUDA_VISIBLE_DEVICES"
_MOST_RECORD_BYTES = 4 * 2**30
_CORES_FOR_A_STANDBY = 4
"""For each slot: a worker on a GPU keeps one or two busy, and the imports of the next take one."""


class SlotLost(BenchError):
    """The machine is gone. Its job can run elsewhere."""


@dataclass(frozen=True)
class JobRequest:
    """One turn of one row: a job, and perhaps the warm start that follows it."""

    backend: BackendConfig
    job: Job
    metadata: JobMetadata
    folder: Path
    warm_start_folder: Path | None
    settings: RunSettings
    records: Path
    """Where workers keep eager's records for those after them."""
    upcoming: tuple[BackendConfig, Job] | None = None
    """What the slot is likely to get next."""


class Slot(ABC):
    """Runs one request at a time, in a thread of the runner's."""

    gpu: Gpu | None
    kind: str
    """The name of its device. Rows that are compared run on one kind."""
    machine: str = ""
    waits_passively = False
    """Whether its workers' OpenMP threads sleep instead of spinning."""

    @abstractmethod
    def run(
        self, request: JobRequest, on_progress: OnProgress, check: Callable[[], None]
    ) -> list[Attempt]:
        """Leaves the request's folders filled. `check` raises `Stopped` when it is time to stop."""


class LocalSlot(Slot):
    def __init__(self, gpu: Gpu | None, standby: Standby | None = None, **place: object) -> None:
        """With a standby, a GPU's next worker starts early. On a CPU, that would change a time."""
        self._standby, self._starts_ahead = standby or Standby(), bool(gpu and standby)
        self.gpu, self.kind = gpu, gpu.name if gpu else cpu_name()
        self._place = {"host": platform.node(), **({"gpu": gpu.uuid} if gpu else {}), **place}

    def run(
        self, request: JobRequest, on_progress: OnProgress, check: Callable[[], None]
    ) -> list[Attempt]:
        job, backend, timeout_s = request.job, request.backend, request.settings.timeout
        place = dict(self._place, kind=self.kind)
        if backend.python:
            place |= {"interpreter": backend.python, "packages": list(backend.pins)}
        metadata = replace(request.metadata, place=place)
        job = replace(job, records=str(self._records_for(request)))
        lock = holding_gpu(self.gpu, on_progress, check) if self.gpu else nullcontext()

        def show(prefix: str) -> Callable[[str], None]:
            def on_phase(phase: str) -> None:
                on_progress(Progress(phase=prefix + phase))
                # Only now is it known that this worker could wait.
                if self._starts_ahead and request.upcoming and phase != FIRST_PHASE:
                    self._standby.start(self._worker_for(*request.upcoming))

            return on_phase

        with lock, self._standby.take(self._worker_for(backend, job)) as worker:
            attempts = [launch(job, metadata, request.folder, worker, timeout_s, show(""), check)]
            saved = request.folder.absolute() / SAVED_FOLDER
            if (folder := request.warm_start_folder) and attempts[0].outcome.status == "ok":
                # The same job on the caches that it left; only its start-up time is kept.
                load_from = str(saved) if saved.exists() else None
                job = replace(job.timing_only(), load_from=load_from, other_prompt_length=False)
                job = replace(job, samples=6, generations=2)
                metadata = replace(metadata, is_warm_start=True)
                attempts += [
                    launch(job, metadata, folder, worker, timeout_s, show("warm start, "), check)
                ]
            if not request.settings.keep_compiled:
                remove_folder(saved)
        return attempts

    def _records_for(self, request: JobRequest) -> Path:
        """One folder for each case and environment. Those used longest ago make room."""
        job, backend = request.job, request.backend
        case = (job.workload, job.dtype, job.matmul_precision)
        key = repr((case, backend.python, sorted(backend.env.items())))
        own = request.records.absolute() / (self.gpu.uuid if self.gpu else "cpu")
        folder = own / hashlib.sha256(key.encode()).hexdigest()[:16]
        folder.mkdir(parents=True, exist_ok=True)
        folder.touch()
        kept_bytes = 0
        for each in sorted(own.iterdir(), key=lambda path: -path.stat().st_mtime_ns):
            kept_bytes += sum(file.stat().st_size for file in each.rglob("*"))
            if kept_bytes > _MOST_RECORD_BYTES and each != folder:
                shutil.rmtree(each)
        return folder

    def _worker_for(self, backend: BackendConfig, job: Job) -> WorkerSpec:
        waiting = passive_waiting(backend.env) if self.waits_passively else {}
        return WorkerSpec(
            mode="job",
            python=backend.python,
            packages=job.packages,
            variables={**backend.env, **waiting, **_pinning(self.gpu.index if self.gpu else 0)},
            options=[*(factory_ref.options for factory_ref in job.factory_refs), backend.packages],
            imports=job_imports(job.workload),
        )


def _pinning(index: int) -> dict[str, str]:
    """A worker sees its GPU as the first, so that nothing strays onto a neighbour's."""
    if index == 0:
        return {}
    visible = os.environ.get(_VISIBLE, "").split(",")
    return {_VISIBLE: visible[index] if index < len(visible) else str(index)}


def has_spare_cores(settings: RunSettings) -> bool:
    return usable_cores() >= _CORES_FOR_A_STANDBY * len(_indices(settings))


@contextmanager
def local_slots(settings: RunSettings, workload: FactoryRef | None) -> Iterator[list[Slot]]:
    """Given the likely first workload, their workers import it while the run is being checked."""
    with ExitStack() as stack:
        standbys: dict[int, Standby] = {}
        for index in _indices(settings) if has_spare_cores(settings) else ():
            standbys[index] = stack.enter_context(closing(Standby()))
            if workload and not settings.dry_run:
                first = WorkerSpec(
                    mode="job",
                    packages=workload.packages,
                    variables=_pinning(index),
                    options=workload.options,
                    imports=job_imports(workload),
                )
                standbys[index].start(first)
        gpus = _local_gpus(settings)
        for gpu in () if settings.dry_run else gpus:
            require_lockable(gpu)
        slots: list[Slot] = [LocalSlot(gpu, standbys.get(gpu.index)) for gpu in gpus]
        yield slots or [LocalSlot(None, standbys.get(0))]


def _indices(settings: RunSettings) -> list[int]:
    """Of the GPUs that are asked for. The CPU counts as the first."""
    return list(settings.devices or [int((settings.device or "").partition(":")[2] or 0)])


def _local_gpus(settings: RunSettings) -> list[Gpu]:
    device = settings.device
    if device == "cpu":
        return []
    wanted = _indices(settings)
    gpus = probe([], gpus=wanted).gpus
    for index in set(wanted) - {gpu.index for gpu in gpus}:
        if settings.devices:
            raise ConfigError.at(("run", "devices"), f"torch finds no GPU at index {index}")
        if device:
            raise ConfigError.at(
                ("run", "device"), f"torch finds no GPU at {device!r}; try --device cpu"
            )
    return gpus
