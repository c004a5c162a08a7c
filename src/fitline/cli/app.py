"""The `fitline` program: command registration, error handling and exit codes."""

import gc
import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer

import fitline as fl
from fitline.cli import (
    display_commands,
    example_commands,
    fit_commands,
    model_commands,
    selection_commands,
    timeseries_commands,
)
from fitline.cli.command import Command
from fitline.cli.options import flatten_option_groups
from fitline.cli.terminal import ERROR_EXIT_CODE, display_progress, print_error, print_warning

_SIGNAL_EXIT_CODE_BASE = 128  # by shell convention, termination by signal N has the exit code 128 + N

# In the order of the help.
_COMMANDS: dict[str, Callable[..., None]] = {
    "describe": example_commands.run_describe,
    "fit": fit_commands.run_fit,
    "check": fit_commands.run_check,
    "select": selection_commands.run_select,
    "compare": selection_commands.run_compare,
    "fit-by": selection_commands.run_fit_by,
    "fit-targets": selection_commands.run_fit_targets,
    "rolling": timeseries_commands.run_rolling,
    "show": display_commands.run_show,
    "table": display_commands.run_table,
    "anova": display_commands.run_anova,
    "predict": model_commands.run_predict,
    "forecast": timeseries_commands.run_forecast,
    "evaluate": model_commands.run_evaluate,
    "update": model_commands.run_update,
    "merge": model_commands.run_merge,
    "export": model_commands.run_export,
    "play": example_commands.run_play,
    "example": example_commands.run_example,
}

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


@contextmanager
def _handle_errors() -> Iterator[None]:
    """Convert a command's expected exceptions to an error message and an exit code. A broken pipe is not an error."""
    try:
        with display_progress():
            yield
            sys.stdout.flush()
    except fl.FitlineError as error:
        print_error(str(error))
        raise typer.Exit(ERROR_EXIT_CODE) from error
    except OSError as error:
        # Redirect stdout, because Python flushes it again on exit, which would raise the same error.
        null_descriptor = os.open(os.devnull, os.O_WRONLY)
        os.dup2(null_descriptor, sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):
            print_error(f"{error.strerror or error}. Check the free space and permissions of the output location.")
            raise typer.Exit(ERROR_EXIT_CODE) from error


def _register_commands() -> None:
    for command_name, command_function in _COMMANDS.items():
        flattened_function = flatten_option_groups(command_function)
        callback = _handle_errors()(flattened_function)
        app.command(command_name, cls=Command)(callback)


_register_commands()


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"fitline {fl.__version__}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    _version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Linear regression with inference, diagnostics and validation.

    \b
    Examples:
      fitline fit houses.csv price --report report.html
      fitline fit houses.csv 'log(price) ~ area + zone' --save model.json
      fitline predict model.json new.csv -o priced.csv
    """


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    """Replace `warnings.showwarning`, to print a warning without its category and source location."""
    print_warning(str(message))


def _exit_on_termination_signals() -> None:
    """Exit through `SystemExit`, which removes partial files. A signal that is ignored, as under nohup, stays so."""
    for signal_number in signal.Signals:
        if signal_number.name in ("SIGTERM", "SIGHUP") and signal.getsignal(signal_number) != signal.SIG_IGN:
            signal.signal(signal_number, lambda number, _: sys.exit(_SIGNAL_EXIT_CODE_BASE + number))


def main() -> None:
    """Run a command. Invalid input exits with code 2, and an interrupt with 130. Neither leaves a partial file."""
    gc.freeze()
    warnings.showwarning = _show_warning
    warnings.simplefilter("default", fl.FitlineWarning)
    _exit_on_termination_signals()
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]

    try:
        app(prog_name="fitline", windows_expand_args=False)  # a quoted glob stays one argument on Windows too
    finally:
        gc.freeze()  # skips the garbage collection of every module at exit, which takes a fifth of a short run
