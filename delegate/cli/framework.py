"""What every subcommand shares: --json, examples, exit codes and the delegate's options."""

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

import click

from delegate import BackendUnavailableError, GpuBackend, Options
from delegate.cli import output
from delegate.errors import InputError
from delegate.process.cores import core_count

Command = Callable[..., "Result"]

EXIT_CODES = (
    "Exit codes: 0 success, 1 a check failed, 2 a bad argument or file, "
    "3 the backend is not available, 4 the model did not run."
)


class Exit(IntEnum):
    OK = 0
    CHECK_FAILED = 1
    BAD_INPUT = 2
    UNAVAILABLE = 3
    DID_NOT_RUN = 4


@dataclass(frozen=True)
class Result:
    data: dict[str, Any]  # for --json
    text: list[output.Block]
    code: Exit = Exit.OK


def exit_code_of(error: Exception) -> Exit:
    if isinstance(error, BackendUnavailableError):
        return Exit.UNAVAILABLE
    return Exit.BAD_INPUT if isinstance(error, InputError | OSError) else Exit.DID_NOT_RUN


def subcommand(
    *examples: str, program: str = "", **settings: Any
) -> Callable[[Command], click.Command]:
    def decorate(function: Command) -> click.Command:
        @functools.wraps(function)
        def handled(as_json: bool, **arguments: Any) -> None:
            try:
                with output.progress():
                    result = function(**arguments)
            except (MemoryError, OSError, RuntimeError, ValueError) as error:
                message = str(error).strip() or type(error).__name__
                click.echo(f"Error: {output.printable(message)}", err=True)
                result = Result({"error": message}, [], exit_code_of(error))
            click.echo(output.as_json(result.data)) if as_json else output.show(result.text)
            sys.exit(int(result.code))

        start = program or f"delegate {function.__name__}"
        listed = "\n".join(f"  {start} {each}".rstrip() for each in examples)
        flag = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
        epilog = f"\b\nExamples:\n{listed}\n\n{EXIT_CODES}"
        return flag(click.command(epilog=epilog, context_settings=settings)(handled))

    return decorate


def with_flags(function: Callable[..., Any], *flags: Callable[..., Any]) -> Callable[..., Any]:
    """Applies click's decorators so that the help lists them in this order."""
    for flag in reversed(flags):
        function = flag(function)
    return function


def was_given(flag: str) -> bool:
    source = click.get_current_context().get_parameter_source(flag)
    return source is not click.core.ParameterSource.DEFAULT


def names_backend() -> bool:
    """Whether the user has named a backend, with either flag that can."""
    entries = click.get_current_context().params["option"]
    return was_given("backend") or any(x.partition("=")[0].strip() == "backend" for x in entries)


def parse_options(entries: dict[str, Any]) -> Options:
    try:
        return Options.from_dict({key: x for key, x in entries.items() if x is not None})
    except (TypeError, ValueError) as error:
        raise InputError(str(error)) from None


def threads_of(options: Options) -> int:
    return options.num_threads or core_count()


def delegate_options(function: Command) -> Command:
    """Adds the flags that make up the function's `options`."""

    @click.option("--backend", metavar="NAME", help="auto (the default), unset, or a backend.")
    @click.option("--device", metavar="DEVICE", help="Its index, or part of its name.")
    @click.option("--threads", type=click.IntRange(1), help="The default is every core.")
    @click.option("--fp16", is_flag=True, help="Allow precision loss.")
    @click.option("-o", "--option", multiple=True, metavar="KEY=VALUE", help="Any other option.")
    @functools.wraps(function)
    def gathered(
        backend: str | None,
        device: str | None,
        threads: int | None,
        fp16: bool,
        option: tuple[str, ...],
        **arguments: Any,
    ) -> Result:
        entries: dict[str, Any] = {"backend": backend, "device": device, "num_threads": threads}
        entries["precision_loss_allowed"] = fp16 or None
        for each in option:
            key, separator, value = each.partition("=")
            if not separator:
                raise InputError(f"--option takes KEY=VALUE, not {each!r}")
            entries[key.strip()] = value
        options = parse_options(entries)
        if options.backend is GpuBackend.UNSET and not names_backend():
            options = replace(options, backend=GpuBackend.AUTO)
        return function(options=options, **arguments)

    return gathered
