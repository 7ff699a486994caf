"""What reports give the reader to paste, and the `report` command."""

import subprocess
import sys

import pytest
import torch

from bench_backends import Unsupported, compare
from bench_backends.core.results.figures import Quality, Score
from bench_backends.core.results.store import save_run
from bench_backends.reports import html
from bench_backends.reports.deploy import deploy_lines
from support import COMMAND, ROOT, pipeline_row, row, run_of, says

STORED = ROOT / "tests/fixtures/schema-1.json"


_DECIDE_THE_LINES = ("options", "model", "needs_example", "other_prompt_length")


def lines_of(rows):
    run = run_of(*rows)
    return deploy_lines(run, run.verdict, run.results)


def lines_for(*rows):
    return lines_of([row("eager", 100), *rows])


def test_deploy_lines_apply_the_winner_with_its_exact_options(monkeypatch):
    options = {"regional": True, "mode": "default", "config": {"epilogue_fusion": False}}
    call = {"prompt": "it's\n'''", "height": 64}
    winner = pipeline_row("mine", 500, use="inductor", options=options, model={"call": call})
    rows = [pipeline_row("eager", 1000), winner, pipeline_row("quantised", 200, lossy=True)]
    applied = []
    monkeypatch.setattr("bench_backends.optimize", lambda *a, **k: applied.append((a, k)))
    exec(lines_of(rows), {"pipe": "the pipeline"})
    expected = {"regional": True, "config": {"epilogue_fusion": False}, "example": call}
    assert applied == [(("the pipeline", "inductor"), expected)]


def test_nothing_is_recommended_on_a_tie_with_eager():
    assert lines_for(row("a", 99.5)) == ""


@pytest.mark.parametrize("name", ["text", "verbose", "html", "markdown", "csv", "json", "svg"])
@pytest.mark.slow
def test_report_renders_a_stored_run_without_torch(name):
    arguments = [
        sys.executable,
        "-X",
        "importtime",
        *COMMAND[1:],
        "report",
        STORED,
        "--format",
        name,
    ]
    done = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert "aoti-regional" in done.stdout
    assert "torch" not in {line.split("|")[-1].strip() for line in done.stderr.splitlines()}


def test_a_result_cannot_pull_other_files_into_its_page(tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "private").write_text("my diary")
    rows = [
        row(log, 1, status="failed", reason="x", log=log)
        for log in ("../private", f"{tmp_path}/private")
    ]
    run = run_of(*rows, folder=tmp_path / "run")
    save_run(run, run.folder)
    assert "my diary" not in html.render(run)


def test_a_lossy_row_is_offered_only_if_it_clearly_beats_the_lossless_winner():
    assert "lossy" in lines_for(row("a", 80), row("b", 70, lossy=True))
    assert "lossy" not in lines_for(row("a", 80), row("b", 79.5, lossy=True))


@pytest.mark.parametrize(
    ("scores", "fields", "loss"),
    [
        ({"ssim": 0.9, "psnr": 31.24}, {}, "a worst PSNR of 31.2 dB and error 0.01"),
        ({"psnr": 30, "snr": 22}, {"skipped_share": 0.5}, "30.0 dB and a worst SNR of 22.0 dB."),
        ({}, {"psnr_db": 17, "model": {"random_weights": True}}, "17.0 dB on random weights"),
    ],
)
def test_a_lossy_line_states_its_worst_psnr(scores, fields, loss):
    scores = {name: Score(worst=worst, mean=50) for name, worst in scores.items()}
    quality = Quality(scores=scores, samples=4, worst_seed=0) if scores else None
    assert loss in lines_for(row("a", 70, lossy=True, quality=quality, **fields))


def test_deploy_lines_leave_out_a_target_that_was_left_eager():
    inside = {"transformer": 100, "transformer_2": 100, "vae.decode": 400}
    fast = pipeline_row("inductor", 800, 50, inside=inside, options={"targets": "default"})
    rows = [pipeline_row("eager", 1000), fast]
    assert ("optimize" in lines_of(rows), "targets" in lines_of(rows)) == (True, False)
    vars(fast.targets["vae.decode"]).update(compiled=False, left_eager="it recompiles")
    assert "targets=['transformer', 'transformer_2']" in lines_of(rows)


@pytest.mark.slow
def test_deploy_lines_on_prompts_of_two_lengths(tmp_path, build):
    small = {"depth": 1, "height": 32, "width": 32, "steps": 2}
    backends = ["inductor-regional", "aoti-regional"]
    settings = {"device": "cpu", "samples": 2, "targets": ["transformer"], "out": tmp_path}
    run = compare(backends, "qwen-image-tiny", workload_options=small, **settings)
    lazy, static = (run[name].other_prompt_length for name in backends)
    assert (lazy.status, lazy.error < 1e-4, static.status) == ("ok", True, "refused")
    assert "another prompt length" in html.render(run)

    def deploy(winner):
        """As if it had won, which a shared CPU cannot be trusted to show."""
        rows = [pipeline_row("eager", 1000)]
        for name in backends:
            measured = {key: getattr(run[name], key) for key in _DECIDE_THE_LINES}
            rows.append(pipeline_row(name, 500 if name == winner else 800, 50, **measured))
        pipe, lines = build("qwen-image-tiny", **small).pipeline, lines_of(rows)
        exec(lines, {"pipe": pipe})
        return lines, pipe

    def draw(pipe, prompt):
        call = run["eager"].model["call"] | {"prompt": prompt, "output_type": "latent"}
        return pipe(**call, generator=torch.manual_seed(0)).images

    eager, usual = build("qwen-image-tiny", **small).pipeline, run["eager"].model["call"]["prompt"]
    lines, pipe = deploy("inductor-regional")
    assert ("example" in lines, "#" in lines) == (False, False)
    for prompt in (usual, "a cat"):
        torch.testing.assert_close(draw(pipe, prompt), draw(eager, prompt), atol=1e-3, rtol=0)

    lines, pipe = deploy("aoti-regional")
    assert says(lines, "as many tokens", "any length", "inductor-regional")
    torch.testing.assert_close(draw(pipe, usual), draw(eager, usual), atol=1e-3, rtol=0)
    with pytest.raises(Unsupported, match="built for other inputs"):
        draw(pipe, "a cat")
