"""Arguments and exit codes. Commands import what they need, so that `--help` is instant."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from ..core.errors import BenchError

EXIT_FAULT = 1
EXIT_BAD_USAGE = 2
EXIT_INTERRUPTED = 130

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _option(metavar: str, text: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, show_default=False)


def _flag(name: str, text: str) -> Any:
    return typer.Option(name, help=text)


RunFolder = Annotated[Path, typer.Argument(metavar="DIR", help="The folder of a run.")]
ConfigFile = Annotated[Path | None, _option("FILE", "Read this instead of ./bench.toml.")]


@app.callback(invoke_without_command=True)
def run(
    context: typer.Context,
    backends: Annotated[str | None, _option("A,B", "Backends to compare with eager.")] = None,
    workload: Annotated[
        str | None, _option("NAME", "A workload, Hub name, folder or file.py:function.")
    ] = None,
    config: ConfigFile = None,
    device: Annotated[str | None, _option("cpu|cuda[:N]", "Default: a GPU if any.")] = None,
    devices: Annotated[str | None, _option("0,1", "GPUs to run rows on, side by side.")] = None,
    executor: Annotated[str | None, _option("local|ray", "Where workers run.")] = None,
    dtype: Annotated[str | None, _option("TYPE", "float32, bfloat16 or float16.")] = None,
    height: Annotated[int | None, _option("N", "Image height in pixels.")] = None,
    width: Annotated[int | None, _option("N", "Image width in pixels.")] = None,
    steps: Annotated[int | None, _option("N", "Denoising steps in a generation.")] = None,
    batch: Annotated[int | None, _option("N", "Images in a generation.")] = None,
    prompt: Annotated[str | None, _option("TEXT", "What to draw.")] = None,
    seed: Annotated[int | None, _option("N", "Seeds the noise, and random weights.")] = None,
    weights: Annotated[str | None, _option("SOURCE", "random, pretrained or a folder.")] = None,
    assignments: Annotated[
        list[str] | None, _option("KEY=VALUE", "Set any key of bench.toml. Repeatable.", "--set")
    ] = None,
    samples: Annotated[int | None, _option("N", "Timed calls of each target.")] = None,
    repeats: Annotated[int | None, _option("N", "Fresh workers for each backend.")] = None,
    warm_start: Annotated[
        bool | None, _flag("--warm-start", "Also time a start from warm caches.")
    ] = None,
    resolutions: Annotated[
        str | None, _option("WxH,WxH", "Also find what these shapes cost each backend.")
    ] = None,
    strict: Annotated[
        bool, _flag("--strict", "Fail on graph breaks, recompiles and eager targets.")
    ] = False,
    profile: Annotated[
        bool, _flag("--profile", "Also trace each backend, and group its kernels.")
    ] = False,
    no_install: Annotated[
        bool, _flag("--no-install", "Never build a backend's environment.")
    ] = False,
    timeout: Annotated[float | None, _option("SECONDS", "Limit for each worker.")] = None,
    out: Annotated[str | None, _option("DIR", "Default: bench-results/<time>.")] = None,
    budget: Annotated[float | None, _option("SECONDS", "Limit for the whole run.")] = None,
    resume: Annotated[bool, _flag("--resume", "Run only what --out still lacks.")] = False,
    dry_run: Annotated[bool, _flag("--dry-run", "Print the plan, and run nothing.")] = False,
) -> None:
    """Which compiler makes a pipeline fastest, at what compile cost, and is it still right?

    With no command, runs the comparison. Flags override bench.toml.
    """
    if context.invoked_subcommand:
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
        "steps": steps,
        "batch": batch,
        "prompt": prompt,
        "seed": seed,
        "weights": weights,
    }
    from .run import run_comparison

    with _errors_as_exit_codes():
        result = run_comparison(config, assignments or [], settings, workload_options)
    raise typer.Exit(0 if result.succeeded else EXIT_FAULT)


@app.command("list")
def list_plugins() -> None:
    """List backends and workloads: their origin, and whether they can run here."""
    from .listing import show_listing

    show_listing()


@app.command()
def report(
    folder: RunFolder,
    name: Annotated[
        str, _option("NAME", "text, html, markdown, csv, json or svg.", "--format")
    ] = "text",
) -> None:
    """Print a stored run again."""
    from ..core.registry import Registry
    from ..core.results.store import load_run

    with _errors_as_exit_codes():
        _write(Registry().render(name, load_run(folder)), as_file=name != "text")


@app.command()
def compare(
    old: Annotated[Path, typer.Argument(metavar="OLD", help="The folder of a run.")],
    new: Annotated[
        Path | None, typer.Argument(metavar="[NEW]", help="That of a later one.")
    ] = None,
    rows: Annotated[str | None, _option("A,B", "Compare row A with row B instead.")] = None,
    fail_above: Annotated[
        float | None, _option("PERCENT", "Exit 1 on a significant slowdown beyond this.")
    ] = None,
    name: Annotated[str, _option("NAME", "text or markdown.", "--format")] = "text",
) -> None:
    """Show what changed between two runs, or between two rows of one."""
    from .comparing import describe_changes

    with _errors_as_exit_codes():
        text, has_regressed = describe_changes(old, new, rows, fail_above, name)
        _write(text, as_file=name != "text")
    raise typer.Exit(EXIT_FAULT if has_regressed else 0)


@app.command("export")
def export_backend(
    folder: RunFolder,
    backend: Annotated[str, _option("NAME", "The row: its name, or in a sweep its id.")],
    to: Annotated[Path, _option("PATH", "A new folder.")],
) -> None:
    """Save what a backend compiled, so that optimize() can start from it."""
    from .. import export

    with _errors_as_exit_codes():
        export(folder, backend, to)
    print(f"Saved. Start from it with: bench_backends.optimize(pipe, saved={str(to)!r})")


env = typer.Typer(
    help="Manage the environments that backends run in.",
    no_args_is_help=True,
    rich_markup_mode=None,
)
app.add_typer(env, name="env")


@env.command("list")
def env_list() -> None:
    """List the built environments and their sizes."""
    from .environments import list_environments

    with _errors_as_exit_codes():
        list_environments()


@env.command("create")
def env_create(
    backends: Annotated[list[str], typer.Argument(help="Backends, or variants in bench.toml.")],
    config: ConfigFile = None,
) -> None:
    """Build the environments that these backends need."""
    from .environments import create_environments

    with _errors_as_exit_codes():
        ready = create_environments(backends, config)
    raise typer.Exit(0 if ready else EXIT_FAULT)


@env.command("remove")
def env_remove(
    names: Annotated[list[str], typer.Argument(help="From `env list`; the digits are optional.")],
) -> None:
    """Delete environments."""
    from .environments import remove_environments

    with _errors_as_exit_codes():
        remove_environments(names)


@contextmanager
def _errors_as_exit_codes() -> Iterator[None]:
    from ..reports.content import printable

    try:
        yield
    except (BenchError, OSError) as error:
        print(f"bench-backends: {printable(str(error))}", file=sys.stderr)
        usage = isinstance(error, BenchError)
        raise typer.Exit(EXIT_BAD_USAGE if usage else EXIT_FAULT) from None
    except KeyboardInterrupt:
        raise typer.Exit(EXIT_INTERRUPTED) from None


def _write(text: str, as_file: bool) -> None:
    """A file's format says UTF-8, whatever the terminal's encoding is."""
    if as_file:
        sys.stdout.buffer.write(text.encode(errors="replace"))
    else:
        sys.stdout.write(text)


def main() -> None:
    # A scheduler's SIGTERM, or a closed terminal, stops a run as tidily as Ctrl-C does.
    for stop in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(stop) is signal.SIG_DFL:
            signal.signal(stop, signal.default_int_handler)
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="replace")  # type: ignore[union-attr]
    app(prog_name="bench-backends")
