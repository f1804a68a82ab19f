"""A thread that makes all the calls into one driver context."""

import ctypes
import os
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import cache
from typing import Any, TypeVar

Result = TypeVar("Result")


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
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]
        self._jobs = queue.SimpleQueue()
        _let_forked_children_exit()
        threading.Thread(target=self._serve, name=name, daemon=True).start()

    def submit(self, job: Callable[[], Result]) -> "Future[Result]":
        future: Future[Result] = Future()
        self._jobs.put((job, future))
        return future

    def call(self, job: Callable[[], Result]) -> Result:
        future = self.submit(job)
        try:
            return future.result()
        except KeyboardInterrupt:
            wait([future])  # the job may be using memory that the caller is about to free
            raise

    def stop(self) -> None:
        self._jobs.put(None)

    def _serve(self) -> None:
        while item := self._jobs.get():
            job, future = item
            try:
                future.set_result(job())
            except BaseException as error:
                future.set_exception(error)
            del item, job, future  # an idle worker keeps nothing alive
