"""Every operation of the kernel language, with the types that it takes and gives.

Operations work lane by lane. None converts its operands: they have one type and one width.
"""

from dataclasses import dataclass
from enum import Enum

from delegate.codegen.scalars import (
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT8,
    INT16,
    INT32,
    INT64,
    ScalarType,
)

INTEGERS = (INT8, INT16, INT32, INT64)
FLOATS = (FLOAT16, FLOAT32, FLOAT64)
NUMBERS = (*INTEGERS, *FLOATS)
ANY = (*NUMBERS, BOOL)


@dataclass(frozen=True, eq=False)  # equal ones would make Operation's members aliases
class Typing:
    """The operands that an operation takes, and the type that it gives."""

    arity: int
    operands: tuple[ScalarType, ...]  # the types that they may have
    result: ScalarType | None = None  # if it is not the operands' type
    condition: bool = False  # a boolean comes ahead of them, as a scalar or lane by lane
    constant: bool = False  # an integer literal follows them, the same for all lanes


class Operation(Enum):
    ADD = Typing(2, NUMBERS)
    SUBTRACT = Typing(2, NUMBERS)
    MULTIPLY = Typing(2, NUMBERS)
    MULTIPLY_ADD = Typing(3, NUMBERS)
    NEGATE = Typing(1, NUMBERS)
    ABS = Typing(1, NUMBERS)
    # These two give their first operand when either one is NaN.
    MAXIMUM = Typing(2, NUMBERS)
    MINIMUM = Typing(2, NUMBERS)
    # These may then give either operand, which saves a shader three instructions.
    LARGER = Typing(2, NUMBERS)
    SMALLER = Typing(2, NUMBERS)

    LESS = Typing(2, NUMBERS, BOOL)
    LESS_EQUAL = Typing(2, NUMBERS, BOOL)
    EQUAL = Typing(2, ANY, BOOL)
    AND = Typing(2, (BOOL,))
    OR = Typing(2, (BOOL,))
    NOT = Typing(1, (BOOL,))
    SELECT = Typing(2, ANY, condition=True)

    CONVERT = Typing(1, NUMBERS)  # to any number type. An integer result rounds towards zero.
    FLOAT_BITS = Typing(1, (FLOAT32,), INT32)
    BITS_AS_FLOAT = Typing(1, (INT32,), FLOAT32)

    BIT_AND = Typing(2, INTEGERS)
    BIT_OR = Typing(2, INTEGERS)
    BIT_XOR = Typing(2, INTEGERS)
    SHIFT_RIGHT = Typing(2, INTEGERS)  # it keeps the sign
    DIVIDE_INTEGERS = Typing(2, INTEGERS)  # towards zero. The divisor must not be zero.
    DIVIDE_UNSIGNED = Typing(2, (INT32,))
    WRAPPING_MULTIPLY_ADD = Typing(3, (INT32,))  # the low 32 bits, where C leaves overflow open
    # Of a scalar index, which is never negative.
    QUOTIENT = Typing(1, (INT32,), constant=True)
    REMAINDER = Typing(1, (INT32,), constant=True)

    # What the thread holds whose number differs from this one's in just the constant's bits.
    EXCHANGE = Typing(1, (INT32, INT64, FLOAT32), constant=True)

    DIVIDE = Typing(2, FLOATS)  # as the device does it, which may be a little off
    FLOOR = Typing(1, FLOATS)
    CEIL = Typing(1, FLOATS)
    ROUND_EVEN = Typing(1, FLOATS)
    SQRT = Typing(1, FLOATS)
    RSQRT = Typing(1, FLOATS)
    # Renderers build some of these from a float32's bits.
    DIVIDE_EXACTLY = Typing(2, (FLOAT32,))
    FLOOR_DIVIDE = Typing(2, (FLOAT32,))
    FMOD = Typing(2, (FLOAT32,))
    POWER = Typing(2, (FLOAT32,))
    ATAN2 = Typing(2, (FLOAT32,))
    EXP = Typing(1, (FLOAT32,))
    LOG = Typing(1, (FLOAT32,))
    SIN = Typing(1, (FLOAT32,))
    COS = Typing(1, (FLOAT32,))
    TANH = Typing(1, (FLOAT32,))
    ERF = Typing(1, (FLOAT32,))

    # In the rest, a lane packs two 16-bit or four 8-bit integers: S is signed and U unsigned.
    # A device's limits say which of them it has.
    DOT2_S16 = Typing(2, (INT32,))
    DOT2_U8_S8 = Typing(3, (INT32,))  # each half of the first, plus two products of the others
    # The first operand, plus the dot product of the other two.
    DOT4_S8_S8 = Typing(3, (INT32,))
    DOT4_U8_S8 = Typing(3, (INT32,))
    DOT4_U8_U8 = Typing(3, (INT32,))
    # The same, but the last operand has all lanes' first two bytes, and then all their last two.
    SPLIT_DOT4_S8 = Typing(3, (INT32,))
    SPLIT_DOT4_S7 = Typing(3, (INT32,))  # none of them is -128, so 16 bits hold two products
    SPLIT_DOT4_U8 = Typing(3, (INT32,))
    # A 2x2 matrix, plus the dot products of two rows and two columns of eight signed bytes.
    MATRIX_S8 = Typing(3, (INT32,))
    # Not packed yet: the operand less the constant, or the nearest number that int8 holds.
    SATURATE_TO_INT8 = Typing(1, (INT32,), INT8, constant=True)
    # Two of the four bytes as 16-bit integers, less the constant.
    WIDEN_EVEN_S8 = Typing(1, (INT32,), constant=True)
    WIDEN_EVEN_U8 = Typing(1, (INT32,), constant=True)
    WIDEN_ODD_S8 = Typing(1, (INT32,), constant=True)
    WIDEN_ODD_U8 = Typing(1, (INT32,), constant=True)

    __hash__ = object.__hash__  # as for ScalarType

    def __init__(self, typing: Typing) -> None:
        self.typing = typing

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        """Pickles an operation by its name.

        A kernel's digest is of its pickle, which would otherwise hold only the typing.
        """
        return getattr, (Operation, self.name)


DOT4 = {  # by whether each factor is signed
    (True, True): Operation.DOT4_S8_S8,
    (False, True): Operation.DOT4_U8_S8,
    (False, False): Operation.DOT4_U8_U8,
}
WIDEN = {  # by whether it takes the odd bytes, and whether they are signed
    (False, True): Operation.WIDEN_EVEN_S8,
    (False, False): Operation.WIDEN_EVEN_U8,
    (True, True): Operation.WIDEN_ODD_S8,
    (True, False): Operation.WIDEN_ODD_U8,
}
WIDENED = {operation: which for which, operation in WIDEN.items()}
