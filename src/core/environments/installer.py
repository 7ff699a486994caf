"""Build an environment with uv."""

import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from ..errors import BenchError
from ..files import write_text
from ..processes.logs import log_end
from ..processes.process import supervise
from ..secrets import HIDDEN, Secrets, without_credentials
from .request import EnvironmentRequest

LOG_FILE = "uv.log"
INSTALLER_FILES = ("wanted.txt", "overrides.txt", "inherited.txt", "lock.txt", "pins.txt")

_TIMEOUT_S = 3 * 3600
_CREDENTIAL_VARIABLE = "BENCH_BACKENDS_CREDENTIAL_"


class InstallError(BenchError):
    """An environment could not be built. The message is the installer's reason."""


class Installer:
    """`say` gets what the user should keep seeing, and `show` passing lines of progress."""

    def __init__(
        self, folder: Path, say: Callable[[str], None], show: Callable[[str], None]
    ) -> None:
        self._folder = folder
        self._say = say
        self._show = show
        self._variables: dict[str, str] = {}
        self._secrets = Secrets()

    def build(self, request: EnvironmentRequest) -> list[str]:
        """Returns the pins that were installed."""
        self._secrets = Secrets(options=request.packages)
        if request.size_gb:
            self._say(f"Building its environment, about {request.size_gb:g} GB, in {self._folder}")
        self._uv("venv", "--no-project", "--python", request.python, "venv")
        pins = self._resolve(request)
        if request.inherited_paths:
            current = {f"{name}=={version}" for name, version in request.preferred.items()}
            pins = [pin for pin in pins if pin not in current]
            self._inherit(request.inherited_paths)
        if not request.size_gb:
            size = (
                f"only {', '.join(pins) or 'links'}, beside the current packages"
                if request.inherited_paths
                else f"{len(pins)} packages with a torch of its own, usually several GB"
            )
            self._say(_shown(f"Building its environment, {size}, in {self._folder}"))
        if pins:
            # Bytecode now, or the first run would count writing it as compile time.
            self._uv(
                "pip",
                "install",
                "--python",
                "venv",
                "--no-deps",
                "--compile-bytecode",
                "-r",
                self._write("pins", pins),
            )
        # uv notes there, in full, the URL that a package came from.
        for file in self._folder.glob("venv/lib/*/site-packages/*.dist-info/direct_url.json"):
            write_text(file, without_credentials(file.read_text(encoding="utf-8")))
        return [_shown(pin) for pin in pins]

    def _resolve(self, request: EnvironmentRequest) -> list[str]:
        # uv keeps the versions that it finds in the output file, unless something rules them out.
        lock = self._write("lock", (f"{n}=={version}" for n, version in request.preferred.items()))
        arguments = [self._write("wanted", map(_requirement, request.packages)), "-o", lock]
        if request.overrides:
            arguments += [
                "--overrides",
                self._write("overrides", map(_requirement, request.overrides)),
            ]
        if request.inherited_packages:
            arguments += ["--excludes", self._write("inherited", request.inherited_packages)]
        self._uv(
            "pip", "compile", "-q", "--python", "venv", "--no-header", "--no-annotate", *arguments
        )
        lines = Path(lock).read_text(encoding="utf-8").splitlines()
        return [line for line in lines if line.strip() and not line.startswith("#")]

    def _inherit(self, paths: Iterable[str]) -> None:
        """Appended to the search path, so that the environment's own packages win."""
        [site_packages] = (self._folder / "venv/lib").glob("*/site-packages")
        lines = (f"import site; site.addsitedir({path!a})\n" for path in paths)
        (site_packages / "zz_inherited.pth").write_text("".join(lines))

    def _write(self, name: str, lines: Iterable[str]) -> str:
        file = self._folder / f"{name}.txt"
        text = "".join(f"{line}\n" for line in lines)
        file.write_text(without_credentials(text, self._as_variable), encoding="utf-8")
        return str(file)

    def _as_variable(self, credential: str) -> str:
        """uv expands variables in a requirement's URL, so no file has to hold the credential."""
        if "${" in credential:
            return credential
        name = f"{_CREDENTIAL_VARIABLE}{len(self._variables)}"
        return f"${{{self._variables.setdefault(credential, name)}}}"

    def _uv(self, *arguments: str) -> None:
        from uv import find_uv_bin  # a run that builds nothing does without it

        log = self._folder / LOG_FILE
        log.write_bytes(b"")
        shown = 0

        def follow() -> None:
            nonlocal shown
            with log.open("rb") as file:
                file.seek(shown)
                for line in (line.decode(errors="replace").strip() for line in file):
                    if line.startswith(("Download", "Building", "Installed", "Bytecode")):
                        self._show(line)
                shown = file.tell()

        # In its own folder, so that the settings of a project in the current one do not apply.
        command = [find_uv_bin(), "--directory", str(self._folder), "--color", "never", *arguments]
        env = os.environ | {name: value for value, name in self._variables.items()}
        status = supervise(command, env, log, _TIMEOUT_S, follow, self._secrets)
        if status is None:
            raise InstallError(f"uv was still running after {_TIMEOUT_S} s")
        if status:
            raise InstallError(_reason(log_end(log)))


def _requirement(package: str) -> str:
    """A checkout is installed editable, or a run would measure its code as it once was."""
    path = Path(package)
    if not path.is_absolute():
        return package
    return f"-e {path.as_uri()}" if path.is_dir() else path.as_uri()


def _shown(text: str) -> str:
    return without_credentials(re.sub(rf"\$\{{{_CREDENTIAL_VARIABLE}\d+\}}", HIDDEN, text))


def _reason(log: str, limit: int = 600) -> str:
    start = re.search(r"^\s*(error:|×)", log, re.MULTILINE)
    text = re.sub(r"[│├╰─▶]+", " ", log[start.end() :] if start else log)
    return _shown(" ".join(text.split()))[:limit]
