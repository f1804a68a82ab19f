"""Segments, sparse tensors, sorted lists, diagonals and fake quantization."""

import numpy as np
import pytest

from tests.ops.cases import build, case, check_cases, given, ints, table, w, x
from tests.support import create, infer, load

KINDS = ("SUM", "PROD", "MAX", "MIN")
KEYS = np.int32([-7, 0, 2, 3, 9, 40])
PLACES = [[0, 0, 0], [0, 0, 2], [0, 2, 1], [1, 1, 0], [1, 1, 1], [1, 1, 2]]


def by_segment(kind, data, segments, count):
    return case(f"UNSORTED_SEGMENT_{kind}", data, segments, count)


def buckets(source, *boundaries):
    return case("BUCKETIZE", source, boundaries=boundaries, dtype="int32")


def by_key(wanted, rows):
    return case("HASHTABLE_LOOKUP", wanted, KEYS, rows, dtypes=[rows.dtype, "uint8"])


def sparse_lookup(rows, combiner):
    inputs = ints(6, span=(0, 9)), given(PLACES, "int32"), [2, 3, 3], x(6, span=(0.5, 2)), rows
    return case("EMBEDDING_LOOKUP_SPARSE", *inputs, combiner=combiner)


def fake(source, low, high, bits):
    return case("FAKE_QUANT", source, min=low, max=high, num_bits=bits)


OF_ANY_SIZE = [
    *(by_segment(kind, x("t", 5), ints("t", span=(-1, 4)), 4) for kind in KINDS),
    case("SEGMENT_SUM", x(4, "t"), [0, 0, 1, 2]),
    case("SPARSE_TO_DENSE", ints("t", 2, span=(0, 4)), [4, 5], x("t"), 0.5),
    case(
        "EMBEDDING_LOOKUP_SPARSE",
        *(ints("t", span=(0, 9)), ints("t", 2, span=(0, 3)), [3, 3], x("t"), w(9, 6)),
    ),
    buckets(x("n", "t"), -1, 0, 0.5),
    by_key(ints("t", span=(-8, 10)), w(6, 3)),
    case("MATRIX_DIAG", x("n", "t")),
    case("MATRIX_SET_DIAG", x("n", "t", "t+u"), x("n", "t")),
    fake(x("t", "u"), -1, 1.5, 4),
]


@table(
    segments=[
        *(by_segment(kind, x(30, 19), ints(30, span=(-2, 8)), 9) for kind in KINDS),
        *(by_segment(kind, ints(4, 3, span=(-4, 5)), ints(4, 3, span=(0, 5)), 6) for kind in KINDS),
        case("SEGMENT_SUM", ints(5, 2, 3), [0, 1, 1, 1, 2]),
        case("SPARSE_TO_DENSE", given([4, 1, 4], "int64"), [6], ints(3, dtype="int8"), np.int8(7)),
        case("SPARSE_TO_DENSE", given(PLACES, "int32"), [2, 3, 3], x(6), given(-1)),
        *(sparse_lookup(w(9, 2, 5), each) for each in ("SUM", "MEAN", "SQRTN")),
    ],
    others=[
        buckets(given([-np.inf, -1, 0, 0.1, 5, np.inf, np.nan]), -1, 0, 0, 3),
        buckets(ints(40, dtype="int64"), *range(-40, 40, 5)),
        buckets(ints(3), 0.5),
        by_key(ints(30, span=(-9, 42)), x(6, 2, 9)),
        by_key(given([40, 1, -7], "int32"), ints(6, dtype="int8")),
        case("MATRIX_DIAG", ints(2, 19, dtype="uint8")),
        case("MATRIX_SET_DIAG", x(2, 7, 3), x(2, 3)),
        case("MATRIX_SET_DIAG", ints(3, 18, dtype="int64"), ints(3, dtype="int64")),
        fake(x(50), -1.1, 0.7, 8),
        fake(given(np.arange(-4, 20) / 4), 0, 3.5, 3),
    ],
)
def test_lookups(cases, target):
    check_cases(cases, target)


@pytest.mark.parametrize(
    "wrong",
    [
        by_segment("SUM", x(2, 3), given([0, 4], "int32"), 4),
        case("SPARSE_TO_DENSE", given([-1], "int32"), [4], x(1), 0.0),
    ],
    ids=["segment", "place"],
)
def test_a_place_outside_the_result_fails_the_call(wrong, backend):
    model, inputs, _ = build([wrong])
    with pytest.raises(RuntimeError, match="out of range"):
        infer(load(model, create(backend)), inputs)
