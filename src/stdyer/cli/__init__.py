"""The command line. Heavy modules are imported inside the commands, so that `--help` answers at once."""

import atexit
import gc
import signal
import sys
import warnings
from typing import Annotated, Any

import typer

import stdyer as st

from . import _options as o
from ._labelling import demo, run, transfer
from ._options import option
from ._reading import compare, cut, report

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(st.__version__)
        raise typer.Exit


@app.callback()
def _main(version: Annotated[bool, option("Print the version.", "--version", callback=_print_version)] = False) -> None:
    """Find spatial domains in spatial transcriptomics."""


for command in (run, transfer, cut, compare, report, demo):
    app.command()(command)


def main() -> None:
    """Run the command line, and report a user's mistake in one line."""
    # The libraries make a million lasting objects, which Python would search for garbage again and again.
    gc.set_threshold(100_000, 50)
    atexit.register(gc.freeze)
    # Exiting, and not dying, removes half-written output.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    commands = typer.main.get_command(app).commands.values()  # type: ignore[attr-defined]
    flags, shown = {flag for command in commands for parameter in command.params for flag in parameter.opts}, set()

    def show_once(message: Warning | str, *_: Any, **__: Any) -> None:
        # Python's own "once" forgets whenever a library touches the filters.
        if (text := o.in_flags(str(message), flags)) not in shown:
            shown.add(text)
            print(f"Warning: {text}", file=sys.stderr)

    warnings.showwarning = show_once
    try:
        app()
    except (ValueError, KeyError, TypeError, OSError, MemoryError, FloatingPointError) as error:
        message = error.args[0] if isinstance(error, KeyError) else error
        sys.exit(f"Error: {o.in_flags(' '.join(str(message).split()), flags)}")
