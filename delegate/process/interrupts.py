"""Lets an exception from a signal handler reach the caller as itself.

Python raises it wherever the main thread happens to be: Ctrl-C's KeyboardInterrupt, a SystemExit on
SIGTERM, or a TimeoutError on SIGALRM, which looks like any other OSError. So code that recovers
from an error calls `reraise` first, and a function that C calls is wrapped in `deferring`.
"""

import ctypes
import dis
import importlib
import inspect
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import PYFUNCTYPE, c_int, c_void_p, py_object
from functools import partial
from itertools import pairwise
from traceback import walk_tb
from types import CodeType, FrameType, ModuleType
from typing import Any, NamedTuple, TypeVar

from delegate.process import forking
from delegate.process.memory import immortal

Result = TypeVar("Result")

RESUME_AFTER_YIELD_FROM = 2  # the one kind of RESUME instruction that raises no pending signal


class CallAttempt(NamedTuple):
    """One try at a call from C. An interrupted call has a second."""

    arguments: tuple[Any, ...]  # the same object in both
    interrupted: bool

    def repeats(self, earlier: "CallAttempt | None") -> bool:
        return earlier is not None and self.arguments is earlier.arguments


def interruption_in(error: BaseException) -> BaseException | None:
    """What a signal handler raised, if that is the error or was turned into it."""
    frames = _frames(error)
    if not isinstance(error, Exception) or _passes_through_handler(frames):
        return error
    earlier = error.__context__
    # One that was caught outside these frames is an old one, which the caller is still handling.
    if earlier is not None and any(frame in frames for frame in _frames(earlier)[:1]):
        return interruption_in(earlier)
    return None


def reraise(error: BaseException) -> None:
    """Raises what a signal handler raised, if that is behind the error, and otherwise returns."""
    if (interruption := interruption_in(error)) is not None:
        try:
            raise interruption from interruption.__cause__
        finally:
            del error, interruption  # the traceback holds this frame, and so all its callers'


@contextmanager
def suppress(*kinds: type[Exception]) -> Iterator[None]:
    """Suppresses errors as contextlib's does, except for what a signal handler raises."""
    try:
        yield
    except kinds as error:
        reraise(error)


def shielded(job: Callable[[], Result]) -> Result:
    """Runs a job where no handler can raise: on another thread, unless none will start.

    It is for code that would swallow the exception, as importing does with an OSError.
    """
    outcome: list[tuple[Any, BaseException | None]] = []
    running = threading.Lock()

    def run() -> None:
        with running:
            try:
                outcome.append((job(), None))
            except BaseException as error:
                outcome.append((None, error))

    thread = threading.Thread(target=run, name="delegate-start", daemon=True)
    try:
        with suppress(RuntimeError):
            thread.start()
            thread.join()
    finally:
        with running:  # the job ends before an interruption goes on
            pass
    if not outcome:
        return job()
    if outcome[0][1]:
        raise outcome.pop()[1]  # type: ignore[misc]  # unnamed, as its traceback holds this frame
    return outcome[0][0]


def import_late(name: str) -> ModuleType:
    """Imports a module on first use, when a signal or a fork may come at any moment."""
    with forking.IMPORTING:
        load = partial(importlib.import_module, name)
        return load() if name in sys.modules else shielded(load)


def deferring(job: Callable[..., int], fail: Callable[..., int]) -> Callable[..., int]:
    """Wraps a function for C code that swallows exceptions, or turns them into its own.

    The job takes a CallAttempt after the arguments. An interrupted job is called again, to finish
    as soon as it can. The C code then returns as usual, and the exception is raised right after.
    Any other error goes to `fail`, ahead of the arguments, which gives the result.
    """

    def deferred(*arguments: Any) -> int:
        try:
            return job(*arguments, CallAttempt(arguments, False))
        except BaseException as error:
            on_main_thread = threading.current_thread() is threading.main_thread()
            if not on_main_thread or interruption_in(error) is None:
                return fail(error, *arguments)
            try:
                result = job(*arguments, CallAttempt(arguments, True))
            except BaseException as second:
                result = fail(second, *arguments)
            _PENDING.hold(interruption_in(error) or error)
            return _ThenRaise(result)

    # A signal during C code is otherwise raised before the function reaches its `try`.
    code = bytearray(deferred.__code__.co_code)
    for instruction in dis.get_instructions(deferred):
        if instruction.opname == "RESUME":  # Python 3.10 has none, and waits for the `try`
            code[instruction.offset + 1] = RESUME_AFTER_YIELD_FROM
    deferred.__code__ = deferred.__code__.replace(co_code=bytes(code))
    return deferred


def _frames(error: BaseException) -> list[FrameType]:
    """An error's frames, from the one that caught it to the one that raised it."""
    return [frame for frame, _ in walk_tb(error.__traceback__)]


def _passes_through_handler(frames: list[FrameType]) -> bool:
    """Whether one of the frames is a signal handler's.

    A handler may have replaced itself or deleted its arguments, so either sign will do.
    """
    installed = {_code_of(signal.getsignal(number)) for number in signal.valid_signals()}
    return any(
        frame.f_code in installed or any(each is caller for each in _arguments(frame))
        for caller, frame in pairwise(frames)
    )


def _code_of(handler: Any) -> CodeType | None:
    while isinstance(handler, partial):
        handler = handler.func
    function = handler if inspect.isroutine(handler) else type(handler).__call__
    return getattr(function, "__code__", None)


def _arguments(frame: FrameType) -> list[object]:
    names, rest, _, values = inspect.getargvalues(frame)
    more = values.get(rest or "")
    return [*map(values.get, names), *(more if isinstance(more, tuple) else ())]


class _Pending:
    """Holds an exception, which it raises when its truth is tested."""

    def __init__(self) -> None:
        self._held: list[BaseException] = []

    def hold(self, error: BaseException) -> None:
        # Each further callback of one call catches it again. Keep only the first traceback.
        trace = error.__traceback__
        while trace and trace.tb_frame.f_code is not _Pending.__bool__.__code__:
            trace = trace.tb_next
        self._held = [error.with_traceback(trace.tb_next) if trace else error]

    def __bool__(self) -> bool:
        if self._held:
            raise self._held.pop()
        return False


_PENDING = immortal(_Pending())
_add_pending_call = PYFUNCTYPE(c_int, c_void_p, py_object)(("Py_AddPendingCall", ctypes.pythonapi))
_TEST_TRUTH = ctypes.cast(ctypes.pythonapi.PyObject_IsTrue, c_void_p)


class _ThenRaise(int):
    """A result that renews the exception as C drops it, when no Python is left to swallow it."""

    __del__ = staticmethod(partial(_add_pending_call, _TEST_TRUTH, _PENDING))
