"""`python -m bench_backends.core.worker job|probe FOLDER`"""

import os
import sys
import traceback
from dataclasses import asdict
from pathlib import Path

from ..errors import Unsupported, summarise
from ..files import read_json, write_json
from ..protocol import JOB_FILE, OUTCOME_FILE, SANDBOX_VARIABLE, Job, Outcome
from ..secrets import Secrets
from .lifeline import stop_with_parent
from .phases import Phases
from .probe import run_probe


def main(mode: str, folder: Path) -> None:
    undisturbed = stop_with_parent()
    # The copy in the job's folder lacks the secrets.
    request_file = Path(os.environ[SANDBOX_VARIABLE], JOB_FILE)
    request, secrets = read_json(request_file), Secrets()
    request_file.unlink()
    answer = run_probe(request) if mode == "probe" else _run_job(Job.from_json(request), folder)
    # Cleaning up kills the compilers and removes their caches, which is no failure of theirs.
    with undisturbed:
        write_json(folder / OUTCOME_FILE, secrets.hidden_in_data(asdict(answer)))
    sys.stdout.flush()
    sys.stderr.flush()
    # A normal exit would wait for whatever threads and pools a compiler left running.
    os._exit(0)


def _run_job(job: Job, folder: Path) -> Outcome:
    phases = Phases(folder)
    outcome = Outcome()
    try:
        from .benchmark import run_benchmark  # a missing torch is this row's fault too

        run_benchmark(job, folder, phases, outcome)
    except BaseException as error:  # a backend may call sys.exit()
        traceback.print_exc()
        outcome.measured = None
        outcome.status = "unavailable" if isinstance(error, Unsupported) else "failed"
        outcome.reason = summarise(error)
        if outcome.status == "failed":
            outcome.reason += f" (during {phases.current})"
    phases.begin("exit")
    return outcome


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
