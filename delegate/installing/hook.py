"""Calls a handler for each new Interpreter, whenever and however its class is imported.

`delegate exec` loads this file by its path into every Python process, so it imports nothing of
ours, and little else.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False  # importing typing would slow the start of each process
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

    # Takes the interpreter, the stock __init__ that it has to call, and the arguments for that.
    Handler = Callable[[Any, Callable[..., None], tuple[Any, ...], dict[str, Any]], None]

MODULES = (
    "ai_edge_litert.interpreter",
    "tflite_runtime.interpreter",
    "tensorflow.lite.python.interpreter",
)
SETTINGS_VARIABLE = "DELEGATE_EXEC_SETTINGS"

_handlers: list[Handler] = []  # only the last is called
_patches: dict[Any, tuple[Any, Any]] = {}  # by class: the stock __init__, and ours


def add(handler: Handler) -> None:
    _handlers.append(handler)
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
    for name in MODULES:
        _patch(sys.modules.get(name))


def remove(handler: Handler | None = None) -> None:
    """Removes one handler, or all. The classes are left as they were once the last has gone."""
    _handlers[:] = [each for each in _handlers if handler is not None and each != handler]
    if _handlers:
        return
    if _Finder in sys.meta_path:
        sys.meta_path.remove(_Finder)
    for kind, (stock, ours) in list(_patches.items()):
        if kind.__init__ is ours:  # otherwise another library has wrapped it since, and calls it
            kind.__init__ = stock
            del _patches[kind]


def _patch(module: ModuleType | None) -> None:
    """Wraps the `__init__` of a module's Interpreter.

    It changes the class itself, which reaches its subclasses and every name that it has.
    """
    kind = getattr(module, "Interpreter", None)
    if not isinstance(kind, type) or kind in _patches or not _handlers:
        return
    import functools

    stock = kind.__init__  # type: ignore[misc]

    @functools.wraps(stock)
    def __init__(self: Any, *arguments: Any, **keywords: Any) -> None:
        # Our own checks and timings compare with the stock interpreter, and must get it.
        caller = sys._getframe().f_back
        is_ours = caller and str(caller.f_globals.get("__name__")).startswith("delegate.")
        for handler in [] if is_ours else _handlers[-1:]:
            return handler(self, stock, arguments, keywords)
        stock(self, *arguments, **keywords)

    _patches[kind] = stock, __init__
    kind.__init__ = __init__  # type: ignore[misc]


class _Finder:
    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in MODULES:
            return None
        others = [x for x in sys.meta_path if x is not _Finder and hasattr(x, "find_spec")]
        spec = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _patch(module)
