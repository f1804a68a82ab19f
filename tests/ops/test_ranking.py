"""Rankings at the sizes where their algorithms change, with ties and NaN."""

import numpy as np
import pytest

from tests.ops.cases import I8, build, case, check_cases, given, ints, run_delegated, table, x


def top(source, count):
    return case("TOPK_V2", source, count, dtypes=[source.dtype, "int32"])


def best(op, source, axis):
    return case(op, source, axis, dtype="int32", output_type="int32")


@table(
    rows_in_lanes=[
        best("ARG_MAX", ints(37, 21, span=(0, 9)), 1),
        best("ARG_MIN", x(19, 3, span=(0, 3), **I8), 1),
        best("ARG_MAX", given(np.full((17, 2), -np.inf)), 1),
    ],
    long_axes=[best("ARG_MAX", ints(3, 203, span=(0, 9)), 1), best("ARG_MIN", x(1030, 3), 0)],
)
def test_arg_extremes(cases, target):
    check_cases(cases, target)


@table(
    groups_and_ties=[top(ints(3, 1001, span=(0, 40)), 5)],
    lowest_integers=[top(given([-(2**31)] * 333 + [7], "int32"), 3)],
    picked_before_sorting=[
        top(x(2, 3953), 100),
        top(ints(2, 700, span=(-3, 2)), 64),
        top(given([-(2**31)] * 3000 + [2**31 - 1] * 9, "int32"), 128),
        top(x(600, span=(-9, -1)), 127),
    ],
    whole_sort=[top(x(2, 300, **I8), 300)],
)
def test_top_k(cases, target):
    check_cases(cases, target)


@pytest.mark.slow
@pytest.mark.large
@table(
    long_rows=[top(x(2, 50_257), 40), top(x(70_001), 1), top(ints(24_000), 300)],
    ordered=[top(given(np.arange(5000.0) * sign), 70) for sign in (1, -1, 0)],
    large_counts=[top(x(3, 2100), 2100), top(ints(30_000), 1500), top(x(5, 129), 65)],
)
def test_top_k_of_long_rows(cases, target):
    check_cases(cases, target)


def test_top_k_puts_nan_last_and_ties_the_zeros(target):
    """The stock kernel's order is not defined where there is a NaN."""
    row = np.full(400, np.nan, np.float32)
    row[[399, 7, 30, 250, 100]] = [np.inf, -0.0, 0.0, -1, -np.inf]
    model, inputs, _ = build([top(given(row), 7)])
    values, indices = run_delegated(model, inputs, target)
    assert indices.tolist() == [399, 7, 30, 250, 100, 0, 1]
    assert values.tobytes() == row[indices].tobytes()
