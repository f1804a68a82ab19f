"""The StableHLO ops that the stock interpreter has kernels for."""

import numpy as np
import pytest

from delegate.modelbuilder import ModelBuilder
from tests.ops.cases import case, check_cases, flags, given, ints, table, x
from tests.support import check, create, load, noise, unsupported


def windows(source, start, combiner, size, **params):
    ones = [1] * len(size)
    plain = dict.fromkeys(("window_strides", "base_dilations", "window_dilations"), ones)
    params = {**plain, "padding": [0, 0] * len(size), "window_dimensions": size, **params}
    start = given(start, source.dtype) if combiner == "ADD" else np.array(start, source.dtype)
    return case("STABLEHLO_REDUCE_WINDOW", source, start, combined_by=combiner, **params)


def older_windows(source, function, *lists):
    return case("REDUCE_WINDOW", source, 0.5, *map(np.int64, lists), reduce_function=function)


def pad(source, low, high, interior):
    margins = {"edge_padding_low": low, "edge_padding_high": high, "interior_padding": interior}
    return case("STABLEHLO_PAD", source, given(7, source.dtype), **margins)


def gather(source, indices, offsets, collapsed, moved, vector, sizes):
    axes = {"offset_dims": offsets, "collapsed_slice_dims": collapsed, "start_index_map": moved}
    return case(
        "STABLEHLO_GATHER", source, indices, **axes, index_vector_dim=vector, slice_sizes=sizes
    )


def binary(op, *shape, **fields):
    return case(f"STABLEHLO_{op}", x(*shape, **fields), x(*shape, **fields))


SPREAD = {"base_dilations": [2, 3], "window_dilations": [2, 1], "padding": [-1, 3, 2, -2]}
OF_ANY_SIZE = [
    windows(x("n", "t+1", 5), -np.inf, "STABLEHLO_MAXIMUM", [1, 2, 1], window_strides=[1, 2, 1]),
    windows(x("t", "u"), 0.25, "ADD", [3, 2], base_dilations=[2, 1], padding=[2, 1, 0, 1]),
    older_windows(x("n", "t+2"), "MINIMUM", [1, 2], [1, 3], [1, 2]),
    pad(x("t", "u"), [1, 0], [2, 1], [0, 2]),
    case("DILATE", x("t", 6), [3, 1], 1.5),
    gather(x("t+1", 5), ints("u", 1, span=(0, 80)), [1, 2], [], [0], 1, [2, 5]),
    *(binary(op, "n", "t") for op in ("ADD", "MULTIPLY", "MAXIMUM", "MINIMUM")),
    binary("AND", "t", dtype="int32"),
    binary("SHIFT_LEFT", "t", dtype="int32", span=(0, 32)),
]


@table(
    windows=[
        windows(
            x(2, 4, 6, 6, 19),
            -np.inf,
            "STABLEHLO_MAXIMUM",
            [1, 2, 2, 3, 1],
            window_strides=[1, 2, 2, 2, 1],
        ),
        windows(x(5, 7), 0.25, "ADD", [3, 2], window_strides=[1, 2], **SPREAD),
        windows(ints(3, 9, dtype="int8"), 3, "STABLEHLO_MULTIPLY", [2, 3]),
        windows(
            ints(12, span=(0, 2**40), dtype="int64"), 0, "STABLEHLO_ADD", [12], padding=[11, 0]
        ),
        windows(flags(6, 7, share=0.8), True, "STABLEHLO_AND", [2, 2]),
        windows(flags(6, 7, share=0.2), False, "LOGICAL_OR", [2, 2]),
        older_windows(x(7, 9), "ADD", [2, 3], [2, 1], [1, 2]),
        older_windows(x(7, 9), "MAXIMUM", [3, 1], [1, 1], [2, 1]),
    ],
    moves=[
        pad(x(4, 5, 18), [1, -2, 0], [-1, 3, 0], [2, 1, 0]),
        pad(ints(6, 5, dtype="uint8"), [0, 3], [0, -4], [0, 2]),
        case("DILATE", ints(3, 4, dtype="int16"), [2, 3], np.int16(-9)),
        gather(x(3, 4, 2), ints(2, 3, 2, span=(0, 5)), [2, 3], [0], [1, 0], 2, [1, 2, 2]),
        gather(x(9, 21), ints(5, span=(0, 12), dtype="int64"), [1], [0], [0], 1, [1, 21]),
        gather(ints(6, 7, dtype="int8"), ints(2, 4, span=(0, 7)), [0], [1], [0, 1], 0, [3, 1]),
    ],
    elementwise=[
        binary("ADD", 3, 19, dtype="int8"),
        binary("ADD", 19, dtype="bool"),
        binary("MULTIPLY", 19, dtype="uint8"),
        binary("MULTIPLY", 19, dtype="float16"),
        binary("MINIMUM", 19, dtype="int64", span=(-(2**40), 2**40)),
        binary("AND", 19, dtype="int16"),
        case("STABLEHLO_SHIFT_LEFT", ints(32), given(range(32), "int32")),
        case("STABLEHLO_SHIFT_LEFT", ints(8, dtype="int8"), given(range(8), "int8")),
    ],
)
def test_stablehlo(cases, target):
    check_cases(cases, target)


def test_the_stock_scatter_still_finds_its_combiner():
    model = ModelBuilder()
    axes = {"update_window_dims": [], "inserted_window_dims": [0], "index_vector_dim": 1}
    axes |= {"scatter_dims_to_operand_dims": [0], "combined_by": "STABLEHLO_ADD"}
    shorts = ints(4, dtype="int16"), ints(3, 1, span=(0, 4)), ints(3, dtype="int16")
    values, _ = case("STABLEHLO_SCATTER", *shorts, **axes).add_to(model, np.random.default_rng(0))
    check(model, "cpu", values, left=["STABLEHLO_SCATTER", "STABLEHLO_ADD"])


def cases_of(*adds):
    model, shape = ModelBuilder(), (1, 3, 3, 4)
    bodies = [model.subgraph() for _ in adds]
    for body, add in zip(bodies, adds, strict=True):
        body.output(add(body, body.input(shape)))
    inputs, output = [model.input((), "int32"), model.input(shape)], model.tensor(shape)
    model.add("STABLEHLO_CASE", inputs, [output], subgraphs=[each.index for each in bodies])
    model.output(output)
    return model


def unary(op):
    return lambda body, source: body.op(op, source)


@pytest.mark.parametrize("number", [0, 1, 2, 3, -1])
def test_a_case_is_chosen_by_its_number_and_the_last_by_any_other(number, backend):
    model = cases_of(*map(unary, ("ABS", "NEG", "SQUARE")))
    check(model, backend, [np.array(number, np.int32), noise(1, 3, 3, 4)])


def test_a_case_that_is_left_leaves_them_all():
    load(cases_of(unary("ABS"), unsupported), gpu := create("cpu"))
    assert "CONV_2D is left" in gpu.report.left[0].reason
