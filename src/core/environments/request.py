"""Work out which environment a backend needs."""

import hashlib
import json
import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from importlib.metadata import Distribution, distributions, packages_distributions
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from ..contract.specs import Environment

_WORKER_NEEDS = ("torch", "numpy", "setuptools", "nvidia-ml-py")


@dataclass(frozen=True, kw_only=True)
class EnvironmentRequest:
    label: str
    python: str
    """A version, or the path of the current interpreter."""
    packages: tuple[str, ...]
    overrides: tuple[str, ...] = ()
    """These replace any of `packages` with the same name."""
    size_gb: float | None = None
    preferred: dict[str, str] = field(default_factory=dict)
    """The current versions, kept wherever `packages` allow."""
    inherited_paths: tuple[str, ...] = ()
    """If any, the environment holds only what differs, and takes the rest from these."""
    inherited_packages: tuple[str, ...] = ()
    """Left as they are, whatever depends on them."""

    @property
    def name(self) -> str:
        identity = asdict(self) | {"size_gb": None}
        digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode())
        for file in (Path(package) for package in (*self.packages, *self.overrides)):
            if file.is_absolute() and file.is_file():  # a wheel can be rebuilt under its name
                digest.update(file.read_bytes())
        return f"{re.sub(r'[^A-Za-z0-9]+', '-', self.label)}-{digest.hexdigest()[:10]}"


def declared_environment(
    label: str, declared: Environment, python: str | None, packages: Sequence[str]
) -> EnvironmentRequest:
    """A backend's own environment, with the user's changes."""
    return EnvironmentRequest(
        label=label,
        python=python or declared.python or sys.executable,
        packages=(*declared.packages, *packages, "nvidia-ml-py"),
        overrides=tuple(packages),
        size_gb=declared.size_gb,
    )


def derived_environment(
    python: str | None, packages: Sequence[str], modules: Iterable[str]
) -> EnvironmentRequest:
    """The current environment with some packages changed. `modules` must stay importable."""
    installed = installed_distributions()
    providers = packages_distributions()
    needed = {canonicalize_name(name) for module in modules for name in providers.get(module, ())}
    needed |= {canonicalize_name(name) for name in _WORKER_NEEDS}
    named = {package_name(package) for package in packages}
    # Compiled extensions are built for one Python and one torch, so then nothing can be shared.
    shares = python is None and named.isdisjoint({"torch", "pytorch"})
    # An index cannot supply what came from a checkout, or a build such as 2.13.0+cpu.
    unpublished = {
        n for n in needed & installed.keys() if installed[n].read_text("direct_url.json")
    }
    inherited = ({"torch", *unpublished} - named) if shares else set()
    paths = (str(distribution.locate_file("")) for distribution in installed.values())
    return EnvironmentRequest(
        label=package_name(packages[0]) if packages else "python",
        python=python or sys.executable,
        packages=(*packages, *sorted(needed - named - inherited)),
        preferred={name: dist.version.partition("+")[0] for name, dist in installed.items()},
        inherited_paths=tuple(dict.fromkeys(paths)) if shares else (),
        inherited_packages=tuple(sorted(inherited)),
    )


def installed_distributions() -> dict[str, Distribution]:
    """Those that an installer put there, in the order that imports find them."""
    found: dict[str, Distribution] = {}
    for distribution in distributions():
        if distribution.read_text("METADATA"):
            found.setdefault(canonicalize_name(distribution.name), distribution)
    return found


def package_name(package: str) -> str:
    """The name in a requirement; for a bare URL or path, a guess from its last part."""
    try:
        return canonicalize_name(Requirement(package).name)
    except InvalidRequirement:
        package = re.sub(r"[?#].*", "", package) if "://" in package else package
        last = re.sub(
            r"(\.git)?(@[^@]*)?$", "", package.partition(".git@")[0].rstrip("/").split("/")[-1]
        )
        return canonicalize_name(last.split("-")[0] if last.endswith(".whl") else last)
