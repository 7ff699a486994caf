"""Whether the programs that the compilers call are installed. Imports no torch."""

import os
import shutil
import sys
import sysconfig
from pathlib import Path


def eager_obstacle(device: str) -> str | None:
    """On a GPU, every step is timed by Triton's `do_bench`, which first builds Triton's driver."""
    return c_compiler_obstacle(device) or (_missing_python_header() if device == "cuda" else None)


def inductor_obstacle(device: str) -> str | None:
    if device == "cpu":
        return _missing_cpp_compiler() or _missing_python_header()
    return eager_obstacle(device)


def aoti_obstacle(device: str) -> str | None:
    toolkit = _missing_cuda_toolkit() if device == "cuda" else None
    return _missing_cpp_compiler() or toolkit or eager_obstacle(device)


def fused_obstacle(device: str) -> str | None:
    return triton_obstacle(device) or eager_obstacle(device)


def c_compiler_obstacle(device: str) -> str | None:
    """The places where Triton looks for it."""
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if device != "cuda" or any(map(shutil.which, compilers)):
        return None
    return f"needs the C compiler {' or '.join(compilers)} for Triton; install it, or set CC"


def triton_obstacle(device: str) -> str | None:
    """Triton's interpreter runs kernels on a CPU, slowly, which is how they are tested there."""
    is_interpreted = device == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
    return None if device == "cuda" or is_interpreted else "needs an NVIDIA GPU"


def _missing_python_header() -> str | None:
    folder = sysconfig.get_path("include", "posix_prefix")
    extra = os.pathsep.join(os.environ.get(name, "") for name in ("CPATH", "C_INCLUDE_PATH"))
    if any(Path(each, "Python.h").exists() for each in (folder, *extra.split(os.pathsep)) if each):
        return None
    return f"needs Python.h in {folder}; install Python's headers, such as the package python3-dev"


def _missing_cpp_compiler() -> str | None:
    compiler = os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")
    return None if shutil.which(compiler) else f"needs the C++ compiler {compiler}, or CXX set"


def _missing_cuda_toolkit() -> str | None:
    """The places where torch looks for it."""
    named = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    found = named or shutil.which("nvcc") or Path("/usr/local/cuda").exists()
    return None if found else "needs the CUDA toolkit: nvcc on the PATH, or CUDA_HOME set"
