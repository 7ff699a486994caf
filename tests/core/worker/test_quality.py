"""Final pictures against eager's: the limits, and the work that a cache skips."""

from dataclasses import replace

import pytest
import torch
from PIL import Image

from bench_backends import BenchError, ConfigError, Unsupported
from bench_backends.core.config.settings import parse_config
from bench_backends.core.planning.planner import Planner
from bench_backends.core.planning.quality import split_for_confirmation
from bench_backends.core.protocol import WORST_PAIR_FILE, Outcome
from bench_backends.core.registry import Registry
from bench_backends.core.worker import timing
from bench_backends.core.worker.benchmark import run_benchmark
from bench_backends.core.worker.phases import Phases
from support import PLANTED, says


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
    monkeypatch.setitem(timing._PACE_S, "cpu", 0)
    monkeypatch.setattr("bench_backends.core.worker.benchmark.release_unused", lambda *_: None)
    monkeypatch.setattr("bench_backends.core.worker.benchmark.forbid_dynamo_fallback", list)

    def measure(*arguments, cell=1, **keywords):
        plan, outcome = planned(*arguments, **keywords), Outcome()
        job = replace(plan.job(plan.cells[cell]), save=False, other_prompt_length=False)
        run_benchmark(replace(job, records=str(tmp_path)), tmp_path, Phases(tmp_path), outcome)
        return outcome

    return measure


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
@pytest.mark.slow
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


def spoiling(monkeypatch, change, seed=1001):
    """The backend is exact, but for what it makes from one seed."""

    def compile(_, target):
        return lambda x: change(target.forward(x)) if torch.initial_seed() == seed else x + 0

    monkeypatch.setattr("planted_bench.tuning.Hurries.compile", compile)


def refuse(_):
    raise Unsupported("it was built for another length")


def spoil_a_row(picture):
    picture[3] += 0.4 * (-1) ** torch.arange(16)
    return picture


@pytest.mark.parametrize(
    ("change", "seed", "words"),
    [
        (torch.zeros_like, 1001, "its picture is blank, unlike eager's, with seed 1001"),
        (lambda x: x * 0 + 0.5, 0, "its picture is blank"),
        (lambda x: x.index_fill(0, torch.tensor(3), torch.nan), 1001, "NaN or infinity, with seed"),
        (lambda x: x * torch.nan, 3, "NaN or infinity, in a timed generation"),
        (lambda x: x[:8], 1001, "another size"),
    ],
)
@pytest.mark.slow
def test_a_broken_picture_is_inaccurate_under_any_limit(measured, monkeypatch, change, seed, words):
    spoiling(monkeypatch, change, seed)
    outcome = measured(min_psnr=1)
    assert (outcome.status, words in outcome.reason) == ("inaccurate", True)


def test_a_later_timed_generation_is_held_to_eagers_too(measured, monkeypatch):
    assert measured("swift", cell=0).status == "ok"
    spoiling(monkeypatch, torch.zeros_like, seed=3)
    assert says(measured("swift").reason, "picture", "blank", "timed generation")


def test_a_lossless_row_is_judged_on_the_users_prompts(measured, monkeypatch, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("a fox\na boat\n")
    spoiling(monkeypatch, torch.zeros_like)
    assert measured("swift").status == "ok"
    assert "blank, unlike eager's, with seed 1001" in measured("swift", prompts=str(prompts)).reason


def test_a_prompt_that_eager_refuses_is_named(measured, monkeypatch, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("a fox\n")
    monkeypatch.setattr("planted_bench.tuning.Painter.has_prompt", True)
    monkeypatch.setattr(
        "planted_bench.tuning.Painter.generate_sample", lambda _, text, __: int(text)
    )
    with pytest.raises(BenchError, match="eager refuses the prompt 'a fox'"):
        measured(prompts=str(prompts))


def test_a_blank_picture_is_inaccurate_for_a_lossless_row_on_random_weights(measured, monkeypatch):
    monkeypatch.setattr("planted_bench.tuning.Painter.has_random_weights", True)
    spoiling(monkeypatch, torch.zeros_like, seed=0)
    assert measured("swift").reason == "its picture is blank, unlike eager's"


def test_a_picture_that_is_blank_in_eager_too_is_right(measured, monkeypatch):
    monkeypatch.setattr("planted_bench.tuning.Painter.image", lambda *_: Image.new("RGB", (9, 9)))
    assert measured().status == "ok"


@pytest.mark.parametrize(
    ("offset", "settings", "is_random", "status"),
    [
        (0.17, {}, False, "ok"),
        (0.19, {}, False, "inaccurate"),
        (0.19, {"min_ssim": 0.1}, False, "inaccurate"),
        (0.19, {"min_psnr": 14}, False, "ok"),
        (0.19, {"metrics": ["gap"]}, True, "ok"),
    ],
)
@pytest.mark.slow
def test_15_db_is_a_floor_on_trained_weights(
    measured, monkeypatch, offset, settings, is_random, status
):
    monkeypatch.setattr("planted_bench.tuning.Painter.has_random_weights", is_random)
    spoiling(monkeypatch, lambda x: x + offset)
    assert measured(**settings).status == status


def test_the_floor_holds_for_each_frame(measured, monkeypatch):
    painter = "planted_bench.tuning.Painter"
    monkeypatch.setattr(f"{painter}.frames", lambda self, x: [*map(self.image, x.view(16, 4, 4))])
    spoiling(monkeypatch, spoil_a_row)
    outcome = measured()
    assert outcome.quality.scores["psnr"].worst > 19
    assert outcome.reason.startswith("the psnr of frame 4 is 7.3")


@pytest.mark.parametrize("limits", [{}, {"min_psnr": 30}])
@pytest.mark.slow
def test_a_limit_holds_only_if_every_prompt_was_judged(measured, monkeypatch, limits):
    spoiling(monkeypatch, refuse)
    outcome = measured(**limits)
    assert (outcome.status, "cannot be judged with seed 1001" in outcome.reason) == ("failed", True)


@pytest.mark.parametrize("has_picture", [False, True])
@pytest.mark.parametrize(
    ("gain", "limits", "reason"),
    [
        (1.1, {}, None),
        (1.3, {}, "its snr is 10.46 with seed 1001"),
        (0, {}, "its sound is silent"),
        (1.1, {"min_psnr": 30}, "its worst snr is 20, and the limit 30"),
        (1.1, {"min_psnr": 30, "metric_limits": {"snr": 19}}, None),
    ],
)
@pytest.mark.slow
def test_sound_is_judged_alone_or_beside_a_picture(
    measured, monkeypatch, has_picture, gain, limits, reason
):
    painter = "planted_bench.tuning.Painter"
    monkeypatch.setattr(f"{painter}.sound", lambda _, x: x.view(1, 1, -1))
    picture = Image.effect_noise((8, 8), 50) if has_picture else None
    monkeypatch.setattr(f"{painter}.image", lambda *_: picture)
    spoiling(monkeypatch, lambda x: x * gain)
    outcome = measured(**limits)
    assert [*outcome.quality.scores] == ["psnr", "ssim"] * has_picture + ["snr"]
    assert outcome.reason.startswith(reason) if reason else outcome.status == "ok"


@pytest.mark.slow
def test_the_pictures_that_are_kept_are_not_the_backends_memory(measured, monkeypatch, tmp_path):
    large = Image.effect_noise((2048, 2048), 50)  # 12 MiB each, as they are kept
    monkeypatch.setattr("planted_bench.tuning.Painter.image", lambda *_: large)
    monkeypatch.setattr("bench_backends.core.worker.quality.QualityCheck.report_samples", print)
    few = measured().measured.peak_memory_bytes
    (file := tmp_path / "prompts.txt").write_text("a\n" * 16)
    assert measured(prompts=str(file)).measured.peak_memory_bytes < few + 2**26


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
    assert measured("skipping").reason == "its result depends on earlier generations"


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
