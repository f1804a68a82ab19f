"""Installs the hook in each Python that starts under `delegate exec`.

That command puts this folder on PYTHONPATH. That Python may be another version, and may lack the
package. The package is imported only when the program makes an interpreter.
"""

from __future__ import annotations

import importlib.machinery
import os
import sys

TYPE_CHECKING = False  # importing typing would slow the start of each process
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

FOLDER = os.path.dirname(os.path.abspath(__file__))
HOOK = "delegate.installing.hook"  # under its own name, so that `install` later shares it


def _load_hook() -> None:
    loader = importlib.machinery.SourceFileLoader(HOOK, os.path.join(FOLDER, "..", "hook.py"))
    hook = sys.modules[HOOK] = type(sys)(HOOK)
    hook.__spec__ = importlib.machinery.ModuleSpec(HOOK, loader, origin=loader.path)
    loader.exec_module(hook)


def _initialise(
    interpreter: object, stock: Callable[..., None], arguments: Any, keywords: Any
) -> None:
    try:
        from delegate.installing.installer import inherited_installer

        installer = inherited_installer(settings)
    except Exception as error:
        sys.modules[HOOK].remove(_initialise)
        print(
            f"delegate: using the stock interpreter, as {sys.executable} cannot use the package; "
            f"install the same version there ({error!r})",
            file=sys.stderr,
        )
    else:
        return installer.initialise(interpreter, stock, arguments, keywords)
    stock(interpreter, *arguments, **keywords)


if HOOK not in sys.modules:
    _load_hook()
settings = os.environ.get(sys.modules[HOOK].SETTINGS_VARIABLE, "")
if settings:
    sys.modules[HOOK].add(_initialise)

# This file hides the program's own sitecustomize, which now takes its place. If there is none,
# Python takes the ImportError as it would have.
sys.path[:] = [each for each in sys.path if os.path.abspath(each) != FOLDER]
del sys.modules[__name__]
importlib.import_module(__name__)
