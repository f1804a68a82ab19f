"""Offers a delegate to LiteRT's CompiledModel, as the GPU accelerator of an environment of ours.

An environment loads that accelerator from a library, which only has to export one table. The
table's layout is versioned, but is not a public interface.
"""

import ctypes
import sys
import threading
from collections.abc import Callable
from ctypes import CFUNCTYPE, c_bool, c_char_p, c_int, c_uint16, c_void_p
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from delegate.errors import BackendUnavailableError
from delegate.process import interrupts
from delegate.process.data_library import data_library
from delegate.process.memory import immortal
from delegate.tflite import capi

LIBRARY, SYMBOL = "libLiteRtGpuAccelerator.so", "LiteRtAcceleratorImpl"
KNOWN_MAJOR = 1
CPU, GPU, NPU = 1, 2, 4  # the bits of a set of hardware
HARDWARE = CPU | GPU  # the delegate, and the CPU for what it leaves
SUCCEEDED, FAILED = 0, 3
NAME = immortal(ctypes.create_string_buffer(b"delegate"))

Model = TypeVar("Model")


class _Header(ctypes.Structure):
    _fields_ = tuple((name, c_uint16) for name in ("nbytes", "major", "minor", "reserved"))


class _RuntimeContext(ctypes.Structure):
    _fields_ = (
        ("header", _Header),
        ("unused", c_void_p * 17),
        ("wrap_delegate", CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p)),
    )


class _Accelerator(ctypes.Structure):
    _fields_ = (("header", _Header), ("functions", c_void_p * 5), ("unused", c_void_p * 19))


class _Offer(threading.local):
    delegate = 0  # for the model that this thread is making
    refusal: str | None = None


_offer = _Offer()


def compiled_with(delegate: int, create: Callable[[Any], Model]) -> Model:
    """Makes a CompiledModel that has the native delegate at that address.

    `create` is given the environment, and must ask for HARDWARE. Raises BackendUnavailableError if
    this LiteRT cannot take the delegate.
    """
    environment = _environment()
    _offer.delegate, _offer.refusal, capi.last_failure.cause = delegate, None, None
    try:
        model = create(environment)
        if _offer.delegate:
            raise BackendUnavailableError("this LiteRT does not load accelerators as we know them")
        return model
    except RuntimeError as error:
        if _offer.refusal:
            raise BackendUnavailableError(_offer.refusal) from None
        if cause := capi.last_failure.cause:  # LiteRT's own message names only a line of its source
            raise RuntimeError(f"delegate: {cause}") from error
        raise
    finally:
        _offer.delegate = 0


@cache
def _environment() -> Any:
    if sys.platform != "linux":
        raise BackendUnavailableError("CompiledModel can have the delegate only on Linux")
    module = interrupts.import_late("ai_edge_litert.environment")
    functions = [
        _giving(ctypes.cast(NAME, c_char_p)),
        _giving((c_int * 3)(KNOWN_MAJOR)),  # the accelerator's own version
        _giving(c_int(GPU)),
        _giving(c_bool(True)),  # it compiles by itself, so only a model that asks for a GPU has it
        _native(_create_delegate, 5),
    ]
    with interrupts.import_late("tempfile").TemporaryDirectory() as folder:
        (path := Path(folder, LIBRARY)).write_bytes(
            data_library(SYMBOL, ctypes.sizeof(_Accelerator))
        )
        table = _Accelerator.in_dll(ctypes.CDLL(str(path)), SYMBOL)
        table.header = _Header(ctypes.sizeof(_Accelerator), KNOWN_MAJOR)
        table.functions[:] = functions
        # The folder has no NPU's compiler either, so none is loaded.
        return immortal(module.Environment.create(runtime_path=folder, compiler_plugin_path=folder))


def _create_delegate(runtime: int, _env: int, _self: int, _options: int, wrapper: int) -> int:
    context = _RuntimeContext.from_address(runtime)
    header = context.header
    if header.major != KNOWN_MAJOR or header.nbytes < ctypes.sizeof(context):
        _offer.refusal = f"this LiteRT has version {header.major} of its accelerator interface"
    if _offer.refusal or not _offer.delegate:
        return FAILED
    status: int = context.wrap_delegate(_offer.delegate, capi.DO_NOTHING, wrapper)
    _offer.delegate = 0
    return status


def _giving(value: Any) -> int:
    """A function of the accelerator that stores a value where its second argument points."""

    def give(_self: int, address: int) -> int:
        ctypes.memmove(address, bytes(value), ctypes.sizeof(value))
        return SUCCEEDED

    return _native(give, 2)


def _native(function: Callable[..., int], arity: int) -> int:
    deferred = interrupts.deferring(lambda *x: function(*x[:-1]), lambda *_: FAILED)
    callback = immortal(CFUNCTYPE(c_int, *[c_void_p] * arity)(deferred))
    return ctypes.cast(callback, c_void_p).value or 0
