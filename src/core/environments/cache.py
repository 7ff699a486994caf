"""The built environments in the user's cache folder."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from ..files import read_json, write_json
from .installer import Installer, InstallError
from .request import EnvironmentRequest

CACHE_VARIABLE = "BENCH_BACKENDS_CACHE"
_READY_FILE = "ready.json"


@dataclass(frozen=True)
class StoredEnvironment:
    folder: Path

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def python(self) -> Path:
        return self.folder / "venv/bin/python"

    @property
    def is_ready(self) -> bool:
        """The marker is written last. The interpreter is a link, whose target can vanish."""
        return (self.folder / _READY_FILE).exists() and self.python.exists()

    @property
    def pins(self) -> list[str]:
        return list(read_json(self.folder / _READY_FILE)["pins"])

    def size_bytes(self) -> int:
        return sum(file.lstat().st_size for file in self.folder.rglob("*") if not file.is_dir())

    def remove(self) -> None:
        with _locked(self.folder, lambda _: None):
            self._clear()

    def build(
        self, request: EnvironmentRequest, say: Callable[[str], None], show: Callable[[str], None]
    ) -> None:
        """Does nothing if it is ready, or becomes so while another process holds the lock."""
        if self.is_ready:
            return
        try:
            with _locked(self.folder, say):
                if self.is_ready:
                    return
                self._clear()
                self.folder.mkdir()
                try:
                    pins = Installer(self.folder, say, show).build(request)
                    write_json(self.folder / _READY_FILE, {"pins": pins})
                except BaseException:
                    self._clear()
                    raise
        except OSError as error:
            raise InstallError(str(error)) from None

    def _clear(self) -> None:
        # The marker goes first, so that a half-removed environment is not used either.
        (self.folder / _READY_FILE).unlink(missing_ok=True)
        if self.folder.exists():
            shutil.rmtree(self.folder)


def cache_folder() -> Path:
    chosen = os.environ.get(CACHE_VARIABLE)
    return (
        Path(chosen).absolute() if chosen else user_cache_path("bench-backends")
    ) / "environments"


def stored(request: EnvironmentRequest) -> StoredEnvironment:
    return StoredEnvironment(cache_folder() / request.name)


def all_stored() -> list[StoredEnvironment]:
    return [StoredEnvironment(path) for path in sorted(cache_folder().glob("*")) if path.is_dir()]


@contextmanager
def _locked(folder: Path, say: Callable[[str], None]) -> Iterator[None]:
    folder.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder.parent / f"{folder.name}.lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        say("Waiting for another process that is building its environment")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()
