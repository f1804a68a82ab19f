"""TFLite's delegate interface, as of 2.13 and later: its C structs, its arrays, and callbacks."""

import ctypes
import logging
import threading
from collections.abc import Callable, Sequence
from ctypes import (
    CFUNCTYPE,
    POINTER,
    Structure,
    c_char_p,
    c_float,
    c_int,
    c_int64,
    c_size_t,
    c_uint8,
    c_uint64,
    c_void_p,
)
from typing import Any

from delegate.errors import DeviceError, ModelError
from delegate.process import interrupts
from delegate.process.memory import MALLOC, immortal

OK, ERROR = 0, 1
ALLOW_DYNAMIC_TENSORS = 1
CONSTANT_ALLOCATION, ARENA_ALLOCATION, DYNAMIC_ALLOCATION, CUSTOM_ALLOCATION = 1, 2, 4, 6
AFFINE_QUANTIZATION, BLOCKWISE_QUANTIZATION = 1, 2
OPTIONAL_TENSOR = -1

log = logging.getLogger(__name__)


class Tensor(Structure):
    _fields_ = (
        ("type", c_int),
        ("data", c_void_p),
        ("dims", c_void_p),
        ("scale", c_float),
        ("zero_point", c_int),
        ("allocation_type", c_int),
        ("bytes", c_size_t),
        ("allocation", c_void_p),
        ("name", c_void_p),
        ("delegate", c_void_p),
        ("buffer_handle", c_int),
        ("data_is_stale", c_uint8),
        ("is_variable", c_uint8),
        ("quantization_type", c_int),
        ("quantization", c_void_p),
        ("sparsity", c_void_p),
        ("dims_signature", c_void_p),
    )


class AffineQuantization(Structure):
    _fields_ = (("scales", c_void_p), ("zero_points", c_void_p), ("axis", c_int))


class BlockwiseQuantization(Structure):
    """TfLiteBlockwiseQuantization, whose first two fields are tensors' indices.

    Some interpreters leave `zero_points` unset.
    """

    _fields_ = (("scales", c_int), ("zero_points", c_int), ("size", c_int), ("axis", c_int))


class DimensionMetadata(Structure):
    _fields_ = (
        ("is_sparse", c_int),
        ("dense_size", c_int),
        ("segments", c_void_p),
        ("indices", c_void_p),
    )


class Sparsity(Structure):
    _fields_ = (
        ("traversal_order", c_void_p),
        ("block_map", c_void_p),
        ("levels", POINTER(DimensionMetadata)),
        ("level_count", c_int),
    )


class Node(Structure):
    _fields_ = (
        ("inputs", c_void_p),
        ("outputs", c_void_p),
        ("intermediates", c_void_p),
        ("temporaries", c_void_p),
        ("user_data", c_void_p),
        ("builtin_data", c_void_p),
        ("custom_data", c_void_p),
        ("custom_data_size", c_int),
    )


class Registration(Structure):
    _fields_ = (
        ("init", c_void_p),
        ("free", c_void_p),
        ("prepare", c_void_p),
        ("invoke", c_void_p),
        ("profiling_string", c_void_p),
        ("builtin_code", c_int),
        ("custom_name", c_char_p),
        ("version", c_int),
        ("registration_external", c_void_p),
        ("async_kernel", c_void_p),
        ("inplace_operator", c_uint64),
    )


class Delegate(Structure):
    _fields_ = (
        ("data", c_void_p),
        ("prepare", c_void_p),
        ("copy_from_buffer_handle", c_void_p),
        ("copy_to_buffer_handle", c_void_p),
        ("free_buffer_handle", c_void_p),
        ("flags", c_int64),
        ("opaque_delegate_builder", c_void_p),
    )


class DelegateParams(Structure):
    _fields_ = (
        ("delegate", c_void_p),
        ("nodes", c_void_p),
        ("inputs", c_void_p),
        ("outputs", c_void_p),
    )


class Context(Structure):
    _fields_ = (
        ("tensor_count", c_size_t),
        ("get_execution_plan", CFUNCTYPE(c_int, c_void_p, c_void_p)),
        ("tensors", POINTER(Tensor)),
        ("impl", c_void_p),
        ("resize_tensor", CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p)),
        ("report_error", c_void_p),
        ("add_tensors", c_void_p),
        ("get_node_and_registration", CFUNCTYPE(c_int, c_void_p, c_int, c_void_p, c_void_p)),
        ("replace_nodes", CFUNCTYPE(c_int, c_void_p, Registration, c_void_p, c_void_p)),
        ("recommended_num_threads", c_int),
        ("get_external_context", c_void_p),
        ("set_external_context", c_void_p),
        ("allow_fp32_relax_to_fp16", c_uint8),
        ("profiler", c_void_p),
        ("allocate_persistent_buffer", c_void_p),
        ("allocate_buffer_for_eval", c_void_p),
        ("request_scratch_buffer", c_void_p),
        ("get_scratch_buffer", c_void_p),
        ("resize_tensor_explicit", c_void_p),
        ("preview_partitioning", CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p, c_void_p)),
    )


DO_NOTHING = ctypes.cast(ctypes.pythonapi.Py_IsInitialized, c_void_p).value  # a C function
_malloc = CFUNCTYPE(c_void_p, c_size_t)(MALLOC)


def read_array(address: int | None, element: Any = c_int) -> tuple[Any, ...]:
    """Reads a TfLiteIntArray or TfLiteFloatArray: an int count, then the elements."""
    if not address:
        return ()
    count = c_int.from_address(address).value
    return tuple((element * count).from_address(address + ctypes.sizeof(c_int))[:])


def int_array(values: Sequence[int]) -> "ctypes.Array[c_int]":
    """A TfLiteIntArray that stays ours."""
    return (c_int * (len(values) + 1))(len(values), *values)


def owned_int_array(values: Sequence[int]) -> int:
    """A TfLiteIntArray for the interpreter to keep, and later to pass to C's free()."""
    content = int_array(values)
    address: int | None = _malloc(ctypes.sizeof(content))
    if not address:
        raise MemoryError
    ctypes.memmove(address, content, ctypes.sizeof(content))
    return address


def report_error(context: int, message: str) -> None:
    """Makes the message the text of the user's RuntimeError."""
    # Declaring only the fixed arguments makes ctypes pass the text as a variadic one.
    report = CFUNCTYPE(None, c_void_p, c_char_p)(Context.from_address(context).report_error)
    report(context, b"%s", message.encode(errors="replace"))


class InterpreterError(Exception):
    """Raised when the interpreter refuses a call, or is not one that we can talk to."""


class _Failure(threading.local):
    cause: str | None = None


last_failure = _Failure()  # the first since it was cleared, for hosts that pass on no message

Handler = Callable[[int, int, interrupts.CallAttempt], int]


def callback(result_type: Any, failure: int) -> Callable[[Handler], int]:
    """Makes a handler into a C function of a context and a pointer, and gives its address.

    An exception, which ctypes would swallow, becomes the interpreter's error. The handler's last
    argument says whether a signal has interrupted it: see interrupts.deferring.
    """

    def fail(error: BaseException, context: int, _subject: int) -> int:
        expected = isinstance(error, ModelError | DeviceError | InterpreterError)
        if not expected:
            log.debug("unexpected error in a callback", exc_info=error)
        cause = str(error) if expected else repr(error)
        last_failure.cause = last_failure.cause or cause
        report_error(context, f"delegate: {cause}")
        return failure

    def wrap(handler: Handler) -> int:
        native = CFUNCTYPE(result_type, c_void_p, c_void_p)(interrupts.deferring(handler, fail))
        return ctypes.cast(immortal(native), c_void_p).value or 0

    return wrap
