"""The index algebra, against Python's integers at every value of its unknowns."""

import itertools
import operator

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from delegate.codegen.index import Index, block_start, broadcast_position, flatten, unflatten
from delegate.codegen.operations import Operation
from delegate.codegen.values import Literal, Name
from delegate.sizes import cover

EXTENTS = {"i": 7, "j": 4}
POINTS = [dict(zip(EXTENTS, x, strict=True)) for x in itertools.product(range(7), range(4))]
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)


def unsigned(function):
    def checked(a, b):
        assert a >= 0, "shaders leave this undefined"
        return function(a, b)

    return checked


MEANINGS = {
    Operation.ADD: operator.add,
    Operation.SUBTRACT: operator.sub,
    Operation.MULTIPLY: operator.mul,
    Operation.SHIFT_RIGHT: operator.rshift,
    Operation.QUOTIENT: unsigned(operator.floordiv),
    Operation.REMAINDER: unsigned(operator.mod),
    Operation.MAXIMUM: max,
    Operation.MINIMUM: min,
    Operation.LESS: operator.lt,
    Operation.LESS_EQUAL: operator.le,
    Operation.AND: operator.and_,
    Operation.SELECT: lambda condition, a, b: a if condition else b,
}


def at(point, value):
    if isinstance(value, bool):
        return value
    if isinstance(value, Index):
        return at(point, value.value)
    if isinstance(value, Name):
        return point[value.name]
    if isinstance(value, Literal):
        return value.number
    return MEANINGS[value.operation](*(at(point, each) for each in value.args))


def unknown(name, extent):
    return Index.bounded(Name(name), 0, extent - 1)


def clamped(x, extent):
    return x.clamped(extent) if isinstance(x, Index) else min(max(x, 0), extent - 1)


# An expression is a function of the unknowns, which may be Index values or integers.
expressions = st.recursive(
    st.sampled_from([lambda i, j: i, lambda i, j: j]),
    lambda inner: st.one_of(
        st.builds(
            lambda f, a, b: lambda i, j: f(a(i, j), b(i, j)),
            st.sampled_from([operator.add, operator.sub]),
            *(inner, inner),
        ),
        st.builds(
            lambda f, a, n: lambda i, j: f(a(i, j), n),
            st.sampled_from([operator.add, operator.mul, lambda x, n: n - x]),
            *(inner, st.integers(-12, 12)),
        ),
        st.builds(
            lambda f, a, n: lambda i, j: f(a(i, j), n),
            st.sampled_from([operator.floordiv, operator.mod, clamped]),
            *(inner, st.integers(1, 12)),
        ),
    ),
    max_leaves=8,
)


@seeded
@given(expressions, st.integers(1, 20))
def test_an_index_has_its_value_and_keeps_to_what_it_claims(expression, n):
    index = expression(*itertools.starmap(unknown, EXTENTS.items()))
    for point in POINTS:
        want = expression(**point)
        assert at(point, index) == want and index.low <= want <= index.high
        assert want % n == 0 or not index.is_multiple_of(n)
        assert at(point, index.within(n)) == (0 <= want < n)
        assert at(point, index.or_zero(index.within(n))) == (want if 0 <= want < n else 0)


def test_what_is_known_costs_no_instruction():
    row, column = unknown("i", 7), unknown("j", 4)
    position = flatten([row, column], (7, 4))
    assert position.within(28) is True and (position + 28).within(28) is False
    assert position.clamped(28) is position
    for got, want in zip(unflatten(position, (7, 4)), (row, column), strict=True):
        assert got.value is want.value
    assert (row * 8).or_zero(column < 2).is_multiple_of(8)


@seeded
@given(st.lists(st.tuples(st.integers(1, 4), st.booleans()), min_size=1, max_size=4), st.data())
def test_broadcasting_agrees_with_numpy(axes, data):
    shape = [extent for extent, _ in axes]
    source = [extent if kept else 1 for extent, kept in axes][
        data.draw(st.integers(0, len(axes))) :
    ]
    want = np.broadcast_to(np.arange(np.prod(source, dtype=int)).reshape(source), shape).ravel()
    index = broadcast_position(unknown("i", want.size), shape, source)
    assert [at({"i": i}, index) for i in range(want.size)] == want.tolist()


def test_blocks_and_vectors_cover_an_axis_and_stay_inside_it():
    for extent, width in itertools.product(range(1, 40), (1, 2, 4, 6, 8, 16)):
        if width <= extent:
            count = -(-extent // width)
            start = block_start(unknown("i", count), width, extent)
            reached = {at({"i": i}, start) + lane for i in range(count) for lane in range(width)}
            assert reached == set(range(extent))
        if width != 6:
            reached = {first + lane for first, n in cover(extent, width) for lane in range(n)}
            assert reached == set(range(extent))


def test_division_by_a_product_is_exact_up_to_where_it_would_overflow():
    for divisor, bits in itertools.product((3, 7, 49, 335, 1001, 40_000), range(2, 20)):
        every = np.arange(2**bits)
        quotient, remainder = divmod(Index.bounded(Name("i"), 0, 2**bits - 1), divisor)
        for index, want in zip((quotient, remainder), np.divmod(every, divisor), strict=True):
            assert (in_32_bits(index.value, every) == want).all()


def in_32_bits(value, unknown):
    if isinstance(value, Name | Literal):
        return np.int32(getattr(value, "number", unknown))
    on_arrays = {Operation.QUOTIENT: operator.floordiv, Operation.REMAINDER: operator.mod}
    return (MEANINGS | on_arrays)[value.operation](*(in_32_bits(x, unknown) for x in value.args))
