"""The structs by which a host describes a resizable executable to the runtime library.

A field of 32 bits is the number of a register, unless it says otherwise.
"""

import ctypes
from enum import IntEnum
from typing import Any

from delegate.codegen.native.abi import words


def _halves(*names: str) -> list[tuple[str, Any]]:
    return [(name, ctypes.c_int32) for name in names]


class Operation(IntEnum):
    """An executable's arithmetic operators, by the same names. The commonest come first."""

    ADD = 0
    MULTIPLY = 1
    MINIMUM = 2
    MAXIMUM = 3
    DIVIDE = 4
    TO_FLOAT = 5
    TO_INTEGER = 6
    FLOAT_ADD = 7
    FLOAT_MULTIPLY = 8
    FLOAT_DIVIDE = 9
    FLOAT_SQRT = 10
    FLOAT_FLOOR = 11
    FLOAT_ROUND = 12


class Instruction(ctypes.Structure):
    """An Operation, the register that it sets, and the two that it reads."""

    _fields_ = _halves("operation", "result", "a", "b")


class Patch(ctypes.Structure):
    """The address of a word that holds the sum of two registers."""

    _fields_ = (*words("word"), *_halves("a", "b"))


class StepSize(ctypes.Structure):
    """The address of a Step, and what decides its items and whether it is shared."""

    _fields_ = (*words("step"), *_halves("threads", "effort"))


class JobEntry(ctypes.Structure):
    _fields_ = words("job")


class Update(ctypes.Structure):
    """All that has to be worked out again when some registers change, in this order."""

    _fields_ = words(
        *("instructions", "instruction_count", "patches", "patch_count"),
        *("step_sizes", "step_size_count"),
        *("jobs", "job_count"),  # a JobEntry for each that has one of those steps
    )


class Register(ctypes.Structure):
    _fields_ = _halves("number")


class Port(ctypes.Structure):
    """The shape of an input or an output."""

    _fields_ = words(
        "dims",  # an input's, which the host sets: the rank and then the extents, in 32 bits each
        *("shape", "rank"),  # a Register for each axis
        "itemsize",  # in the caller's memory
        "slot",  # takes the address of its data
        "is_late",  # whether it is an output whose shape is known only after the last block
    )


class Reading(ctypes.Structure):
    """A register that takes an extent or an element of an input, whose number is `position`."""

    _fields_ = (*words("port", "position"), *_halves("result"))


class Room(ctypes.Structure):
    _fields_ = _halves("room", "need")


class Scratch(ctypes.Structure):
    """A buffer that grows. `start` is aligned, and lies in `memory`."""

    _fields_ = words("start", "nbytes", "memory", "allocate", "free")


class ScratchUse(ctypes.Structure):
    """The address of a Scratch, the size that it must have, and where the steps last found it."""

    _fields_ = (*words("scratch"), *_halves("nbytes", "base"))


class Stage(ctypes.Structure):
    """What comes before and after a block, or before the whole call."""

    _fields_ = words(
        *("guards", "guard_count"),  # each is a Register
        "update",  # null if no register changes
    )


class Resizer(ctypes.Structure):
    """A Call that takes many shapes."""

    _fields_ = words(
        *("call", "run_call", "registers"),
        *("inputs", "input_count"),  # each is a Port
        *("extents", "extent_count", "elements", "element_count"),  # each is a Reading
        *("rooms", "room_count", "scratch_uses", "scratch_use_count"),
        "whole_call",  # the Stage for new shapes
        "stages",  # one for each block
        "restart",  # the Update that sets every STATE to zero
        "move",  # the Update for scratch buffers that have moved
        *("jobs", "job_count", "pools"),  # the call takes a pool only if it may share a job
        "grows",  # whether a step's size may change during a call
        "is_sized",  # whether the registers suit the inputs that were last read
        # Null, or the host's function that is called with `receiver` to find memory for the late
        # outputs. It returns whether it could not.
        *("deliver", "receiver"),
    )


class PortLink(ctypes.Structure):
    """One of the node's tensors, and the address of its Port."""

    _fields_ = words("index", "port", "is_variable")


class ResizingRoute(ctypes.Structure):
    """The way from a node to a Resizer."""

    _fields_ = words(
        *("resizer", "inputs", "input_count", "outputs", "output_count"),
        "malloc",  # C's own, as the interpreter frees the dims that it is given
        "spare",  # memory that stands for an empty tensor's
        "context",  # of the call in progress
    )
