"""Text encoding under `fast-pipeline` against eager, and what it must leave as it is."""

import copy
import gc
import pickle
import random
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import diffusers as d
import numpy as np
import pytest
import torch
from diffusers.hooks import apply_group_offloading
from diffusers.utils import scale_lora_layers
from peft import LoraConfig
from torch import nn
from transformers.models.qwen3.modeling_qwen3 import Qwen3MLP

import bench_backends as bb
import tiny_pipelines
from bench_backends.core.models.offloading import hooks_named
from bench_backends.toolkit.models import tensors_in
from fused_checks import error

NAMES = ["flux", "hunyuan-dit", "flux2-klein", "qwen-image", "z-image", "sdxl", "wan"]
PROMPTS = ["a cat", "two dogs asleep on a mat in the soft light of a winter morning"]
SMALL = {"height": 32, "width": 32, "steps": 2}


def sped_up(pipeline):
    """Without the decoder, which takes long under Triton's interpreter."""
    denoiser = "unet" if "unet" in pipeline.components else "transformer"
    return bb.optimize(pipeline, "fast-pipeline", targets=[denoiser])


def notes_of(pipeline):
    return pipeline.text_encoder._bench_encoder.notes


def embeddings(pipeline, prompt="a cat", **options):
    found = tensors_in(pipeline.encode_prompt(copy.copy(prompt), **options))
    return torch.cat([each.flatten().float() for each in found])


def assert_same(pipeline, eager, prompt="a cat", **options):
    got, expected = (embeddings(each, prompt, **options) for each in (pipeline, eager))
    assert error(got, expected) < 1e-5


@pytest.fixture
def twins(build, device):
    def make(name, **options):
        eager = build(f"{name}-tiny", device=device, depth=1, **options).pipeline
        return sped_up(copy.deepcopy(eager)), eager

    return make


@pytest.mark.parametrize("name", NAMES)
def test_each_built_in_workload(build, device, name):
    workload = build(f"{name}-tiny", device=device, depth=4 if "hunyuan" in name else 1, **SMALL)

    def generations():
        outputs = [workload.generate_sample(prompt, 0)[0] for prompt in PROMPTS]
        return torch.from_numpy(np.array([*map(np.array, outputs)], dtype=np.float32))

    expected = generations()
    sped_up(workload.pipeline)
    assert error(generations(), expected) < (1e-3 if device == "cpu" else 0.01)
    assert " of " in notes_of(workload.pipeline)["layers"]
    assert bool(notes_of(workload.pipeline)["cuda_graphs"]) == (device == "cuda")


@pytest.mark.parametrize("name", ["sd3", "pixart"])
def test_pipelines_that_are_not_built_in(device, name):
    pipeline = tiny_pipelines.BUILDERS[name]().to(device)
    for component in pipeline.components.values():
        getattr(component, "eval", list)()
    call = {"height": 16, "width": 16, "num_inference_steps": 2, "output_type": "np"}
    call |= {"use_resolution_binning": False, "clean_caption": False} if name == "pixart" else {}
    generate = lambda: pipeline(PROMPTS, **call, generator=torch.manual_seed(0))[0]  # noqa: E731
    expected = generate()
    sped_up(pipeline)
    assert np.abs(generate() - expected).max() < (1e-5 if device == "cpu" else 5e-3)
    assert " of " in notes_of(pipeline)["layers"]


@pytest.mark.parametrize(
    ("name", "reads_padding"), [("flux2-klein", True), ("z-image", False), ("qwen-image", False)]
)
def test_it_finds_out_whether_padding_is_read(twins, name, reads_padding):
    pipeline, eager = twins(name)
    options = {"text_encoder_out_layers": (1,)} if "klein" in name else {}
    for prompt in ("a cat", PROMPTS, "a cat"):
        assert_same(pipeline, eager, prompt, **options)
    assert notes_of(pipeline)["padding"] == reads_padding


def test_later_layers_run_only_once_a_request_reads_them(twins):
    pipeline, eager = twins("flux2-klein")
    depth = len(pipeline.text_encoder.model.layers)
    for layer, computed in [(1, 1), (2, 2), (1, 2), (depth, depth)]:
        assert_same(pipeline, eager, text_encoder_out_layers=(layer,))
        assert notes_of(pipeline)["layers"] == f"{computed} of {depth}"


def test_what_is_left_out_does_not_run(build, monkeypatch):
    pipeline = sped_up(build("z-image-tiny", depth=1).pipeline)
    tokens, forward = Counter(), Qwen3MLP.forward
    counted = lambda self, x: tokens.update([x.shape[1]]) or forward(self, x)  # noqa: E731
    monkeypatch.setattr(Qwen3MLP, "forward", counted)
    length = len(pipeline.encode_prompt("a cat", do_classifier_free_guidance=False)[0][0])
    tokens.clear()
    pipeline.encode_prompt("a dog", do_classifier_free_guidance=False)
    assert tokens == {length + 1: len(pipeline.text_encoder.layers) - 1}


@pytest.mark.parametrize("name", ["flux2-klein", "qwen-image"])
def test_logits_are_not_computed(build, monkeypatch, name):
    pipeline = sped_up(build(f"{name}-tiny", depth=1).pipeline)
    options = {"text_encoder_out_layers": (1,)} if "klein" in name else {}
    layers, forward = set(), nn.Linear.forward
    monkeypatch.setattr(nn.Linear, "forward", lambda self, x: layers.add(self) or forward(self, x))
    for is_first in (True, False):
        layers.clear()
        embeddings(pipeline, **options)
        assert (pipeline.text_encoder.lm_head in layers) == is_first


def test_padding_that_the_first_prompt_lacked_is_still_read(twins):
    pipeline, eager = twins("flux2-klein")
    for length in (4, 64):
        assert_same(pipeline, eager, max_sequence_length=length, text_encoder_out_layers=(1,))


def test_an_encoder_that_looks_under_its_mask_keeps_its_padding(twins):
    pipeline, eager = twins("z-image")

    class Mixing(nn.Embedding):
        def forward(self, ids):
            return super().forward(ids) + 1e-4 * super().forward(ids[:, -1:])

    for each in (pipeline, eager):
        each.text_encoder.embed_tokens.__class__ = Mixing
    assert_same(pipeline, eager)
    assert notes_of(pipeline)["padding"]


def test_a_pipeline_that_remembers_embeddings_gets_whole_ones(build):
    eager = build("z-image-tiny", depth=1).pipeline

    class Remembering(d.ZImagePipeline):
        def encode_prompt(self, prompt):
            known = vars(self).setdefault("known", {})
            return known.get(prompt) or known.setdefault(prompt, super().encode_prompt(prompt))

    pipeline = sped_up(Remembering(**copy.deepcopy(eager.components)))
    for prompt in PROMPTS:
        assert_same(pipeline, eager, prompt)


def variant(build, encode_prompt):
    """A Z-Image pipeline with another `encode_prompt`, and its eager twin."""
    kind = type("Variant", (d.ZImagePipeline,), {"encode_prompt": encode_prompt})
    eager = kind(**build("z-image-tiny", depth=1).pipeline.components)
    return sped_up(copy.deepcopy(eager)), eager


def states_of(pipeline, prompt, length=16):
    tokens = pipeline.tokenizer(
        prompt, max_length=length, padding="max_length", return_tensors="pt"
    )
    return pipeline.text_encoder(**tokens, output_hidden_states=True).hidden_states


@pytest.mark.parametrize("finish", [torch.nan_to_num, lambda states: states.mul_(2)])
def test_a_later_layer_is_read_even_where_nan_would_not_show(build, finish):
    pipeline, eager = variant(build, lambda self, text, layer: finish(states_of(self, text)[layer]))
    for layer in (1, 2):
        assert_same(pipeline, eager, layer=layer)


def test_padding_counts_as_read_until_a_trial_has_had_some(build):
    def encode_prompt(self, prompt):
        return states_of(self, prompt)[1].nansum(1) + states_of(self, prompt)[1][:, 0]

    pipeline, eager = variant(build, encode_prompt)
    pipeline.text_encoder.config.max_position_embeddings = 16
    for prompt in reversed(PROMPTS):
        assert_same(pipeline, eager, prompt + " and a dog" * 4 * (prompt != "a cat"))


def test_the_trials_leave_no_trace_in_loras_or_random_numbers(build):
    def encode_prompt(self, prompt, draws):
        scale_lora_layers(self.text_encoder, 0.5)  # as one of diffusers' pipelines, for good
        return states_of(self, f"{prompt} {draws and random.random()}")[1]

    results = []
    for each in variant(build, encode_prompt):
        add_lora(each.text_encoder)
        random.seed(0)
        results.append(torch.cat([embeddings(each, draws=draws) for draws in (1, 1, 0, 0)]))
    assert torch.equal(*results)


def test_later_replacements_take_effect(twins, monkeypatch, device):
    pipeline, _ = twins("z-image")
    embeddings(pipeline)
    pipeline.text_encoder = nn.Identity()
    monkeypatch.setattr(d.ZImagePipeline, "encode_prompt", lambda self, prompt: prompt)
    assert pipeline.encode_prompt("a cat") == "a cat"
    picture = torch.zeros(1, 3, 2, 2, device=device)
    copied = pickle.loads(pickle.dumps(pipeline.image_processor))
    copied.register_to_config(do_normalize=False)
    assert not copied.postprocess(picture, "np").any()
    pipeline.image_processor.numpy_to_pil = lambda _: "mine"
    assert pipeline.image_processor.postprocess(picture) == "mine"


def add_lora(encoder):
    torch.manual_seed(0)
    encoder.add_adapter(LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False))


def first_mlp(encoder):
    return encoder.layers[0].mlp


CHANGES = {
    "a LoRA": add_lora,
    "weights written": lambda m: first_mlp(m).up_proj.weight.mul_(2),
    "a weight replaced": lambda m: setattr(
        first_mlp(m).up_proj, "weight", nn.Parameter(2 * first_mlp(m).up_proj.weight)
    ),
    "a layer replaced": lambda m: setattr(first_mlp(m), "act_fn", nn.Tanh()),
    "a setting": lambda m: setattr(m.layers[0].input_layernorm, "variance_epsilon", 1.0),
    "a hook": lambda m: first_mlp(m).register_forward_hook(lambda _, __, out: out + out.mean()),
    "layers removed": lambda m: m.layers.__delitem__(0),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_later_change_takes_effect(twins, change):
    pipeline, eager = twins("z-image")
    before = embeddings(pipeline)
    for each in (pipeline, eager):
        CHANGES[change](each.text_encoder)
    assert error(embeddings(eager), before) > 1e-3
    assert_same(pipeline, eager)
    is_left = change in ("a hook", "layers removed")
    assert (notes_of(pipeline) == {"layers": "left as they are"}) == is_left


def test_a_patched_class_takes_effect(twins, monkeypatch):
    pipeline, eager = twins("z-image")
    embeddings(pipeline)
    monkeypatch.setattr(Qwen3MLP, "forward", lambda self, x: x * x.sum().item() ** 0)
    assert_same(pipeline, eager)
    assert not notes_of(pipeline)["cuda_graphs"]


def test_the_scale_of_a_lora_in_each_call(twins):
    pipeline, eager = twins("flux")
    for each in (pipeline, eager):
        add_lora(each.text_encoder)
    for scale in (0.5, 1.0, 2.0):
        assert_same(pipeline, eager, prompt_2=None, lora_scale=scale)


@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize("kind", ["model", "leaf_level", "block_level"])
def test_offloading(build, device, kind, is_first):
    eager = build("z-image-tiny", device=device, depth=1).pipeline
    pipeline = copy.deepcopy(eager)
    if not is_first:
        embeddings(sped_up(pipeline))
    if kind == "model":
        pipeline.enable_model_cpu_offload(device=device)
    else:
        how = {"num_blocks_per_group": 1, "use_stream": device == "cuda"}
        apply_group_offloading(pipeline.text_encoder, device, offload_type=kind, **how)
    if is_first:
        sped_up(pipeline)
    for prompt in PROMPTS:
        assert_same(pipeline, eager, prompt, device=device)
        pipeline.maybe_free_model_hooks()
    assert pipeline.text_encoder.layers[0].mlp.up_proj.weight.is_cpu


def test_the_execution_device_is_diffusers_own(twins, device):
    pipeline, _ = twins("z-image")
    own = d.ZImagePipeline._execution_device.fget
    assert pipeline._execution_device == own(pipeline) == torch.empty(0, device=device).device
    apply_group_offloading(pipeline.vae, device, "cpu", "block_level", num_blocks_per_group=1)
    for hook in hooks_named(pipeline.vae, "group_offloading"):
        hook.config.onload_device = torch.device("meta")
    assert pipeline._execution_device == own(pipeline) == torch.device("meta")


def test_the_second_request_keeps_the_graphs_of_the_first(twins):
    pipeline, _ = twins("flux2-klein")
    graphs = []
    for prompt in PROMPTS:
        embeddings(pipeline, prompt, text_encoder_out_layers=(1,))
        graphs.append(pipeline.text_encoder._bench_encoder._graphs)
    assert graphs[0] is graphs[1]


def test_the_encoder_stays_whole_for_other_uses(twins, device):
    pipeline, eager = twins("flux2-klein")
    embeddings(pipeline, text_encoder_out_layers=(1,))
    ids = torch.tensor([[5, 6, 7]], device=device)
    encoder = pipeline.text_encoder
    for each in (encoder, copy.deepcopy(encoder)):
        assert torch.equal(each(ids).logits, eager.text_encoder(ids).logits)
        assert torch.equal(*(m.generate(ids, max_new_tokens=2) for m in (each, eager.text_encoder)))
    assert pickle.loads(pickle.dumps(encoder._bench_encoder)) is None


def test_generate_within_encode_prompt_runs_once_and_whole(build, device):
    class Upsampling(d.Flux2KleinPipeline):
        def encode_prompt(self, prompt):
            ids = torch.tensor([[len(prompt), 6]], device=device)
            ids = self.text_encoder.generate(ids, max_new_tokens=3, do_sample=True)
            return super().encode_prompt(f"{prompt} {ids.tolist()}", text_encoder_out_layers=(1,))

    eager = Upsampling(**build("flux2-klein-tiny", device=device, depth=1).pipeline.components)
    pipeline, results = sped_up(copy.deepcopy(eager)), []
    for each in (pipeline, eager):
        torch.manual_seed(0)
        results.append([embeddings(each, prompt) for prompt in PROMPTS])
    assert all(map(torch.equal, *results))


def test_a_copy_of_the_pipeline_encodes_with_its_own_parts(twins):
    pipeline, eager = twins("z-image")
    own = copy.copy(pipeline)
    first_mlp(eager.text_encoder).up_proj.weight.mul_(2)
    own.text_encoder = eager.text_encoder
    assert_same(own, eager)


def test_threads(twins):
    pipeline, eager = twins("z-image")
    prompts = [f"a cat {'and a dog ' * n}" for n in (0, 50, 1, 3)] * 2
    with ThreadPoolExecutor(4) as pool:
        got = list(pool.map(torch.no_grad()(lambda prompt: embeddings(pipeline, prompt)), prompts))
    for prompt, result in zip(prompts, got, strict=True):
        assert error(result, embeddings(eager, prompt)) < 1e-5


def test_restore_and_dropping_an_encoder(twins):
    pipeline, eager = twins("z-image")
    embeddings(pipeline)
    bb.restore(pipeline)
    assert type(pipeline) is d.ZImagePipeline
    assert not hasattr(pipeline.text_encoder, "_bench_encoder")
    assert vars(pipeline.image_processor).keys() == vars(eager.image_processor).keys()
    assert torch.equal(embeddings(pipeline), embeddings(eager))
    embeddings(sped_up(pipeline))
    encoder, pipeline.text_encoder = weakref.ref(pipeline.text_encoder), None
    gc.collect()
    assert encoder() is None
