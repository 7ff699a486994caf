"""The built environments in the user's cache folder."""

import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from ..config.validation import adapter
from ..files import read_json, remove_partials, write_json
from ..results.store import as_damage_to
from ..secrets import without_credentials
from .installer import INSTALLER_FILES, LOG_FILE, Installer, InstallError
from .request import EnvironmentRequest

CACHE_VARIABLE = "BENCH_BACKENDS_CACHE"
_READY_FILE = "ready.json"
_NAME = re.compile(r"[A-Za-z0-9-]*-[0-9a-f]{10}")
# In the order of removal: a half-removed environment is not ready, and still shows whose it is.
_CONTENTS = (_READY_FILE, "venv", *INSTALLER_FILES, LOG_FILE)


@dataclass
class _Ready:
    pins: list[str]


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
    def is_own(self) -> bool:
        """Whether bench-backends made it. Every build begins by writing uv's log."""
        return bool(_NAME.fullmatch(self.name)) and (self.folder / LOG_FILE).is_file()

    @property
    def is_ready(self) -> bool:
        """The marker is written last. The interpreter is a link, whose target can vanish."""
        return (self.folder / _READY_FILE).exists() and self.python.exists()

    @property
    def pins(self) -> list[str]:
        with as_damage_to(self.folder / _READY_FILE):
            ready = adapter(_Ready).validate_python(read_json(self.folder / _READY_FILE))
        return [without_credentials(pin) for pin in ready.pins]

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
                for path in filter(os.path.lexists, (self.folder / name for name in _CONTENTS)):
                    raise InstallError(f"{path} is in the way, and bench-backends did not make it")
                self.folder.mkdir(exist_ok=True)
                (self.folder / LOG_FILE).touch()
                try:
                    pins = Installer(self.folder, say, show).build(request)
                    write_json(self.folder / _READY_FILE, {"pins": pins})
                except BaseException:
                    self._clear()
                    raise
        except OSError as error:
            raise InstallError(str(error)) from None

    def _clear(self) -> None:
        """Files that the user has put beside the environment stay."""
        if not self.is_own:
            return
        remove_partials(self.folder, _CONTENTS.__contains__)
        for path in (self.folder / name for name in _CONTENTS):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
        with suppress(OSError):
            self.folder.rmdir()


def cache_folder() -> Path:
    chosen = os.environ.get(CACHE_VARIABLE)
    return (
        Path(chosen).absolute() if chosen else user_cache_path("bench-backends")
    ) / "environments"


def stored(request: EnvironmentRequest) -> StoredEnvironment:
    return StoredEnvironment(cache_folder() / request.name)


def all_stored() -> list[StoredEnvironment]:
    folders = map(StoredEnvironment, sorted(cache_folder().glob("*")))
    return [environment for environment in folders if environment.is_own]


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
