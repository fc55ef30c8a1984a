"""The `jaxoptim` command. Only the commands that need torch import it."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import typer

import jaxoptim
from bridges.cli.explain_command import explain
from bridges.cli.inspect_command import inspect
from bridges.cli.list_command import list_all
from bridges.cli.migrate_command import migrate
from bridges.cli.output import print_error, say
from bridges.cli.parity_command import parity
from bridges.extras import MissingExtraError, naming_extras
from jaxoptim.core.errors import JaxoptimError

__all__ = ["app", "main"]

app = typer.Typer(
    name="jaxoptim",
    help="PyTorch's optimizers, schedules and configs as optax transformations.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        say(f"jaxoptim {jaxoptim.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", help="Print the version.", callback=_print_version, is_eager=True
        ),
    ] = False,
) -> None:
    pass


def _reporting(command: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a command so that it reports bad input in one message, without a traceback."""

    @functools.wraps(command)
    def run(*args: Any, **kwargs: Any) -> Any:
        try:
            with naming_extras("This"):
                return command(*args, **kwargs)
        except (JaxoptimError, MissingExtraError) as error:
            message = str(error)
        except BrokenPipeError:  # typer ends quietly, as `| head` expects.
            raise
        except OSError as error:
            message = f"{error.filename}: {error.strerror}." if error.filename else str(error)
        print_error(f"Error: {message}")
        raise typer.Exit(2)

    return run


_COMMANDS: dict[str, Callable[..., Any]] = {"list": list_all, "explain": explain, "parity": parity}
_COMMANDS |= {"inspect": inspect, "migrate": migrate}
for _name, _command in _COMMANDS.items():
    app.command(_name)(_reporting(_command))


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs the command line. The exit status is 0, or 1 for a failed check, or 2 for bad input."""
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # A legacy code page lacks some characters.
            stream.reconfigure(errors="backslashreplace")
    app(arguments, prog_name="jaxoptim")
