"""The configuration file that repeats a run, and the command that runs it."""

import json
import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tomli_w

from ..errors import Key
from ..files import write_text
from ..secrets import HIDDEN
from .model import Run

REPEAT_FILE = "repeat.toml"


def repeat_config(run: Run) -> str:
    """As TOML. It is made from `results.json` alone, so every stored run has one."""
    tables = {name: run.config.get(name) for name in ("run", "workload", "sweep")}
    # The name brings its own source. A second copy would stop `--workload` from moving it.
    source = ("source", run.config.get("run", {}).get("workload"))
    tables["workload"] = {k: v for k, v in (tables["workload"] or {}).items() if (k, v) != source}
    tables["backends"] = {
        name: {
            key: value for key, value in table.items() if value and (key, value) != ("use", name)
        }
        | ({"env": dict.fromkeys(table["env"], HIDDEN)} if table["env"] else {})
        for name, table in run.config.get("backends", {}).items()
    }
    tables["tuned_on"] = run.config.get("tuned_on")
    gaps: list[Key] = []
    text = tomli_w.dumps(_writable({name: t for name, t in tables.items() if t}, (), gaps))
    notes = (f"# Not stored in full, so give it again: {_dotted(key)}\n" for key in gaps)
    return _escaped("".join(dict.fromkeys(notes)) + text)


def repeat_command(run: Run) -> str:
    """The values of `env` come from the reader's shell."""
    command = f"bench-backends{' tune' if run.tuning else ''} --config {REPEAT_FILE}"
    if run.tuning and run.tuning.max_memory_gib:
        command += f" --max-memory {run.tuning.max_memory_gib:g}"
    return _escaped(" \\\n  ".join([command, *_variables(run)]))


def save_repeat_config(run: Run, folder: Path, earlier: Run | None) -> bool:
    """Returns False if another file has its name. `earlier` is the run that is being resumed."""
    file, text = folder / REPEAT_FILE, repeat_config(run)
    if os.path.lexists(file):
        ours = [each.encode() for each in (text, repeat_config(earlier or run))]
        if file.is_symlink() or not file.is_file() or file.read_bytes() not in ours:
            return False
    write_text(file, text)
    return True


def _variables(run: Run) -> Iterator[str]:
    for name, table in run.config.get("backends", {}).items():
        for variable in filter(str.isidentifier, table["env"]):
            start = shlex.quote(f"{_dotted(('backends', name, 'env', variable))}=")
            yield f"--set {start}\"'${{{variable}?}}'\""  # an unset one stops the shell


def _writable(value: Any, key: Key, gaps: list[Key]) -> Any:
    """TOML has no None. Keys that lose a part of their value, or hold a secret, go into `gaps`."""
    if isinstance(value, dict):
        return {k: _writable(v, (*key, k), gaps) for k, v in value.items() if v is not None}
    if isinstance(value, list):
        if None in value:
            gaps.append(key)
        return [_writable(item, key, gaps) for item in value if item is not None]
    if isinstance(value, str) and HIDDEN in value:
        gaps.append(key)
    return value


def _dotted(key: Key) -> str:
    return ".".join(
        name if re.fullmatch(r"[\w-]+", name, re.ASCII) else json.dumps(name, ensure_ascii=False)
        for name in key
    )


def _escaped(text: str) -> str:
    """Such characters occur only within TOML's strings, where an escape means the same."""
    return "".join(c if c.isprintable() or c == "\n" else f"\\U{ord(c):08x}" for c in text)
