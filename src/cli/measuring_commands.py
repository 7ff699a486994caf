"""The two commands that measure: a comparison, and `tune`."""

from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any

import typer

from .. import Interrupted, Run, compare
from .. import tune as search
from .arguments import (
    EXIT_FAULT,
    ConfigFile,
    errors_as_exit_codes,
    flag,
    option,
    refuse_flags_before_a_command,
)

Workload = Annotated[
    str | None, option("NAME", "A workload, Hub name, folder or file.py:function.")
]
Device = Annotated[str | None, option("cpu|cuda[:N]", "Default: a GPU if any.")]
Devices = Annotated[str | None, option("0,1", "GPUs to run rows on, side by side.")]
Executor = Annotated[str | None, option("local|ray", "Where workers run.")]
Dtype = Annotated[str | None, option("TYPE", "float32, bfloat16 or float16.")]
Height = Annotated[int | None, option("N", "Image height in pixels.")]
Width = Annotated[int | None, option("N", "Image width in pixels.")]
Frames = Annotated[int | None, option("N", "Frames in a video.")]
Steps = Annotated[int | None, option("N", "Denoising steps in a generation.")]
Batch = Annotated[int | None, option("N", "Images in a generation.")]
Prompt = Annotated[str | None, option("TEXT", "What to draw.")]
Seed = Annotated[int | None, option("N", "Seeds the noise, and random weights.")]
Weights = Annotated[str | None, option("SOURCE", "random, pretrained or a folder.")]
Assignments = Annotated[
    list[str] | None, option("KEY=VALUE", "Set any key of bench.toml. Repeatable.", "--set")
]
Prompts = Annotated[
    str | None, option("FILE", "Prompts to judge quality by: .txt, .json, .jsonl, .csv or .tsv.")
]
Metrics = Annotated[str | None, option("A,B", "Further measures of quality.")]
MinPsnr = Annotated[float | None, option("DB", "The least PSNR against eager's pictures.")]
MinSsim = Annotated[float | None, option("X", "The least SSIM, which is up to 1.")]
Timeout = Annotated[float | None, option("SECONDS", "Limit for each worker.")]
Samples = Annotated[int | None, option("N", "Timed calls of each target.")]
Strict = Annotated[bool, flag("--strict", "Fail on graph breaks, recompiles and eager targets.")]
Out = Annotated[str | None, option("DIR", "Default: bench-results/<time>.")]
Resume = Annotated[bool, flag("--resume", "Run only what --out still lacks.")]
DryRun = Annotated[bool, flag("--dry-run", "Print the plan, and run nothing.")]
Verbose = Annotated[bool, flag("--verbose", "Print every figure and finding.")]

_WORKLOAD_OPTIONS = ("height", "width", "frames", "steps", "batch", "prompt", "seed", "weights")


def run(
    context: typer.Context,
    backends: Annotated[str | None, option("A,B", "Backends to compare with eager.")] = None,
    workload: Workload = None,
    config: ConfigFile = None,
    device: Device = None,
    devices: Devices = None,
    executor: Executor = None,
    dtype: Dtype = None,
    height: Height = None,
    width: Width = None,
    frames: Frames = None,
    steps: Steps = None,
    batch: Batch = None,
    prompt: Prompt = None,
    seed: Seed = None,
    weights: Weights = None,
    assignments: Assignments = None,
    prompts: Prompts = None,
    metrics: Metrics = None,
    min_psnr: MinPsnr = None,
    min_ssim: MinSsim = None,
    timeout: Timeout = None,
    out: Out = None,
    budget: Annotated[float | None, option("SECONDS", "Limit for the whole run.")] = None,
    samples: Samples = None,
    repeats: Annotated[int | None, option("N", "Fresh workers for each backend.")] = None,
    warm_start: Annotated[
        bool, flag("--warm-start", "Also time a start from warm caches.")
    ] = False,
    resolutions: Annotated[
        str | None, option("WxH,WxH", "Also find what these shapes cost each backend.")
    ] = None,
    strict: Strict = False,
    profile: Annotated[
        bool, flag("--profile", "Also trace each backend, and group its kernels.")
    ] = False,
    no_install: Annotated[
        bool, flag("--no-install", "Never build a backend's environment.")
    ] = False,
    resume: Resume = False,
    dry_run: DryRun = False,
    verbose: Verbose = False,
    version: Annotated[bool, flag("--version", "Print the version, and exit.")] = False,
) -> None:
    """What makes a pipeline fastest, at what compile cost, and is the output still right?

    With no command, runs the comparison. Flags override bench.toml.
    """
    if context.invoked_subcommand:
        refuse_flags_before_a_command(context)
    elif version:
        from ..core.registry import DISTRIBUTION

        print(DISTRIBUTION, metadata.version(DISTRIBUTION))
    else:
        _measure(compare, context.params)


def tune(
    context: typer.Context,
    budget: Annotated[
        float | None, option("SECONDS", "Limit for the search. Default: 1800.")
    ] = None,
    max_memory: Annotated[float | None, option("GIB", "The most that the winner may use.")] = None,
    backends: Annotated[str | None, option("A,B", "Stages to search. Default: all.")] = None,
    workload: Workload = None,
    config: ConfigFile = None,
    device: Device = None,
    devices: Devices = None,
    executor: Executor = None,
    dtype: Dtype = None,
    height: Height = None,
    width: Width = None,
    frames: Frames = None,
    steps: Steps = None,
    batch: Batch = None,
    prompt: Prompt = None,
    seed: Seed = None,
    weights: Weights = None,
    assignments: Assignments = None,
    prompts: Prompts = None,
    metrics: Metrics = None,
    min_psnr: MinPsnr = None,
    min_ssim: MinSsim = None,
    timeout: Timeout = None,
    out: Out = None,
    samples: Samples = None,
    repeats: Annotated[int | None, option("N", "Fresh workers in each confirmation.")] = None,
    strict: Strict = False,
    resume: Resume = False,
    dry_run: DryRun = False,
    verbose: Verbose = False,
) -> None:
    """Find the fastest stack that keeps your images, and write it as recipe.toml.

    Without a limit on quality, such as --min-psnr, it searches only lossless stacks.
    """
    _measure(search, context.params)


def _measure(function: Callable[..., Run], flags: dict[str, Any]) -> None:
    """A flag that was not given leaves its key to the file. Only the report goes to stdout."""
    from rich.console import Console

    from ..core.config.sources import read_assignment, read_file
    from ..reports.terminal import render_plan, show
    from .progress import progress_display

    settings = {name: v for name, v in flags.items() if v is not None and v is not False}
    file, assignments = settings.pop("config", None), settings.pop("assignments", ())
    workload_options = {name: settings.pop(name, None) for name in _WORKLOAD_OPTIONS}
    if settings.pop("no_install", False):
        settings["install"] = False
    console, verbose = Console(), settings.pop("verbose", False)
    with errors_as_exit_codes():
        config = [read_file(file and Path(file)), *map(read_assignment, assignments)]
        try:
            with progress_display(Console(stderr=True)) as on_progress:
                result = function(
                    config=config,
                    workload_options=workload_options,
                    on_progress=on_progress,
                    **settings,
                )
        except Interrupted as stop:
            show(stop.run, console, verbose)
            raise
        if result.folder:
            show(result, console, verbose)
        else:
            print(render_plan(result, console.width), end="")
    raise typer.Exit(0 if result.succeeded else EXIT_FAULT)
