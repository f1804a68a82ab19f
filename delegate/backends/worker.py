"""A thread that makes all the calls into one driver context."""

import ctypes
import os
import queue
import threading
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

Result = TypeVar("Result")
# A result or an error. Ctrl-C can break the locks of a Future, which are written in Python.
Reply = queue.SimpleQueue[tuple[Any, BaseException | None]]


@cache
def _let_forked_children_exit() -> None:
    """At exit Mesa waits for its threads, which a child lacks. So a child skips C's handlers."""
    libc = ctypes.CDLL(None) if os.name == "posix" else None
    if libc and hasattr(libc, "on_exit"):
        os.register_at_fork(after_in_child=lambda: libc.on_exit(libc._exit, None))


class Worker:
    """An OpenGL context is current on one thread, where it would displace the user's own.

    ThreadPoolExecutor would not do: it refuses work during exit, and takes a lock that the
    garbage collector could ask for again.
    """

    def __init__(self, name: str) -> None:
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Reply] | None] = queue.SimpleQueue()
        _let_forked_children_exit()
        threading.Thread(target=self._serve, name=name, daemon=True).start()

    def submit(self, job: Callable[[], object]) -> Reply:
        reply: Reply = queue.SimpleQueue()
        self._jobs.put((job, reply))
        return reply

    def call(self, job: Callable[[], Result]) -> Result:
        try:
            result, error = self.submit(job).get()
        except BaseException:  # from a signal handler
            self.submit(int).get()  # the job may be using memory that the caller is about to free
            raise
        if error is None:
            return result
        try:
            raise error
        finally:
            del error  # its traceback holds this frame

    def stop(self) -> None:
        self._jobs.put(None)

    def _serve(self) -> None:
        while item := self._jobs.get():
            job, reply = item
            try:
                reply.put((job(), None))
            except BaseException as error:
                reply.put((None, error))
            del item, job, reply  # an idle worker keeps nothing alive
