"""Whether a backend or workload can run here, found without importing it or torch."""

from functools import cache
from importlib.util import find_spec

from ..contract.specs import BackendSpec, RunnableSpec


def why_unavailable(spec: RunnableSpec) -> str | None:
    if not isinstance(spec, BackendSpec):
        return missing_requirements(spec.requires)
    device = "cuda" if "cuda" in spec.devices and _has_gpu() else "cpu"
    if device not in spec.devices:
        return "needs an NVIDIA GPU"
    obstacle = spec.obstacle(device) if spec.obstacle else None
    return obstacle or (None if spec.environment else missing_requirements(spec.requires))


def missing_requirements(modules: tuple[str, ...]) -> str | None:
    missing = [module for module in modules if find_spec(module.split(".")[0]) is None]
    verb = "is" if len(missing) == 1 else "are"
    return f"needs {' and '.join(missing)}, which {verb} not installed" if missing else None


@cache
def _has_gpu() -> bool:
    import pynvml

    try:
        pynvml.nvmlInit()
        return bool(pynvml.nvmlDeviceGetCount())
    except pynvml.NVMLError:
        return False
