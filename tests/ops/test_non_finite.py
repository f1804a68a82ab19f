"""NaN and infinity pass through as in the stock kernels. docs/guarantees.md has the exceptions."""

import numpy as np

from tests.ops.cases import case, check_cases, given, table, w

ODD = given([np.nan, np.inf, -np.inf, 1.5, -2, 0, np.nan, 3, np.inf])
OTHER = given([1, 2, 3, np.nan, np.inf, -np.inf, np.nan, 2, 1])
ONLY_NAN = given(np.where(np.arange(48) == 17, np.nan, 0.5).reshape(1, 4, 4, 3))
UNARY = "ABS NEG SQUARE SQRT EXP LOG TANH FLOOR CEIL SIGN RELU RELU6 SIN".split()


@table(
    elementwise=[
        *[case(op, ODD) for op in UNARY],
        case("LEAKY_RELU", ODD, alpha=0.2),
        *[case(op, ODD, OTHER) for op in ("MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE")],
        *[case(op, ODD, OTHER, dtype="bool") for op in ("LESS", "EQUAL", "NOT_EQUAL")],
        *[case("CAST", ODD, dtype=dtype) for dtype in ("int32", "uint8")],
        *[case(op, ONLY_NAN, ONLY_NAN) for op in ("POW", "ATAN2", "DIV")],
        case("ADD", ONLY_NAN, ONLY_NAN, activation="RELU6"),
    ],
    layers=[
        case("CONV_2D", ONLY_NAN, w(5, 3, 3, 3), w(5), activation="RELU"),
        case("AVERAGE_POOL_2D", ONLY_NAN, filter=2),
        case("MEAN", ONLY_NAN, [1, 2]),
        case("SOFTMAX", ONLY_NAN),
        case("L2_NORMALIZATION", ONLY_NAN),
        case("PAD", ODD, [[1, 2]]),
    ],
)
def test_non_finite_inputs(cases, target):
    check_cases(cases, target)
