"""A thread that makes all the calls into one driver context."""

import queue
import threading
from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")
# A result or an error. Ctrl-C can break the locks of a Future, which are written in Python.
Reply = queue.SimpleQueue[tuple[Any, BaseException | None]]


class Worker:
    """A thread that runs jobs one after another.

    An OpenGL context is current on one thread, where it would displace the user's own.

    ThreadPoolExecutor would not do: it refuses work during exit, and takes a lock that the garbage
    collector could ask for again.
    """

    def __init__(self, name: str) -> None:
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Reply] | None] = queue.SimpleQueue()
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
