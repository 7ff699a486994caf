"""Find the targets' inputs in real runs of the workload."""

from collections.abc import Sequence

from ..contract.workload import Part, Workload
from ..errors import BenchError
from ..models.apply import choose_parts
from ..models.capture import recording
from ..protocol import Job, Outcome
from .phases import Phases
from .subject import Subject
from .timing import Stopwatch


def capture(
    job: Job, workload: Workload, chosen: Sequence[Part], phases: Phases, outcome: Outcome
) -> list[Subject]:
    """The chosen parts and the step. Eager's first warm-up generation yields the examples."""
    parts = dict.fromkeys([*chosen, *choose_parts(workload.parts, [workload.step])])
    sites = {part: (part.module(workload.pipeline), part.method) for part in parts}
    stopwatch = Stopwatch(workload.device)
    phases.begin("eager warm-up")
    with recording(sites) as seen:
        stopwatch.lap(workload.generate)
    stopwatch.lap(workload.generate, calls=job.warmup_generations - 1)
    phases.begin("capture")
    with recording(sites) as unseen:
        stopwatch.lap(workload.generate_other)

    # One of the defaults may go uncalled, as the VAE does when a pipeline returns latents.
    were_named = isinstance(job.backend.options["targets"], list)
    may_drop = not were_named and any(seen[part].count for part in chosen)
    for part in (part for part in parts if not seen[part].count):
        if not may_drop or part.name == workload.step:
            raise BenchError(f"the workload never calls {part.name}; leave it out of targets")
        outcome.warnings.append(f"{part.name} is never called, so it is no target")
    return [Subject(workload.pipeline, p, seen[p], unseen[p]) for p in parts if seen[p].count]
