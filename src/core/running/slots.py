"""The places where jobs run: one for each GPU, or this machine's CPU."""

import hashlib
import os
import platform
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

from ..config.settings import RunSettings
from ..errors import BenchError, ConfigError
from ..files import remove_folder
from ..machine import cpu_name
from ..planning.plan import BackendConfig
from ..processes.preflight import probe
from ..processes.sandbox import sandbox
from ..progress import OnProgress, Progress
from ..protocol import Gpu, Job
from ..results.model import SAVED_FOLDER
from .attempts import Attempt, JobMetadata
from .gpu_lock import holding_gpu, require_lockable
from .launch import launch

_VISIBLE = "CUDA_VISIBLE_DEVICES"
_MOST_RECORD_BYTES = 4 * 2**30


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


class Slot(ABC):
    """Runs one request at a time, in a thread of the runner's."""

    gpu: Gpu | None
    kind: str
    """The name of its device. Rows that are compared run on one kind."""
    machine: str = ""

    @abstractmethod
    def run(
        self, request: JobRequest, on_progress: OnProgress, check: Callable[[], None]
    ) -> list[Attempt]:
        """Leaves the request's folders filled. `check` raises `Stopped` when it is time to stop."""


class LocalSlot(Slot):
    def __init__(self, gpu: Gpu | None, **place: object) -> None:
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
            return lambda phase: on_progress(Progress(phase=prefix + phase))

        variables = {**backend.env, **self._pinning()}
        options = [*(recipe.options for recipe in job.recipes), backend.packages]
        with lock, sandbox(backend.python, job.packages, variables, options) as box:
            attempts = [launch(job, metadata, request.folder, box, timeout_s, show(""), check)]
            saved = request.folder.absolute() / SAVED_FOLDER
            if (folder := request.warm_start_folder) and attempts[0].outcome.status == "ok":
                # The same job on the caches that it left; only its start-up time is kept.
                load_from = str(saved) if saved.exists() else None
                job = replace(job.timing_only(), load_from=load_from, samples=6, generations=2)
                metadata = replace(metadata, is_warm_start=True)
                attempts += [
                    launch(job, metadata, folder, box, timeout_s, show("warm start, "), check)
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

    def _pinning(self) -> dict[str, str]:
        """A worker sees its GPU as the first, so that nothing strays onto a neighbour's."""
        if not self.gpu or self.gpu.index == 0:
            return {}
        visible = os.environ[_VISIBLE].split(",") if _VISIBLE in os.environ else None
        return {_VISIBLE: visible[self.gpu.index] if visible else str(self.gpu.index)}


def local_slots(settings: RunSettings) -> list[Slot]:
    gpus = _local_gpus(settings)
    for gpu in () if settings.dry_run else gpus:
        require_lockable(gpu)
    return [LocalSlot(gpu) for gpu in gpus] or [LocalSlot(None)]


def _local_gpus(settings: RunSettings) -> list[Gpu]:
    device = settings.device
    if device == "cpu":
        return []
    wanted = settings.devices or [int((device or "").partition(":")[2] or 0)]
    gpus = probe([], gpus=wanted).gpus
    for index in set(wanted) - {gpu.index for gpu in gpus}:
        if settings.devices:
            raise ConfigError.at(("run", "devices"), f"torch finds no GPU at index {index}")
        if device:
            raise ConfigError.at(
                ("run", "device"), f"torch finds no GPU at {device!r}; try --device cpu"
            )
    return gpus
