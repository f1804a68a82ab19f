"""The delegate that users hand to an interpreter, and the ways to create one."""

from __future__ import annotations

import copy
import os
from collections.abc import Mapping
from ctypes import c_void_p
from functools import partial
from typing import Any, ClassVar, TypeVar

from delegate import options as options_module
from delegate.process import interrupts
from delegate.report import Report
from delegate.runtime.runtime import Runtime
from delegate.tflite import accelerator
from delegate.tflite.bridge import start_delegate

Self = TypeVar("Self", bound="GpuDelegate")

_lent: set[Runtime] = set()  # C code has their pointers, and holds no reference


class GpuDelegate:
    """Pass it in `Interpreter(experimental_delegates=[...])`."""

    def __init__(self, options: options_module.Options) -> None:
        self._runtime, self._address = start_delegate(options)

    @property
    def report(self) -> Report:
        return self._runtime.report()

    @property
    def pointer(self) -> c_void_p:
        """The `TfLiteDelegate*` for TFLite's C API. It serves until `close()`."""
        address = self._get_native_delegate_pointer()
        _lent.add(self._runtime)
        return c_void_p(address)  # ctypes would cut a plain int to 32 bits

    def compiled_model(self, model: str | os.PathLike[str] | bytes, options: Any = None) -> Any:
        """Makes a LiteRT `CompiledModel` that has this delegate, from a file or from its bytes.

        `options` are LiteRT's `Options`. The CPU runs whatever the delegate leaves.
        """
        litert = interrupts.import_late("ai_edge_litert.compiled_model")
        options = copy.copy(options or litert.Options(cpu_options=litert.CpuOptions(num_threads=1)))
        if options.hardware_accelerators & accelerator.NPU:
            raise ValueError("a CompiledModel cannot have both the delegate and an NPU")
        options.hardware_accelerators |= accelerator.HARDWARE
        create = partial(litert.CompiledModel.from_buffer, model)
        if not isinstance(model, bytes):
            create = partial(litert.CompiledModel.from_file, os.fspath(model))
        compiled = accelerator.compiled_with(
            self._get_native_delegate_pointer(), lambda x: create(environment=x, options=options)
        )
        compiled._delegate = self  # LiteRT holds only its address
        return compiled

    def close(self) -> None:
        """Frees device memory now. Interpreters that use this delegate can no longer run."""
        self._runtime.close()
        _lent.discard(self._runtime)

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _get_native_delegate_pointer(self) -> int:
        """The native delegate's address, which is all that the interpreter asks for."""
        if self._runtime.closed:
            raise RuntimeError("the delegate has been closed")
        return self._address


class GpuDelegateFactory:
    Options: ClassVar = options_module.Options

    def __init__(self, options: options_module.Options | None = None) -> None:
        if not isinstance(options, options_module.Options | None):
            raise TypeError(f"options must be Options, not {options!r}; see Options.from_dict")
        self._options = options or options_module.Options()

    def create(self) -> GpuDelegate:
        """Chooses a backend. Raises BackendUnavailableError if the options allow none."""
        return GpuDelegate(self._options)


def load_delegate(options: Mapping[str, Any] | options_module.Options | None = None) -> GpuDelegate:
    """Creates a delegate from Options, or from a mapping as `Options.from_dict` takes."""
    if not isinstance(options, options_module.Options | None):
        options = options_module.Options.from_dict(options)
    return GpuDelegateFactory(options).create()
