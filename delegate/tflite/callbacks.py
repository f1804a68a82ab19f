"""Makes Python functions native without losing their exceptions, which ctypes would swallow."""

import ctypes
import logging
from collections.abc import Callable
from ctypes import CFUNCTYPE, c_void_p
from typing import Any

from delegate.errors import DeviceError, ModelError
from delegate.process import interrupts
from delegate.process.memory import immortal
from delegate.tflite import capi
from delegate.tflite.subgraph import InterpreterError

log = logging.getLogger(__name__)

Handler = Callable[[int, int, interrupts.Call], int]


def callback(result_type: Any, failure: int) -> Callable[[Handler], int]:
    """Gives the address of a C function of a context and a pointer. An exception is a failure.

    The handler's last argument says whether a signal has interrupted it: see interrupts.deferring.
    """

    def fail(error: BaseException, context: int, _subject: int) -> int:
        expected = isinstance(error, ModelError | DeviceError | InterpreterError)
        if not expected:
            log.debug("unexpected error in a callback", exc_info=error)
        capi.report_error(context, f"delegate: {error if expected else repr(error)}")
        return failure

    def wrap(handler: Handler) -> int:
        native = CFUNCTYPE(result_type, c_void_p, c_void_p)(interrupts.deferring(handler, fail))
        return ctypes.cast(immortal(native), c_void_p).value or 0

    return wrap
