"""StableHLO's gather, which takes a slice of fixed size at each of many places."""

from typing import Any, NamedTuple

import numpy as np

from delegate.codegen.index import Index, flatten
from delegate.errors import require
from delegate.graph import Array, Node, Shape
from delegate.graph.params import SliceGatherParams
from delegate.graph.walk import strides_of
from delegate.lowering.context import Lowering
from delegate.ops.base import MOVED, Movement, Signature, register
from delegate.symbolic import same


class Layout(NamedTuple):
    """What each axis of a gather's result runs along."""

    shape: Shape
    source_axes: dict[int, int]  # for each axis of the result that runs along a slice
    index_strides: dict[int, int]  # for each of the others, in the indices
    starts: dict[int, int]  # for each axis of the source that moves: its start's place in a vector


@register("STABLEHLO_GATHER")
class StablehloGather(Movement):
    """A gather in which a slice that would leave the source is moved back inside."""

    signature = Signature(MOVED, (2, 2), indices=(1,), asymmetric_int16=True)

    def layout(self, node: Node) -> Layout:
        (source, indices), own = node.present_inputs, node.params_as(SliceGatherParams)
        vector, sizes, moved = own.index_vector_dim, own.slice_sizes, own.start_index_map
        kept = [axis for axis in range(source.rank) if axis not in own.collapsed_slice_dims]
        batch = [axis for axis in range(indices.rank) if axis != vector]
        rank, index_shape = len(kept) + len(batch), (*indices.shape, 1)
        along = sorted({*own.offset_dims} & {*range(rank)})
        require(
            0 <= vector <= indices.rank
            and len(sizes) == source.rank == len(kept) + len(own.collapsed_slice_dims)
            and len(along) == len(kept) == len(own.offset_dims)
            and all(sizes[axis] == 1 for axis in own.collapsed_slice_dims)
            and len(moved) == len({*moved} & {*range(source.rank)})
            and same(len(moved), index_shape[vector]),
            "its axes do not describe its inputs",
        )
        pairs = zip(sizes, source.shape, strict=True)
        require(all(0 <= size <= extent for size, extent in pairs), "its slices are too large")
        slices, strides = dict(zip(along, kept, strict=True)), strides_of(index_shape)
        others = dict(zip((at for at in range(rank) if at not in slices), batch, strict=True))
        return Layout(
            tuple(sizes[slices[x]] if x in slices else index_shape[others[x]] for x in range(rank)),
            slices,
            {at: strides[axis] for at, axis in others.items()},
            {axis: entry * strides[vector] for entry, axis in enumerate(moved)},
        )

    def shapes(self, node: Node) -> list[Shape]:
        return [self.layout(node).shape]

    def slack(self, node: Node, axis: int) -> int:
        return node.input(0).shape[axis] - node.params_as(SliceGatherParams).slice_sizes[axis]

    def reference(self, node: Node, *values: Any) -> Array:
        (source, indices), layout = values, self.layout(node)
        grid = np.indices(layout.shape)
        vector = sum(grid[at] * stride for at, stride in layout.index_strides.items())
        places = [np.zeros(layout.shape, np.int64) for _ in source.shape]
        for axis, offset in layout.starts.items():
            places[axis] += np.clip(indices.ravel()[vector + offset], 0, self.slack(node, axis))
        for at, axis in layout.source_axes.items():
            places[axis] += grid[at]
        return np.asarray(source[tuple(places)])

    def lower(self, node: Node, lowering: Lowering) -> None:
        (source, indices), layout = node.present_inputs, self.layout(node)
        by_rows = layout.source_axes.get(node.output.rank - 1) == source.rank - 1
        with lowering.kernel() as k:
            for own, lanes in k.sweep(layout.shape, run=0 if by_rows else 1):
                vector = sum((own[at] * x for at, x in layout.index_strides.items()), Index())
                places = [Index()] * source.rank
                for axis, offset in layout.starts.items():
                    start = k.load(indices, vector + offset)
                    places[axis] = Index.from_data(start, self.slack(node, axis) + 1)
                for at, axis in layout.source_axes.items():
                    places[axis] += own[at]
                value = k.load(source, flatten(places, source.shape), lanes)
                k.write(node.output, flatten(own, layout.shape), value)
