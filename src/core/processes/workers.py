"""A worker's process in its sandbox, which may be started ahead of its turn to do its imports."""

import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from ..files import write_json
from ..protocol import JOB_FILE, LOG_FILE, WORKER_MODULE
from ..secrets import Secrets
from .process import Child, describe_exit, supervise
from .sandbox import sandbox


@dataclass(frozen=True, kw_only=True)
class WorkerSpec:
    """What must be known to start a worker."""

    mode: Literal["job", "probe"]
    python: str | None = None
    packages: Collection[str] = ()
    variables: Mapping[str, str] = field(default_factory=dict)
    options: Any = None
    """They may hold secrets."""
    imports: Sequence[str] = ()
    """The import strings that it may load before its turn."""

    def serves(self, wanted: "WorkerSpec") -> bool:
        """Packages do not count, since they can be lent to a running process."""
        return self._fixed() == wanted._fixed() and set(self.imports) <= set(wanted.imports)

    def _fixed(self) -> object:
        secrets = Secrets(self.variables, options=self.options).given
        return self.mode, self.python, dict(self.variables), secrets


class Worker:
    """Each request gets a new process, and all of them share the sandbox."""

    def __init__(self, spec: WorkerSpec) -> None:
        self.spec, self._resources = spec, ExitStack()
        self.box = self._resources.enter_context(
            sandbox(spec.python, spec.packages, spec.variables, spec.options)
        )
        self.could_not_wait = False
        self._command = [self.box.python, "-m", WORKER_MODULE, spec.mode]
        self._waiting: Child | None = None

    def start_ahead(self) -> None:
        child = Child([*self._command, *self.spec.imports], self.box.env)
        self._waiting = self._resources.enter_context(closing(child))

    def run(
        self,
        request: Mapping[str, Any],
        folder: Path,
        timeout_s: float,
        on_tick: Callable[[], None] = lambda: None,
    ) -> int | None:
        """Returns as `supervise` does. The log and the outcome go into `folder`."""
        box, log, deadline = self.box, folder / LOG_FILE, time.monotonic() + timeout_s
        file = box.folder / JOB_FILE  # the worker deletes it as it begins
        write_json(file, {"folder": str(folder.absolute()), "request": request})
        child, self._waiting = self._waiting, None
        if child:
            child.wake()
            status = child.supervise(log, timeout_s, on_tick, box.secrets)
            if status is None or not file.exists():
                return status
            self.could_not_wait = True
            with log.open("a") as output:
                end = describe_exit(status)
                output.write(f"[the process that was started ahead {end}, so a new one starts]\n")
        left_s = deadline - time.monotonic()
        return supervise(self._command, box.env, log, left_s, on_tick, box.secrets)

    def close(self) -> None:
        self._resources.close()


class Standby:
    """Holds at most one worker that waits for its turn."""

    def __init__(self) -> None:
        self._waiting: Worker | None = None
        self._taken: Worker | None = None

    def start(self, spec: WorkerSpec) -> None:
        """Does nothing while one waits, or once one could not wait: the next would do no better."""
        if self._waiting or (self._taken and self._taken.could_not_wait):
            return
        try:
            self._waiting = Worker(spec)
            self._waiting.start_ahead()
        except OSError:
            self.close()  # the job will meet the same fault, and report it

    @contextmanager
    def take(self, spec: WorkerSpec) -> Iterator[Worker]:
        """The worker that waits if it fits, or else a new one."""
        if self._waiting and self._waiting.spec.serves(spec):
            worker = self._taken = self._waiting
            self._waiting = None
        else:
            self.close()
            worker = Worker(spec)
        with closing(worker):
            worker.box.lend(spec.packages)
            yield worker

    def close(self) -> None:
        if self._waiting:
            self._waiting.close()
        self._waiting = None
