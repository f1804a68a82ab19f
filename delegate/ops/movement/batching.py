"""Ops that move blocks of pixels into the batch axis and back, as converters do around dilation."""

import math
from typing import Any

import numpy as np

from delegate.codegen.index import flatten, unflatten
from delegate.codegen.values import Condition
from delegate.errors import require
from delegate.graph import Array, Node, Shape
from delegate.lowering import numerics
from delegate.lowering.context import Lowering
from delegate.ops.base import NUMERIC, SIXTEEN_BIT, Movement, Signature, register
from delegate.symbolic import same


class Batching(Movement):
    signature = Signature((*NUMERIC, *SIXTEEN_BIT), (3, 3), static=(1, 2), same_quantization=True)

    def geometry(self, node: Node) -> tuple[list[int], list[tuple[int, int]]]:
        """The block, and the margins that are padded or cropped."""
        block, amounts = list(map(int, node.integers(1))), node.integers(2)
        require(
            block and len(block) == node.input(0).rank - 2 and len(amounts) == 2 * len(block),
            "it needs a block size and two margins for each axis of the image",
        )
        positive = min(block) > 0 and all(amount >= 0 for amount in amounts)
        require(positive, "its block or its margins are negative")
        return block, list(zip(amounts[::2], amounts[1::2], strict=True))


@register("SPACE_TO_BATCH_ND")
class SpaceToBatch(Batching):
    def shapes(self, node: Node) -> list[Shape]:
        (batch, *image, channels), (block, margins) = node.input(0).shape, self.geometry(node)
        cells = [divmod(n + sum(m), b) for n, m, b in zip(image, margins, block, strict=True)]
        require(all(same(rest, 0) for _, rest in cells), "its blocks do not tile the padded image")
        return [(batch * math.prod(block), *(count for count, _ in cells), channels)]

    def reference(self, node: Node, *values: Any) -> Array:
        block, margins = self.geometry(node)
        zero = numerics.zero_of(node.output)
        padded = np.pad(values[0], [(0, 0), *margins, (0, 0)], constant_values=zero)
        phases = (map(slice, phase, [None] * len(block), block) for phase in np.ndindex(*block))
        return np.concatenate([padded[(slice(None), *cuts)] for cuts in phases])

    def lower(self, node: Node, lowering: Lowering) -> None:
        source, output, (block, margins) = node.input(0), node.output, self.geometry(node)
        with lowering.kernel() as k:
            for coordinates, lanes in k.sweep(output.shape):
                *phases, batch = unflatten(coordinates[0], (*block, source.shape[0]))
                pixel = []
                inside: Condition = True
                for axis, (before, _) in enumerate(margins):
                    pixel.append(coordinates[axis + 1] * block[axis] + phases[axis] - before)
                    inside = inside & pixel[-1].within(source.shape[axis + 1])
                at = flatten([batch, *pixel, coordinates[-1]], source.shape)
                value = k.load_or(source, at, lanes, inside, numerics.zero_of(output))
                k.write(output, flatten(coordinates, output.shape), value)


@register("BATCH_TO_SPACE_ND")
class BatchToSpace(Batching):
    def shapes(self, node: Node) -> list[Shape]:
        (batch, *image, channels), (block, margins) = node.input(0).shape, self.geometry(node)
        require(same(batch % math.prod(block), 0), "its batch is not a whole number of blocks")
        sizes = (n * b - sum(m) for n, m, b in zip(image, margins, block, strict=True))
        return [(batch // math.prod(block), *sizes, channels)]

    def source_pixel(self, node: Node, batch: Any, pixel: list[Any]) -> list[Any]:
        """Finds the input pixel for an output pixel, in Index values or in NumPy arrays."""
        block, margins = self.geometry(node)
        phase, cells = 0, []
        for coordinate, size, (before, _) in zip(pixel, block, margins, strict=True):
            cell, within = divmod(coordinate + before, size)
            phase = phase * size + within
            cells.append(cell)
        return [phase * node.output.shape[0] + batch, *cells]

    def reference(self, node: Node, *values: Any) -> Array:
        batch, *pixel = np.indices(node.output.shape[:-1], sparse=True)
        return values[0][tuple(self.source_pixel(node, batch, pixel))]

    def lower(self, node: Node, lowering: Lowering) -> None:
        source, output = node.input(0), node.output
        with lowering.kernel() as k:
            for coordinates, lanes in k.sweep(output.shape):
                batch, *pixel, channel = coordinates
                at = flatten([*self.source_pixel(node, batch, pixel), channel], source.shape)
                k.write(output, flatten(coordinates, output.shape), k.load(source, at, lanes))
