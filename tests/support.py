"""Helpers shared by the tests."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from bench_backends.core.results.figures import Figures, TargetFigures, Timing
from bench_backends.core.results.model import Row, Run
from bench_backends.core.results.speedups import add_pipeline_speedup
from bench_backends.core.results.stats import median_estimate
from bench_backends.core.results.verdict import judge
from bench_backends.reports import verdict

ROOT = Path(__file__).parent.parent
PLANTED = ROOT / "tests" / "planted"
COMMAND = [sys.executable, "-m", "bench_backends"]
# A process that has looked for a GPU cannot fork one that uses it.
HAS_WARM_WORKERS = not torch.cuda.is_available()
WARM_COMMAND = [sys.executable, "-P", ROOT / "tests/warm_workers.py"] * HAS_WARM_WORKERS or COMMAND


def planted_environment(**variables):
    path = os.pathsep.join(filter(None, [str(PLANTED), os.environ.get("PYTHONPATH")]))
    return {**os.environ, "PYTHONPATH": path, "COLUMNS": "80", **variables}


def register(site, distribution, module, version="1", is_plugin=True):
    """Make a module in the folder `site` look installed."""
    (info := site / f"{distribution}.dist-info").mkdir(parents=True, exist_ok=True)
    (info / "METADATA").write_text(f"Name: {distribution}\nVersion: {version}\n")
    (info / "RECORD").write_text(f"{module}.py,,\n")
    if is_plugin:
        (info / "entry_points.txt").write_text(f"[bench_backends]\n{distribution} = {module}")


def with_plugin(site, name):
    """The folder `site`, in which one of `plugins/` now looks installed."""
    module = f"bench_{name}"
    (site / module).symlink_to(ROOT / "plugins" / name / module)
    register(site, f"bench_backends_{name}", module)
    return site


@dataclass
class Finished:
    status: int
    stdout: str
    stderr: str
    out: Path

    @property
    def results(self):
        return json.loads((self.out / "results.json").read_text())

    @property
    def rows(self):
        return {row["backend"]: row for row in self.results["results"]}

    def ok(self, backend):
        """The backend's row, which must be ok. If it is not, the failure shows its log."""
        row = self.rows[backend]
        log = (self.out / row["log"]).read_text()[-6000:] if row["log"] else ""
        assert row["status"] == "ok", f"{row['reason']}\n{log}"
        return row


def bench(folder, *arguments, config=None, command=WARM_COMMAND, **variables):
    """Run the real command in `folder`, with the planted plugin installed."""
    if config is not None:
        (folder / "bench.toml").write_text(config)
    done = subprocess.run(
        [*command, "--out", "out", *arguments],
        cwd=folder,
        env=planted_environment(**variables),
        capture_output=True,
        text=True,
    )
    assert "Traceback" not in done.stderr, done.stderr
    return Finished(done.returncode, done.stdout, done.stderr, folder / "out")


def says(text, *facts):
    """Whether the text gives these facts in this order, as whole words, in any sentence."""
    words = (rf"(?<![\w.-]){re.escape(fact)}(?![\w-]|\.\d)" for fact in facts)
    return bool(re.search(".*".join(words), text, re.DOTALL))


def doc_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def doc_commands(page):
    blocks = doc_blocks(page, "sh")
    return [line for block in blocks for line in block.replace("\\\n", "").splitlines()]


def pip_install_beside(folder, *requirements):
    """A new virtual environment that borrows this one's libraries. Returns its `bin` folder."""
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    [site_packages] = folder.glob("lib/*/site-packages")
    (site_packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    subprocess.run(
        [folder / "bin/pip", "install", "-q", "--no-deps", "--force-reinstall", *requirements],
        check=True,
    )
    return folder / "bin"


def copy_of_sources(folder):
    """Building in the checkout would leave files there, and pick up stale ones."""
    for name in ("src", "plugins"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    return folder


def timing(median_ms, half_width=0.001):
    return Timing(
        median_ms=median_ms,
        ci95_ms=(median_ms * (1 - half_width), median_ms * (1 + half_width)),
        samples_ms=[median_ms],
        timer="wall",
        repeat_medians_ms=[median_ms],
    )


def row(backend, step_ms, *, eager_ms=100.0, half_width=0.001, **fields):
    """`eager_ms` is eager's step in this row's worker. In the eager row it takes 100 ms."""
    speedup = 100 / step_ms
    step = timing(step_ms, half_width)
    step.repeat_medians_ms *= fields.get("repeats", 1)
    defaults = {
        "id": f"{backend} {fields.get('case', '')}{fields.get('swept', '')}".strip(),
        "use": backend,
        "workload": "toy",
        "params": {"dtype": "bfloat16"},
        "options": {},
        "step": step,
        "status": "ok",
        "lossy": False,
        "repeats": 1,
        "compile_s": 10.0,
        "error": 0.01,
        "environment": {"torch": "2.11.0", "device": "a card"},
    }
    return Row(
        backend=backend,
        is_baseline=backend == "eager",
        baseline=Figures(step=timing(100)),
        eager_step_ms=[eager_ms],
        drift=eager_ms / 100,
        speedup=speedup,
        speedup_ci95=(speedup * (1 - half_width), speedup * (1 + half_width)),
        **defaults | fields,
    )


def sampled(*samples_ms):
    """With the interval that a worker gives these samples."""
    estimate = median_estimate(samples_ms)
    return Timing(
        median_ms=estimate.value,
        ci95_ms=estimate.interval,
        samples_ms=list(samples_ms),
        timer="wall",
        repeat_medians_ms=[estimate.value],
    )


def timed_targets(**total_ms):
    return {
        name: TargetFigures(in_generation=_timing(ms), calls_per_generation=4, compiled=True)
        for name, ms in total_ms.items()
    }


def pipeline_row(backend, generation, step_ms=100, *, eager=1000, inside=None, **fields):
    """Times are numbers or timings. `inside` has the time of each target; eager's take 400 ms."""
    inside = inside or {}
    targets = timed_targets(**inside)
    made = row(backend, step_ms, pipeline=_timing(generation), targets=targets, **fields)
    made.baseline.pipeline = _timing(eager)
    made.baseline.targets = timed_targets(**dict.fromkeys(inside, 400))
    if inside:
        in_targets_ms = sum(target.in_generation.median_ms for target in targets.values())
        made.outside_targets_ms = made.pipeline.median_ms - in_targets_ms
    add_pipeline_speedup(made)
    return made


def _timing(time):
    return time if isinstance(time, Timing) else timing(time)


def planted_line(comment):
    file = PLANTED / "troubled.py"
    lines = file.read_text().splitlines()
    [number] = [n for n, line in enumerate(lines, 1) if line.endswith(f"# {comment}")]
    return f"{file}:{number}"


def example(name, workload, depth=1):
    """Arguments that run a file of examples/ on the smallest denoiser."""
    small = f"--workload {workload} --device cpu --height 32 --width 32 --samples 2"
    settings = [f"workload.depth={depth}", "run.targets=['transformer']"]
    settings += ["workload.text_tokens=16"] * workload.startswith("flux")
    assignments = [word for setting in settings for word in ("--set", setting)]
    return ["--config", ROOT / f"examples/{name}.toml", *small.split(), *assignments]


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)


def is_running(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def run_of(*rows, **fields):
    run = Run(results=list(rows), **fields)
    judge(run, verdict.render)
    return run


def decide(rows):
    return run_of(*rows).verdict


def command(*arguments, cwd=None, **variables):
    """Run a subcommand."""
    environment = planted_environment(**variables)
    done = subprocess.run(
        [*WARM_COMMAND, *arguments], cwd=cwd, env=environment, capture_output=True, text=True
    )
    assert "Traceback" not in done.stderr, done.stderr
    return done


def listed(listing):
    """From the output of `list`, each entry's heading and its note."""
    notes = dict(re.findall(r"^(\[\d+\]) ((?:unavailable:|runs in) .*)", listing, re.MULTILINE))
    entries = {}
    for section in listing.split("\n\n"):
        heading, _, lines = section.partition("\n")
        for mark, name in re.findall(r"^(\[\d+\]| {3}) ([^\s,]+)", lines, re.MULTILINE):
            entries[name] = (heading, notes.get(mark))
    return entries
