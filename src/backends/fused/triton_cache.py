"""Carry the kernels that Triton compiled over to another process."""

import json
import shutil
import warnings
from importlib import metadata
from pathlib import Path

import triton
from triton.runtime.cache import FileCacheManager

_KERNELS_FOLDER = "kernels"
_VERSIONS_FILE = "versions.json"
_GROUP = "__grp__"
"""Starts the name of the file that lists a kernel's files, by their absolute paths."""


def save_kernels(folder: Path) -> None:
    """A worker's cache is its own, so it holds only what the row compiled."""
    (folder / _VERSIONS_FILE).write_text(json.dumps(_versions()))
    if (cache := Path(triton.knobs.cache.dir)).is_dir():
        shutil.copytree(
            cache, folder / _KERNELS_FOLDER, ignore=shutil.ignore_patterns(f"{_GROUP}*")
        )


def load_kernels(folder: Path) -> None:
    for name, version in json.loads((folder / _VERSIONS_FILE).read_bytes()).items():
        if version != (installed := _versions()[name]):
            problem = f"the export's kernels are of {name} {version}, and this is {installed}"
            warnings.warn(f"{problem}, so they may be compiled again", stacklevel=1)
    for kernel in folder.glob(f"{_KERNELS_FOLDER}/*"):
        cache, names = FileCacheManager(kernel.name), [each.name for each in kernel.iterdir()]
        paths = {n: cache.get_file(n) or cache.put((kernel / n).read_bytes(), n) for n in names}
        for file in kernel.glob("*.json"):
            cache.put_group(file.name, paths)


def _versions() -> dict[str, str]:
    return {"Triton": triton.__version__, "bench-backends": metadata.version("bench-backends")}
