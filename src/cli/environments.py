"""`bench-backends env`."""

from collections.abc import Sequence
from pathlib import Path

from rich.console import Console
from rich.text import Text

from ..core.config.settings import parse_config
from ..core.config.sources import naming_lines, read_file
from ..core.environments.cache import all_stored, cache_folder
from ..core.errors import ConfigError, unknown
from ..core.planning.backends import Definitions
from ..core.planning.provision import provision
from ..core.registry import Registry
from ..reports.content import printable
from .progress import progress_display


def list_environments() -> None:
    environments = all_stored()
    for environment in environments:
        state = "ready" if environment.is_ready else "unfinished"
        _say(f"{environment.name}  {state}  {environment.size_bytes() / 1e9:.2f} GB")
    _say(f"{len(environments)} in {cache_folder()}")


def create_environments(names: Sequence[str], file: Path | None) -> bool:
    """Returns whether all of them are ready."""
    tables, registry = read_file(file), Registry()
    with naming_lines([tables]):
        definitions = Definitions(parse_config(tables), registry)
    backends = [definitions.resolve(name).unswept for name in names]
    with progress_display(Console(stderr=True)) as on_progress:
        provided = [provision(backend, registry, on_progress) for backend in backends]
    for backend in provided:
        ready = f"runs under {backend.python}" if backend.python else "needs no environment"
        _say(f"{backend.name}: {backend.unavailable or ready}")
    return not any(backend.unavailable for backend in provided)


def remove_environments(names: Sequence[str]) -> None:
    """A name is one from `env list`, or its first part, which stands for all that share it."""
    by_name = {environment.name: [environment] for environment in all_stored()}
    for environment in all_stored():
        if label := environment.name.rpartition("-")[0]:
            by_name.setdefault(label, []).append(environment)
    for name in names:
        if name not in by_name:
            raise ConfigError(unknown("environment", name, by_name))
    for environment in dict.fromkeys(each for name in names for each in by_name[name]):
        environment.remove()
        kept = (
            f"; what else {environment.folder} holds is kept" if environment.folder.exists() else ""
        )
        _say(f"Removed {environment.name}{kept}")


def _say(line: str) -> None:
    Console().print(Text(printable(line)), soft_wrap=True)
