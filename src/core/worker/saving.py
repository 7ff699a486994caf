"""Keep what a backend compiled, with all that an export will be checked against."""

from collections.abc import Sequence
from pathlib import Path

from ..contract.backend import Backend
from ..contract.workload import Part, Workload
from ..files import draft_of, write_json
from ..models.architecture import architecture_of, built_with, shapes_of
from ..protocol import BUILT_FOR_FILE, SAVED_FOLDER
from .subject import Subject


class Saver:
    """Create it before the model has run, so that it sees the model as a user loads it."""

    def __init__(self, workload: Workload, parts: Sequence[Part]) -> None:
        self._built_with = built_with(workload.device)
        self._architectures = {p.name: architecture_of(p.module(workload.pipeline)) for p in parts}

    def save(self, backend: Backend, subjects: Sequence[Subject], job_folder: Path) -> None:
        """Leaves no folder if the backend saves nothing, or fails to."""
        targets = {
            subject.name: {
                "architecture": self._architectures[subject.name],
                "inputs": [shapes_of(*call) for call in subject.seen.first_by_shape.values()],
            }
            for subject in subjects
            if subject.name in self._architectures
        }
        with draft_of(job_folder / SAVED_FOLDER) as draft:
            backend.save(draft)
            if any(draft.iterdir()):
                facts = {"built_with": self._built_with, "targets": targets}
                write_json(job_folder / BUILT_FOR_FILE, facts)
                draft.rename(job_folder / SAVED_FOLDER)
