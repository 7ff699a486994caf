"""Write `recipe.toml`: a `bench.toml` that lists one backend, and says what it was tuned on."""

import os
from pathlib import Path
from typing import Any

from ..errors import ConfigError
from ..files import write_text
from ..planning.plan import BackendConfig, Plan
from ..results.model import RECIPE_FILE, Row, Run
from ..results.repeat import repeat_config
from ..results.store import RESULTS_FILE, load_run
from ..running.ledger import Ledger
from ..secrets import Secrets

_KEPT_SETTINGS = (
    *("workload", "device", "dtype", "matmul_precision", "max_tolerance"),
    *("prompts", "metrics", "min_psnr", "min_ssim", "metric_limits"),
)


def recipe_of(plan: Plan, backend: BackendConfig, row: Row) -> str:
    config, name, variant = plan.resolved_config(), backend.stack.name, backend.variant
    run = {key: config["run"][key] for key in _KEPT_SETTINGS if config["run"][key]}
    options = backend.stack.arguments
    if any(target.left_eager for target in row.targets.values()):
        options["targets"] = row.applied_to
    table = {
        "options": Secrets().hidden_in_data(options),
        "env": dict.fromkeys(variant.env),
        "python": variant.python,
        "packages": Secrets().hidden_in_data(list(variant.packages)),
    }
    tables = {"run": run | {"backends": [name]}, "tuned_on": _tuned_on(row)}
    tables |= plan.located({"backends": {name: table}})
    return repeat_config(Run(config=config | tables, results=[]))


def _tuned_on(row: Row) -> dict[str, Any]:
    denoiser = next(iter(row.targets), None)
    outline: dict[str, Any] = row.model.get("outlines", {}).get(denoiser, {})
    noted = (target.notes for target in row.targets.values() if "steps" in target.notes)
    notes = max(noted, key=lambda each: each["steps"], default={})
    return outline | {key: notes[key] for key in ("steps", "scheduler") if key in notes}


def save_recipe(text: str | None, ledger: Ledger) -> None:
    """With the results. Wherever this is killed, they still know the file as their own."""
    tuning = ledger.run.tuning
    assert tuning
    if text != tuning.recipe:
        tuning.replaced_recipe, tuning.recipe = tuning.recipe, text
        ledger.save()
        write_recipe(text, ledger.out)
        tuning.replaced_recipe = None
    ledger.save()


def write_recipe(text: str | None, folder: Path) -> None:
    if text is None:
        (folder / RECIPE_FILE).unlink(missing_ok=True)
    else:
        write_text(folder / RECIPE_FILE, text)


def require_replaceable(folder: Path) -> None:
    """Only a recipe that the tune in this folder wrote, and that nobody has changed."""
    if not os.path.lexists(file := folder / RECIPE_FILE):
        return
    tuning = load_run(folder).tuning if (folder / RESULTS_FILE).exists() else None
    texts = (tuning.recipe, tuning.replaced_recipe) if tuning else ()
    if not file.is_file() or file.read_bytes() not in [text.encode() for text in texts if text]:
        raise ConfigError(f"this run would overwrite {file}; move it, or choose another --out")
