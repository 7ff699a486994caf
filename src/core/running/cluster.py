"""Slots on a Ray cluster. A task runs a job as a local slot does, and returns its files."""

import io
import logging
import os
import re
import shutil
import socket
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import psutil

from ..config.settings import RunSettings
from ..errors import BenchError, ConfigError, Unsupported, summarise
from ..files import draft_of
from ..planning.availability import missing_requirements
from ..planning.provision import provision
from ..processes.preflight import probe
from ..progress import OnProgress, Progress
from ..protocol import Gpu
from ..registry import Registry
from ..results.model import Status
from ..secrets import without_credentials
from .attempts import Attempt
from .launch import Stopped
from .slots import JobRequest, LocalSlot, Slot, SlotLost

_POLL_S = 0.1
_KNOCK_S = 10
_FIRST_ANSWER_S = 300
_THREADS = "OMP_NUM_THREADS"


@contextmanager
def cluster_slots(settings: RunSettings) -> Iterator[list[Slot]]:
    """One for each GPU, or with no GPU one for each node."""
    if missing := missing_requirements(("ray",)):
        raise ConfigError.at(("run", "executor"), f"{missing}; pip install 'bench-backends[ray]'")
    import ray

    is_ours = not ray.is_initialized()
    if is_ours:
        address = settings.ray_address or os.environ.get("RAY_ADDRESS") or "auto"
        try:
            _knock(address)
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
        except (OSError, ValueError, OverflowError) as error:
            problem = f"no Ray cluster at {address!r}: {summarise(error)}"
            raise ConfigError.at(("run", "executor"), f"{without_credentials(problem)}") from None
    slots: list[_NodeSlot] = []
    try:
        slots = _find_slots([node for node in ray.nodes() if node["Alive"]], settings.device)
        yield list(slots)
    finally:
        if removals := [slot.remove_records() for slot in slots]:
            ray.wait(removals, num_returns=len(removals), timeout=_KNOCK_S)
        if is_ours:
            ray.shutdown()


def _knock(address: str) -> None:
    """Ray itself would keep trying a dead address for many minutes."""
    if match := re.fullmatch(r"([\w.-]+):(\d{1,5})", address):
        socket.create_connection((match[1], int(match[2])), _KNOCK_S).close()


def _find_slots(nodes: list[dict[str, Any]], device: str | None) -> list["_NodeSlot"]:
    import ray

    has_gpus = any(node["Resources"].get("GPU") for node in nodes)
    resource = "GPU" if device == "cuda" or (device is None and has_gpus) else "CPU"
    counts = {node["NodeID"]: int(node["Resources"].get(resource, 0)) for node in nodes}
    # On a CPU a job takes the whole node, since a neighbour would change its time.
    shares = {
        _Share(node, cpus=0, gpus=1) if resource == "GPU" else _Share(node, count, 0): count
        for node, count in counts.items()
        if count
    }
    if not shares:
        raise ConfigError.at(("run", "executor"), f"the Ray cluster has no {resource}")
    try:
        answers = ray.get([share.submit(_slot_here) for share in shares], timeout=_FIRST_ANSWER_S)
    except ray.exceptions.RayError as error:
        raise ConfigError.at(
            ("run", "executor"),
            f"each node needs bench-backends and a free {resource}: {_cause(error)}",
        ) from None
    return [
        _NodeSlot(share, local)
        for (share, count), local in zip(shares.items(), answers, strict=True)
        for _ in range(count if share.gpus else 1)
    ]


@dataclass(frozen=True)
class _Share:
    node: str
    cpus: int
    gpus: int

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Any:
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        here = NodeAffinitySchedulingStrategy(self.node, soft=False)
        task = ray.remote(function).options(
            num_cpus=self.cpus, num_gpus=self.gpus, scheduling_strategy=here, max_retries=0
        )
        return task.remote(self, *arguments)


class _NodeSlot(Slot):
    def __init__(self, share: _Share, seen: LocalSlot) -> None:
        self.gpu, self.kind, self._share = seen.gpu, seen.kind, share
        self.machine = share.node
        self._records = f"bench-records-{uuid.uuid4().hex}"

    def remove_records(self) -> Any:
        return replace(self._share, cpus=0, gpus=0).submit(_remove_records, self._records)

    def run(
        self, request: JobRequest, on_progress: OnProgress, check: Callable[[], None]
    ) -> list[Attempt]:
        import ray

        node = f"node {self._share.node[:8]}"
        on_progress(Progress(phase=f"running on {node}"))
        try:
            task = self._share.submit(_run_here, request, self.kind, self._records)
            attempts, archive = _result_of(task, check)
        except (ray.exceptions.RayTaskError, ray.exceptions.OutOfMemoryError) as error:
            status: Status = "unavailable" if isinstance(error, Unsupported) else "failed"
            raise Stopped(status, f"on {node}: {_cause(error)}") from None
        except ray.exceptions.RayError as error:
            # Ray raises the same for a task's crashed process as for a node that went down with it.
            if self._node_answers(check):
                raise Stopped("failed", f"on {node}: {_cause(error)}") from None
            raise SlotLost(f"{node} is lost: {_cause(error)}") from None
        # Unpacked aside, so that a folder in place is always a whole one.
        with draft_of(request.folder) as aside:
            with ZipFile(io.BytesIO(archive)) as files:
                files.extractall(aside)
            for folder in sorted(aside.iterdir()):
                folder.rename(request.folder.with_name(folder.name))
        return [replace(a, folder=request.folder.with_name(a.folder.name)) for a in attempts]

    def _node_answers(self, check: Callable[[], None]) -> bool:
        import ray

        try:
            _result_of(replace(self._share, cpus=0, gpus=0).submit(lambda _: None), check)
        except ray.exceptions.RayError:
            return False
        return True


def _result_of(task: Any, check: Callable[[], None]) -> Any:
    import ray

    try:
        while not ray.wait([task], timeout=_POLL_S)[0]:
            check()
    except Stopped:
        ray.cancel(task, force=True)
        raise
    return ray.get(task)


@contextmanager
def _nodes_own_threads(share: _Share) -> Iterator[None]:
    """Ray limits a task that holds no CPUs to one thread, unless the user has chosen a number."""
    import ray

    chosen = ray.get_runtime_context().runtime_env.get("env_vars", {})
    raylet = psutil.Process(os.getppid())
    if share.cpus or _THREADS not in os.environ or _THREADS in {*chosen, *raylet.environ()}:
        yield
        return
    limit = os.environ.pop(_THREADS)
    try:
        yield
    finally:
        os.environ[_THREADS] = limit


def _slot_here(share: _Share) -> LocalSlot:
    gpus: list[Gpu] = probe([], gpus=[0]).gpus if share.gpus else []
    if share.gpus and not gpus:
        raise BenchError("torch finds no GPU there")
    return LocalSlot(gpus[0] if gpus else None, node=share.node)


def _remove_records(share: _Share, records: str) -> None:
    shutil.rmtree(Path(tempfile.gettempdir(), records), ignore_errors=True)


def _run_here(
    share: _Share, request: JobRequest, kind: str, records: str
) -> tuple[list[Attempt], bytes]:
    slot, backend = _slot_here(share), request.backend
    if slot.kind != kind:
        raise BenchError(f"it has both {kind} and {slot.kind}, and Ray does not tell them apart")
    if backend.python and backend.is_built:
        unbuilt = replace(backend, python=None)
        backend = provision(unbuilt, Registry(), lambda _: None, install=request.settings.install)
        if backend.unavailable:
            raise Unsupported(backend.unavailable)
    (kept := Path(tempfile.gettempdir(), records)).mkdir(mode=0o700, exist_ok=True)
    with _nodes_own_threads(share), tempfile.TemporaryDirectory(prefix="bench-") as scratch:
        warm = request.warm_start_folder
        here = replace(
            request,
            backend=backend,
            folder=Path(scratch, request.folder.name),
            warm_start_folder=warm and Path(scratch, warm.name),
            records=kept,
        )
        attempts = slot.run(here, lambda _: None, lambda: None)
        archive = io.BytesIO()
        # A zip unpacks only inside its folder; tar needs a filter that Python 3.11.2 lacks.
        with ZipFile(archive, "w", strict_timestamps=False) as files:
            for path in filter(Path.exists, Path(scratch).rglob("*")):
                files.write(path, path.relative_to(scratch))
    return attempts, archive.getvalue()


def _cause(error: BaseException) -> str:
    return summarise(getattr(error, "cause", None) or error, limit=200)
