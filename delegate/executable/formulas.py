"""The formulas by which a resizable executable works out its sizes from its inputs' shapes.

Each formula gives the value of one *register*, whose number is the formula's own, from earlier
registers. docs/executable.md describes them. The CPU's runtime library computes the same values in
native code.
"""

import math
import operator
import struct
from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

import numpy as np

LARGEST_INTEGER = 2**31 - 1


class Operator(IntEnum):
    """What a formula does with its two operands, `a` and `b`."""

    CONSTANT = 0  # a itself
    EXTENT = 1  # of axis b of input tensor a
    ELEMENT = 2  # number b of input tensor a. For a float, it is its bits.
    STATE = 3  # zero when a call starts, and then what an assignment last gave it
    ROOM = 4  # the bytes that are set aside for the need in register a
    # In the rest, a and b are registers.
    ADD = 5
    MULTIPLY = 6
    DIVIDE = 7  # rounding down. It gives zero unless b is positive.
    MINIMUM = 8
    MAXIMUM = 9
    # A register holds a float32 as its bits, read as a signed integer.
    TO_FLOAT = 10
    TO_INTEGER = 11  # rounding towards zero, within 32 bits. NaN gives the largest.
    FLOAT_ADD = 12
    FLOAT_MULTIPLY = 13
    FLOAT_DIVIDE = 14
    FLOAT_SQRT = 15
    FLOAT_FLOOR = 16
    FLOAT_ROUND = 17  # ties go to the even number


class Formula(NamedTuple):
    operator: Operator
    a: int = 0
    b: int = 0


def bits_of(number: float) -> int:
    with np.errstate(over="ignore"):
        return int(np.float32(number).view(np.int32))


def float_of(bits: int) -> np.float32:
    return np.float32(struct.unpack("<f", struct.pack("<I", bits & 0xFFFFFFFF))[0])


def _on_floats(function: Callable[[np.float32, np.float32], float]) -> Callable[[int, int], int]:
    def on_bits(a: int, b: int) -> int:
        with np.errstate(all="ignore"):
            return bits_of(function(float_of(a), float_of(b)))

    return on_bits


def _to_integer(a: int, _: int) -> int:
    number = float(float_of(a))
    if math.isnan(number):
        return LARGEST_INTEGER
    return int(min(max(number, -LARGEST_INTEGER - 1), LARGEST_INTEGER))


ARITHMETIC: dict[Operator, Callable[[int, int], int]] = {
    Operator.ADD: operator.add,
    Operator.MULTIPLY: operator.mul,
    Operator.DIVIDE: lambda a, b: a // b if b > 0 else 0,
    Operator.MINIMUM: min,
    Operator.MAXIMUM: max,
    Operator.TO_FLOAT: lambda a, _: bits_of(a),
    Operator.TO_INTEGER: _to_integer,
    Operator.FLOAT_ADD: _on_floats(operator.add),
    Operator.FLOAT_MULTIPLY: _on_floats(operator.mul),
    Operator.FLOAT_DIVIDE: _on_floats(operator.truediv),
    Operator.FLOAT_SQRT: _on_floats(lambda a, _: np.sqrt(a)),
    Operator.FLOAT_FLOOR: _on_floats(lambda a, _: np.floor(a)),
    Operator.FLOAT_ROUND: _on_floats(lambda a, _: np.rint(a)),
}
