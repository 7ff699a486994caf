"""What the commands share: kinds of argument, and exit statuses."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from ..core.errors import BenchError
from ..core.secrets import without_credentials

EXIT_FAULT = 1
EXIT_BAD_USAGE = 2
EXIT_INTERRUPTED = 130


def option(metavar: str, text: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, show_default=False)


def flag(name: str, text: str) -> Any:
    return typer.Option(name, help=text)


RunFolder = Annotated[Path, typer.Argument(metavar="DIR", help="The folder of a run.")]
ConfigFile = Annotated[Path | None, option("FILE", "Read this instead of ./bench.toml.")]


@contextmanager
def errors_as_exit_codes() -> Iterator[None]:
    from ..reports.content import printable

    try:
        yield
    except (BenchError, OSError) as error:
        print(f"bench-backends: {printable(without_credentials(str(error)))}", file=sys.stderr)
        usage = isinstance(error, BenchError)
        raise typer.Exit(EXIT_BAD_USAGE if usage else EXIT_FAULT) from None
    except KeyboardInterrupt:
        raise typer.Exit(EXIT_INTERRUPTED) from None


def refuse_flags_before_a_command(context: typer.Context) -> None:
    """They belong to a run, and the command would never see them."""
    for parameter in context.command.params:
        source = context.get_parameter_source(parameter.name or "")
        if source and source.name == "COMMANDLINE":
            name, command = parameter.opts[0], context.invoked_subcommand
            context.fail(f"{name} has no effect before {command}; see {command} --help.")
