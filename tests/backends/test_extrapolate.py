"""`cache:extrapolate`: which calls it skips, what it answers, and what it refuses."""

import copy
from types import SimpleNamespace
from unittest import mock

import diffusers
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from bench_backends import ConfigError, Target, Unsupported, optimize
from bench_backends.backends.extrapolate import ExtrapolateOptions, spread_by, usual_schedule
from bench_backends.backends.extrapolate.stage import Extrapolate

CACHE = "cache:extrapolate"


class Field(diffusers.ModelMixin, diffusers.ConfigMixin):
    """Its outputs are a polynomial in the timestep, times the text."""

    def __init__(self, degree=1):
        super().__init__()
        self.layer, self.degree, self.calls = nn.Linear(1, 1), degree, []

    def forward(self, sample, timestep, text):
        self.calls.append(timestep)
        video = text * (1 + timestep / 1000) ** self.degree + torch.zeros_like(sample)
        return video, -2 * video[:, :1]


class Guided(diffusers.DiffusionPipeline):
    def __init__(self, transformer, scheduler):
        super().__init__()
        self.register_modules(transformer=transformer, scheduler=scheduler)

    def __call__(self, text=1.0, steps=12, guided=range(99), is_remade=False, between=None):
        texts, x, sound = torch.tensor([[-1.0], [text]]).unbind(), torch.ones(1, 2, 4, 4), 0
        self.scheduler.set_timesteps(steps)
        for step, t in enumerate(self.scheduler.timesteps):
            used = texts if step in guided else texts[1:]
            outputs = [self.transformer(x, t, each + 0 if is_remade else each) for each in used]
            sound += outputs[-1][1].sum()
            x = self.scheduler.step(outputs[-1][0].mul_(2) - outputs[0][0] / 2, t, x)[0]
            if between:
                between(step)
        return torch.cat([x.flatten(), sound[None]])


def guided(degree=1, scheduler=None, **options):
    pipe = Guided(Field(degree), scheduler or diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0))
    return optimize(pipe, CACHE, **options) if options else pipe


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.floats(1e-3, 1e3), min_size=1, max_size=60), st.floats(0, 1))
def test_a_schedule_runs_exactly_its_count_from_the_first_step(needs, share):
    count = max(1, round(share * len(needs)))
    for schedule in (spread_by(needs, count), usual_schedule(len(needs), count)):
        assert (schedule[0], schedule.count("x"), len(schedule)) == ("x", count, len(needs))


def test_steps_run_more_closely_where_they_are_needed():
    assert spread_by([1] * 8 + [4] * 4, 6) == "x---x---xxxx"
    assert usual_schedule(28, 14).startswith("xxxx-")


def test_a_straight_line_is_followed_exactly_in_every_output_and_branch():
    pipe = guided(keep=0.5)
    torch.testing.assert_close(pipe(), guided()())
    assert len(pipe.transformer.calls) == 2 * 6


def calibrated(pipe, keep, **call):
    model, exact = pipe.transformer, pipe(**call)[:-1]

    def judge(stage):
        target = Target("transformer", model, "forward", model.forward, [], torch.device("cpu"))
        stage.check(pipe, [target])
        with mock.patch.object(model, "forward", stage.wrap(target)):
            return -pipe(**call)[:-1].dist(exact).item()

    [options] = Extrapolate(ExtrapolateOptions()).calibrate([{"keep": keep}], judge)
    return options | {"keep": keep}


def test_on_a_curve_a_line_beats_holding_and_fitted_weights_beat_the_line():
    fitted, call = calibrated(guided(3), 0.33, steps=24), {"steps": 24, "text": 3.0}
    ways = ({"method": "hold"}, {}, {"weights": fitted.pop("weights")})
    errors = [guided(3, **fitted, **way)(**call)[:-1].dist(guided(3)(**call)[:-1]) for way in ways]
    assert errors[0] > 2 * errors[1] > 8 * errors[2]


def test_weights_are_fitted_and_used_around_a_branch_that_begins_late():
    call = {"steps": 24, "guided": range(9, 99)}
    fitted, exact = calibrated(guided(3), 0.5, **call), guided(3)(**call)[:-1]
    errors = [guided(3, **each)(**call)[:-1].dist(exact) for each in (fitted, {"keep": 0.5})]
    assert ("weights" in fitted, errors[0] < errors[1]) == (True, True)


@pytest.mark.parametrize("steps", [range(5), range(1, 99), range(4, 8)])
def test_where_guidance_begins_or_ends_no_half_gets_the_others_output(steps):
    pipe = guided(0, schedule="xx-x------x-")
    torch.testing.assert_close(pipe(guided=steps), guided(0)(guided=steps))
    assert len(pipe.transformer.calls) < 10


def test_halves_that_cannot_be_told_apart_are_refused_when_their_order_changes():
    pipe = guided(keep=0.34, schedule="xx-x------x-")
    torch.testing.assert_close(pipe(is_remade=True), guided()())
    with pytest.raises(Unsupported, match="cannot tell them apart"):
        pipe(guided=range(5), is_remade=True)


def test_a_call_that_needs_gradients_is_computed_and_says_so():
    call = (torch.ones(1, 2, 4, 4), torch.tensor(500.0), torch.ones(1, requires_grad=True))
    with torch.enable_grad(), pytest.warns(UserWarning, match="needs gradients"):
        assert torch.equal(guided(3, keep=0.25).transformer(*call)[0], Field(3)(*call)[0])


@pytest.mark.parametrize(
    ("scheduler", "words"),
    [
        (diffusers.HeunDiscreteScheduler(), "more than once for a step"),
        (diffusers.FlowMatchHeunDiscreteScheduler(), "more than once for a step"),
        (diffusers.FlowMatchEulerDiscreteScheduler(stochastic_sampling=True), "adds new noise"),
    ],
)
def test_a_scheduler_that_it_cannot_follow_is_refused_now_or_later(scheduler, words):
    with pytest.raises(Unsupported, match=words):
        guided(scheduler=scheduler, keep=0.5)
    pipe = guided(keep=0.5)
    pipe.scheduler = scheduler
    with pytest.raises(Unsupported, match=words):
        pipe()


class Denoiser(diffusers.ModelMixin, diffusers.ConfigMixin):
    """The exact one for data that is all 0.5."""

    def __init__(self, scheduler):
        super().__init__()
        self.layer, self.signals, self.calls = nn.Linear(1, 1), scheduler.alphas_cumprod, 0
        self.register_to_config(sample_size=4, in_channels=1)

    def forward(self, sample, timestep):
        self.calls += 1
        signal = self.signals[int(timestep)]
        return diffusers.models.unets.unet_2d.UNet2DOutput(
            (sample - 0.5 * signal.sqrt()) / (1 - signal).sqrt()
        )


@pytest.mark.parametrize(
    ("pipeline", "call"), [(diffusers.DDPMPipeline, {}), (diffusers.DDIMPipeline, {"eta": 1.0})]
)
def test_a_stochastic_samplers_new_noise_is_still_removed(pipeline, call):
    scheduler = diffusers.DDPMScheduler(clip_sample=False)
    pipe = optimize(
        pipeline(Denoiser(scheduler), scheduler), CACHE, keep=0.3, schedule="xx--x-----"
    )
    picture = pipe(num_inference_steps=10, output_type="np", **call).images
    assert (pipe.unet.calls, abs(picture - 0.75).max() < 0.02) == (3, True)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"keep": 0}, "above 0 and at most 1"),
        ({"keep": 50}, "above 0 and at most 1"),
        ({"schedule": "-xx-"}, "the first one included"),
        ({"schedule": "xxx-", "keep": 0.5}, "keep must be 0.75"),
        ({"weights": [[1.0]]}, "belong to the schedule"),
        ({"schedule": "x-", "weights": [[1.0], [0.5, 0.5]]}, "belong to the schedule"),
        ({"method": "cubic"}, "linear"),
    ],
)
def test_mistakes_are_named(options, words):
    with pytest.raises(ConfigError, match=words):
        guided(**options)


def test_a_schedule_refuses_another_number_of_steps():
    with pytest.raises(Unsupported, match="for 4 steps, and this generation runs 12"):
        guided(schedule="xx--")()


def test_an_output_that_it_cannot_copy_is_computed_and_says_so(monkeypatch):
    monkeypatch.setattr(Field, "forward", lambda _, x, timestep, text: (x, x, SimpleNamespace()))
    with pytest.warns(UserWarning, match="could skip no call"):
        guided(keep=0.5)()


class Scripted(Guided):
    """`texts` gives each step's prompt, and `passes` the steps of each picture."""

    def __call__(self, texts, passes=(range(12),)):
        self.scheduler.set_timesteps(12)
        outputs = []
        for steps in passes:
            for step in steps:
                t = self.scheduler.timesteps[step]
                outputs.append(self.transformer(torch.ones(1, 2, 4, 4), t, texts(step))[0])
        return torch.stack(outputs)


def scripted(degree, **options):
    pipe = Scripted(Field(degree), diffusers.DDIMScheduler())
    return optimize(pipe, CACHE, **options) if options else pipe


@pytest.mark.parametrize("how", ["replaced twice", "in place", "in turns"])
def test_a_skipped_step_never_gets_an_earlier_prompts_output(how):
    def texts():
        first, second, third = (torch.tensor([each]) for each in (1.0, 2.0, 3.0))
        return {
            "replaced twice": lambda n: first if n < 1 else second if n < 7 else third,
            "in place": lambda n: first.mul_(2) if n == 7 else first,
            "in turns": lambda n: second if n % 2 else first,
        }[how]

    got = scripted(0, schedule="xxx---------")(texts())
    torch.testing.assert_close(got, scripted(0)(texts()))


def test_a_second_pass_over_the_same_timesteps_starts_afresh():
    text = torch.ones(1)
    twice = scripted(3, keep=0.5)(lambda _: text, [range(6), range(6)])
    assert torch.equal(*twice.chunk(2))


def test_a_pipeline_that_resets_its_scheduler_in_each_step_is_computed_and_says_so():
    pipe = guided(3, keep=0.5)

    def reset(step):
        pipe.scheduler.timesteps = pipe.scheduler.timesteps.clone()

    with pytest.warns(UserWarning, match="could skip no call"):
        assert torch.equal(pipe(between=reset), guided(3)())


def test_weights_are_refused_under_a_scheduler_that_adds_noise():
    pipe = guided(scheduler=diffusers.DDPMScheduler(), schedule="x-", weights=[[1.0], [1.0]])
    with pytest.raises(Unsupported, match="for a scheduler that adds no noise"):
        pipe(steps=2)


class Tiled(Guided):
    def __call__(self, shift=0, text_at=lambda step: 1.0, callback=None):
        x = torch.randn(1, 2, 16, 16, generator=torch.manual_seed(0))
        self.scheduler.set_timesteps(12)
        for step, t in enumerate(self.scheduler.timesteps):
            text = torch.full((1, 1), text_at(step))
            x = self.scheduler.step(self.transformer(x.roll(shift * step, 3), t, text)[0], t, x)[0]
        return x


def tiled():
    pipe = Tiled(Field(0), diffusers.FlowMatchEulerDiscreteScheduler())
    return pipe, optimize(copy.deepcopy(pipe), CACHE, schedule="xx----------")


def test_tiles_that_move_are_all_computed():
    _, pipe = tiled()
    with pytest.warns(UserWarning, match="could skip no call"):
        pipe(shift=1)
    assert len(pipe.transformer.calls) == 12


def test_with_a_callback_a_text_that_is_remade_in_each_step_is_followed_by_its_values():
    eager, pipe = tiled()
    call = {"text_at": lambda step: 1.0 if step < 6 else 2.0, "callback": print}
    torch.testing.assert_close(pipe(**call), eager(**call))
    assert len(pipe.transformer.calls) == 3
