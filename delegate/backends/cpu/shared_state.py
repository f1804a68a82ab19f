"""The memory through which the scheduler's threads work together. Every field is a word."""

import ctypes
from typing import Any

LINE_WORDS = 16  # 128 bytes


def _words(*names: str) -> list[tuple[str, Any]]:
    return [(name, ctypes.c_uint64) for name in names]


def _line(*names: str) -> list[tuple[str, Any]]:
    """Fields with a cache line to themselves, so that writing them slows no other."""
    return [*_words(*names), (f"_after_{names[0]}", ctypes.c_uint64 * (LINE_WORDS - len(names)))]


class Step(ctypes.Structure):
    _fields_ = _words(
        "function",  # runs one work item, given the table and the item's number
        "table",
        "items",
        "shared",  # whether helpers take part
    )


class Pool(ctypes.Structure):
    """A Worker for each thread follows it. The first is the caller's."""

    _fields_ = (
        # These never change. The last three are the system's functions.
        *_line("workers", "acquire", "release", "give_way"),
        # The posted job. `steps` is null between jobs, and `serial` counts them.
        *_line("steps", "step_count", "float_mode", "serial"),
        *_line("finished"),  # how many of the job's items
        *_line("inside"),  # how many helpers may be reading its steps
    )


class Worker(ctypes.Structure):
    _fields_ = (
        *_line("cursor"),  # the end of what has been claimed from its share
        # It sleeps by acquiring its lock, which is otherwise always held.
        *_line("asleep", "lock", "pool", "number"),
    )
