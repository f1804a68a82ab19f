"""`delegate exec`: runs an unchanged program with the delegate installed."""

import contextlib
import errno
import mmap
import os
import re
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import click

from delegate import Options
from delegate.cli import output
from delegate.cli.framework import delegate_options
from delegate.errors import InputError
from delegate.installing.installer import Style, environment_for

CANNOT_RUN, NOT_FOUND = 126, 127  # as a shell has them
NATIVE_RUNTIME = re.compile(rb"TfLiteInterpreter|libtensorflow-?lite|libLiteRt")
DEFAULTS = {
    "backend": "auto (the default), or a backend.",
    "threads": "The default is each interpreter's own num_threads.",
}
EPILOG = f"""\b
Examples:
  delegate exec -- python app.py
  delegate exec --measure --threads 4 -- birdwatch --port 8080

Exit codes: the command's own, or 2 for a bad flag, {CANNOT_RUN} if the command cannot be run,
and {NOT_FOUND} if it is not found."""


class _Command(click.Command):
    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except InputError as error:
            raise click.UsageError(output.printable(str(error)), context) from None


@click.command(
    "exec", cls=_Command, epilog=EPILOG, context_settings={"allow_interspersed_args": False}
)
@click.argument("command", nargs=-1, required=True)
@click.option("--measure", is_flag=True, help="Time each model once, and stay out unless we win.")
@click.option("-q", "--quiet", is_flag=True, help="Print warnings only.")
@click.option("--json", "as_json", is_flag=True, help="Print each line as JSON, with the report.")
@delegate_options
def execute(
    command: tuple[str, ...], measure: bool, quiet: bool, as_json: bool, options: Options
) -> NoReturn:
    """Runs COMMAND, and gives the delegate to every model that it loads.

    That includes those of every Python process that it starts. Each Python needs this package.
    """
    if not command[0]:
        raise InputError("the command is empty")
    style: Style = "quiet" if quiet else "json" if as_json else "text"
    if _has_its_own_runtime(command[0]):
        text = f"{command[0]} is a native program, which needs a library from delegate export"
        click.echo(output.printable(f"delegate: nothing will be delegated: {text}"), err=True)
    try:
        _become(command, environment_for(options, measure, style))
    except OSError as error:
        click.echo(output.printable(f"Error: cannot run {command[0]}: {error.strerror}"), err=True)
        sys.exit(NOT_FOUND if isinstance(error, FileNotFoundError) else CANNOT_RUN)


for parameter in execute.params:
    if isinstance(parameter, click.Option):
        parameter.help = DEFAULTS.get(parameter.name or "", parameter.help)


def _has_its_own_runtime(name: str) -> bool:
    """Whether a command is a compiled program that names TFLite, and so starts no Python for it."""
    with (
        contextlib.suppress(OSError, ValueError),
        open(shutil.which(name) or "", "rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
    ):
        return content[:4] == b"\x7fELF" and bool(NATIVE_RUNTIME.search(content))
    return False


def _become(command: Sequence[str], environment: Mapping[str, str]) -> NoReturn:
    """Replaces this process with the program, so that its signals and its exit code are its own."""
    if sys.platform == "win32":  # it has no exec, and its console sends Ctrl-C to both processes
        signal.signal(signal.SIGINT, lambda *_: None)
        # CreateProcess would look beside the running Python first, which is outside any venv.
        if not (program := shutil.which(command[0])):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
        sys.exit(subprocess.call([program, *command[1:]], env=environment))
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and that is inherited
        signal.signal(number, signal.SIG_DFL)
    os.execvpe(command[0], list(command), environment)
