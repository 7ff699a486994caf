"""Final pictures against eager's: the metrics, the limits and the work that a cache skips."""

import itertools
import math
from dataclasses import replace

import pytest
import torch
from PIL import Image

from bench_backends import ConfigError
from bench_backends.core.config.settings import parse_config
from bench_backends.core.planning.planner import Planner
from bench_backends.core.planning.quality import split_for_confirmation
from bench_backends.core.protocol import WORST_PAIR_FILE, Outcome
from bench_backends.core.registry import Registry
from bench_backends.core.worker.benchmark import run_benchmark
from bench_backends.core.worker.phases import Phases
from bench_backends.metrics import dinov2
from bench_backends.metrics.pixels import psnr, ssim
from support import PLANTED


@pytest.fixture
def planned(monkeypatch):
    monkeypatch.syspath_prepend(PLANTED)

    def plan(backend="fine", options=None, workload="painter", sizes=None, **run):
        run |= {"workload": workload, "backends": [backend], "device": "cpu", "samples": 2}
        tables = {"run": run, "backends": {backend: {"options": options or {}}}}
        config = parse_config(tables | {"workload": sizes or {}})
        return Planner(config, Registry(), lambda _: None).plan(None)

    monkeypatch.setattr(
        "bench_backends.core.planning.planner.check_in_this_environment", lambda *_: None
    )
    return plan


@pytest.fixture
def measured(planned, tmp_path, monkeypatch):
    """A worker's job, in this process."""
    monkeypatch.setattr("planted_bench.tuning.STROKE_S", 0.001)
    monkeypatch.setattr("bench_backends.core.worker.baseline.release_unused", id)
    monkeypatch.setattr("bench_backends.core.worker.benchmark.release_unused", id)
    monkeypatch.setattr("bench_backends.core.worker.benchmark.forbid_dynamo_fallback", list)

    def measure(*arguments, **keywords):
        plan, outcome = planned(*arguments, **keywords), Outcome()
        job = replace(plan.job(plan.cells[1]), save=False, other_prompt_length=False)
        run_benchmark(replace(job, records=str(tmp_path)), tmp_path, Phases(tmp_path), outcome)
        return outcome

    return measure


def test_psnr_of_a_known_offset_and_of_equal_pictures():
    pictures = torch.rand(2, 3, 8, 8)
    assert (psnr(pictures + 0.01, pictures), psnr(pictures, pictures)) == pytest.approx((40, 100))


def test_ssim_follows_its_definition():
    a, b = torch.rand(2, 1, 3, 12, 13, dtype=torch.float64)
    b = (a + b) / 2
    taps = torch.tensor([math.exp(-((n - 5) ** 2) / 4.5) for n in range(11)], dtype=a.dtype)
    window, values = taps.outer(taps) / taps.sum() ** 2, []
    for channel, top, left in itertools.product(range(3), range(2), range(3)):
        x, y = (each[0, channel, top : top + 11, left : left + 11] for each in (a, b))
        mx, my = (window * x).sum(), (window * y).sum()
        spread = (window * ((x - mx) ** 2 + (y - my) ** 2)).sum()
        covariance = (window * (x - mx) * (y - my)).sum()
        light = (2 * mx * my + 1e-4) / (mx**2 + my**2 + 1e-4)
        values.append(light * (2 * covariance + 9e-4) / (spread + 9e-4))
    assert ssim(a, b) == pytest.approx(torch.stack(values).mean().item())
    assert ssim(a[..., :4, :4], a[..., :4, :4]) == pytest.approx(1)


@pytest.mark.slow
def test_dinov2_minds_another_shape_more_than_another_brightness():
    y, x = torch.meshgrid(*[torch.linspace(-1, 1, 64)] * 2, indexing="ij")
    disc, cross = (
        0.2 + 0.2 * shape.expand(1, 3, 64, 64)
        for shape in (x.hypot(y) < 0.5, torch.minimum(x.abs(), y.abs()) < 0.15)
    )
    assert psnr(disc + 0.2, disc) < psnr(cross, disc)
    assert dinov2.distance(disc, disc) < 1e-5 < dinov2.distance(disc + 0.2, disc)
    assert dinov2.distance(disc + 0.2, disc) < dinov2.distance(cross, disc)


def test_a_lossy_row_gets_its_scores_and_its_worst_pair(measured, tmp_path):
    outcome = measured(metrics=["gap"])
    scores = outcome.quality.scores
    assert (outcome.status, outcome.quality.samples, [*scores]) == (
        "ok",
        4,
        ["psnr", "ssim", "gap"],
    )
    assert scores["psnr"].worst < scores["psnr"].mean == pytest.approx(33.98, abs=0.1)
    assert scores["gap"].worst == pytest.approx(0.02, abs=1 / 255)
    assert Image.open(tmp_path / WORST_PAIR_FILE).size == (32, 16)


@pytest.mark.parametrize(
    ("backend", "noise", "limits", "missed"),
    [
        ("fine", 0.02, {"min_psnr": 33}, None),
        ("fine", 0.02, {"min_psnr": 35}, "psnr"),
        ("fine", 0.02, {"min_psnr": 33, "min_ssim": 0.99}, "ssim"),
        ("fine", 0.02, {"metric_limits": {"gap": 0.03}}, None),
        ("fine", 0.02, {"metric_limits": {"gap": 0.01}}, "gap"),
        ("fine", 0.06, {}, None),
        ("skipping", 0.035, {}, None),
        ("skipping", 0.045, {}, "psnr"),
        ("skipping", 0.045, {"min_psnr": 20}, None),
    ],
)
def test_a_row_that_misses_a_limit_is_inaccurate(measured, backend, noise, limits, missed):
    outcome = measured(backend, {"noise": noise}, **limits)
    assert outcome.status == ("inaccurate" if missed else "ok")
    assert not missed or outcome.reason.startswith(f"its worst {missed} is")


@pytest.mark.parametrize(("noise", "status"), [(0.055, "ok"), (0.07, "inaccurate")])
def test_a_video_under_a_cache_needs_24_db(measured, monkeypatch, noise, status):
    painter = "planted_bench.tuning.Painter"
    monkeypatch.setattr(f"{painter}.frames", lambda self, output: [self.image(output)] * 2)
    outcome = measured("skipping", {"noise": noise})
    assert (outcome.status, outcome.quality.scores["psnr"].limit) == (status, 24)


def test_one_bad_picture_of_a_batch_misses_the_limit(measured, monkeypatch):
    def spoils_a_quarter(_, target):
        return lambda x: target.forward(x) + 0.05 * (torch.arange(16) < 4)

    monkeypatch.setattr("planted_bench.tuning.Hurries.compile", spoils_a_quarter)
    monkeypatch.setattr("planted_bench.tuning.Painter.pictures_across", 4)
    outcome = measured(min_psnr=30)
    assert outcome.quality.scores["psnr"].worst == pytest.approx(26, abs=0.2)
    assert (outcome.status, outcome.quality.samples) == ("inaccurate", 16)


def test_a_limit_binds_lossless_rows_too(measured):
    assert measured("swift").quality is None
    assert measured("swift", min_psnr=50).quality.scores["psnr"].worst == 100


def test_a_limit_fails_a_workload_without_pictures(measured):
    outcome = measured("lossy", workload="toy", min_psnr=30)
    assert (outcome.status, "makes no picture" in outcome.reason) == ("failed", True)


def test_a_cache_that_keeps_state_between_generations_is_inaccurate(measured, monkeypatch):
    def leaky(_, target):
        seen = set()

        def forward(x):
            seen.add(x.sum().item())
            return target.forward(x) + 0.02 * (len(seen) > 4)

        return forward

    monkeypatch.setattr("planted_bench.tuning.Hurries.compile", leaky)
    assert measured("skipping").reason == "its picture depends on earlier generations"


@pytest.mark.slow
def test_skipped_share_and_times_are_those_of_whole_generations(measured):
    options = {"cache_interval": 4, "disable_cache_before_step": 2, "use_lite_mode": True}
    sizes = {"steps": 10, "height": 32, "width": 32}
    outcome = measured("cache:taylorseer", options, "flux-tiny", sizes)
    # Six of ten steps skip the blocks, which have nearly all the layers.
    assert (outcome.status, 0.5 < outcome.skipped_share < 0.6) == ("ok", True)
    assert (outcome.measured.step.timer, outcome.flops) == ("generation", None)
    assert (outcome.model["random_weights"], outcome.quality) == (True, None)


def test_prompts_as_people_save_them_are_split_for_a_search(planned, tmp_path):
    (file := tmp_path / "prompts.txt").write_text("\ufeffa\r\n\r\n b \r\na\r\nc\r\n")
    plan = planned(prompts=str(file))
    assert plan.quality.prompts == ["a", "b", "a", "c"]
    searched, held_out = split_for_confirmation(plan.settings, plan.quality)
    assert (searched.prompts, held_out.prompts) == (["a"] * 3, ["b", "c", "b"])


@pytest.mark.parametrize("text", [None, "only one"])
def test_a_search_never_sees_a_prompt_of_its_confirmation(planned, tmp_path, text):
    (file := tmp_path / "prompts.txt").write_text(text or "")
    plan = planned(prompts=text and str(file))
    searched, held_out = split_for_confirmation(plan.settings, plan.quality)
    assert not set(searched.prompts) & set(held_out.prompts)
    assert not text or set(held_out.prompts) == {text}


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"prompts": "absent.txt"}, "cannot read absent.txt"),
        ({"prompts": "/dev/null"}, "must have 1 to 2000 prompts"),
        ({"metrics": ["dino"]}, "dinov2"),
        ({"min_ssim": 30}, "at most 1"),
    ],
)
def test_mistakes_are_named_before_anything_runs(planned, settings, words):
    with pytest.raises(ConfigError, match=words):
        planned(**settings)
