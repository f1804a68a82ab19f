"""What it takes to make another interpreter like a program's: its model, settings and delegate.

The model's bytes stay those that the first was made from, whatever happens to its file afterwards.
"""

import hashlib
import mmap
import os
import sys
import weakref
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from delegate.errors import InputError
from delegate.factory import GpuDelegate
from delegate.installing.outputs import TensorId, with_outputs
from delegate.options import Options
from delegate.process.memory import immortal
from delegate.tflite.inner_tensors import PRESERVE_ARGUMENT

Native = Any  # the extension's object, which the Python Interpreter keeps as `_interpreter`

CHUNK_BYTES = 1 << 20
RESOLVER_ARGUMENT = "experimental_op_resolver_type"
NOT_SETTINGS = ("self", "model_path", "model_content", "experimental_delegates")


class AddedDelegate(GpuDelegate):
    """A delegate for an interpreter that has already been made."""

    @property
    def options(self) -> Options:
        """The delegate's options, with what the environment has changed."""
        return self._runtime.options

    @property
    def has_state(self) -> bool:
        return self._runtime.has_state

    @property
    def address(self) -> int:
        return self._get_native_delegate_pointer()

    def apply(self, native: Native, experimental_preserve_all_tensors: bool) -> None:
        """Applies the delegate to a native interpreter.

        The bridge reads the last argument from this frame, as it would from `Interpreter`'s.
        """
        native.ModifyGraphWithDelegate(self.address)


class ModelChangedError(InputError):
    def __init__(self) -> None:
        super().__init__("the model's file has been overwritten since it was opened")


class ModelContent:
    """A model that the program gave as bytes."""

    def __init__(self, content: bytes) -> None:
        self._content, self.digest = content, hashlib.sha256(content).hexdigest()

    def read(self) -> bytes:
        return self._content


class ModelFile:
    """A model's file, which is held open as it may be deleted or replaced.

    It may also be overwritten in place, so each read is checked against the first.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path, self._file = path, open(path, "rb", buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close).atexit = False
        self._version = _version(os.fstat(self._file.fileno()))
        digest = hashlib.sha256()
        for chunk in iter(partial(self._file.read, CHUNK_BYTES), b""):
            digest.update(chunk)
        self.digest = digest.hexdigest()

    def check_path(self) -> None:
        """Raises unless whoever has opened the path in the meantime got the same file."""
        if _version(os.stat(self._path)) != self._version:
            raise ModelChangedError

    def read(self) -> bytes:
        # A mapping leaves the file's position alone, which forked processes share.
        with mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
            content = mapped[:]
        if hashlib.sha256(content).hexdigest() != self.digest:
            raise ModelChangedError
        return content


ModelBytes = ModelContent | ModelFile


def _version(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns


# A native interpreter does not own its model or its delegates, so they are held for it.
_held: weakref.WeakKeyDictionary[Native, object] = immortal(weakref.WeakKeyDictionary())


class Recipe:
    """How a program made its interpreter, so as to make another like it."""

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
        """A key for all that decides the stock interpreter's speed, apart from the machine."""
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
