"""Keep what a backend compiled, with all that an export will be checked against."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from ..contract.backend import Call, TargetChoice
from ..contract.workload import Part, Workload
from ..files import draft_of, file_digests, write_json
from ..models.architecture import architecture_of, built_with, shapes_of
from ..models.stacked_backend import StackedBackend
from ..models.targets import choose_parts
from ..results.model import BUILT_FOR_FILE, SAVED_FOLDER


class Saver:
    """Create it before the model has run, so that it sees the model as a user loads it."""

    def __init__(self, workload: Workload, choice: TargetChoice) -> None:
        self._built_with = built_with(workload.device)
        # Any part may turn out to run in the loop, and so be a default.
        parts = choose_parts(workload.parts, "all" if choice == "default" else choice)
        self._architectures = {p.name: architecture_of(p.module(workload.pipeline)) for p in parts}

    def save(
        self,
        backend: StackedBackend,
        parts: Sequence[Part],
        examples: Mapping[str, Sequence[Call]],
        job_folder: Path,
    ) -> None:
        """Leaves no folder if the backend saves nothing, or fails to."""
        targets = {
            part.name: {
                "architecture": self._architectures[part.name],
                "inputs": list(dict.fromkeys(tuple(shapes_of(*c)) for c in examples[part.name])),
            }
            for part in parts
        }
        with draft_of(job_folder / SAVED_FOLDER) as draft:
            backend.save(draft)
            if any(draft.iterdir()):
                facts = {"built_with": self._built_with, "targets": targets}
                write_json(job_folder / BUILT_FOR_FILE, facts | {"files": file_digests(draft)})
                draft.rename(job_folder / SAVED_FOLDER)
