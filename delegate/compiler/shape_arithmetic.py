"""Folds the ops that a model applies to its own shapes, where those are symbolic.

Such a tensor's data is an array of objects. A boolean is then 0 or 1, and a float is its bits.
"""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from delegate import ops
from delegate.errors import require
from delegate.executable.formulas import Operator, bits_of
from delegate.graph import Array, Node, Tensor
from delegate.graph.params import Activation
from delegate.ops.base import Movement
from delegate.ops.movement.shaping import BroadcastArguments
from delegate.ops.reduction.reduce import reduced_axes
from delegate.symbolic import greater, is_fixed, lesser
from delegate.symbolic.integers import applied

TYPES = ("int32", "int64", "bool", "float32")
MOST_ELEMENTS = 256

Function = Callable[..., int]


def _less(a: int, b: int) -> int:
    return lesser(greater(b - a, 0), 1)


def _differ(a: int, b: int) -> int:
    return lesser(abs(a - b), 1)


def _floor_divide(a: int, b: int) -> int:
    require(b > 0 or b < 0, "it divides by zero")
    return a // b


def _truncated_quotient(a: int, b: int) -> int:
    return _floor_divide(a, b) if (a < 0) == (b < 0) else -_floor_divide(-a, b)


def _negated(x: int) -> int:
    return applied(Operator.FLOAT_MULTIPLY, x, bits_of(-1))


def _select(condition: int, a: int, b: int) -> int:
    return condition * a + (1 - condition) * b


def _float_less(a: int, b: int) -> int:
    """A difference is positive just where its bits are."""
    return _less(0, applied(Operator.FLOAT_ADD, b, _negated(a)))


def _ordering(less: Function) -> dict[str, Function]:
    return {
        "LESS": less,
        "GREATER": lambda a, b: less(b, a),
        "LESS_EQUAL": lambda a, b: 1 - less(b, a),
        "GREATER_EQUAL": lambda a, b: 1 - less(a, b),
    }


ON_INTEGERS: dict[str, Function] = {
    "ADD": operator.add,
    "ADD_N": lambda *terms: sum(terms),
    "SUB": operator.sub,
    "MUL": operator.mul,
    "NEG": operator.neg,
    "ABS": abs,
    "SIGN": lambda x: lesser(greater(x, -1), 1),
    "SQUARED_DIFFERENCE": lambda a, b: (a - b) * (a - b),
    "DIV": _truncated_quotient,
    "FLOOR_DIV": _floor_divide,
    "FLOOR_MOD": lambda a, b: a - _floor_divide(a, b) * b,
    "MAXIMUM": greater,
    "MINIMUM": lesser,
    "EQUAL": lambda a, b: 1 - _differ(a, b),
    "NOT_EQUAL": _differ,
    "LOGICAL_NOT": lambda x: 1 - x,
    "LOGICAL_AND": lesser,
    "LOGICAL_OR": greater,
    "SELECT_V2": _select,
    **_ordering(_less),
}
ON_FLOATS: dict[str, Function] = {
    "ADD": partial(applied, Operator.FLOAT_ADD),
    "SUB": lambda a, b: applied(Operator.FLOAT_ADD, a, _negated(b)),
    "MUL": partial(applied, Operator.FLOAT_MULTIPLY),
    "DIV": partial(applied, Operator.FLOAT_DIVIDE),
    "NEG": _negated,
    "SQUARE": lambda x: applied(Operator.FLOAT_MULTIPLY, x, x),
    "SQRT": partial(applied, Operator.FLOAT_SQRT),
    "FLOOR": partial(applied, Operator.FLOAT_FLOOR),
    "CEIL": lambda x: _negated(applied(Operator.FLOAT_FLOOR, _negated(x))),
    "ROUND": partial(applied, Operator.FLOAT_ROUND),
    "MAXIMUM": lambda a, b: _select(_float_less(a, b), b, a),
    "MINIMUM": lambda a, b: _select(_float_less(b, a), b, a),
    "SELECT_V2": _select,
    **_ordering(_float_less),
}
REDUCTIONS = {"SUM": "ADD", "REDUCE_PROD": "MUL", "REDUCE_MAX": "MAXIMUM", "REDUCE_MIN": "MINIMUM"}
REDUCTIONS |= {"REDUCE_ALL": "LOGICAL_AND", "REDUCE_ANY": "LOGICAL_OR"}

# What combines two elements of a segment, and what it starts from.
SEGMENTS: dict[str, tuple[Function, int]] = {
    "UNSORTED_SEGMENT_PROD": (operator.mul, 1),
    "UNSORTED_SEGMENT_SUM": (operator.add, 0),
    "UNSORTED_SEGMENT_MAX": (greater, -(2**31)),
    "UNSORTED_SEGMENT_MIN": (lesser, 2**31 - 1),
}


def is_symbolic(tensor: Tensor) -> bool:
    """Whether a tensor's values follow from shapes that are not fixed."""
    return tensor.data is not None and tensor.data.dtype == object


def as_data(elements: Array, dtype: str) -> Array:
    """Makes an array of objects a plain one, if none of them is symbolic."""
    if not is_fixed(*elements.flat):
        return elements
    return elements.astype(np.int32).view(dtype) if dtype == "float32" else elements.astype(dtype)


def as_objects(data: Array) -> Array:
    data = data.view(np.int32) if data.dtype == np.float32 else data
    return data if data.dtype == object else data.astype(np.int64).astype(object)


def fold(node: Node) -> list[Array] | None:
    """The results of a node whose inputs all have data, or None if a kernel has to compute them."""
    tensors = node.outputs if node.op == "SHAPE" else (*node.present_inputs, *node.outputs)
    if node.activation is not Activation.NONE or any(x.dtype not in TYPES for x in tensors):
        return None
    if any(each.size > MOST_ELEMENTS for each in node.outputs):
        return None
    if (results := _results(node)) is None:
        return None
    pairs = zip(results if isinstance(results, list) else [results], node.outputs, strict=True)
    return [as_data(np.array(x, object).reshape(y.shape), y.dtype) for x, y in pairs]


def _results(node: Node) -> Any:
    if node.op == "SHAPE":
        return np.array(node.input(0).shape, object)
    op, given = ops.lookup(node), node.values({})
    data = op.data_inputs(node)
    objects = [as_objects(each) for each in given if each is not None]
    functions = ON_FLOATS if data and data[-1].dtype == "float32" else ON_INTEGERS
    name = "SELECT_V2" if node.op == "SELECT" and node.input(0).rank <= 1 else node.op
    if function := functions.get(name) or (name == "CAST" and _conversion(node)):
        return np.frompyfunc(function, len(objects), 1)(*objects)
    if function := functions.get(REDUCTIONS.get(name, "")):
        axes = sorted(reduced_axes(node))
        rows = np.moveaxis(objects[0], axes, range(-len(axes), 0)).reshape(node.output.size, -1)
        return np.array([reduce(function, row) for row in rows], object) if rows.size else None
    if name in SEGMENTS:
        return _by_segment(node, objects[0]) if functions is ON_INTEGERS else None
    if isinstance(op, BroadcastArguments) or name == "CUMSUM":
        return op.reference(node, *given) if functions is ON_INTEGERS else None
    placed = any(is_symbolic(node.input(at)) for at in op.signature.indices)
    if not isinstance(op, Movement) or placed:
        return None
    pairs = zip(node.present_inputs, objects, strict=True)
    return op.reference(node, *(own if tensor in data else tensor.data for tensor, own in pairs))


def _by_segment(node: Node, data: Array) -> Array:
    """Combines a shape's extents by segment, which is how Keras merges axes."""
    (combine, start), segments = SEGMENTS[node.op], list(map(int, node.integers(1)))
    count, width = node.output.shape[0], math.prod(node.output.shape[1:])
    require(all(each < count for each in segments), f"{node} has an index that is out of range")
    results = np.full((count, width), start, object)
    for segment, row in zip(segments, data.reshape(len(segments), width), strict=True):
        if segment >= 0:
            results[segment] = [*map(combine, results[segment], row)]
    return results


def _conversion(node: Node) -> Function | None:
    source, target = node.input(0).dtype, node.output.dtype
    if target == "float32":
        return partial(applied, Operator.TO_FLOAT)
    if source == "float32":
        return None if target == "bool" else partial(applied, Operator.TO_INTEGER)
    return partial(_differ, 0) if target == "bool" else lambda x: x
