"""Write the table of quality against computed steps in docs/caches.md.

It tunes `cache:extrapolate` on a small trained model, and judges it on seeds that chose nothing.
"""

import argparse
import re
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from diffusers import DDIMPipeline

import bench_backends as bb
from bench_backends.metrics.pixels import psnr

CACHE, STEPS = "cache:extrapolate", 50
COMPUTED_STEPS = (25, 16, 11, 8)
PICTURES, SEED = 16, 123_456
PAGE = Path(__file__).parents[1] / "docs" / "caches.md"


def build() -> Any:
    pipeline = DDIMPipeline.from_pretrained("google/ddpm-cifar10-32")
    pipeline.unet.to(memory_format=torch.channels_last)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def draw(steps: int = STEPS, **options: Any) -> torch.Tensor:
    pipeline = bb.optimize(build(), CACHE, **options) if options else build()
    call = {"num_inference_steps": steps, "generator": torch.manual_seed(SEED)}
    pictures = pipeline(PICTURES, output_type="np", **call).images
    return torch.from_numpy(pictures).permute(0, 3, 1, 2)


def tuned_schedules(folder: Path | None) -> dict[int, dict[str, Any]]:
    """By the number of steps that they compute."""
    if folder:
        run = bb.load_results(folder)
    else:
        settings = {"device": "cpu", "workload_options": {"steps": STEPS}, "min_psnr": 35}
        run = bb.tune(f"{__file__}:build", backends=CACHE, out=tempfile.mkdtemp(), **settings)
    return {each["schedule"].count("x"): each for each in run.results[0].calibrated[CACHE]}


def table(schedules: dict[int, dict[str, Any]]) -> str:
    originals = draw()

    def cell(pictures: torch.Tensor) -> str:
        values = [float(psnr(a[None], b[None])) for a, b in zip(pictures, originals, strict=True)]
        return f"{fmean(values):.1f} ({min(values):.1f})"

    lines = [
        f"| Steps computed of {STEPS} | Simply fewer steps | `keep` alone | As `tune` chose them |",
        "| --- | --- | --- | --- |",
    ]
    for count in COMPUTED_STEPS:
        keep = count / STEPS
        ways = (draw(count), draw(keep=keep), draw(keep=keep, **schedules[count]))
        lines.append(f"| {count} | {' | '.join(map(cell, ways))} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tuned", nargs="?", type=Path, help="a finished tune of this file's build")
    text = table(tuned_schedules(parser.parse_args().tuned))
    between_marks = r"(?s)(?<=<!-- cache quality -->\n).*?(?=<!-- end -->)"
    PAGE.write_text(re.sub(between_marks, f"{text}\n", PAGE.read_text()))
    print(text)


if __name__ == "__main__":
    main()
