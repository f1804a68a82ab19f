"""Every backend computes int64 in all its 64 bits, natively or in pairs of words."""

import itertools

import numpy as np
import pytest

from delegate.modelbuilder import ModelBuilder
from tests.ops.cases import case, check_cases, flags, given, ints, table, x
from tests.support import check, create, infer, load, noise, unsupported

WIDE = {"dtype": "int64"}
EDGES = [1, -1, 7, 2**16, 2**31 - 1, 2**31, -(2**31) - 1, 2**32 - 1, -(2**32), 3**39, 1 - 2**63]
FIRST, SECOND = (given(x, "int64") for x in zip(*itertools.product(EDGES, EDGES), strict=True))
FLOATS = [0.9, -2.5, 2.0**31, -(2.0**31), 3e9, -1e15, 2.0**63, -(2.0**63), 1e30, -1e30, np.nan]


def longs(*shape, bits=45):
    return ints(*shape, span=(-(2**bits), 2**bits), **WIDE)


@table(
    arithmetic=[
        *(case(op, FIRST, SECOND) for op in ("ADD", "SUB", "MUL", "FLOOR_MOD", "MAXIMUM")),
        *(case(op, FIRST, SECOND, dtype="bool") for op in ("LESS", "GREATER_EQUAL", "EQUAL")),
        case("NEG", FIRST),
        case("ADD", longs(3, 5), np.int64(2**40), activation="RELU"),
        case("SELECT_V2", flags(9), longs(9), np.int64(-(2**63))),
        *(case("CAST", FIRST, dtype=each) for each in ("float32", "int32", "uint8", "bool")),
        *(case("CAST", each, **WIDE) for each in (given(FLOATS), ints(7), flags(5))),
    ],
    sums_and_moves=[
        *(case(op, longs(5, 700), 1) for op in ("SUM", "REDUCE_MIN")),
        case("REDUCE_MAX", longs(0, 3), 0),
        case("REDUCE_PROD", longs(3, 6, bits=20), 0),
        case("CUMSUM", longs(2, 9), 1),
        case("TRANSPOSE", longs(9, 18), [1, 0]),
        case("PADV2", longs(2, 3), [[1, 0], [2, 3]], np.int64(2**50)),
        case("GATHER", longs(6, 5), ints(4, span=(0, 6), **WIDE)),
        case("ONE_HOT", given([1, 2**31], "int64"), 3, np.int64(2**40), np.int64(-1), axis=-1),
        case("DYNAMIC_UPDATE_SLICE", x(5, 4), x(2, 2), given([2**32, -(2**32) + 1], "int64")),
    ],
)
def test_int64(cases, target):
    check_cases(cases, target)


def test_an_index_is_not_cut_into_range(backend):
    model = ModelBuilder()
    model.output(model.op("GATHER", noise(5, 3), model.input((2,), "int64")))
    with pytest.raises(RuntimeError, match="out of range"):
        infer(load(model, create(backend)), [np.int64([1, 2**32 + 1])])


def test_a_hash_of_token_ids_is_exact(backend):
    model = ModelBuilder()
    mixed = model.op("MUL", model.input((1, 9), "int64"), np.int64(0x2545F4914F6CDD1D))
    model.output(model.op("GATHER", noise(97, 8), model.op("FLOOR_MOD", mixed, np.int64(97))))
    check(model, backend, [np.arange(9)[None] * 4999])


def test_wide_arithmetic_on_shapes_crosses_partitions(backend):
    def shape_of(tensor):
        return model.op("SHAPE", tensor, out_type="int64", **WIDE)

    model = ModelBuilder()
    image = model.op("ABS", model.input((1, 2, 3, 4)))
    wide = model.op("MUL", shape_of(image), np.int64(2**33))
    model.output(model.op("MUL", wide, shape_of(unsupported(model, image))))
    assert len(check(model, backend, left=["CONV_2D"]).partitions) == 2
