"""Gives the delegate to the models that a program loads with no thought of it."""

from collections.abc import Mapping
from typing import Any

from delegate.installing import hook
from delegate.installing.installer import Installer
from delegate.options import Options
from delegate.report import Report


class Installation:
    """One call of `install`, which has its reports and undoes it when a `with` block ends."""

    def __init__(self, installer: Installer) -> None:
        self._installer = installer

    @property
    def reports(self) -> tuple[Report, ...]:
        """A report for each living model that has the delegate from here, oldest first."""
        return self._installer.reports()

    def __enter__(self) -> "Installation":
        return self

    def __exit__(self, *exception: object) -> None:
        hook.remove(self._installer.itself)


def install(
    options: Options | Mapping[str, Any] | None = None, *, measure: bool = False
) -> Installation:
    """Gives this delegate to every model that the process loads from now on.

    That is through Interpreter, CompiledModel, or the C API by ctypes.

    `UNSET` acts as `AUTO`. With `measure`, a model that is no faster with it runs without it.
    The latest call's options apply, and the end of its `with` block undoes it.
    """
    if not isinstance(options, Options):
        options = Options.from_dict({} if options is None else options)
    installer = Installer(options, measure)
    hook.add(installer.itself)
    return Installation(installer)


def uninstall() -> None:
    """Undoes every `install`. Models that have the delegate keep it."""
    hook.remove()
