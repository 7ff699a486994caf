"""The command's arguments. Each command imports what it needs, so that `--help` is instant."""

import signal
import sys
from importlib import metadata
from typing import Annotated

import typer

from . import env_commands, stored_commands
from .arguments import (
    EXIT_FAULT,
    ConfigFile,
    errors_as_exit_codes,
    flag,
    option,
    refuse_flags_before_a_command,
)

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


@app.callback(invoke_without_command=True)
def run(
    context: typer.Context,
    backends: Annotated[str | None, option("A,B", "Backends to compare with eager.")] = None,
    workload: Annotated[
        str | None, option("NAME", "A workload, Hub name, folder or file.py:function.")
    ] = None,
    config: ConfigFile = None,
    device: Annotated[str | None, option("cpu|cuda[:N]", "Default: a GPU if any.")] = None,
    devices: Annotated[str | None, option("0,1", "GPUs to run rows on, side by side.")] = None,
    executor: Annotated[str | None, option("local|ray", "Where workers run.")] = None,
    dtype: Annotated[str | None, option("TYPE", "float32, bfloat16 or float16.")] = None,
    height: Annotated[int | None, option("N", "Image height in pixels.")] = None,
    width: Annotated[int | None, option("N", "Image width in pixels.")] = None,
    frames: Annotated[int | None, option("N", "Frames in a video.")] = None,
    steps: Annotated[int | None, option("N", "Denoising steps in a generation.")] = None,
    batch: Annotated[int | None, option("N", "Images in a generation.")] = None,
    prompt: Annotated[str | None, option("TEXT", "What to draw.")] = None,
    seed: Annotated[int | None, option("N", "Seeds the noise, and random weights.")] = None,
    weights: Annotated[str | None, option("SOURCE", "random, pretrained or a folder.")] = None,
    assignments: Annotated[
        list[str] | None, option("KEY=VALUE", "Set any key of bench.toml. Repeatable.", "--set")
    ] = None,
    samples: Annotated[int | None, option("N", "Timed calls of each target.")] = None,
    repeats: Annotated[int | None, option("N", "Fresh workers for each backend.")] = None,
    warm_start: Annotated[
        bool | None, flag("--warm-start", "Also time a start from warm caches.")
    ] = None,
    resolutions: Annotated[
        str | None, option("WxH,WxH", "Also find what these shapes cost each backend.")
    ] = None,
    strict: Annotated[
        bool, flag("--strict", "Fail on graph breaks, recompiles and eager targets.")
    ] = False,
    profile: Annotated[
        bool, flag("--profile", "Also trace each backend, and group its kernels.")
    ] = False,
    no_install: Annotated[
        bool, flag("--no-install", "Never build a backend's environment.")
    ] = False,
    timeout: Annotated[float | None, option("SECONDS", "Limit for each worker.")] = None,
    out: Annotated[str | None, option("DIR", "Default: bench-results/<time>.")] = None,
    budget: Annotated[float | None, option("SECONDS", "Limit for the whole run.")] = None,
    resume: Annotated[bool, flag("--resume", "Run only what --out still lacks.")] = False,
    dry_run: Annotated[bool, flag("--dry-run", "Print the plan, and run nothing.")] = False,
    version: Annotated[bool, flag("--version", "Print the version, and exit.")] = False,
) -> None:
    """Which compiler makes a pipeline fastest, at what compile cost, and is it still right?

    With no command, runs the comparison. Flags override bench.toml.
    """
    if context.invoked_subcommand:
        refuse_flags_before_a_command(context)
        return
    if version:
        from ..core.registry import DISTRIBUTION

        print(DISTRIBUTION, metadata.version(DISTRIBUTION))
        return
    settings = {
        "backends": backends,
        "workload": workload,
        "device": device,
        "devices": devices,
        "executor": executor,
        "dtype": dtype,
        "samples": samples,
        "repeats": repeats,
        "warm_start": warm_start,
        "resolutions": resolutions,
        "strict": strict or None,
        "profile": profile or None,
        "install": False if no_install else None,
        "timeout": timeout,
        "out": out,
        "budget": budget,
        "resume": resume or None,
        "dry_run": dry_run or None,
    }
    workload_options = {
        "height": height,
        "width": width,
        "frames": frames,
        "steps": steps,
        "batch": batch,
        "prompt": prompt,
        "seed": seed,
        "weights": weights,
    }
    from .run import run_comparison

    with errors_as_exit_codes():
        result = run_comparison(config, assignments or [], settings, workload_options)
    raise typer.Exit(0 if result.succeeded else EXIT_FAULT)


@app.command("list")
def list_plugins() -> None:
    """List backends and workloads: their origin, and whether they can run here."""
    from .listing import show_listing

    show_listing()


app.add_typer(stored_commands.app)
app.add_typer(env_commands.env, name="env")


def main() -> None:
    # A scheduler's SIGTERM, or a closed terminal, stops a run as tidily as Ctrl-C does.
    for stop in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(stop) is signal.SIG_DFL:
            signal.signal(stop, signal.default_int_handler)
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="replace")  # type: ignore[union-attr]
    app(prog_name="bench-backends")
