"""The structs that a host shares with the runtime library. Every field is a 64-bit word."""

import ctypes
from typing import Any

WORD_BYTES = 8
LINE_WORDS = 16  # 128 bytes


def words(*names: str) -> list[tuple[str, Any]]:
    return [(name, ctypes.c_uint64) for name in names]


def _line(*names: str) -> list[tuple[str, Any]]:
    """Fields with a cache line to themselves, so that writing them slows no other."""
    return [*words(*names), (f"_after_{names[0]}", ctypes.c_uint64 * (LINE_WORDS - len(names)))]


class Step(ctypes.Structure):
    _fields_ = words(
        "function",  # runs one work item, given the table and the item's number
        "table",
        "items",
        "shared",  # 0 unless helpers take part. Each then claims 1 in this many of what is left.
        "counter",  # the word of its table that takes the turn, or null
    )


class Job(ctypes.Structure):
    """Neighbouring steps, which run so many times over. It is shared if any of them is."""

    _fields_ = words(
        *("steps", "step_count", "turns", "shared"),
        # These are for sharing.py, and start as zero.
        *("runs", "period", "is_alone", "alone_ticks", "shared_ticks"),
    )


class Pool(ctypes.Structure):
    """A thread pool. A Worker for each thread follows it in memory, and the caller's is first."""

    _fields_ = (
        # These never change. The last three are the system's functions.
        *_line("workers", "acquire", "release", "give_way"),
        # `job` is null between jobs, and `serial` counts them. To end the helpers, a host sets
        # `is_closing` and then counts one more.
        *_line("job", "float_mode", "serial", "is_closing"),
        *_line("finished"),  # how many of the job's items
        *_line("inside"),  # how many helpers may be reading its steps
        *_line("taken"),  # by a call
    )


class Worker(ctypes.Structure):
    _fields_ = (
        *_line("cursor"),  # the end of what has been claimed from its share
        # It sleeps by acquiring its lock, which is otherwise always held.
        *_line("asleep", "lock", "pool", "number"),
    )


class PoolList(ctypes.Structure):
    """The head of a list of pools. The address of each that has been started follows it."""

    _fields_ = words("started", "most")


class Block(ctypes.Structure):
    """An executable's basic block, with addresses in place of its numbers."""

    _fields_ = words("jobs", "job_count", "condition", "target")


class IoBinding(ctypes.Structure):
    """An input or an output of a call: the caller's memory, and the place that kernels use."""

    _fields_ = words(
        "external",  # the caller's memory, or null to pass over it
        "base",  # the word that holds our buffer's address
        "offset",
        "nbytes",
        "is_zero_copy",  # whether the caller's memory becomes the buffer
        "finite",  # whether it holds floats that must all be finite
        "spare",  # null, or memory that stands in for an output's during this call
    )


class ErrorFlag(ctypes.Structure):
    """The addresses of two status words, which stop a call if only the first is set."""

    _fields_ = words("raised", "unless")


class Relocation(ctypes.Structure):
    """A word of a step's table that points into a zero-copy buffer."""

    _fields_ = words("word", "base", "offset")


class Call(ctypes.Structure):
    _fields_ = words(
        *("inputs", "input_count", "outputs", "output_count", "blocks", "block_count"),
        *("error_flags", "error_flag_count", "relocations", "relocation_count"),
        "pools",  # null if no step is shared
        "waits_for_pools",  # whether to stop, and not run alone, when another could be started
        # Null, or a function that is called after each block, with `follower` and the numbers of
        # that block and the next. It returns whether to stop.
        *("follow", "follower"),
        *("malloc", "free"),  # C's
    )


NO_MEMORY = 2  # one of the reasons for which a call stops short


class TensorLink(ctypes.Structure):
    """One of the node's tensors. The last four are addresses, of which only the first is sure."""

    _fields_ = words(
        "index",
        "nbytes",
        "dims",  # a TfLiteIntArray
        "slot",  # takes the address of its data
        "expected",  # what it must hold
        "constant",  # what it is given
    )


class FixedRoute(ctypes.Structure):
    """The way from a node to a native call that takes one set of shapes."""

    _fields_ = words("function", "argument", "links", "link_count")


class FastPathState(ctypes.Structure):
    """The state of one node's fast path, which is that node's `user_data`."""

    _fields_ = words(
        *("is_open", "inside"),  # each side sets its own before it looks at the other's
        # Two functions of the route and the context, which return whether they decline.
        *("try_prepare", "try_invoke", "route"),
        *("prepare", "invoke"),  # the host's own
    )


HOST_OK = 0  # kTfLiteOk
HOST_DYNAMIC, HOST_CUSTOM = 4, 6  # kTfLiteDynamic and kTfLiteCustom


class HostNode(ctypes.Structure):
    """The start of a TfLiteNode."""

    _fields_ = words("inputs", "outputs", "intermediates", "temporaries", "user_data")


class HostContext(ctypes.Structure):
    """The start of a TfLiteContext."""

    _fields_ = words("tensor_count", "get_execution_plan", "tensors", "impl", "resize_tensor")


class HostTensor(ctypes.Structure):
    """A TfLiteTensor, with names for the words up to the last that the fast path reads."""

    _fields_ = (
        *words("type", "data", "dims", "params", "allocation_type", "bytes"),
        ("_rest", ctypes.c_uint64 * 8),
    )
