"""Specialises a partition for every shape that its free axes can have."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from delegate.compiler.shape_arithmetic import as_data, as_objects
from delegate.compiler.specialise import specialise
from delegate.executable.formulas import Operator
from delegate.graph import Array, Graph, Origin, Shape, Tensor
from delegate.graph.tensor import changed
from delegate.symbolic import Constraints
from delegate.symbolic.integers import symbol, terms_of

# The size to tune for, by what is free: an extent or an element, its input, and its number there.
Free = Mapping[tuple[Operator, int, int], int]


def generalise(
    whole: Graph, shapes: Sequence[Shape], values: Mapping[int, Array], free: Free
) -> Graph:
    """Gives a graph symbolic shapes, of which those given are the example.

    `values` has the inputs whose elements decide a shape, by position. The result has all the
    partition's inputs and outputs, whether or not its kernels touch them.
    """
    inputs: dict[Tensor, Tensor] = {}
    nonnegative: list[int] = []

    def size(kind: Operator, position: int, number: int, value: int) -> int:
        tuned_for = free.get((kind, position, number))
        unknown = symbol(kind, (position, number), value, tuned_for or value)
        is_free = tuned_for is not None and value >= 0
        if kind is Operator.ELEMENT:  # the executable compares the extents by itself
            nonnegative.extend([unknown] if is_free else [unknown - value, value - unknown])
        return unknown if is_free else value

    for position, (tensor, shape) in enumerate(zip(whole.inputs, shapes, strict=True)):
        if (data := values.get(position)) is None:
            shape = tuple(size(Operator.EXTENT, position, *pair) for pair in enumerate(shape))
        else:
            elements = enumerate(as_objects(data).flat)
            sizes = np.array([size(Operator.ELEMENT, position, *x) for x in elements], object)
            data = as_data(sizes.reshape(shape), tensor.dtype)
        inputs[tensor] = changed(tensor, shape=shape, data=data)
    graph = specialise(whole, inputs)
    constraints = graph.constraints or Constraints()
    for each in nonnegative:
        constraints.guard(terms_of(each))
    return replace(
        graph,
        inputs=tuple(x if x.data is None else changed(x, data=None) for x in graph.inputs),
        constraints=constraints,
        origin=Origin(whole, tuple(shapes), values, repr(sorted(free.items()))),
    )
