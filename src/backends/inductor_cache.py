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
_LIBRARIES_FOLDER = "libraries"


def save_caches(folder: Path) -> None:
    artifacts = torch.compiler.save_cache_artifacts()
    if artifacts is None:
        raise BenchError("Inductor cached none of its graphs")
    (folder / _ARTIFACTS_FILE).write_bytes(artifacts[0])
    # The artifacts hold Triton's binaries, but of C++ kernels only the source.
    _copy_libraries(inductor_cache_folder(), folder / _LIBRARIES_FOLDER)


def load_caches(folder: Path) -> None:
    torch.compiler.load_cache_artifacts((folder / _ARTIFACTS_FILE).read_bytes())
    _copy_libraries(folder / _LIBRARIES_FOLDER, inductor_cache_folder())


@contextmanager
def using_loaded_caches() -> Iterator[None]:
    # A worker sets the matmul precision, and the default of the same meaning has another cache key.
    matmul, misses = torch.backends.cuda.matmul, inductor_cache_misses()
    is_unset = matmul.fp32_precision == "none"
    if is_unset:
        matmul.fp32_precision = "ieee"
    try:
        yield
    finally:
        if is_unset:
            matmul.fp32_precision = "none"
    if inductor_cache_misses() > misses:
        warnings.warn("Inductor met a graph that was not saved, and compiled it", stacklevel=1)


def _copy_libraries(source: Path, destination: Path) -> None:
    for library in source.glob("??/*.so"):
        copy = destination / library.relative_to(source)
        if not copy.exists():  # its name is a hash of its source, and it may be in use
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(library, copy)
