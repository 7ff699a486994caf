"""Whether the programs that the compilers call are installed. Imports no torch."""

import os
import shutil
import sys
from pathlib import Path


def inductor_obstacle(device: str) -> str | None:
    return _missing_cpp_compiler() if device == "cpu" else None


def aoti_obstacle(device: str) -> str | None:
    return _missing_cpp_compiler() or (_missing_cuda_toolkit() if device == "cuda" else None)


def triton_obstacle(device: str) -> str | None:
    """Triton's interpreter runs kernels on a CPU, slowly, which is how they are tested there."""
    is_interpreted = device == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
    return None if device == "cuda" or is_interpreted else "needs an NVIDIA GPU"


def _missing_cpp_compiler() -> str | None:
    compiler = os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")
    return None if shutil.which(compiler) else f"needs the C++ compiler {compiler}, or CXX set"


def _missing_cuda_toolkit() -> str | None:
    """The places where torch looks for it."""
    named = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    found = named or shutil.which("nvcc") or Path("/usr/local/cuda").exists()
    return None if found else "needs the CUDA toolkit: nvcc on the PATH, or CUDA_HOME set"
