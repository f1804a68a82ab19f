"""Pads convolutions, pools and padding ops, which see a little past an axis's valid length."""

from functools import partial

import numpy as np

from delegate.compiler.capacity.lengths import Actual
from delegate.compiler.capacity.padder import Padder
from delegate.errors import require
from delegate.graph import Array, Node, Tensor
from delegate.graph.params import Padding, PoolParams, WindowParams
from delegate.kernels.window import WindowAxis
from delegate.lowering import numerics
from delegate.ops.base import window_axes
from delegate.ops.movement.padding import margins_of

WINOGRAD_WINDOW, WINOGRAD_REACH = (3, 3), 6  # its transforms mix every pixel of a square


def add_window(padder: Padder, node: Node) -> None:
    source, params = node.input(0), node.params_as(WindowParams)
    others = node.present_inputs[1:]
    require(3 not in padder.axes(source), f"{node} has channels that vary")
    require(not any(map(padder.axes, others)), f"{node} has weights that vary")
    taps = params.filter if isinstance(params, PoolParams) else others[0].shape[1:3]
    is_float = (node.op, source.dtype) == ("CONV_2D", "float32")
    # Dynamic quantization takes its scale from the whole image.
    sees_all = is_float and taps != (1, 1) and bool(numerics.quantization_of(others[0]))
    mixes = is_float and not sees_all and (taps, params.stride) == (WINOGRAD_WINDOW, (1, 1))

    def window(axis: int, actual: Actual) -> WindowAxis:
        return window_axes(node, actual.shape(node.input(0))[1:3], taps)[axis - 1]

    def is_inside(axis: int, actual: Actual) -> bool:
        return not any(window(axis, actual).margins) and not window(axis, padder.full).before

    def shift(axis: int, actual: Actual) -> int:
        """How much more padding lies ahead of an axis than in the bucket.

        With a stride, that padding depends on the axis's length.
        """
        return window(axis, actual).before - window(axis, padder.full).before

    def stays(axis: int, actual: Actual) -> bool:
        return not shift(axis, actual)

    def can_shift(axis: int, actual: Actual) -> bool:
        return 0 <= shift(axis, actual) <= source.shape[axis] - window(axis, actual).size

    def shifted(axis: int, actual: Actual) -> Array:
        size, places = window(axis, actual).size, np.arange(source.shape[axis])
        places -= shift(axis, actual)
        return np.where((places >= 0) & (places < size), places, min(size, len(places) - 1))

    axes = sorted(padder.axes(source) - {0})
    if node.op in ("AVERAGE_POOL_2D", "L2_POOL_2D"):
        inside = all(padder.always(partial(is_inside, axis)) for axis in axes)
        require(inside, f"{node} averages over an edge that moves")
    elif axes and (mixes or sees_all or params.padding is Padding.SAME):
        axes = [axis for axis in axes if taps[axis - 1] > 1 or sees_all]
        margin = None if sees_all else max(map(int.__mul__, taps, params.dilation)) + WINOGRAD_REACH
        lowest = numerics.stored_limits(source)[0]
        fill = lowest if node.op == "MAX_POOL_2D" else numerics.zero_of(source)
        source = padder.masked(node, source, axes, fill, margin)
        for axis in axes:
            if not padder.always(partial(stays, axis)):
                require(padder.always(partial(can_shift, axis)), f"{node} has no room to shift")
                moved = padder.tensor(source)
                padder.set_valid_part(moved, padder.valid_part_of(source))
                source = padder.gather(node, source, axis, partial(shifted, axis), moved)
    padder.add(node, {0: source}, skips=not mixes)


def add_padding(padder: Padder, node: Node) -> None:
    source, axes = node.input(0), sorted(padder.axes(node.input(0)) | padder.axes(node.output))

    def margins(actual: Actual) -> Array:
        return np.reshape(margins_of(actual.nodes[node]), (-1, 2))

    full = margins(padder.full)
    starts_alike = padder.always(lambda actual: (margins(actual)[:, 0] == full[:, 0]).all())
    steady = padder.always(lambda actual: (margins(actual) == full).all())
    require(starts_alike, f"{node} has a margin that varies")
    ends = [axis for axis in axes if full[axis, 1] or not steady]
    if node.op == "MIRROR_PAD":
        require(steady and not full[axes].any(), f"{node} mirrors an edge that moves")
    elif ends:
        reach = int(full[ends, 1].max()) if steady else None
        source = padder.masked(node, source, ends, _filler(padder, node), reach)
    padder.add(node, {0: source})


def _filler(padder: Padder, node: Node) -> float:
    given: Tensor | None = node.optional(2)
    if given is None:
        return numerics.zero_of(node.output)
    known = given.data is not None and padder.keeps_its_values(given)
    require(known, f"{node} pads with a value that varies")
    value: float = np.asarray(given.data).item()
    return value
