"""Makes Python functions native without losing their exceptions, which ctypes would swallow."""

import _thread
import ctypes
import dis
import logging
from collections.abc import Callable
from ctypes import CFUNCTYPE, c_void_p
from typing import Any

from delegate.errors import DeviceError, ModelError
from delegate.lifetime import immortal
from delegate.tflite import capi
from delegate.tflite.subgraph import InterpreterError

log = logging.getLogger(__name__)

Handler = Callable[[int, int, bool], int | None]

RESUME_AFTER_YIELD_FROM = 2  # the one kind of RESUME instruction that raises no pending signal


class _ThenInterrupt(int):
    """A result that renews Ctrl-C as ctypes drops it, when no Python is left to swallow it."""

    __del__ = _thread.interrupt_main


def callback(result_type: Any, failure: int | None) -> Callable[[Handler], int]:
    """Gives the address of a C function of a context and a pointer. An exception is a failure.

    After Ctrl-C the handler is called again with its last argument true, to finish in a hurry.
    The interpreter's call then returns as usual, and raises a plain KeyboardInterrupt.
    """

    def wrap(handler: Handler) -> int:
        def guarded(context: int, subject: int) -> Any:
            try:
                return handler(context, subject, False) or capi.OK
            except KeyboardInterrupt:
                try:
                    return _ThenInterrupt(handler(context, subject, True) or capi.OK)
                except BaseException as error:
                    _report(context, error)
                    return _ThenInterrupt(failure or 0)
            except BaseException as error:
                _report(context, error)
                return failure

        _defer_signals_on_entry(guarded)
        native = immortal(CFUNCTYPE(result_type, c_void_p, c_void_p)(guarded))
        return ctypes.cast(native, c_void_p).value or 0

    return wrap


def _defer_signals_on_entry(function: Callable[..., Any]) -> None:
    """Ctrl-C during native code is otherwise raised before a function reaches its first `try`."""
    code = bytearray(function.__code__.co_code)
    for instruction in dis.get_instructions(function):
        if instruction.opname == "RESUME":  # Python 3.10 has none, and waits for the `try`
            code[instruction.offset + 1] = RESUME_AFTER_YIELD_FROM
    function.__code__ = function.__code__.replace(co_code=bytes(code))


def _report(context: int, error: BaseException) -> None:
    expected = isinstance(error, ModelError | DeviceError | InterpreterError)
    if not expected:
        log.debug("unexpected error in a callback", exc_info=error)
    capi.report_error(context, f"delegate: {error if expected else repr(error)}")
