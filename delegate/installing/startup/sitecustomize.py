"""Installs the hook in each Python that starts under `delegate exec`.

That command puts this folder on PYTHONPATH. That Python may be another version, and may lack the
package. The package is imported only when the program loads a model.
"""

from __future__ import annotations

import importlib.machinery
import os
import sys

TYPE_CHECKING = False  # importing typing would slow the start of each process
if TYPE_CHECKING:
    from typing import Any

    from delegate.installing.installer import Installer

FOLDER = os.path.dirname(os.path.abspath(__file__))


def _load(stem: str) -> Any:
    """Loads a module of the package alone. It has its own name, so `install` later shares it."""
    name = f"delegate.installing.{stem}"
    if name not in sys.modules:
        loader = importlib.machinery.SourceFileLoader(
            name, os.path.join(FOLDER, "..", f"{stem}.py")
        )
        module = sys.modules[name] = type(sys)(name)
        module.__spec__ = importlib.machinery.ModuleSpec(name, loader, origin=loader.path)
        loader.exec_module(module)
    return sys.modules[name]


def _installer() -> Installer | None:
    try:
        from delegate.installing.installer import inherited_installer

        return inherited_installer(settings)
    except Exception as error:
        hook.remove(_installer)
        unreached.note_model()
        print(
            f"delegate: using the stock interpreter, as {sys.executable} cannot use the package; "
            f"install the same version there ({error!r})",
            file=sys.stderr,
        )
        return None


hook = _load("hook")
settings = os.environ.get(hook.SETTINGS_VARIABLE, "")
if settings:
    hook.add(_installer)
    unreached = _load("unreached")
    unreached.watch(as_json=settings.endswith('"json"]'))

# This file hides the program's own sitecustomize, which now takes its place. If there is none,
# Python takes the ImportError as it would have.
sys.path[:] = [each for each in sys.path if os.path.abspath(each) != FOLDER]
del sys.modules[__name__]
importlib.import_module(__name__)
