"""`python -m bench_backends.core.worker job|probe [IMPORT...]`

Given imports, it is ahead of its turn: it does them, and then waits for its request.
"""

import gc
import os
import sys
import traceback
from dataclasses import asdict
from importlib import invalidate_caches
from pathlib import Path

from ..errors import BenchError, Unsupported, summarise
from ..files import read_json, write_json
from ..machine_limits import limit_behind
from ..planning.availability import missing_requirements
from ..protocol import JOB_FILE, OUTCOME_FILE, SANDBOX_VARIABLE, Job, Outcome, job_imports
from ..secrets import Secrets
from .importing import import_and_freeze
from .lifeline import Lifeline
from .phases import Phases
from .probe import run_probe


def main(mode: str, *imports: str) -> None:
    lifeline = Lifeline()
    if imports:
        _wait_for_turn(imports, lifeline)
    # The copy in the job's folder lacks the secrets.
    request_file = Path(os.environ[SANDBOX_VARIABLE], JOB_FILE)
    message, secrets = read_json(request_file), Secrets()
    request_file.unlink()
    request, folder = message["request"], Path(message["folder"])
    if mode == "probe":
        gc.disable()  # it does little but import
    answer = run_probe(request) if mode == "probe" else _run_job(Job.from_json(request), folder)
    # Cleaning up kills the compilers and removes their caches, which is no failure of theirs.
    with lifeline.undisturbed:
        write_json(folder / OUTCOME_FILE, secrets.hidden_in_data(asdict(answer)))
    sys.stdout.flush()
    sys.stderr.flush()
    # A normal exit would wait for whatever threads and pools a compiler left running.
    os._exit(0)


def _wait_for_turn(imports: tuple[str, ...], lifeline: Lifeline) -> None:
    """Ends the process if it cannot wait. The parent then starts another when the turn comes."""
    try:
        import_and_freeze(imports)
        from ..models.torch_private import has_cuda_context

        if has_cuda_context() and not lifeline.woken.is_set():
            raise BenchError("its imports took up the GPU, which is another worker's for now")
    except BaseException as error:
        print(f"This process cannot wait for its turn: {summarise(error)}", flush=True)
        os._exit(1)
    lifeline.woken.wait()
    invalidate_caches()  # more packages may have been lent since


def _run_job(job: Job, folder: Path) -> Outcome:
    phases = Phases(folder)
    outcome = Outcome()
    try:
        if not missing_requirements(job.requires):  # which the benchmark reports
            import_and_freeze(job_imports(job.workload))
        from .benchmark import run_benchmark  # a missing torch is this row's fault too

        run_benchmark(job, folder, phases, outcome)
    except BaseException as error:  # a backend may call sys.exit()
        traceback.print_exc()
        outcome.measured = None
        outcome.status = "unavailable" if isinstance(error, Unsupported) else "failed"
        outcome.reason, outcome.machine_limit = summarise(error), limit_behind(error)
        if outcome.status == "failed":
            outcome.reason += f" (during {phases.current})"
    phases.begin("exit")
    return outcome


if __name__ == "__main__":
    main(*sys.argv[1:])
