"""`recipe.toml`: a `bench.toml` that lists one backend."""

import os
import warnings
from pathlib import Path

from ..config.settings import parse_config
from ..config.sources import naming_lines, read_file
from ..errors import ConfigError
from ..files import write_text
from ..planning.backends import Definitions
from ..planning.plan import BackendConfig, Plan
from ..planning.stacks import Stack
from ..registry import Registry
from ..results.model import RECIPE_FILE, Row, Run
from ..results.repeat import repeat_config
from ..results.store import RESULTS_FILE, load_run
from ..secrets import Secrets

_KEPT_SETTINGS = (
    *("workload", "device", "dtype", "matmul_precision", "max_tolerance"),
    *("prompts", "metrics", "min_psnr", "min_ssim", "metric_limits"),
)


def recipe_of(plan: Plan, backend: BackendConfig, row: Row) -> str:
    config, name, variant = plan.resolved_config(), backend.stack.name, backend.variant
    run = {key: config["run"][key] for key in _KEPT_SETTINGS if config["run"][key]}
    if plan.settings.prompts:  # a file's paths are relative to the file
        run["prompts"] = str(Path(plan.settings.prompts).absolute())
    options = backend.stack.arguments
    if any(target.left_eager for target in row.targets.values()):
        options["targets"] = row.applied_to
    table = {
        "options": Secrets().hidden_in_data(options),
        "env": dict.fromkeys(variant.env),
        "python": variant.python,
        "packages": Secrets().hidden_in_data(list(variant.packages)),
    }
    tables = {"run": run | {"backends": [name]}, "backends": {name: table}}
    return repeat_config(Run(config=config | tables, results=[]))


def save_recipe(text: str | None, folder: Path) -> None:
    if text is None:
        (folder / RECIPE_FILE).unlink(missing_ok=True)
    else:
        write_text(folder / RECIPE_FILE, text)


def require_replaceable(folder: Path) -> None:
    """Only a recipe that the tune in this folder wrote, and that nobody has changed."""
    if not os.path.lexists(file := folder / RECIPE_FILE):
        return
    tuning = load_run(folder).tuning if (folder / RESULTS_FILE).exists() else None
    written = tuning and tuning.recipe
    if not written or not file.is_file() or file.read_bytes() != written.encode():
        raise ConfigError(f"this run would overwrite {file}; move it, or choose another --out")


def load_recipe(file: Path, registry: Registry) -> tuple[Stack, str | None]:
    """With the dtype that it was found in."""
    tables = read_file(file)
    with naming_lines([tables]):
        config = parse_config(tables)
        eager, *others = Definitions(config, registry).listed(config.run.backends or ())
        rows = [row for definition in others for row in definition.rows]
        if len(rows) > 1 or not config.run.backends:
            raise ConfigError(f"{file} is no recipe: it has {len(rows)} backends, and needs one")
    backend = rows[0] if rows else eager.unswept
    if backend.variant.env:
        raise ConfigError(
            f"{file} sets {', '.join(backend.variant.env)}, which optimize cannot do in time; "
            "set that before Python starts, and remove env from the file"
        )
    python = [f"python {backend.variant.python}"] * bool(backend.variant.python)
    if measured_with := python + Secrets().hidden_in_data(list(backend.packages)):
        warnings.warn(
            f"{file} was measured with {', '.join(measured_with)}, and optimize uses what this "
            "process has; once that is the same, remove python and packages from the file",
            stacklevel=4,
        )
    return backend.stack, config.run.dtype
