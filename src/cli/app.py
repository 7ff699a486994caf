"""The command. Each command imports what it needs, so that `--help` is instant."""

import signal
import sys

import typer

from . import env_commands, measuring_commands, stored_commands

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


app.callback(invoke_without_command=True)(measuring_commands.run)
app.command()(measuring_commands.tune)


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
