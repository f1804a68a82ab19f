"""The direct convolution, as an implicit GEMM.

Each output pixel is a row, which reads its window where that lies, so there is no im2col copy.
"""

import math
from dataclasses import replace

from delegate.codegen.index import Index, flatten
from delegate.graph import Shape, Tensor
from delegate.kernels import dynamic_range
from delegate.kernels.copies import lower_padding
from delegate.kernels.gemm import Gemm, Source, lower_gemm, wants_padding
from delegate.kernels.gemm.problem import Prologue
from delegate.kernels.operands import Operands
from delegate.kernels.window import WindowAxis, locate
from delegate.lowering.context import Lowering
from delegate.symbolic import typical

MOST_PADDING = 9  # times the image, that a padded copy may be: a dilation can make it any size


def lower_implicit_gemm(
    lowering: Lowering,
    operands: Operands,
    axes: list[WindowAxis],
    layout: tuple[int, Shape, int],
    weight_strides: tuple[int, int, int],
    prologue: Prologue | None,
) -> None:
    """Adds the launches of a convolution with any number of groups.

    `layout` has the output channels, the window, and the input channels of one group.
    `weight_strides` run along flat taps, input channels and output channels.
    """
    channels, window, depth = layout
    tap_stride, depth_stride, column_stride = weight_strides
    pixel_size = operands.source.shape[-1]
    groups = pixel_size // depth
    columns = channels // groups
    padded = typical(math.prod(axis.size + sum(axis.margins) for axis in axes))
    pixels = typical(math.prod(axis.size for axis in axes))
    strides = math.prod(axis.stride for axis in axes)
    wanted = wants_padding(lowering, operands, math.prod(window), columns, strides)
    by_image = groups == 1 and math.prod(window) > 1 and padded <= MOST_PADDING * pixels
    products = math.prod(window) * depth
    if by_image and dynamic_range.should_quantize(lowering, operands, products, columns):
        operands, axes = dynamic_range.by_image(lowering, operands, axes), _with_margins(axes)
    elif wanted and pixels < padded <= MOST_PADDING * pixels:
        operands, axes = _padded_first(lowering, operands, axes), _with_margins(axes)
    if groups == 1 and axes[-1].dilation == 1 and not any(axes[-1].margins):
        # Each row of the window is then one unbroken run of inputs, and of weights.
        depth, tap_stride = depth * window[-1], tap_stride * window[-1]
        window = (*window[:-1], 1)
    flat = all(axis.is_identity for axis in axes) and not prologue
    rows = (operands.output.size // channels,) if flat else operands.output.shape[:-1]

    def source_at(group: Index, row: list[Index], taps: list[Index]) -> Source:
        if flat:
            return Source(row[0] * pixel_size + group * depth)
        line, line_exists = locate(axes[:-1], row[0], row[1:-1], taps[:-1])
        pixel, exists_on_line = locate(axes[-1:], line, row[-1:], taps[-1:])
        return Source(pixel * pixel_size + group * depth, line_exists, exists_on_line)

    gemm = Gemm(
        operands,
        groups=groups,
        rows=rows,
        taps=window,
        depth=depth,
        columns=columns,
        source_at=source_at,
        output_at=lambda group, row: (flatten(row, rows) * channels + group * columns, True),
        weight_sets=groups,
        weights_at=lambda group, tap: (
            group * (columns * column_stride) + tap * tap_stride,
            True,
        ),
        weight_strides=(depth_stride, column_stride),
        is_plain_matrix=flat and groups == 1,
        prologue=prologue,
    )
    lower_gemm(lowering, gemm)


def _with_margins(axes: list[WindowAxis]) -> list[WindowAxis]:
    return [replace(axis, size=axis.size + sum(axis.margins), before=0) for axis in axes]


def _padded_first(lowering: Lowering, operands: Operands, axes: list[WindowAxis]) -> Operands:
    source, margins = operands.source, [(0, 0), *(axis.margins for axis in axes), (0, 0)]
    shape = tuple(size + sum(pair) for size, pair in zip(source.shape, margins, strict=True))
    padded = Tensor(source.dtype, shape, quantization=source.quantization)
    lower_padding(lowering, source, padded, margins)
    return replace(operands, source=padded)
