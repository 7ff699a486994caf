"""The arguments of `bench-backends env`."""

from typing import Annotated

import typer

from .arguments import EXIT_FAULT, ConfigFile, errors_as_exit_codes

env = typer.Typer(
    help="Manage the environments that backends run in.",
    no_args_is_help=True,
    rich_markup_mode=None,
)


@env.command("list")
def env_list() -> None:
    """List the built environments and their sizes."""
    from .environments import list_environments

    with errors_as_exit_codes():
        list_environments()


@env.command("create")
def env_create(
    backends: Annotated[list[str], typer.Argument(help="Backends, or variants in bench.toml.")],
    config: ConfigFile = None,
) -> None:
    """Build the environments that these backends need."""
    from .environments import create_environments

    with errors_as_exit_codes():
        ready = create_environments(backends, config)
    raise typer.Exit(0 if ready else EXIT_FAULT)


@env.command("remove")
def env_remove(
    names: Annotated[list[str], typer.Argument(help="From `env list`; the digits are optional.")],
) -> None:
    """Delete environments."""
    from .environments import remove_environments

    with errors_as_exit_codes():
        remove_environments(names)
