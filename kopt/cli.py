"""The `kopt` command. Its modules import the engine only when a command runs, so that `--help` is quick."""

from __future__ import annotations

import gc
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from typing import Annotated, NoReturn

import typer

import kopt
from kopt.commands import output
from kopt.commands.bench import bench
from kopt.commands.doctor import doctor
from kopt.commands.evaluate import evaluate
from kopt.commands.node import node
from kopt.commands.reading import compare, report, status
from kopt.commands.run import run
from kopt.errors import InputError, KoptError, Stopped

INTERRUPTED = 130
BROKEN_PIPE = 141
BUG = 70

app = typer.Typer(add_completion=False, rich_markup_mode=None, context_settings={"help_option_names": ["-h", "--help"]})
app.command("run")(run)
app.command("eval")(evaluate)
for command in (status, report, compare, bench, doctor):
    app.command()(command)
app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(node)


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context, version: Annotated[bool, typer.Option("--version", help="Show the version.")] = False
) -> None:
    """Turn PyTorch modules and Triton operators into faster, verified Triton files."""
    if version:
        output.say(f"kopt {kopt.__version__}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        output.say(context.get_help())


def execute(arguments: Sequence[str]) -> int:
    """Run one command, and return its exit code."""
    try:
        code = _invoke(arguments)
        sys.stdout.flush()
        return code
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return BROKEN_PIPE
    except (Exception, KeyboardInterrupt, BaseExceptionGroup) as error:
        code, message = _explain(error)
        output.warn(f"kopt: {message}")
        if "--json" in arguments and not output.Document.printed:
            output.Document.print({"error": message, "exit_code": code})
        return code
    finally:
        output.Document.printed = False


def _invoke(arguments: Sequence[str]) -> int:
    # Typer's own `main` would swallow interrupts and print usage errors past --json.
    group = typer.main.get_command(app)
    try:
        with group.make_context("kopt", list(arguments)) as context:
            group.invoke(context)
    except typer.Exit as ending:
        return ending.exit_code
    return 0


def _explain(error: BaseException) -> tuple[int, str]:
    cause = output.first_cause(error)
    if isinstance(cause, KoptError):
        return cause.exit_code, str(cause)
    if isinstance(cause, (KeyboardInterrupt, typer.Abort)):
        return INTERRUPTED, "interrupted"
    if hasattr(cause, "format_message"):  # a usage error; its class has moved between Typer's releases
        command = getattr(getattr(cause, "ctx", None), "command_path", "kopt")
        return InputError.exit_code, f"{cause.format_message()} (see `{command} --help`)"
    if isinstance(cause, OSError) and cause.errno:
        return Stopped.exit_code, str(cause)
    traceback.print_exception(error)
    return BUG, f"internal error, a bug in kopt: {type(cause).__name__}: {cause}"


def main() -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        if reconfigure := getattr(stream, "reconfigure", None):
            reconfigure(errors="backslashreplace")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that every command cleans up, as after Ctrl-C
    # Threads parse and export large sources, while workers wait for the event loop to hand them the device.
    sys.setswitchinterval(0.001)
    gc.set_threshold(20_000)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the tuner's matrices are small, and idle threads would spin
    sys.exit(execute(sys.argv[1:]))
