"""The fused backends, and the model families that come with them. Imports no torch."""

import json
from pathlib import Path

from ... import FamilySpec
from ...toolkit.families import family_specs


def _family(name: str, models: str, default_for: str = "", *, requires: str = "") -> FamilySpec:
    factory = f"{__name__}.families.{name.replace('-', '_')}:FAMILY"
    return FamilySpec(
        name,
        factory,
        models=(*models.split(),),
        default_for=(*default_for.split(),),
        requires=(*requires.split(),),
    )


FAMILIES = [
    _family(
        "flux",
        "FluxTransformer2DModel FluxControlNetModel",
        """flux-dev flux-schnell flux-tiny FluxPipeline FluxKontextPipeline FluxControlNetPipeline
        black-forest-labs/FLUX.1-dev black-forest-labs/FLUX.1-schnell
        black-forest-labs/FLUX.1-Kontext-dev""",
    ),
    _family(
        "flux2",
        "Flux2Transformer2DModel",
        """flux2-klein flux2-klein-tiny Flux2Pipeline Flux2KleinPipeline
        black-forest-labs/FLUX.2-dev black-forest-labs/FLUX.2-klein-4B
        black-forest-labs/FLUX.2-klein-9B""",
    ),
    _family(
        "hunyuan",
        "HunyuanDiT2DModel",
        "hunyuan-dit hunyuan-dit-tiny HunyuanDiTPipeline Tencent-Hunyuan/HunyuanDiT-v1.1-Diffusers",
    ),
    _family(
        "qwen-image",
        "QwenImageTransformer2DModel",
        """qwen-image qwen-image-tiny QwenImagePipeline QwenImageEditPipeline
        QwenImageEditPlusPipeline Qwen/Qwen-Image""",
        requires="diffusers>=0.39",  # earlier blocks get their mask in other ways
    ),
    _family(
        "wan",
        "WanTransformer3DModel",
        """wan-1.3b wan-a14b wan-tiny WanPipeline WanImageToVideoPipeline
        Wan-AI/Wan2.1-T2V-1.3B-Diffusers Wan-AI/Wan2.2-T2V-A14B-Diffusers""",
        requires="diffusers>=0.36",
    ),
    _family(
        "z-image",
        "ZImageTransformer2DModel",
        "z-image z-image-tiny ZImagePipeline Tongyi-MAI/Z-Image-Turbo",
    ),
    _family("chroma", "ChromaTransformer2DModel", "ChromaPipeline", requires="diffusers>=0.36"),
    _family(
        "flux3",
        "Flux3Transformer2DModel",
        """flux3 flux3-tiny black-forest-labs/flux-3-image-klein
        black-forest-labs/flux-3-image-klein-base""",
    ),
    _family(
        "qwen-image-21",
        "QwenImage21Transformer2DModel",
        "qwen-image-2.1 qwen-image-2.1-tiny QwenImage21Pipeline Qwen/Qwen-Image-2.1",
    ),
    _family("krea2", "Krea2Transformer2DModel", "krea2 krea2-tiny Krea2Pipeline krea/Krea-2-Raw"),
    _family(
        "sd3",
        "SD3Transformer2DModel",
        """sd3.5-large sd3.5-large-tiny StableDiffusion3Pipeline
        stabilityai/stable-diffusion-3.5-large stabilityai/stable-diffusion-3.5-medium""",
    ),
    _family(
        "ltx2",
        "LTX2VideoTransformer3DModel",
        "ltx2 ltx2-tiny LTX2Pipeline LTX2ImageToVideoPipeline Lightricks/LTX-2",
        requires="diffusers>=0.38",
    ),
    _family(
        "hunyuan-video",
        "HunyuanVideo15Transformer3DModel",
        """hunyuan-video-1.5 hunyuan-video-1.5-tiny HunyuanVideo15Pipeline
        HunyuanVideo15ImageToVideoPipeline hunyuanvideo-community/HunyuanVideo-1.5-480p_t2v""",
    ),
    _family(
        "minimax-h3",
        "MiniMaxH3Transformer3DModel",
        "minimax-h3 minimax-h3-tiny MiniMaxAI/MiniMax-H3",
    ),
    _family("image-vae", "AutoencoderKL AutoencoderKLFlux2"),
    _family("video-vae", "AutoencoderKLWan AutoencoderKLQwenImage"),
]


def is_a_default(workload: str, device: str) -> bool:
    names = {workload, _pipeline_in(Path(workload))}
    return device == "cuda" and any(names.intersection(s.default_for) for s in family_specs())


def _pipeline_in(folder: Path) -> str | None:
    try:
        return str(json.loads((folder / "model_index.json").read_bytes())["_class_name"])
    except (OSError, ValueError, LookupError, TypeError):
        return None  # if it is a damaged pipeline, the workload's own check says so
