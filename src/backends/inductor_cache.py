"""Carry what Inductor compiled over to another process."""

import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from .. import BenchError
from .torch_private import inductor_cache_folder, inductor_cache_misses

_ARTIFACTS_FILE = "cache-artifacts.bin"
_PRECISION_FILE = "fp32-precision.txt"
_LIBRARIES_FOLDER = "libraries"


def save_caches(folder: Path) -> None:
    artifacts = torch.compiler.save_cache_artifacts()
    if artifacts is None:
        raise BenchError("Inductor cached none of its graphs")
    (folder / _ARTIFACTS_FILE).write_bytes(artifacts[0])
    (folder / _PRECISION_FILE).write_text(torch.backends.cuda.matmul.fp32_precision)
    # The artifacts hold Triton's binaries, but of C++ kernels only the source.
    _copy_libraries(inductor_cache_folder(), folder / _LIBRARIES_FOLDER)


def load_caches(folder: Path) -> str:
    """Returns how torch spelt the float32 precision when they were saved."""
    torch.compiler.load_cache_artifacts((folder / _ARTIFACTS_FILE).read_bytes())
    _copy_libraries(folder / _LIBRARIES_FOLDER, inductor_cache_folder())
    file = folder / _PRECISION_FILE
    return file.read_text() if file.exists() else "ieee"  # which 0.1.0 always set


@contextmanager
def using_loaded_caches(precision: str) -> Iterator[None]:
    # These two mean the same, and give different cache keys.
    matmul, misses = torch.backends.cuda.matmul, inductor_cache_misses()
    before = matmul.fp32_precision
    differs = {before, precision} == {"none", "ieee"}
    if differs:
        matmul.fp32_precision = precision
    try:
        yield
    finally:
        if differs:
            matmul.fp32_precision = before
    if inductor_cache_misses() > misses:
        warnings.warn("Inductor met a graph that was not saved, and compiled it", stacklevel=1)


def _copy_libraries(source: Path, destination: Path) -> None:
    for library in source.glob("??/*.so"):
        copy = destination / library.relative_to(source)
        if not copy.exists():  # its name is a hash of its source, and it may be in use
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(library, copy)
