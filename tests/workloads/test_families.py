import copy

import diffusers
import pytest
import torch
from diffusers.utils.torch_utils import randn_tensor
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_map_only

from bench_backends import ConfigError
from bench_backends.core.config.validation import options_in
from bench_backends.core.planning.configured import configure
from bench_backends.core.registry import Registry
from bench_backends.core.worker.flops import count_flops
from bench_backends.toolkit.pipelines import seeded
from bench_backends.toolkit.pipelines.noise import portable_noise
from bench_backends.toolkit.pipelines.parts import modules_of
from bench_backends.toolkit.pipelines.seeded import fill_uniform
from bench_backends.toolkit.pipelines.variants import another_prompt
from bench_backends.workloads import from_config
from bench_backends.workloads.checks import check_named
from bench_backends.workloads.models import flux2, sdxl, wan
from bench_backends.workloads.tokenizer import count_words

NEWER = ["wan-tiny", "qwen-image-tiny", "flux2-klein-tiny", "z-image-tiny", "sdxl-tiny"]
NEWER += [f"{name}-tiny" for name in ("flux3", "qwen-image-2.1", "krea2", "sd3.5-large")]
NEWER += [f"{name}-tiny" for name in ("ltx2", "hunyuan-video-1.5", "minimax-h3")]
TINY = ["flux-tiny", "hunyuan-dit-tiny", *NEWER]
LATENTS = {"output_type": "latent"}
FLUX_PARTS = {"vae": 83_819_683, "text_encoder": 123_060_480, "text_encoder_2": 4_762_310_656}
HUNYUAN_PARTS = {"vae": 83_653_863, "text_encoder": 352_035_840, "text_encoder_2": 1_669_958_656}

WAN_PARTS = {"vae": 126_892_531, "text_encoder": 5_680_910_336}
QWEN3 = {"text_encoder": 4_022_468_096}
QWEN3_VL = {"text_encoder": 4_437_815_808}


@pytest.fixture
def build_on_meta(build, monkeypatch):
    monkeypatch.setattr(from_config, "seed_weights", lambda *_: None)
    return lambda name: build(name, torch.bfloat16, "meta", text_encoders=True).pipeline


def latents(name):
    return {} if "minimax" in name else LATENTS  # its pipeline always decodes


def pixels(workload, output):
    return workload.image(output).tobytes()


def step_calls(workload, generate, name=None):
    calls, denoiser = [], getattr(workload.pipeline, name or workload.step)
    with denoiser.register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True):
        generate()
    return calls


def text_of(call):
    """Z-Image takes a list of texts, by position."""
    args, kwargs = call
    return torch.stack(args[2]) if len(args) == 3 else kwargs["encoder_hidden_states"]


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("flux-dev", {"transformer": 11_901_408_320, **FLUX_PARTS}),
        ("flux-schnell", {"transformer": 11_891_178_560, **FLUX_PARTS}),
        ("hunyuan-dit", {"transformer": 1_516_534_048, **HUNYUAN_PARTS}),
        ("wan-1.3b", {"transformer": 1_418_996_800, **WAN_PARTS}),
        ("wan-a14b", {"transformer": 14_288_491_584, "transformer_2": 14_288_491_584, **WAN_PARTS}),
        (
            "qwen-image",
            {"transformer": 20_430_401_088, "vae": 126_892_531, "text_encoder": 8_292_166_656},
        ),
        ("flux2-klein", {"transformer": 3_875_544_576, "vae": 84_046_115, **QWEN3}),
        ("z-image", {"transformer": 6_154_908_736, "vae": 83_819_683, **QWEN3}),
        ("flux3", {"transformer": 5_538_458_368, "vae": 84_046_115, **QWEN3_VL}),
        ("qwen-image-2.1", {"transformer": 7_115_124_736, "text_encoder": 8_767_123_696}),
        ("krea2", {"transformer": 12_820_073_036, "vae": 126_892_531, **QWEN3_VL}),
        ("sd3.5-large", {"transformer": 8_056_627_520, "text_encoder": 123_650_304}),
        ("ltx2", {"transformer": 18_876_174_592, "text_encoder": 12_187_325_040}),
        ("hunyuan-video-1.5", {"transformer": 8_326_608_160, "text_encoder": 7_070_619_136}),
        ("minimax-h3", {"transformer": 33_122_992_896, "text_encoder": 33_357_390_064}),
        (
            "sdxl",
            {
                "unet": 2_567_463_684,
                "vae": 83_653_863,
                "text_encoder": 123_060_480,
                "text_encoder_2": 694_659_840,
            },
        ),
    ],
)
def test_true_size(build_on_meta, name, sizes):
    pipeline = build_on_meta(name)
    counted = {part: sum(p.numel() for p in getattr(pipeline, part).parameters()) for part in sizes}
    assert counted == sizes


def test_flux_step_counts_74_4_tflop(build_on_meta):
    shapes = {
        "hidden_states": (1, 4096, 64),
        "encoder_hidden_states": (1, 512, 4096),
        "pooled_projections": (1, 768),
        "timestep": (1,),
        "guidance": (1,),
        "img_ids": (4096, 3),
        "txt_ids": (512, 3),
    }
    inputs = {k: torch.empty(v, device="meta", dtype=torch.bfloat16) for k, v in shapes.items()}
    transformer = build_on_meta("flux-dev").transformer
    assert round(count_flops(lambda: transformer(**inputs)) / 1e12, 2) == 74.38


def test_values_are_the_same_in_every_release_and_chunking(monkeypatch):
    whole, chunked = torch.empty(1000), torch.empty(1000)
    fill_uniform(whole, 0, "name", mean=0, std=1)
    monkeypatch.setattr(seeded, "_CHUNK", 7)
    fill_uniform(chunked, 0, "name", mean=0, std=1)
    assert torch.equal(whole, chunked)
    assert whole[:3].tolist() == [-0.7734307646751404, -1.3904147148132324, -1.5640043020248413]


def test_values_have_the_asked_distribution_and_no_pattern():
    first, second = torch.empty(512, 512), torch.empty(512, 512)
    fill_uniform(first, 0, "a", mean=1.5, std=0.2)
    fill_uniform(second, 0, "b", mean=1.5, std=0.2)
    assert (first.mean().item(), first.std().item()) == pytest.approx((1.5, 0.2), abs=0.002)
    assert torch.corrcoef(torch.stack([first.flatten(), second.flatten()]))[0, 1].abs() < 0.01
    # The largest singular value of a matrix of independent entries is 2 sqrt(n) deviations.
    assert torch.linalg.matrix_norm(first - 1.5, 2) < 1.05 * 2 * 512**0.5 * 0.2


@pytest.mark.parametrize(
    ("name", "fingerprint"),
    [("flux-tiny", "4f65346fd2f88f0a"), ("hunyuan-dit-tiny", "23d4671177128370")],
)
def test_weights_depend_on_the_seed_alone(build, name, fingerprint):
    torch.manual_seed(123)
    assert build(name).describe()["fingerprint"] == fingerprint
    assert build(name, seed=1).describe()["fingerprint"] != fingerprint


@pytest.mark.parametrize("name", TINY)
@pytest.mark.parametrize("text_encoders", [True, False])
def test_generation_repeats_exactly_at_the_size_asked_for(build, name, text_encoders):
    batch = 1 if "minimax" in name else 2  # its pipeline takes no other
    workload = build(name, height=64, width=96, batch=batch, steps=2, text_encoders=text_encoders)
    assert (getattr(workload.pipeline, "text_encoder", None) is not None) is text_encoders
    output = workload.generate()
    pictures = workload.frames(output) or [workload.image(output)]
    frames = getattr(workload.options, "frames", 1)
    assert [picture.size for picture in pictures] == [(96 * batch, 64)] * frames
    assert (workload.sound(output) is not None) == name.startswith(("ltx2", "minimax"))
    assert pixels(workload, workload.generate_with_seed(1)) != pixels(workload, output)
    assert pixels(workload, workload.generate()) == pixels(workload, output)


def test_noise_in_16_bits_is_float32_noise_rounded():
    original = torch.randn
    with portable_noise(3) as generator:
        noise = randn_tensor((64,), generator=generator, dtype=torch.bfloat16)
    exact = torch.randn(64, generator=torch.Generator().manual_seed(3))
    assert torch.equal(noise, exact.bfloat16())
    assert torch.randn is original


@pytest.mark.parametrize("name", TINY)
@pytest.mark.parametrize("text_encoders", [True, False])
def test_other_inputs_have_another_prompt(build, name, text_encoders):
    workload = build(name, text_encoders=text_encoders, steps=2, call=latents(name))
    generations = (workload.generate, workload.generate_other)
    prompts = [text_of(step_calls(workload, generate)[0]) for generate in generations]
    assert prompts[0].shape == prompts[1].shape
    assert not torch.allclose(*prompts, atol=0.1)


@pytest.mark.parametrize(
    ("name", "depth"),
    [
        (name, 4 if "hunyuan-dit" in name else 1) for name in TINY if "2.1" not in name
    ],  # its processor is a stand-in
)
@pytest.mark.slow
def test_weights_from_a_folder_whole_and_cut(build, tmp_path, name, depth):
    original = build(name, text_encoders=False, seed=5)
    original.pipeline.save_pretrained(str(tmp_path))
    options = {"weights": str(tmp_path), "text_encoders": False, "steps": 2}
    loaded = build(name, **options).describe()
    assert loaded["fingerprint"] == original.describe()["fingerprint"]
    assert loaded["summary"].startswith("pretrained weights")
    cut, shallow = (
        build(name, depth=depth, **options),
        build(name, depth=depth, text_encoders=False),
    )
    assert cut.describe()["parameters"] == shallow.describe()["parameters"]
    assert cut.describe()["parameters"] != loaded["parameters"]
    assert cut.image(cut.generate()).height == cut.options.height
    with pytest.raises(ConfigError, match=r"depth is 8, but .* has only"):
        build(name, depth=8, **options)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, torch.bfloat16) for name in NEWER]
    + [(n, torch.float16) for n in ("wan-tiny", "hunyuan-dit-tiny")],
)
def test_every_tensor_has_the_dtype_that_from_pretrained_gives(build, tmp_path, name, dtype):
    def dtypes(model):
        return {key: t.dtype for key, t in (*model.named_parameters(), *model.named_buffers())}

    for component, model in modules_of(build(name, dtype).pipeline).items():
        built = dtypes(model)
        model.save_pretrained(tmp_path / component)
        assert built == dtypes(type(model).from_pretrained(tmp_path / component, torch_dtype=dtype))


@pytest.mark.parametrize("name", TINY)
def test_dynamo_can_trace_every_buffer_in_bfloat16(build, name):
    for model in modules_of(build(name, torch.bfloat16).pipeline).values():
        for buffer in model.buffers():
            assert FakeTensorMode().from_tensor(buffer).dtype == buffer.dtype


@pytest.mark.parametrize("name", NEWER)
def test_faults_stand_far_above_bfloat16s_rounding(build, name):
    workload = build(name, torch.bfloat16, steps=2, call=latents(name))
    denoiser = getattr(workload.pipeline, workload.step)
    args, kwargs = call = step_calls(workload, workload.generate)[-1]
    other_args, other_kwargs = step_calls(workload, workload.generate_other)[-1]

    def output(model, args, kwargs):
        return torch.stack(list(model(*args, **kwargs)[0])).float()

    exact = tree_map_only(torch.Tensor, lambda t: t.float() if t.is_floating_point() else t, call)
    reference = output(copy.deepcopy(denoiser).float(), *exact)

    def error(args, kwargs):
        return (output(denoiser, args, kwargs) - reference).norm() / reference.norm()

    limit = 8 * error(args, kwargs)
    if "kv_cache" in kwargs:  # it holds the prompt
        other_kwargs = {"kv_cache": other_kwargs["kv_cache"]}
    elif torch.equal(text_of(call), text_of((other_args, other_kwargs))):  # the negative prompt
        other_kwargs = {"encoder_hidden_states": kwargs["encoder_hidden_states"].roll(1, -1)}
    text = {k: v for k, v in other_kwargs.items() if k in ("encoder_hidden_states", "kv_cache")}
    assert error(args[:2] + other_args[2:], kwargs | text) > limit
    modules = (each for path, each in denoiser.named_modules() if "image_cond" not in path)
    lists = [each for each in modules if isinstance(each, torch.nn.ModuleList)]
    stacks = [blocks for blocks in lists if "TransformerBlock" in type(blocks[0]).__name__]
    assert stacks
    for blocks in stacks:
        last = blocks.pop(len(blocks) - 1)
        assert error(args, kwargs) > limit
        blocks.append(last)


def test_both_of_wans_transformers_run_in_either_generation(build):
    workload = build("wan-tiny", steps=8, call=LATENTS)
    counts = [
        len(step_calls(workload, generate, name))
        for generate in (workload.generate, workload.generate_other)
        for name in ("transformer", "transformer_2")
    ]
    assert counts == [6, 10, 6, 10]  # two calls in a step


@pytest.mark.parametrize("text_encoders", [True, False])
@pytest.mark.parametrize(("name", "lengths"), [("qwen-image-tiny", [8, 6]), ("z-image-tiny", [11])])
def test_text_is_as_long_as_the_prompt(build, name, lengths, text_encoders):
    workload = build(name, prompt="a red boat", steps=1, text_encoders=text_encoders, call=LATENTS)
    assert [text_of(call).shape[1] for call in step_calls(workload, workload.generate)] == lengths


@pytest.mark.parametrize("prompt", ["a", "z", "boat", "猫", "🌊", "no no", " a  red\nboat, 42 "])
def test_other_prompt_is_as_long(prompt):
    other, length = another_prompt(prompt), count_words
    assert other != prompt
    assert (len(other.encode()), length(other)) == (len(prompt.encode()), length(prompt))


@pytest.mark.parametrize("name", [name for name in NEWER if "minimax" not in name])
def test_guidance_changes_the_result(build, name):
    results = [build(name, steps=1, guidance=scale, call=LATENTS).generate()[0] for scale in (2, 6)]
    assert not torch.allclose(*results, atol=0.01)


def test_reference_runs_with_native_attention(build):
    workload = build("flux-tiny", steps=1, text_encoders=False, call=LATENTS)
    processor = workload.pipeline.transformer.transformer_blocks[0].attn.processor
    processor._attention_backend = diffusers.AttentionBackendName._NATIVE_CUDNN

    def require_refused():
        with pytest.raises(RuntimeError, match=r"No viable backend|No available kernel"):
            workload.generate()

    with diffusers.attention_backend("_native_cudnn"):  # which a CPU does not have
        with workload.reference_settings():
            workload.generate()
        assert processor._attention_backend == "_native_cudnn"
        processor._attention_backend = None
        require_refused()


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("wan-1.3b", {"frames": 80}, "such as 81"),
        ("wan-1.3b", {"call": {"num_frames": 5}}, "set workload.frames"),
        ("ltx2", {"frames": 125}, "multiple of 8, such as 129"),
        ("ltx2", {"height": 720}, "multiple of 32"),
        ("minimax-h3", {"frames": 125}, "5 more than a multiple of 17, such as 124"),
        ("minimax-h3", {"frames": 22}, "from 124 to 345"),
        ("minimax-h3", {"batch": 2}, "batch must be 1"),
        ("minimax-h3", {"steps": 1}, "steps must be at least 2"),
        ("z-image", {"width": 1000}, "multiple of 16"),
        ("sdxl", {"width": 1004}, "multiple of 8"),
        ("flux-dev", {"frames": 5}, "unknown key 'frames'"),
        ("owner/name", {"frames": 0}, "frames must be positive"),
    ],
)
def test_size_that_would_be_rounded_is_refused(name, options, message):
    with pytest.raises(ConfigError, match=message):
        configure(Registry().workload(name), options_in(options, ()), ())


def test_check_names_the_targets_and_refuses_too_great_a_depth():
    def check(model, **options):
        return check_named(model, model.options(**model.defaults, **options))

    assert check(wan.A14B) == ["transformer", "transformer_2", "vae.decode", "text_encoder"]
    assert check(sdxl.SDXL, text_encoders=False) == ["unet", "vae.decode"]
    with pytest.raises(ConfigError, match="from 1 to 5"):
        check(flux2.KLEIN, depth=6)


def test_options_that_row_ids_hash_stay_the_same():
    def stored(name, **options):
        return configure(Registry().workload(name), options_in(options, ()), ()).options

    shared = {"seed", "height", "width", "steps", "batch", "prompt", "guidance", "call"}
    shared |= {"embeddings", "lora", "lora_scale", "fuse_lora"}
    named = shared | {"weights", "repository", "depth", "text_encoders"}
    hub = {"source", "weights", "revision", "variant", "trust_remote_code", "text_tokens"}
    assert stored("hunyuan-dit").keys() == named
    assert stored("flux-dev").keys() == named | {"text_tokens"}
    assert stored("owner/name").keys() == shared | hub
    assert stored("file.py:build").keys() == shared | {"source", "arguments"}
    assert stored("owner/name", frames=5) == stored("owner/name", call={"num_frames": 5})
