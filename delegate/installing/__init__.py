"""Gives the delegate to interpreters that a program makes with no thought of it."""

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
        """A report for each living interpreter that has the delegate from here, oldest first."""
        return self._installer.reports()

    def __enter__(self) -> "Installation":
        return self

    def __exit__(self, *exception: object) -> None:
        hook.remove(self._installer.initialise)


def install(
    options: Options | Mapping[str, Any] | None = None, *, measure: bool = False
) -> Installation:
    """Gives this delegate to every Interpreter that the process makes from now on.

    `UNSET` acts as `AUTO`. With `measure`, a model that is no faster with it runs without it.
    The latest call's options apply, and the end of its `with` block undoes it.
    """
    if not isinstance(options, Options):
        options = Options.from_dict({} if options is None else options)
    installer = Installer(options, measure)
    hook.add(installer.initialise)
    return Installation(installer)


def uninstall() -> None:
    """Undoes every `install`. Interpreters that have the delegate keep it."""
    hook.remove()
