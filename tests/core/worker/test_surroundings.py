"""Text encoding and post-processing are judged and timed, though they are no targets."""

import pytest
from PIL import ImageOps

from bench_backends.core.worker.free_run import run_free
from bench_backends.core.worker.surroundings import SurroundingsCheck
from bench_backends.reports.sheets import breakdown
from support import pipeline_row

SMALL = {"depth": 1, "height": 32, "width": 32, "steps": 2}


def change_one_token(pipeline):
    def hook(_, __, states):
        states[:, 1] *= 1.02

    pipeline.text_encoder_2.encoder.final_layer_norm.register_forward_hook(hook)


def drop_low_bits(pipeline):
    own = pipeline.image_processor.numpy_to_pil
    pipeline.image_processor.numpy_to_pil = lambda x: [ImageOps.posterize(i, 7) for i in own(x)]


@pytest.mark.parametrize(
    ("spoil", "name"), [(change_one_token, "text encoding"), (drop_low_bits, "post-processing")]
)
def test_a_small_fault_is_named(build, baseline_of, spoil, name):
    workload = build("flux-tiny", **SMALL)
    check = SurroundingsCheck(baseline_of(workload))
    assert check.fault() is None
    spoil(workload.pipeline)
    assert check.fault().startswith(f"{name} has error")


def test_they_are_timed_unless_they_hold_a_target(build, baseline_of):
    workload = build("wan-tiny", **SMALL)
    run = run_free(baseline_of(workload).main, workload.generate)
    assert list(run.surroundings_ms) == ["text encoding", "post-processing"]
    assert 0 < sum(run.surroundings_ms.values()) < run.ms - sum(map(sum, run.calls_ms.values()))
    run = run_free(baseline_of(workload, targets="all").main, workload.generate)
    assert list(run.surroundings_ms) == ["post-processing"]


def test_the_table_takes_them_out_of_the_time_outside_the_targets():
    fields = {"inside": {"transformer": 80}}
    rows = [pipeline_row(name, 100, **fields) for name in ("a", "b")]
    rows[0].surroundings_ms = {"text encoding": 15}
    sheet = breakdown(rows)
    assert sheet.header[2:] == ["text encoding", "all the rest"]
    assert [line[2:] for line in sheet.lines] == [["15.00", "5.000"], ["-", "20.00"]]
