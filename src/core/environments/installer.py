"""Build an environment with uv."""

import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from ..errors import BenchError
from ..processes.process import supervise
from ..secrets import Secrets, without_credentials
from .request import EnvironmentRequest

_TIMEOUT_S = 3 * 3600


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

    def build(self, request: EnvironmentRequest) -> list[str]:
        """Returns the pins that were installed."""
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
            self._say(without_credentials(f"Building its environment, {size}, in {self._folder}"))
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
        return [without_credentials(pin) for pin in pins]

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
        file.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
        return str(file)

    def _uv(self, *arguments: str) -> None:
        from uv import find_uv_bin  # a run that builds nothing does without it

        log = self._folder / "uv.log"
        log.write_bytes(b"")
        shown = 0

        def follow() -> None:
            nonlocal shown
            lines = log.read_text(encoding="utf-8", errors="replace").split("\n")[:-1]
            for line in lines[shown:]:
                if line.strip().startswith(("Download", "Building", "Installed", "Bytecode")):
                    self._show(without_credentials(line.strip()))
            shown = len(lines)

        # In its own folder, so that the settings of a project in the current one do not apply.
        command = [find_uv_bin(), "--directory", str(self._folder), "--color", "never", *arguments]
        status = supervise(command, os.environ, log, _TIMEOUT_S, follow)
        if status is None:
            raise InstallError(f"uv was still running after {_TIMEOUT_S} s")
        if status:
            raise InstallError(_reason(log.read_text(encoding="utf-8", errors="replace")))


def _requirement(package: str) -> str:
    """A checkout is installed editable, or a run would measure its code as it once was."""
    path = Path(package)
    if not path.is_absolute():
        return package
    return f"-e {path.as_uri()}" if path.is_dir() else path.as_uri()


def _reason(log: str, limit: int = 600) -> str:
    start = re.search(r"^\s*(error:|×)", log, re.MULTILINE)
    text = re.sub(r"[│├╰─▶]+", " ", log[start.end() :] if start else log)
    return Secrets().hidden_in(" ".join(text.split()))[:limit]
