"""Calls an installer for each model that a program loads, whenever it imports a host to do so.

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
    from typing import Any, Protocol

    Function = Callable[..., Any]

    class Installer(Protocol):
        def initialise(
            self, interpreter: Any, stock: Function, args: Any, keys: Any, /
        ) -> None: ...
        def compile_model(self, stock: Function, args: Any, keys: Any, /) -> Any: ...
        def c_function(self, library: Any, function: Any, /) -> Any: ...
        def attend(self, interpreter: Any, /) -> None: ...

    Source = Callable[[], Installer | None]  # gives an installer, unless this Python can have none

SETTINGS_VARIABLE = "DELEGATE_EXEC_SETTINGS"
C_API_PREFIXES = ("TfLiteInterpreter", "TfLiteSignatureRunner", "TfLiteTensor")

_sources: list[Source] = []  # only the last is asked
_patches: dict[tuple[Any, str], tuple[Any, Any]] = {}  # by owner and name: the stock one, and ours


def add(source: Source) -> None:
    _sources.append(source)
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
    for name in HOSTS:
        _patch(name, sys.modules.get(name))


def remove(source: Source | None = None) -> None:
    """Removes one source, or all. The hosts are left as they were once the last has gone."""
    _sources[:] = [each for each in _sources if source is not None and each != source]
    if _sources:
        return
    if _Finder in sys.meta_path:
        sys.meta_path.remove(_Finder)
    for (owner, name), (stock, ours) in list(_patches.items()):
        if getattr(owner, name) is ours:  # otherwise another library has wrapped it, and calls it
            setattr(owner, name, stock)
            del _patches[owner, name]


def installer() -> Installer | None:
    """The installer whose settings apply now."""
    return _sources[-1]() if _sources else None


def _interpreter_init(stock: Function) -> Function:
    def __init__(self: Any, *arguments: Any, **keywords: Any) -> None:
        if not _is_called_by_us() and (found := installer()):
            return found.initialise(self, stock, arguments, keywords)
        stock(self, *arguments, **keywords)

    return __init__


def _model_creator(stock: Function) -> Function:
    def create(*arguments: Any, **keywords: Any) -> Any:
        if not _is_called_by_us(depth=2) and (found := installer()):
            return found.compile_model(stock, arguments, keywords)
        return stock(*arguments, **keywords)

    return create


def _function_finder(stock: Function) -> Function:
    def __getitem__(library: Any, name: Any) -> Any:
        function = stock(library, name)
        is_wanted = isinstance(name, str) and name.startswith(C_API_PREFIXES)
        if is_wanted and not _is_called_by_us() and (found := installer()):
            return found.c_function(library, function)
        return function

    return __getitem__


def _is_called_by_us(depth: int = 1) -> bool:
    """Our own checks and timings compare with the stock hosts, and must get those."""
    try:
        return str(sys._getframe(depth + 1).f_globals.get("__name__")).startswith("delegate.")
    except ValueError:  # there is no caller
        return False


# For each module: what owns the functions to wrap, their names, and what wraps each. Changing a
# class itself reaches its subclasses, and every name that it has.
HOSTS: dict[str, tuple[str, Sequence[str], Callable[[Function], Function]]] = {
    **dict.fromkeys(
        (
            f"{x}.interpreter"
            for x in ("ai_edge_litert", "tflite_runtime", "tensorflow.lite.python")
        ),
        ("Interpreter", ["__init__"], _interpreter_init),
    ),
    "ai_edge_litert.compiled_model": (
        "_cm",
        ["CreateCompiledModelFromFile", "CreateCompiledModelFromBuffer"],
        _model_creator,
    ),
    "ctypes": ("CDLL", ["__getitem__"], _function_finder),
}


def _patch(host: str, module: ModuleType | None) -> None:
    attribute, names, wrap = HOSTS[host]
    owner = getattr(module, attribute, None)
    for name in names if _sources and isinstance(owner, (type, type(sys))) else ():
        if (owner, name) not in _patches and (stock := getattr(owner, name, None)):
            import functools

            _patches[owner, name] = stock, functools.wraps(stock)(wrap(stock))
            setattr(owner, name, _patches[owner, name][1])


class _Finder:
    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in HOSTS:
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
        _patch(module.__spec__.name, module)
