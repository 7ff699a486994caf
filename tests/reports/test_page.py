"""report.html, in a real browser."""

import shutil
from dataclasses import replace

import pytest
from PIL import Image
from playwright.sync_api import sync_playwright

from bench_backends import Diagnosis, Incident, Quality, load_results
from bench_backends.core.results.figures import Score
from bench_backends.core.results.model import Contribution, Tuning
from bench_backends.reports import html
from support import ROOT, pipeline_row, row, run_of

BROWSER = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)
pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("browser"),
    pytest.mark.skipif(not BROWSER, reason="needs Chromium"),
]

GPU_RUN = ROOT / "tests/fixtures/schema-1-gpu.json"
HOSTILE = "</pre></title></svg><script>document.title='x'</script><img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=BROWSER)


@pytest.fixture
def opened(browser, tmp_path):
    def open_page(run, width=1200, **context):
        (tmp_path / "report.html").write_text(html.render(run), encoding="utf-8")
        page = browser.new_page(viewport={"width": width, "height": 800}, **context)
        fetched = []
        page.on("request", lambda request: fetched.append(request.url))
        page.goto((tmp_path / "report.html").as_uri())
        assert [url for url in fetched if not url.startswith("data:")] == [page.url]
        return page

    return open_page


def test_page_leads_with_the_verdict_and_draws_the_times_to_scale(opened):
    run = load_results(GPU_RUN)
    page = opened(run)
    headline, verdict = page.locator("main > *").all_inner_texts()[:2]
    assert (headline, verdict) == ("fused is 1.29x as fast as eager.", run.verdict.text)
    assert page.locator("figcaption h3").all_inner_texts() == [
        "Time of a generation",
        "Speed against compile time",
        "Total time against images",
        "Peak memory",
        "Energy of a step",
    ]
    bars = page.locator("figure").first.locator("rect").all()
    times = sorted(each.pipeline.median_ms for each in run if each.status == "ok")
    pixels_per_ms = [bar.bounding_box()["width"] / ms for bar, ms in zip(bars, times, strict=True)]
    assert pixels_per_ms == pytest.approx([pixels_per_ms[0]] * 7, rel=0.002)
    assert "inductor-regional, pays off after 123" in page.locator(".legend").nth(1).inner_text()
    assert 'workload = "flux-dev"' in page.locator(".config").text_content()
    assert page.locator(".command").inner_text() == "bench-backends --config repeat.toml"


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_page_on_a_phone(opened, scheme):
    page = opened(load_results(GPU_RUN), width=360, color_scheme=scheme)
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert min(text.bounding_box()["height"] for text in page.locator("svg text").all()) >= 12
    paper, ink = (
        page.evaluate(f"+getComputedStyle(document.body).{part}.match(/\\d+/)[0]")
        for part in ("backgroundColor", "color")
    )
    assert (paper - ink) * (1 if scheme == "light" else -1) > 200
    markers = page.locator(".legend").first.locator(".marker").all()
    assert len({marker.get_attribute("d") for marker in markers}) == 7


def test_images_logs_and_hostile_text(opened, tmp_path):
    for name, shade in (("eager.png", 100), ("other.png", 110)):
        Image.new("RGB", (8, 8), (shade,) * 3).save(tmp_path / name)
    (tmp_path / "log").write_text("long ago\n" * 2000 + f"the last line {HOSTILE}")
    rows = [
        row("eager", 100, image="eager.png"),
        row(HOSTILE, 80, image="other.png", psnr_db=28.1, params={"prompt": HOSTILE}),
        row("b", 90, diagnosis=Diagnosis(graph_breaks=[Incident(reason=HOSTILE)])),
        replace(row("c", 1, status="failed", reason=HOSTILE, log="log"), step=None),
    ]
    page = opened(run_of(*rows, folder=tmp_path, config={"workload": {"prompt": HOSTILE}}))
    assert page.locator("script, img[onerror]").count() == 0
    assert HOSTILE in page.locator("h1").inner_text()
    assert page.locator("details[open] pre").inner_text().endswith(f"the last line {HOSTILE}")
    red_of_each = """images => images.map(image => {
        const canvas = new OffscreenCanvas(1, 1).getContext("2d");
        canvas.drawImage(image, 0, 0);
        return canvas.getImageData(0, 0, 1, 1).data[0];
    })"""
    assert page.locator("img").evaluate_all(red_of_each) == [100, 110, 8 * 10]


@pytest.mark.parametrize("is_random", [False, True])
def test_pictures_of_random_weights_are_folded_away(opened, tmp_path, is_random):
    Image.new("RGB", (8, 8)).save(tmp_path / "a.png")
    shared = {"image": "a.png", "model": {"random_weights": is_random}}
    page = opened(run_of(row("eager", 100, **shared), row("a", 80, **shared), folder=tmp_path))
    assert page.locator("img").first.is_visible() != is_random


def test_page_of_a_tune_marks_the_best_trade_offs(opened):
    def scored(name, ms, psnr, **fields):
        quality = Quality(
            scores={"psnr": Score(worst=psnr, mean=psnr, limit=30)}, samples=1, worst_seed=0
        )
        return pipeline_row(name, ms, quality=quality, lossy=True, **fields)

    rows = [
        pipeline_row("eager", 1000),
        scored("fine", 800, 45),
        scored("beaten", 700, 32),
        scored(HOSTILE, 400, 35),
        scored("coarse", 200, 20, status="inaccurate"),
    ]
    contribution = Contribution(stage="x", without="fine", added=HOSTILE)
    run = run_of(*rows, tuning=Tuning(winner=HOSTILE, contributions=[contribution], recipe=HOSTILE))
    page = opened(run, width=360)
    assert page.locator("script, img").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    best = page.locator("figure").first.locator("g.s0 > svg").all()
    assert [(each.get_attribute("x"), each.get_attribute("y")) for each in best] == [
        ("40.0%", "30.0%"),
        ("80.0%", "10.0%"),
    ]
    trade_offs, contributions = (page.locator("tbody").nth(n) for n in (0, 1))
    assert trade_offs.locator("th").all_inner_texts() == [f"1. {HOSTILE}", "2. fine", "3. eager"]
    assert contributions.locator("td").all_inner_texts() == ["2.00x", "45.00 to 35.00", "fine"]


def test_page_counts_rows_and_not_the_messages_that_they_share(opened):
    left_out = {"status": "skipped", "reason": "left out to keep within the budget"}
    rows = [row("eager", 100, warnings=["one", "two"]), *(row(n, 1, **left_out) for n in "abc")]
    link = opened(run_of(*rows)).locator("a[href='#notes']")
    assert link.inner_text() == "3 of 4 rows not ok, 2 warnings"


def test_page_draws_where_a_generations_time_goes_to_scale(opened):
    rows = [
        pipeline_row("eager", 1000, inside={"unet": 400, HOSTILE: 100}),
        pipeline_row("a", 800, inside={"unet": 200, HOSTILE: 100}),
    ]
    page = opened(run_of(*rows), width=360)
    assert page.locator("script, img").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    frame = page.locator(".stacks .bar svg").first.bounding_box()
    boxes = [
        each.evaluate("e => e.getBBox().x") for each in page.locator(".stacks .bar rect").all()
    ]
    starts_ms = [1000 * x / frame["width"] for x in boxes]
    assert starts_ms == pytest.approx([0, 200, 300, 0, 400, 500], abs=1)
    assert page.locator(".stacks .bar span").all_inner_texts()[2:] == ["eager", "50% in targets"]


def test_long_name_is_whole_on_a_phone(opened):
    page = opened(run_of(row("eager", 100), row("fp8-linear+fp8-attention+" * 2, 80)), width=360)
    is_cut = "cells => cells.some(cell => cell.scrollWidth > cell.clientWidth)"
    names = page.locator("tbody").first.locator("th")
    assert (names.evaluate_all(is_cut), names.last.bounding_box()["width"] < 180) == (False, True)


@pytest.mark.parametrize("status", ["failed", "unavailable"])
def test_only_a_faults_log_is_unfolded(opened, tmp_path, status):
    (tmp_path / "log").write_text("Traceback")
    other = replace(row("a", 1, status=status, reason="no", log="log"), step=None)
    page = opened(run_of(row("eager", 100), other, folder=tmp_path))
    assert page.get_by_text("Traceback").is_visible() == (status == "failed")
