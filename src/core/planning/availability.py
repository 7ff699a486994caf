"""Whether a backend or workload can run here, found without importing it or torch."""

from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, packages_distributions, version
from importlib.util import find_spec

from ..contract.requirements import Requirement
from ..contract.specs import BackendSpec, RunnableSpec


def why_unavailable(spec: RunnableSpec) -> str | None:
    if not isinstance(spec, BackendSpec):
        return missing_requirements(spec.requires)
    device = "cuda" if "cuda" in spec.devices and _has_gpu() else "cpu"
    if device not in spec.devices:
        return "needs an NVIDIA GPU"
    return obstacle_of(spec, device)


def obstacle_of(spec: BackendSpec, device: str) -> str | None:
    """A backend with an environment of its own gets its packages there."""
    obstacle = spec.obstacle(device) if spec.obstacle else None
    return obstacle or (None if spec.environment else missing_requirements(spec.requires))


def missing_requirements(requires: Iterable[str]) -> str | None:
    """What this interpreter lacks, or has in a version that will not do."""
    needs = [Requirement.parse(each) for each in requires]
    absent = {need.module: need for need in needs if find_spec(need.package) is None}
    if missing := [need.module + need.specifier for need in absent.values()]:
        verb = "is" if len(missing) == 1 else "are"
        return f"needs {' and '.join(missing)}, which {verb} not installed"
    # A bare checkout on the path has no version to refuse.
    unmet = [
        f"{need.module}{need.specifier} ({found} is installed)"
        for need in needs
        if need.specifier and (found := _version_of(need.package)) and not need.admits(found)
    ]
    return f"needs {' and '.join(unmet)}" if unmet else None


def _version_of(package: str) -> str | None:
    with suppress(PackageNotFoundError):
        return version(package)
    # Its distribution has another name, as pytorch-triton has. This reads every installed one.
    return next(map(version, packages_distributions().get(package, ())), None)


@cache
def _has_gpu() -> bool:
    import pynvml

    try:
        pynvml.nvmlInit()
        return bool(pynvml.nvmlDeviceGetCount())
    except pynvml.NVMLError:
        return False
