"""Lists everything that users may depend on. tests/public_surface.txt pins it.

python -m tools.public_surface >tests/public_surface.txt
"""

import dataclasses
import inspect
from collections.abc import Callable, Iterator
from enum import Enum
from typing import Any

import click

import delegate
from android import __main__ as over_adb
from android import ssh
from delegate import extension, report
from delegate.cli import main
from delegate.cli.framework import Exit
from delegate.measuring.choice import Contender

# Not exported by name, but reached through what is.
RESULTS = (
    report.Attempt,
    report.LayerProfile,
    report.LeftNode,
    report.Partition,
    report.SubgraphReport,
    Contender,
    Exit,
)
# Members that our own modules share, and the docs do not offer.
INTERNAL = """Backend.all_devices Backend.is_loaded Options.forces_backend Target.alternatives
Target.refitted KernelDevice.open KernelDevice.target_for KernelDevice.shares_host_memory
KernelDevice.check_platform Program.blank_arrays Program.released_on_failure
KernelDevice.binds_any_address Program.driver_binary Limits.quantizes_dynamically""".split()


def lines() -> Iterator[str]:
    for module in (delegate, extension):
        for name in module.__all__:
            yield from _described(f"{module.__name__}.{name}", getattr(module, name))
    for kind in RESULTS:
        yield from _described(kind.__name__, kind)
    commands = {f"delegate {name}": command for name, command in main.commands.items()}
    for name, command in (commands | {"android": over_adb.main, "android.ssh": ssh.main}).items():
        for parameter in command.params:
            spellings = parameter.opts + parameter.secondary_opts
            default = parameter.default if isinstance(parameter, click.Option) else None
            shown = f" = {default!r}" if default and isinstance(default, int | float) else ""
            yield from (f"{name}: {spelling}{shown}" for spelling in spellings)


def _described(name: str, thing: Any) -> Iterator[str]:
    if not inspect.isclass(thing):
        yield from _parameters(name, thing) if callable(thing) else [name]
        return
    if issubclass(thing, Enum):
        yield from (f"{name}.{each.name} = {each.value!r}" for each in thing)
    elif "__init__" in vars(thing):
        yield from _parameters(name, thing)
    else:
        yield name
    fields = [x.name for x in dataclasses.fields(thing)] if dataclasses.is_dataclass(thing) else []
    for key in sorted({*vars(thing)} - {*fields, *getattr(thing, "__members__", ())}):
        is_public = not key.startswith("_") or key in ("__enter__", "__exit__")
        if is_public and f"{thing.__name__}.{key}" not in INTERNAL:
            member = getattr(thing, key)
            is_method = inspect.isroutine(member)
            yield from _parameters(f"{name}.{key}", member) if is_method else [f"{name}.{key}"]


def _parameters(name: str, function: Callable[..., Any]) -> Iterator[str]:
    """On one line, as their order matters. Types are left out, as Pythons spell them variously."""
    signature = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    yield f"{name}{signature.replace(parameters=bare, return_annotation=signature.empty)}"


if __name__ == "__main__":
    print(*lines(), sep="\n")
