"""The packages of a model, written to a folder and loaded again without any example input."""

import json
import shutil
from collections.abc import Mapping
from functools import cache
from pathlib import Path

import torch

from ...toolkit.signature import Signature
from ..torch_private import aoti_load
from .package import Package

_INDEX_FILE = "packages.json"

Packages = Mapping[Signature, Package]


def save_packages(folder: Path, by_module: Mapping[str, Packages]) -> None:
    for file in {package.file for packages in by_module.values() for package in packages.values()}:
        shutil.copy(file, folder)
    index = {
        module: [
            {
                "file": package.file.name,
                "inputs": signature.to_json(),
                "input_strides": package.input_strides,
                "output": package.output.to_json(),
                "size_conditions": package.size_conditions,
                "takes_scales": package.takes_scales,
            }
            for signature, package in packages.items()
        ]
        for module, packages in by_module.items()
    }
    (folder / _INDEX_FILE).write_text(json.dumps(index))


class SavedPackages:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._index = json.loads((folder / _INDEX_FILE).read_bytes())
        self._load = cache(aoti_load)  # blocks of a kind share one library

    def of(self, module: str, device: torch.device) -> Packages:
        return {
            Signature.from_json(entry["inputs"]): Package(
                self._folder / entry["file"],
                self._load(self._folder / entry["file"], device),
                entry["input_strides"],
                Signature.from_json(entry["output"]),
                entry["size_conditions"],
                entry.get("takes_scales", False),
            )
            for entry in self._index[module]
        }
