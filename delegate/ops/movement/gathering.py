"""Ops that follow indices which may arrive at run time. None reads outside its tensor."""

import math
from typing import Any

import numpy as np

from delegate.codegen import maths
from delegate.codegen.index import Index, flatten
from delegate.codegen.maths import Number, where
from delegate.errors import require
from delegate.graph import Array, Node, Shape, Tensor
from delegate.graph.derive import SUB_BYTE
from delegate.graph.params import AxisParams, GatherParams, ReverseSequenceParams
from delegate.graph.walk import strides_of
from delegate.lowering.context import Lowering
from delegate.ops.base import (
    ANY,
    MOVED,
    SIXTEEN_BIT,
    Movement,
    Signature,
    check_quantization,
    check_type,
    normalise_axis,
    register,
)
from delegate.symbolic import same, same_shape


def _check_range(node: Node, indices: Array, extent: int) -> None:
    in_range = ((indices >= 0) & (indices < extent)).all()
    require(in_range, f"{node} has an index that is out of range")


class Indexing(Movement):
    scratch_bindings = 1  # the status, which reports a bad index


@register("GATHER")
class Gather(Indexing):
    signature = Signature(MOVED, (2, 2), indices=(1,))

    def axes(self, node: Node) -> tuple[int, int]:
        """How many leading axes the indices share with the source, and the gathered axis."""
        source, indices = node.present_inputs
        params = node.params_as(GatherParams)
        axis, shared = normalise_axis(params.axis, source.rank), params.batch_dims
        shared += indices.rank if shared < 0 else 0
        require(
            0 <= shared <= min(axis, indices.rank)
            and same_shape(source.shape[:shared], indices.shape[:shared]),
            f"its inputs do not share {params.batch_dims} batch axes",
        )
        return shared, axis

    def sizes(self, node: Node) -> tuple[int, ...]:
        """The source as [batch, outer, gathered axis, inner]."""
        shape, (shared, axis) = node.input(0).shape, self.axes(node)
        parts = shape[:shared], shape[shared:axis], shape[axis : axis + 1], shape[axis + 1 :]
        return tuple(map(math.prod, parts))

    def shapes(self, node: Node) -> list[Shape]:
        (source, indices), (shared, axis) = node.present_inputs, self.axes(node)
        return [(*source.shape[:axis], *indices.shape[shared:], *source.shape[axis + 1 :])]

    def reference(self, node: Node, *values: Any) -> Array:
        sizes = self.sizes(node)
        _check_range(node, values[1], sizes[2])
        pairs = zip(values[0].reshape(sizes), values[1].reshape(sizes[0], -1), strict=True)
        return np.stack([source.take(indices, axis=1) for source, indices in pairs])

    def lower(self, node: Node, lowering: Lowering) -> None:
        (source, indices), sizes = node.present_inputs, self.sizes(node)
        count = indices.size // sizes[0]
        shape = (*sizes[:2], count, sizes[3])
        with lowering.kernel() as k:
            for (batch, outer, pick, inner), lanes in k.sweep(shape):
                index = k.load_index(indices, batch * count + pick, sizes[2])
                value = k.load(source, flatten([batch, outer, index, inner], sizes), lanes)
                k.write(node.output, flatten([batch, outer, pick, inner], shape), value)


@register("GATHER_ND")
class GatherNd(Indexing):
    """A gather by several coordinates.

    Like the stock kernel, it checks the flat position rather than each coordinate.
    """

    signature = Signature(MOVED, (2, 2), indices=(1,))

    def shapes(self, node: Node) -> list[Shape]:
        source, indices = node.present_inputs
        require(indices.rank and int(indices.shape[-1]) <= source.rank, "its indices are too long")
        return [(*indices.shape[:-1], *source.shape[indices.shape[-1] :])]

    def reference(self, node: Node, *values: Any) -> Array:
        source, indices = values
        indexed = source.shape[: indices.shape[-1]]
        slices = math.prod(indexed)
        _check_range(node, indices, slices)
        rows = indices @ np.array(strides_of(indexed), np.int64)
        _check_range(node, rows, slices)
        return source.reshape(slices, -1)[rows]

    def lower(self, node: Node, lowering: Lowering) -> None:
        source, indices = node.present_inputs
        depth = indices.shape[-1]
        slices, inner = math.prod(source.shape[:depth]), math.prod(source.shape[depth:])
        with lowering.kernel() as k:
            for (pick, column), lanes in k.sweep((node.output.size // inner, inner)):
                row = Index()
                for axis, stride in enumerate(strides_of(source.shape[:depth])):
                    extent = slices // (stride or 1)
                    row += k.load_index(indices, pick * depth + axis, extent) * stride
                k.status.fail_when(row.value >= slices, f"{node} has an index that is out of range")
                value = k.load(source, row.clamped(slices or 1) * inner + column, lanes)
                k.write(node.output, pick * inner + column, value)


@register("EMBEDDING_LOOKUP")
class EmbeddingLookup(Indexing):
    """A lookup of rows in a table.

    A quantized table may give float rows, with scales for each row.
    """

    signature = Signature(
        ("float32", "int32", "int8", "uint8", *SUB_BYTE, *SIXTEEN_BIT), (2, 2), indices=(0,)
    )

    def scales(self, node: Node) -> Array | None:
        """The table's scales as [row, block], or None if its rows are not dequantized."""
        table = node.input(1)
        if table.dtype == node.output.dtype or table.quantization is None:
            return None
        if table.blocks:
            return table.blocks.scales
        by_row = np.array(table.quantization.scales, np.float32)
        return np.broadcast_to(by_row, table.shape[:1])[:, np.newaxis]

    def check(self, node: Node) -> None:
        table = node.input(1)
        if table.dtype not in (*SUB_BYTE, "int8") or node.output.dtype == table.dtype == "int8":
            return super().check(node)
        check_type(node.output, ("float32", "float16"))
        whole_bytes = math.prod(table.shape[1:]) * SUB_BYTE.get(table.dtype, 8) % 8 == 0
        require(whole_bytes, f"the stock kernel misreads {table.dtype} rows that end within a byte")
        check_quantization(table, channel_axis=0)
        require(
            table.quantization and not any(table.quantization.zero_points), "it has a zero point"
        )

    def shapes(self, node: Node) -> list[Shape]:
        indices, table = node.present_inputs
        require(indices.rank == 1 and table.rank >= 2, "it needs a list of rows, and a table")
        return [(indices.size, *table.shape[1:])]

    def reference(self, node: Node, *values: Any) -> Array:
        (indices, table), scales = values, self.scales(node)
        _check_range(node, indices, node.input(1).shape[0])
        if scales is None:
            return np.asarray(table[indices])
        rows = table.reshape(len(scales), -1)[indices]
        if node.input(1).is_sub_byte:
            rows = Tensor(node.input(1).dtype, node.output.shape, data=rows).elements
        blocks = rows.reshape(len(indices), scales.shape[1], -1)
        return np.asarray(blocks * scales[indices, :, np.newaxis].astype(np.float32))

    def lower(self, node: Node, lowering: Lowering) -> None:
        (indices, table), scales = node.present_inputs, self.scales(node)
        factors = None if scales is None else Tensor.constant(scales)
        blocks = factors.shape[1] if factors else 1
        size = math.prod(table.shape[1:]) // blocks
        with lowering.kernel() as k:
            for (pick, block, column), lanes in k.sweep((indices.size, blocks, size)):
                found = k.load_index(indices, pick, table.shape[0]) * blocks + block
                value = k.load(table, found * size + column, lanes)
                if factors:
                    value = maths.to_float(value) * k.load(factors, found)
                k.write(node.output, (pick * blocks + block) * size + column, value)


@register("ONE_HOT")
class OneHot(Movement):
    signature = Signature(ANY, (4, 4), static=(1,), indices=(0,))

    def axis(self, node: Node) -> int:
        return normalise_axis(node.params_as(AxisParams).axis, node.input(0).rank + 1)

    def shapes(self, node: Node) -> list[Shape]:
        shape, axis, (depth,) = node.input(0).shape, self.axis(node), node.integers(1)
        require(same(node.input(2).size * node.input(3).size, 1), "its two values must be scalars")
        return [(*shape[:axis], depth, *shape[axis:])]

    def reference(self, node: Node, *values: Any) -> Array:
        indices, depth, on, off = values
        hot = np.moveaxis(indices[..., np.newaxis] == np.arange(depth.item()), -1, self.axis(node))
        return np.where(hot, on.reshape(()), off.reshape(()))

    def lower(self, node: Node, lowering: Lowering) -> None:
        (indices, _, on, off), axis = node.present_inputs, self.axis(node)
        inner = math.prod(indices.shape[axis:])
        shape = indices.size // inner, node.output.shape[axis], inner
        with lowering.kernel() as k:
            for (outer, position, column), lanes in k.sweep(shape):
                index = k.load_int32(indices, outer * inner + column, lanes)
                hot = maths.equal(index, position.value)
                value = maths.where(hot, k.load(on, Index()), k.load(off, Index()))
                k.write(node.output, flatten([outer, position, column], shape), value)


def _mirrored(time: Number, length: Number) -> Number:
    return where(time < length, length - 1 - time, time)


@register("REVERSE_SEQUENCE")
class ReverseSequence(Movement):
    """An op that reverses the start of each sequence in a batch."""

    signature = Signature(
        ("float32", "uint8", "int16", "int32", "int64"), (2, 2), indices=(1,), asymmetric_int16=True
    )

    def axes(self, node: Node) -> tuple[int, int]:
        """The axis of time, and the axis of the batch."""
        params = node.params_as(ReverseSequenceParams)
        return params.seq_dim, params.batch_dim

    def check(self, node: Node) -> None:
        super().check(node)
        time, batch = self.axes(node)
        require(0 <= time != batch >= 0, f"it cannot have axes {time} and {batch}")

    def shapes(self, node: Node) -> list[Shape]:
        shape, (time, batch) = node.input(0).shape, self.axes(node)
        require(max(time, batch) < len(shape), f"it cannot have axes {time} and {batch}")
        require(same_shape(node.input(1).shape, [shape[batch]]), f"it needs {shape[batch]} lengths")
        return [shape]

    def reference(self, node: Node, *values: Any) -> Array:
        (x, lengths), (time, batch) = values, self.axes(node)
        fit = ((lengths >= 0) & (lengths <= x.shape[time])).all()
        require(fit, f"{node} has an index that is out of range")
        at = list(np.indices(x.shape, sparse=True))
        at[time] = _mirrored(at[time], lengths[at[batch]])
        return x[tuple(at)]

    def lower(self, node: Node, lowering: Lowering) -> None:
        (source, lengths), (time, batch) = node.present_inputs, self.axes(node)
        inner = max(time, batch) + 1
        shape = (*source.shape[:inner], math.prod(source.shape[inner:]))
        with lowering.kernel() as k:
            for at, lanes in k.sweep(shape):
                length = k.load_index(lengths, at[batch], shape[time] + 1)
                origin = at.copy()
                origin[time] = Index.bounded(
                    _mirrored(at[time].value, length.value), 0, shape[time] - 1
                )
                value = k.load(source, flatten(origin, shape), lanes)
                k.write(node.output, flatten(at, shape), value)
