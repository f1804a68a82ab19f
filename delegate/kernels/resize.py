"""Image resizing, given which source pixels each output pixel takes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from delegate.codegen.index import Index, flatten
from delegate.codegen.kernel import Space, Storage
from delegate.codegen.maths import Number, multiply_add, to_float
from delegate.codegen.values import Value
from delegate.graph import Tensor
from delegate.kernels.reduce.rows import along_row
from delegate.lowering import numerics
from delegate.lowering.context import Lowering
from delegate.lowering.narrowing import Narrowing
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.symbolic import is_fixed

Sampling = Callable[[TensorKernel, Index], Sequence[Value]]  # of a position along one axis


def blend(first: Number, second: Number, share: Number) -> Number:
    return multiply_add(second, share, first * (1.0 - share))


def _interpolate(
    k: TensorKernel,
    sampling: Sampling,
    at: Index,
    extent: int,
    load: Callable[[Index], Value],
) -> Value:
    *sides, share = sampling(k, at)
    first, second = (load(Index.bounded(side, 0, extent - 1)) for side in sides)
    blended: Value = blend(first, second, share)
    return blended


def lower_bilinear(
    lowering: Lowering,
    source: Tensor,
    output: Tensor,
    down: Sampling,
    across: Sampling,
) -> None:
    """Interpolates on both axes. Each gives the two neighbours and the second's share."""
    (_, height, width, channels), (batch, rows, columns, _) = source.shape, output.shape
    length = width * channels
    with lowering.kernel() as k:

        def between_rows(image: Index, y: Index, at: Index, lanes: int) -> Value:
            """Blends two source rows.

            Blending stored elements comes to the same, since the scales are alike.
            """

            def load(row: Index) -> Any:
                return to_float(k.load(source, (image * height + row) * length + at, lanes))

            return _interpolate(k, down, y, height, load)

        def write(place: list[Index], lanes: int, row: Callable[[Index, int], Value]) -> None:
            x, channel = place[2:]
            value = _interpolate(k, across, x, width, lambda i: row(i * channels + channel, lanes))
            if numerics.quantization_of(output):
                zero = numerics.zero_of(output)
                value = numerics.quantize(output, value - zero if zero else value, 1.0)
            k.write(output, flatten(place, output.shape), value)

        is_free = not is_fixed(columns, length)
        if is_free or columns < width or length * Storage.FLOAT32.itemsize > k.limits.private_bytes:
            for place, lanes in k.sweep(output.shape):
                write(place, lanes, partial(between_rows, place[0], place[1]))
            return
        # An output row's pixels share their neighbours, so each of those is blended once.
        blended = k.array(Space.PRIVATE, Storage.FLOAT32, length)
        with k.grid(batch, rows) as (image, y):
            for at, lanes, _, _ in along_row(k, length):
                k.store(blended, at, between_rows(image, y, at, lanes))
            with k.loop(columns) as x, k.loop(k.blocks(channels)) as block:
                for channel, lanes in k.vectors(block, channels):
                    write([image, y, x, channel], lanes, blended.load)


def lower_nearest(
    lowering: Lowering, source: Tensor, output: Tensor, rows: Sampling, columns: Sampling
) -> None:
    """Copies to each output pixel the one that the two axes name."""
    with lowering.kernel() as k:
        vector = Narrowing.of(k.target, source).lanes
        for (image, y, x, channel), lanes in k.sweep(output.shape, lanes=vector):
            row = Index.bounded(rows(k, y)[0], 0, source.shape[1] - 1)
            column = Index.bounded(columns(k, x)[0], 0, source.shape[2] - 1)
            value = k.load(source, flatten([image, row, column, channel], source.shape), lanes)
            k.write(output, flatten([image, y, x, channel], output.shape), value)
