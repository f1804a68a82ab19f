"""Works out the recipe for a recorded array, with as few passes over the weights as it can.

Rearrangements that follow each other become one gather. What such a function does is found by
giving it an array of the elements' positions in place of the elements.
"""

import math

import numpy as np
from numpy.lib.stride_tricks import as_strided

from delegate.export.packing.gathers import MOST_AXES, Gather
from delegate.export.packing.recipe import Recipe, UnfitError
from delegate.export.packing.record import Derivation, View
from delegate.graph import Array
from delegate.graph.provenance import TYPES, Step

INT2, INT4, INT8 = map(TYPES.index, ("int2", "int4", "int8"))
FLOAT16, FLOAT32 = map(TYPES.index, ("float16", "float32"))
WIDEN, ROUND, UNPACK = (FLOAT16, FLOAT32, 0), (FLOAT32, FLOAT16, 0), (INT4, INT8, 0)
UNDOES = {ROUND: WIDEN, (INT8, INT4, 0): UNPACK, (INT8, INT2, 0): (INT2, INT8, 0)}


def recipe_for(view: View) -> Recipe:
    """The recipe for a view's elements in row-major order. It may raise UnfitError."""
    whole, nbytes = view.of, math.prod(view.shape) * view.itemsize
    if not nbytes:
        return Recipe.literal(b"")
    if _is_contiguous(view):
        if not whole.how:
            return _gathered(whole, np.array([view.offset]), nbytes)
        if view.offset % (size := whole.inputs[0].itemsize) == 0 == nbytes % size:
            view = View(whole, view.offset, (nbytes // size,), (size,), size)
    return _gathered(*_positions(view), view.itemsize)


def _is_contiguous(view: View) -> bool:
    stride = view.itemsize
    for extent, own in zip(view.shape[::-1], view.strides[::-1], strict=True):
        if extent > 1 and own != stride:
            return False
        stride *= extent
    return True


def _positions(view: View) -> tuple[Derivation, Array]:
    """The earliest array that has all of a view's elements whole, and the offset of each there."""
    whole, size = view.of, view.itemsize
    if whole.how and not any(each % size for each in (view.offset, whole.nbytes, *view.strides)):
        earlier, positions = _positions(whole.inputs[0])
        moved = _in_units(np.ravel(whole.how(positions)), whole.inputs[0].itemsize, size)
        if moved is not None:
            strides = [each // size * moved.itemsize for each in view.strides]
            return earlier, as_strided(moved[view.offset // size :], view.shape, strides)
    dtype = np.int32 if whole.nbytes < 2**31 else np.int64
    positions = np.array(view.offset, dtype)
    for extent, stride in zip(view.shape, view.strides, strict=True):
        positions = np.add.outer(positions, (np.arange(extent) * stride).astype(dtype))
    return whole, positions


def _in_units(positions: Array, old: int, new: int) -> Array | None:
    """The positions of runs of another size. None unless each of those is unbroken."""
    if old % new == 0:
        return np.add.outer(positions, np.arange(0, old, new, dtype=positions.dtype)).ravel()
    if new % old:
        return None
    parts = positions.reshape(-1, new // old)
    unbroken = all((parts[:, at] == parts[:, 0] + at * old).all() for at in range(1, new // old))
    return parts[:, 0].copy() if unbroken else None


def _gathered(whole: Derivation, positions: Array, unit: int) -> Recipe:
    """The recipe that takes a run of `unit` bytes from each of some offsets in an array."""
    if whole.step is Step.SOURCE:  # only this much of the file is known to be one tensor's
        first = int(positions.min())
        source = Recipe(Step.SOURCE, int(positions.max()) + unit - first, (), (first,))
        return _from(source, positions - first, unit)
    if whole.step is Step.CONVERT and whole.parameters == WIDEN and unit == 4:
        # Widening last needs no memory but the target's.
        earlier, halves = _positions(whole.inputs[0])
        narrow = _gathered(earlier, np.ravel(halves)[positions // unit], 2)
        return Recipe(Step.CONVERT, 2 * narrow.nbytes, (narrow,), WIDEN)
    return _from(_recipe_of(whole), positions, unit)


def _from(source: Recipe, positions: Array, unit: int) -> Recipe:
    gather = Gather.from_positions(positions, unit)
    if gather.unit == source.nbytes and not gather.axes:
        return source
    if len(gather.axes) > MOST_AXES:
        raise UnfitError("it has too many axes")
    return Recipe(Step.GATHER, gather.nbytes, (source,), gather.parameters)


def _recipe_of(whole: Derivation) -> Recipe:
    if whole.how:
        earlier, positions = _positions(source := whole.inputs[0])
        return _gathered(earlier, whole.how(positions), source.itemsize)
    inputs = tuple(map(recipe_for, whole.inputs))
    return _simplest(Recipe(whole.step, whole.nbytes, inputs, whole.parameters))


def _simplest(recipe: Recipe) -> Recipe:
    """Leaves out a conversion whose result the next step does not need."""
    if len(recipe.inputs) != 1 or (conversion := recipe.inputs[0]).step is not Step.CONVERT:
        return recipe
    numbers = recipe.numbers
    if recipe.step is Step.CONVERT:
        source, target, zero = numbers
        if UNDOES.get((source, target, zero)) == conversion.parameters:
            return conversion.inputs[0]
    if recipe.step is Step.SUM and conversion.parameters == UNPACK and numbers[1] % 2 == 0:
        return recipe._replace(inputs=conversion.inputs, parameters=(INT4, *numbers[1:]))
    return recipe
