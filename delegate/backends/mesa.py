"""Keeps Mesa's drivers from harming the process that has loaded them."""

import ctypes
import os
from functools import cache


def note_driver(description: str) -> None:
    """Defuses a driver's exit handler. Call it for each that is loaded, used or not."""
    if "Mesa" in description:
        _skip_exit_handlers_in_children()


@cache
def _skip_exit_handlers_in_children() -> None:
    """Mesa's exit handler waits for its threads, which a child lacks, so the child would hang.

    C has no way to remove one handler. So the child runs none of those that it inherited.
    """
    libc = ctypes.CDLL(None) if os.name == "posix" else None
    if libc and hasattr(libc, "on_exit"):
        os.register_at_fork(after_in_child=lambda: libc.on_exit(libc._exit, None))
