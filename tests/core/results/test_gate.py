"""What `compare` shows of quality, and its thresholds beside that for time."""

import math

import pytest

from bench_backends import ConfigError, compare_runs
from bench_backends.core.results.figures import Quality, Score
from bench_backends.core.results.store import save_run
from bench_backends.reports.changes import as_markdown
from support import command, row, run_of


def lossy(samples=4, prompt="a cat", **worst):
    scores = {
        name: Score(worst=value, mean=50, higher_is_better=name != "dinov2")
        for name, value in worst.items()
    }
    quality = Quality(scores=scores, samples=samples, worst_seed=0) if scores else None
    return row("a", 100, lossy=True, quality=quality, params={"prompt": prompt})


def between(old, new):
    return compare_runs(run_of(old), run_of(new))


@pytest.mark.parametrize("metric", ["psnr", "snr"])
def test_any_gate_fails_on_a_fall_of_more_than_3_db(metric):
    old = lossy(**{metric: 30})
    assert between(old, lossy(**{metric: 27})).regressions(5) == []
    assert between(old, lossy(**{metric: 40})).regressions(5) == []
    fell = between(old, lossy(**{metric: 26.5}))
    found = [f"the worst {metric} of a went from 30 to 26.5, which is worse by more than 3"]
    assert fell.regressions(5) == fell.regressions(memory_percent=5) == found
    assert fell.regressions(quality_drop=4) == fell.regressions(quality_drop={metric: 4}) == []


def test_other_metrics_are_shown_and_bind_only_when_named():
    changes = between(lossy(psnr=30, ssim=0.9, dinov2=0.1), lossy(psnr=31, ssim=0.8, dinov2=0.3))
    assert changes.regressions(5) == changes.regressions(quality_drop={"ssim": 0.2}) == []
    found = changes.regressions(quality_drop={"ssim": 0.05, "dinov2": 0.1})
    assert [each.split()[2] for each in found] == ["ssim", "dinov2"]
    text = as_markdown(changes, [])
    assert "| worst psnr | 30.00 | 31.00 | +1 | better |" in text
    assert "| worst dinov2 | 0.1000 | 0.3000 | +0.2 | worse |" in text


def test_memory_and_compile_time_bind_only_with_their_own_thresholds():
    old = row("a", 100, peak_memory_bytes=1000)
    changes = between(old, row("a", 200, peak_memory_bytes=1100, compile_s=20.0))
    assert changes.regressions(memory_percent=11, compile_percent=101) == []
    assert changes.regressions(memory_percent=5, compile_percent=50) == [
        "the compile time of a is 100.0% longer",
        "the peak memory of a is 10.0% higher",
    ]
    assert between(old, row("a", 100, compile_s=11.0)).regressions(compile_percent=5) == []


def test_a_figure_that_is_gone_fails_its_gate():
    changes = between(row("a", 100, peak_memory_bytes=1000), row("a", 100, compile_s=None))
    assert changes.regressions(5) == []
    assert changes.regressions(memory_percent=5, compile_percent=5) == [
        "the compile time of a is no longer measured",
        "the peak memory of a is no longer measured",
    ]
    for new in (lossy(), lossy(ssim=0.9)):
        changes = between(lossy(psnr=30), new)
        assert changes.regressions(5) == ["the psnr of a is no longer measured"]
        assert "| worst psnr | 30.00 | - |" in as_markdown(changes, [])
    assert between(lossy(psnr=30), row("a", 100)).regressions(5) == []  # now lossless
    assert "no quality scores" in between(lossy(), lossy()).warnings[0]


def test_other_prompts_are_pointed_out():
    def run(file=None, digest=None, **fields):
        setup = {f"the file {file}": digest} if file else {}
        return run_of(lossy(psnr=30, **fields), config={"run": {"prompts": file}}, setup=setup)

    def is_warned(old, new):
        return any("different prompts" in each for each in compare_runs(old, new).warnings)

    assert not is_warned(run(), run())
    assert not is_warned(run("old/p.txt", "1"), run("new/p.txt", "1"))
    assert is_warned(run("p.txt", "1"), run("p.txt", "2"))
    for other in (run("p.txt", "1"), run(samples=3), run(prompt="a dog")):
        assert is_warned(run(), other)


@pytest.mark.parametrize(
    "threshold",
    [{"memory_percent": -1}, {"quality_drop": math.nan}, {"quality_drop": {"pnsr": 1}}],
)
def test_a_threshold_that_would_hold_nothing_is_refused(threshold):
    with pytest.raises(ConfigError, match=r"from 0 up|'pnsr'"):
        between(lossy(psnr=30), lossy(psnr=30)).regressions(**threshold)


@pytest.mark.parametrize(
    ("flags", "status"),
    [
        ("", 0),
        ("--fail-memory-above 5", 1),
        ("--fail-compile-above 5", 1),
        ("--fail-quality-drop 6", 0),
        ("--fail-quality-drop psnr=6,ssim=0.05", 1),
        ("--fail-quality-drop 3dB", 2),
    ],
)
def test_any_flag_switches_the_gate_on(tmp_path, flags, status):
    for name, side in {"old": lossy(psnr=30, ssim=0.9), "new": lossy(psnr=25, ssim=0.8)}.items():
        (tmp_path / name).mkdir()
        save_run(run_of(side), tmp_path / name)
    assert command("compare", "old", "new", *flags.split(), cwd=tmp_path).returncode == status
