"""Whether a backend or workload can run here, found without importing it or torch."""

from functools import cache
from importlib.util import find_spec

from .contract.specs import BackendSpec, RunnableSpec


def why_unavailable(spec: RunnableSpec) -> str | None:
    needs_gpu = isinstance(spec, BackendSpec) and "cpu" not in spec.devices
    if needs_gpu and not _has_gpu():
        return "needs an NVIDIA GPU"
    return missing_requirements(spec.requires)


def missing_requirements(modules: tuple[str, ...]) -> str | None:
    missing = [module for module in modules if find_spec(module.split(".")[0]) is None]
    return f"needs {', '.join(missing)}, which is not installed" if missing else None


@cache
def _has_gpu() -> bool:
    import pynvml

    try:
        pynvml.nvmlInit()
        return bool(pynvml.nvmlDeviceGetCount())
    except pynvml.NVMLError:
        return False
