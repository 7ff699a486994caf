"""The commands that work on stored runs."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from .arguments import EXIT_FAULT, RunFolder, errors_as_exit_codes, option

app = typer.Typer()


@app.command()
def report(
    folder: RunFolder,
    name: Annotated[
        str, option("NAME", "text, verbose, verdict, html, markdown, csv, json or svg.", "--format")
    ] = "text",
) -> None:
    """Print a stored run again."""
    from ..core.registry import Registry
    from ..core.results.store import load_run

    with errors_as_exit_codes():
        _write(Registry().render(name, load_run(folder)), as_file=name not in ("text", "verbose"))


@app.command()
def compare(
    old: Annotated[Path, typer.Argument(metavar="OLD", help="The folder of a run.")],
    new: Annotated[
        Path | None, typer.Argument(metavar="[NEW]", help="That of a later one.")
    ] = None,
    rows: Annotated[str | None, option("A,B", "Compare row A with row B instead.")] = None,
    fail_above: Annotated[
        float | None, option("PERCENT", "Exit 1 on a significant slowdown beyond this.")
    ] = None,
    fail_memory_above: Annotated[
        float | None, option("PERCENT", "Exit 1 if peak memory grows by more.")
    ] = None,
    fail_compile_above: Annotated[
        float | None, option("PERCENT", "Exit 1 if compiling takes significantly longer, by more.")
    ] = None,
    fail_quality_drop: Annotated[
        str | None,
        option(
            "DB",
            "Exit 1 if the worst PSNR or SNR falls by more; 3 under any other --fail flag. "
            "Or by metric, as in psnr=2,ssim=0.01.",
        ),
    ] = None,
    name: Annotated[str, option("NAME", "text or markdown.", "--format")] = "text",
) -> None:
    """Show what changed between two runs, or between two rows of one."""
    from .comparing import describe_changes, parse_quality_drop

    with errors_as_exit_codes():
        thresholds = {
            "above_percent": fail_above,
            "memory_percent": fail_memory_above,
            "compile_percent": fail_compile_above,
            "quality_drop": parse_quality_drop(fail_quality_drop),
        }
        text, has_regressed = describe_changes(old, new, rows, thresholds, name)
        _write(text, as_file=name != "text")
    raise typer.Exit(EXIT_FAULT if has_regressed else 0)


@app.command("export")
def export_backend(
    folder: RunFolder,
    backend: Annotated[str, option("NAME", "The row: its name, or in a sweep its id.")],
    to: Annotated[Path, option("PATH", "A new folder.")],
) -> None:
    """Save what a backend compiled, so that optimize() can start from it."""
    from .. import export

    with errors_as_exit_codes():
        export(folder, backend, to)
    print(f"Saved. Start from it with: bench_backends.optimize(pipe, saved={str(to)!r})")


def _write(text: str, as_file: bool) -> None:
    """A file's format says UTF-8, whatever the terminal's encoding is."""
    if as_file:
        sys.stdout.buffer.write(text.encode(errors="replace"))
    else:
        sys.stdout.write(text)
