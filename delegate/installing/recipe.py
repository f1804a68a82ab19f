"""How a program made its interpreter, so as to make another like it."""

import sys
import weakref
from collections.abc import Callable, Collection
from typing import Any

from delegate.installing.added_delegate import Native
from delegate.installing.model_bytes import ModelBytes
from delegate.installing.outputs import TensorId, with_outputs
from delegate.process.memory import immortal
from delegate.tflite.inner_tensors import PRESERVE_ARGUMENT

RESOLVER_ARGUMENT = "experimental_op_resolver_type"
NOT_SETTINGS = ("self", "model_path", "model_content", "experimental_delegates")

# A native interpreter does not own its model or its delegates, so they are held for it.
_held: weakref.WeakKeyDictionary[Native, object] = immortal(weakref.WeakKeyDictionary())


class Recipe:
    def __init__(
        self,
        interpreter: Any,
        stock_init: Callable[..., None],
        arguments: dict[str, Any],
        model: ModelBytes,
    ) -> None:
        self.model, self._stock_init = model, stock_init
        self._module = sys.modules[stock_init.__module__]
        self._custom_ops = interpreter._custom_op_registerers
        self._delegates = list(interpreter._delegates)
        self._settings = {name: x for name, x in arguments.items() if name not in NOT_SETTINGS}
        self.preserves_all = bool(arguments.get(PRESERVE_ARGUMENT))
        resolver = arguments.get(RESOLVER_ARGUMENT)
        self.wants_reference_kernels = getattr(resolver, "name", None) == "BUILTIN_REF"

    def identity(self) -> str:
        """Covers what decides the stock interpreter's speed, apart from the machine."""
        package = sys.modules[self._module.Interpreter.__module__.partition(".")[0]]
        host = package.__name__, getattr(package, "__version__", None)
        return repr((self.model.digest, host, self._settings, len(self._delegates)))

    def make(self, kept: Collection[TensorId]) -> Native:
        """A stock interpreter that has those inner tensors as further outputs."""
        return self._make(with_outputs(self.model.read(), kept), self._settings)

    def make_preserving(self) -> Native:
        """A stock interpreter in which every tensor is readable."""
        plain = self._module.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        settings = {**self._settings, PRESERVE_ARGUMENT: True, RESOLVER_ARGUMENT: plain}
        return self._make(self.model.read(), settings)

    def _make(self, content: bytes, settings: dict[str, Any]) -> Native:
        spare = object.__new__(self._module.Interpreter)
        spare._custom_op_registerers = self._custom_ops
        self._stock_init(
            spare, model_content=content, experimental_delegates=self._delegates, **settings
        )
        _held[spare._interpreter] = content, self._delegates
        return spare._interpreter
