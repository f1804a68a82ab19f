"""Locks that are safe across fork().

A child has only the thread that forked. Any lock that another thread held stays locked for ever.
"""

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

Result = TypeVar("Result")

_renewed: weakref.WeakSet[Any] = weakref.WeakSet()
_awaited: list[Any] = []


def renewed_lock() -> "threading.RLock":
    """A lock for our own state, which a forked child finds unlocked."""
    _renewed.add(lock := threading.RLock())
    return lock


def awaited_lock() -> "threading.RLock":
    """A lock for calls into code with locks of its own.

    fork() waits until no other thread holds it. A thread that holds several must take them in the
    order in which they were made.
    """
    _awaited.append(lock := threading.RLock())
    return lock


IMPORTING = awaited_lock()  # around importing a module on first use, and starting its driver
IN_BLAS = awaited_lock()  # around NumPy's matrix products: OpenBLAS can hang a fork made during one


class cached_property(Generic[Result]):
    """A cached property that takes no lock, as functools' is from Python 3.12.

    Before that, one lock serves all of a class's objects.
    """

    def __init__(self, compute: Callable[[Any], Result]) -> None:
        self._compute = compute

    def __get__(self, instance: object, owner: type | None = None) -> Result:
        result = vars(instance)[self._compute.__name__] = self._compute(instance)
        return result


def _before_fork() -> None:
    for lock in _awaited:  # the list may grow meanwhile
        lock.acquire()


def _after_fork() -> None:
    for lock in _awaited:
        if lock._is_owned():  # a signal may have ended the wait
            lock.release()


def _in_child() -> None:
    _after_fork()
    for lock in [*_renewed, *_awaited]:
        if not lock._is_owned():
            lock._at_fork_reinit()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
