"""Timed generations are real requests: new prompts, and where it matters, new lengths."""

import functools
import time

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from bench_backends.core.protocol import Outcome
from bench_backends.core.worker.new_shapes import NewShapes
from bench_backends.reports.sheets import diagnosis_sheets
from bench_backends.toolkit.pipelines.variants import reworded, varied
from support import row

SMALL = {"steps": 1, "depth": 1, "height": 32, "width": 32}


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.from_regex(r"([A-Za-z]{2,5}|дом|猫咪|2077)( {1,2}[a-c,灯塔]{1,3}){0,8}", fullmatch=True))
def test_rewordings_are_all_different_and_as_long(prompt):
    prompts = [reworded(prompt, number) for number in range(100)]
    assert (prompts[0], len(set(prompts))) == (prompt, 100)
    assert {len(each.encode()) for each in prompts} == {len(prompt.encode())}


def test_a_rewording_keeps_the_words_and_changes_their_start():
    assert reworded("a red boat on a lake", 1) == "a boat red on a lake"
    assert reworded("黎明时分", 2) == "黎分明时"
    assert reworded("cat", 2) == "eat"


def test_embeddings_and_pictures_vary_too_but_not_masks_or_negative_prompts():
    text, picture = torch.randn(1, 4, 8).bfloat16(), Image.effect_noise((8, 8), 50)
    first, second = (varied("prompt_embeds", [text], number)[0] for number in (2, 3))
    assert (first.dtype, torch.equal(first, second)) == (text.dtype, False)
    torch.testing.assert_close(first, text, rtol=0.04, atol=0)
    assert len({varied("image", picture, number).tobytes() for number in range(20)}) == 20
    assert varied("mask_image", picture, 2) is picture
    assert varied("negative_prompt", "too dark a sky", 2) == "too dark a sky"


def measure(baseline):
    names = [baseline.workload.step]
    return baseline.meter.measure(baseline.main, names, baseline.requests, baseline.own_media)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["flux-tiny", "qwen-image-tiny"])
def test_remembering_prompts_gains_nothing(build, baseline_of, name):
    workload = build(name, guidance=1, **SMALL)
    baseline, encode = baseline_of(workload), workload.pipeline.encode_prompt

    @functools.cache
    def remembering(**arguments):
        time.sleep(0.1)
        return encode(**arguments)

    workload.pipeline.encode_prompt = remembering
    baseline.main.generate()
    result = measure(baseline)
    assert min(result.figures.pipeline.samples_ms) >= 100
    assert not any("repeat a prompt" in warning for warning in result.warnings)


@pytest.mark.slow
def test_a_rewording_that_changes_the_shapes_is_never_timed(build, baseline_of):
    workload = build("qwen-image-tiny", guidance=1, prompt="a red boat on a lake", **SMALL)
    encode, lengths = workload.pipeline.encode_prompt, []
    workload.pipeline.encode_prompt = lambda prompt, **arguments: encode(
        prompt=prompt + " again" * prompt.startswith(("a on", "a lake")), **arguments
    )
    baseline = baseline_of(workload)
    workload.pipeline.transformer.txt_in.register_forward_hook(
        lambda _, args, __: lengths.append(args[0].shape[1])
    )
    assert len(measure(baseline).figures.pipeline.samples_ms) == 3
    assert len(set(lengths)) == 1


@pytest.mark.slow
@pytest.mark.parametrize(("costly_lengths", "is_lasting"), [(4, False), (100, True)])
def test_what_a_length_still_costs_after_a_few_is_measured(
    build, baseline_of, costly_lengths, is_lasting
):
    workload = build("qwen-image-tiny", guidance=1, call={"max_sequence_length": 99}, **SMALL)
    baseline, lengths, captures = baseline_of(workload), set(), []
    new_shapes = NewShapes(baseline)

    def capture_for_each_length(_, args):
        if args[0].shape[1] not in lengths and len(lengths) < costly_lengths:
            lengths.add(args[0].shape[1])
            captures.append(time.sleep(0.3))

    workload.pipeline.transformer.txt_in.register_forward_pre_hook(capture_for_each_length)
    figures, outcome = measure(baseline).figures, Outcome()
    assert len(captures) == 1
    new_shapes.report(figures, outcome)
    assert len(captures) == (7 if is_lasting else 4)
    assert len(figures.new_length.samples_ms) == 3
    if is_lasting:
        assert min(figures.new_length.samples_ms) >= 300
        times = {"pipeline": figures.pipeline, "new_length": figures.new_length}
        measured = row("a", 1, other_prompt_length=outcome.other_prompt_length, **times)
        assert "nothing" not in diagnosis_sheets([measured], 0)[-1].lines[0]


@pytest.mark.slow
def test_a_length_that_changes_no_shape_is_not_tried(build, baseline_of):
    baseline, outcome = baseline_of(build("flux-tiny", **SMALL)), Outcome()
    figures = measure(baseline).figures
    NewShapes(baseline).report(figures, outcome)
    assert (figures.new_length, outcome.other_prompt_length) == (None, None)
