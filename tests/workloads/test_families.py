import pytest
import torch
from diffusers.utils.torch_utils import randn_tensor

from bench_backends.core.models.capture import recording
from bench_backends.core.worker.flops import count_flops
from bench_backends.workloads import family, seeded
from bench_backends.workloads.noise import portable_noise
from bench_backends.workloads.seeded import fill_uniform

TINY = ["flux-tiny", "hunyuan-dit-tiny"]
FLUX_PARTS = {"vae": 83_819_683, "text_encoder": 123_060_480, "text_encoder_2": 4_762_310_656}
HUNYUAN_PARTS = {"vae": 83_653_863, "text_encoder": 352_035_840, "text_encoder_2": 1_669_958_656}


@pytest.fixture
def build_on_meta(build, monkeypatch):
    monkeypatch.setattr(family, "seed_weights", lambda *_: None)
    return lambda name: build(name, torch.bfloat16, "meta").pipeline


def pixels(workload, output):
    return workload.image(output).tobytes()


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("flux-dev", {"transformer": 11_901_408_320, **FLUX_PARTS}),
        ("flux-schnell", {"transformer": 11_891_178_560, **FLUX_PARTS}),
        ("hunyuan-dit", {"transformer": 1_516_534_048, **HUNYUAN_PARTS}),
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
    workload = build(name, height=32, width=48, batch=2, text_encoders=text_encoders)
    assert (workload.pipeline.text_encoder_2 is not None) is text_encoders
    output = workload.generate()
    assert [image.size for image in output.images] == [(48, 32)] * 2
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
    workload, prompts = build(name, text_encoders=text_encoders), []
    for generate in (workload.generate, workload.generate_other):
        with recording({"step": (workload.pipeline.transformer, "forward")}) as recordings:
            generate()
        prompts.append(recordings["step"].last.kwargs["encoder_hidden_states"])
    assert prompts[0].shape == prompts[1].shape
    assert not torch.allclose(*prompts, atol=0.1)


@pytest.mark.parametrize(("name", "depth"), [("flux-tiny", 1), ("hunyuan-dit-tiny", 4)])
def test_weights_from_a_folder_whole_and_cut(build, tmp_path, name, depth):
    original = build(name, text_encoders=False, seed=5)
    original.pipeline.save_pretrained(tmp_path)
    options = {"weights": str(tmp_path), "text_encoders": False}
    loaded = build(name, **options).describe()
    assert loaded["fingerprint"] == original.describe()["fingerprint"]
    assert loaded["summary"].startswith("pretrained weights")
    cut, shallow = (
        build(name, depth=depth, **options),
        build(name, depth=depth, text_encoders=False),
    )
    assert cut.describe()["parameters"] == shallow.describe()["parameters"]
    assert cut.generate().images[0].size == (64, 64)
