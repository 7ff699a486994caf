import sys
from datetime import date
from pathlib import Path

import pytest

from bench_backends import ConfigError
from bench_backends.core.config.settings import parse_config
from bench_backends.core.planning import checking
from bench_backends.core.planning.planner import Planner
from bench_backends.core.protocol import ProbeReport
from bench_backends.core.registry import Registry
from bench_backends.core.running.schedule import turns_of
from bench_backends.reports import html, markdown, spreadsheet, terminal
from support import row, run_of, says

RUN = {"workload": "flux-tiny", "backends": ["inductor"]}


@pytest.fixture(autouse=True)
def _no_checking_process(monkeypatch):
    monkeypatch.setattr(checking, "probe", lambda *_, **__: ProbeReport())


def cells(*layers):
    return Planner(parse_config({"run": RUN}, *layers), Registry(), lambda _: None).plan(None).cells


def test_each_cell_is_a_row_and_each_case_has_its_eager():
    sweep = {"workload": ["flux-tiny", "Hunyuan-DiT-tiny"], "batch": [1, "2"]}
    variant = {"sweep": {"config": {"epilogue_fusion": [True, False]}}}
    planned = cells({"sweep": sweep, "backends": {"inductor": variant}})
    assert len({cell.id for cell in planned}) == len(planned) == 4 * 3
    last = planned[-1]
    assert (last.case.workload.spec.name, last.case.params["batch"]) == ("hunyuan-dit-tiny", 2)
    assert last.backend.stack.options["config"] == {"epilogue_fusion": False}
    assert planned[3].label == "eager [workload=flux-tiny, batch=2]"


def test_sweep_of_a_backend_that_does_not_run_is_mentioned():
    config = parse_config({"run": RUN, "backends": {"aoti": {"sweep": {"regional": [True]}}}})
    said = []
    Planner(config, Registry(), said.append).plan(None)
    [notice] = (each.message for each in said if each.message)
    assert says(notice, "sweep", "aoti", "left out", "not among the backends")


def test_resolutions_and_dtypes_are_swept_too():
    planned = cells({"sweep": {"resolution": ["32x64"], "dtype": ["BF16", "float32"]}})
    params = [cell.case.params for cell in planned[::2]]
    assert [(p["width"], p["height"], p["dtype"]) for p in params] == [
        (32, 64, "bfloat16"),
        (32, 64, "float32"),
    ]


def test_flag_overrides_a_sweep_as_it_does_a_value():
    file = {"sweep": {"batch": [1, 2], "steps": [1, 2]}, "workload": {"steps": 9}}
    planned = cells(file, {"workload": {"batch": 3}})
    assert [(c.case.params["batch"], c.case.params["steps"]) for c in planned[::2]] == [
        (3, 1),
        (3, 2),
    ]


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"sweep": {"batch": 2}}, "sweep.batch: expected a list"),
        ({"sweep": {"batch": []}}, "sweep.batch: expected a list"),
        ({"sweep": {"batch": [1, 1]}}, "listed twice"),
        ({"sweep": {"batch": [1, "1"]}}, "come to the same cell"),
        ({"sweep": {"bach": [1]}}, "sweep.bach: unknown key 'bach'. Did you mean 'batch'"),
        ({"sweep": {"height": [64, 70]}}, "sweep.height: height must be a multiple of 16"),
        ({"sweep": {"workload": ["flux-tini"]}}, "sweep.workload: .* Did you mean 'flux-tiny'"),
        ({"backends": {"inductor": {"repeats": 0}}}, "inductor.*repeats"),
        ({"backends": {"inductor": {"sweep": {"fullgraph": [3]}}}}, "inductor.sweep.fullgraph"),
        (
            {"sweep": {key: list(range(1, 1001)) for key in ("batch", "steps", "seed")}},
            "2,000,000,000 cells",
        ),
    ],
)
def test_mistake(tables, message):
    with pytest.raises(ConfigError, match=message):
        cells(tables)


def test_rows_that_are_compared_alternate_and_a_budget_takes_quick_compilers_first():
    planned = cells(
        {"run": {"backends": "inductor-max-autotune,inductor-regional"}, "sweep": {"batch": [1, 2]}}
    )

    def order(**how):
        return " ".join(
            f"{c.backend.name.split('-')[-1]}{c.case.params['batch']}"
            for c, _ in turns_of(planned, **how)
        )

    assert order(repeats=2, quickest_first=False).startswith(
        "eager1 autotune1 regional1 eager1 autotune1 regional1 eager2"
    )
    assert (
        order(repeats=1, quickest_first=True)
        == "eager1 regional1 eager2 regional2 autotune1 autotune2"
    )


def test_a_backend_with_its_own_repeats_sits_out_the_other_rounds():
    backends = {"aoti": {"repeats": 1}, "inductor": {"repeats": 3}}
    planned = cells({"run": {"backends": "aoti,inductor"}, "backends": backends})
    turns = [f"{c.backend.name}{n}" for c, n in turns_of(planned, 2, quickest_first=False)]
    assert turns == ["eager1", "aoti1", "inductor1", "eager2", "inductor2", "inductor3"]


def test_each_case_has_its_own_winner():
    times = {1: {"eager": 100, "a": 50, "b": 70}, 2: {"eager": 200, "a": 150, "b": 110}}
    rows = [
        row(n, ms, eager_ms=100 * b, case={"batch": b}) for b in times for n, ms in times[b].items()
    ]
    run = run_of(*rows)
    winners = {label: verdict.lossless.fastest for label, verdict in run.verdict.cases.items()}
    assert winners == {"toy [batch=1]": "a", "toy [batch=2]": "b"}
    assert run.warnings == []  # eager differs between cases, and that is no drift
    assert "Step time over batch" in html.render(run)


def calls_made(work):
    """A measure of work that a busy machine does not change."""
    count = 0

    def note(*_):
        nonlocal count
        count += 1

    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.slow
def test_ten_times_the_cells_is_ten_times_the_work():
    def plan_and_report(size):
        planned = cells({"sweep": {"seed": list(range(size // 2))}})
        run = run_of(
            *(row(c.backend.name, 50 + n % 7, case=c.case.swept) for n, c in enumerate(planned))
        )
        for report in (html, markdown, spreadsheet, terminal):
            report.render(run)

    plan_and_report(2)
    assert calls_made(lambda: plan_and_report(2000)) < 11 * calls_made(lambda: plan_and_report(200))


def test_swept_secrets_are_hidden(monkeypatch):
    monkeypatch.setenv("API_KEYS", "0ne-of-a-kind")
    planned = cells({"sweep": {"prompt": ["0ne-of-a-kind", "https://me:pa55w0rd@host"]}})
    assert [cell.case.swept["prompt"] for cell in planned[::2]] == ["***", "https://***@host"]


def test_half_a_resolution_cannot_override_its_sweep():
    with pytest.raises(ConfigError, match="both height and width"):
        cells({"sweep": {"resolution": ["32x32"]}}, {"workload": {"height": 64}})


def test_labels_show_the_value_that_runs_however_it_was_typed():
    variant = {"sweep": {"fullgraph": ["False"]}}
    planned = cells({"sweep": {"resolution": ["32 X 64"]}, "backends": {"inductor": variant}})
    assert planned[1].label == "inductor [fullgraph=false, resolution=32x64]"


def test_swept_date_or_path_is_text():
    planned = cells({"sweep": {"call": {"prompt_2": [date(2024, 1, 1), Path("a")]}}})
    assert [cell.label for cell in planned[::2]] == [
        "eager [call.prompt_2=2024-01-01]",
        "eager [call.prompt_2=a]",
    ]
