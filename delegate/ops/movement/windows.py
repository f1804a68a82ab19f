"""Ops that read or replace a window of fixed size, at a place that arrives at run time."""

import math
import operator
from abc import abstractmethod
from dataclasses import replace
from typing import Any

import numpy as np

from delegate.codegen import maths
from delegate.codegen.index import Index, flatten
from delegate.codegen.maths import Number
from delegate.codegen.values import Condition
from delegate.errors import require
from delegate.graph import Array, Node, Shape, Tensor
from delegate.graph.control import REPLACE_ROWS, WINDOW_AT, RowsParams, WindowAtParams, WindowStart
from delegate.graph.walk import strides_of
from delegate.lowering.context import Lowering
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.ops.base import ANY, MOVED, Fusion, Movement, Signature, register
from delegate.symbolic import same, same_shape


def _check_elements(node: Node, start: Tensor) -> None:
    count = node.params_as(WindowAtParams).elements
    require(same(start.size, count), f"its place must have {count} elements")


def _load_start(k: TensorKernel, node: Node, start: Tensor, place: WindowStart, size: int) -> Index:
    """Loads where a window starts on one axis.

    A window that does not fit fails the call, unfollowed.
    """
    first, latest = _unwrapped(node, k.load_int32(start, Index(place.element)), place, size)
    k.status.fail_when((first < 0) | (first > latest), _misfit(node))
    return Index.from_data(first, latest + 1)


def _start_value(node: Node, start: Array, place: WindowStart, size: int) -> int:
    first, latest = _unwrapped(node, start.item(place.element), place, size)
    require(0 <= first <= latest, _misfit(node))
    return int(first)


def _unwrapped(node: Node, element: Number, place: WindowStart, size: int) -> tuple[Number, int]:
    """Gives a window's start, counted from the front, and the most that it may be."""
    extent, first = node.input(0).shape[place.axis], element + place.offset
    if place.wraps_below is not None:
        first = maths.where(first < place.wraps_below, first + extent, first)
    return first, extent - size


def _misfit(node: Node) -> str:
    return f"node {node.index} takes a slice that does not fit in its input"


@register(WINDOW_AT)
class WindowAt(Movement):
    """An internal op that slices at a place which arrives at run time.

    Its inputs are a tensor, where the window starts, and its size for each of those elements.
    """

    signature = Signature(ANY, (3, 3), static=(2,), indices=(1,))
    scratch_bindings = 1  # the status

    def placed(self, node: Node) -> list[tuple[WindowStart, int]]:
        """Pairs each of the window's starts with its size on that axis."""
        sizes = node.integers(2)
        return [(each, sizes[each.element]) for each in node.params_as(WindowAtParams).starts]

    def shapes(self, node: Node) -> list[Shape]:
        _check_elements(node, node.input(1))
        shape = list(node.input(0).shape)
        for place, size in self.placed(node):
            require(0 <= size <= shape[place.axis], f"{size} do not fit in {shape[place.axis]}")
            shape[place.axis] = size
        return [tuple(shape)]

    def reference(self, node: Node, *values: Any) -> Array:
        x, start, _ = values
        for place, size in self.placed(node):
            x = x.take(_start_value(node, start, place, size) + np.arange(size), place.axis)
        return np.asarray(x)

    def lower(self, node: Node, lowering: Lowering) -> None:
        source, output = node.input(0), node.output
        last = max(place.axis % source.rank for place, _ in self.placed(node))
        shape = (*output.shape[:last], math.prod(output.shape[last:]))  # the rest is one run
        strides = strides_of(source.shape)
        with lowering.kernel() as k:
            for (*outer, column), lanes in k.sweep(shape):
                at = sum(map(Index.__mul__, outer, strides), column)
                for place, size in self.placed(node):
                    at += _load_start(k, node, node.input(1), place, size) * strides[place.axis]
                k.write(output, flatten([*outer, column], shape), k.load(source, at, lanes))


class Update(Movement):
    """An op that replaces one window of a tensor.

    Its inputs are the tensor, what replaces the window, and where.
    """

    signature = Signature(ANY, (3, 3), indices=(2,))
    fusion = Fusion.NONE  # in place, it would not visit every element

    @abstractmethod
    def starts(self, k: TensorKernel, node: Node) -> list[Index]:
        """Loads where the window starts, on each axis."""

    def lower(self, node: Node, lowering: Lowering) -> None:
        source, update, _ = node.present_inputs
        if node.in_place and lowering.alias(node.output, source):
            self._overwrite(node, lowering)
            return
        whole_rows = update.shape[-1:] == source.shape[-1:]

        def build(k: TensorKernel) -> None:
            for coordinates, lanes in k.sweep(source.shape, run=0 if whole_rows else 1):
                within = list(map(Index.__sub__, coordinates, self.starts(k, node)))
                inside: Condition = True
                for coordinate, size in zip(within, update.shape, strict=True):
                    inside = inside & coordinate.within(size)
                at = flatten(coordinates, source.shape)
                old = k.load(source, at, lanes)
                value = k.load_or(update, flatten(within, update.shape), lanes, inside, old)
                k.write(node.output, at, value)

        lowering.launch(build, *node.present_inputs)

    def _overwrite(self, node: Node, lowering: Lowering) -> None:
        if (update := node.input(1)).size:
            with lowering.kernel() as k:
                for coordinates, lanes in k.sweep(update.shape):
                    target = list(map(Index.__add__, coordinates, self.starts(k, node)))
                    value = k.load(update, flatten(coordinates, update.shape), lanes)
                    k.write(node.output, flatten(target, node.output.shape), value)


@register("DYNAMIC_UPDATE_SLICE")
class DynamicUpdateSlice(Update):
    """An update whose start is moved back inside if it would leave the tensor."""

    signature = Signature(MOVED, (3, 3), indices=(2,))

    def shapes(self, node: Node) -> list[Shape]:
        source, update, start = node.present_inputs
        fits = source.rank == update.rank and same(start.size, source.rank)
        require(fits, "it needs a start for each axis")
        require(all(map(operator.le, update.shape, source.shape)), "its update is too large")
        return [source.shape]

    def reference(self, node: Node, *values: Any) -> Array:
        source, update, start = values
        start = np.clip(start.ravel(), 0, np.subtract(source.shape, update.shape))
        result = source.copy()
        result[tuple(map(slice, start, start + update.shape))] = update
        return result

    def starts(self, k: TensorKernel, node: Node) -> list[Index]:
        source, update, start = node.present_inputs
        slack = enumerate(map(operator.sub, source.shape, update.shape))
        return [Index.from_data(k.load(start, Index(axis)), most + 1) for axis, most in slack]


@register(REPLACE_ROWS)
class ReplaceRows(Update):
    """An internal op that joins the rows before a place, some new ones, and the rows after those.

    The new rows must fit.
    """

    def lower(self, node: Node, lowering: Lowering) -> None:
        # With the status, the tensor that holds the place would be one binding too many.
        checked = lowering.scratch((), "int32")
        with lowering.kernel() as k, k.grid(1) as (at,):
            (place,), rows = node.params_as(RowsParams).starts, node.input(1).shape[0]
            k.write(checked, at, _load_start(k, node, node.input(2), place, rows).value)
        super().lower(replace(node, inputs=(*node.inputs[:2], checked)), lowering)

    def shapes(self, node: Node) -> list[Shape]:
        (source, update, start), params = node.present_inputs, node.params_as(RowsParams)
        _check_elements(node, start)
        fits = source.rank and same_shape(update.shape, (params.rows, *source.shape[1:]))
        require(fits and params.rows <= source.shape[0], "its new rows would change its shape")
        return [source.shape]

    def reference(self, node: Node, *values: Any) -> Array:
        source, update, start = values
        first = _start_value(node, start, node.params_as(RowsParams).starts[0], len(update))
        return np.concatenate([source[:first], update, source[first + len(update) :]])

    def starts(self, k: TensorKernel, node: Node) -> list[Index]:
        source, update, checked = node.present_inputs
        first = Index.from_data(k.load(checked, Index()), source.shape[0] - update.shape[0] + 1)
        return [first, *[Index()] * (source.rank - 1)]
