"""Reads a subgraph's tensors: their types, quantization and constant data, dense or sparse."""

import ctypes
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from delegate.errors import ModelError, require
from delegate.graph import Array, Quantization, Shape, Tensor, derive
from delegate.graph.codes import RUNTIME_TYPES, name_of
from delegate.graph.limits import check_tensor
from delegate.graph.tensor import Blocks, changed
from delegate.sizes import ceil_div
from delegate.tflite import capi
from delegate.tflite.subgraph import Subgraph

READABLE_TYPES = "float32 float16 complex64 int64 int32 int16 int8 uint8 bool".split()


def read_tensor(subgraph: Subgraph, index: int) -> Tensor:
    raw = subgraph.tensor(index)
    dtype = name_of(raw.type, RUNTIME_TYPES)
    tensor = Tensor(
        dtype,
        subgraph.shape(index),
        index,
        is_variable=bool(raw.is_variable),
        has_unknown_size=-1 in (signature := capi.read_array(raw.dims_signature)),
        unknown_axes=tuple(axis for axis, extent in enumerate(signature) if extent == -1),
    )
    try:
        tensor = changed(tensor, quantization=_read_quantization(subgraph, raw, tensor))
        if tensor.is_sub_byte:
            return changed(tensor, data=_read_sub_byte(raw, tensor))
        if raw.allocation_type == capi.CONSTANT_ALLOCATION and dtype in READABLE_TYPES:
            return changed(tensor, data=_read_constant(raw, tensor))
        require(not raw.sparsity, "it is sparse, and not a constant that we can read")
    except ModelError as error:
        return changed(tensor, fault=f"tensor {index} is unusable: {error}")
    return tensor


def _read_quantization(subgraph: Subgraph, raw: capi.Tensor, tensor: Tensor) -> Quantization | None:
    if not raw.quantization_type or not raw.quantization:
        return None
    if raw.quantization_type == capi.BLOCKWISE_QUANTIZATION:
        blockwise = capi.BlockwiseQuantization.from_address(raw.quantization)
        return Quantization((1.0,), (0,), blocks=_read_blocks(subgraph, blockwise, tensor))
    require(raw.quantization_type == capi.AFFINE_QUANTIZATION, "its kind of quantization is new")
    affine = capi.AffineQuantization.from_address(raw.quantization)
    scales = capi.read_array(affine.scales, ctypes.c_float)
    zero_points = capi.read_array(affine.zero_points)
    if len(zero_points) == 1:  # newer interpreters store equal zero points once
        zero_points *= len(scales)
    require(scales and len(zero_points) == len(scales), "its scales and zero points do not pair up")
    return Quantization(scales, zero_points, affine.axis if len(scales) > 1 else 0)


def _read_blocks(subgraph: Subgraph, raw: capi.BlockwiseQuantization, tensor: Tensor) -> Blocks:
    require((tensor.dtype, tensor.rank) == ("int4", 2), "only an int4 matrix may be in blocks")
    rows, length = tensor.shape
    fits = raw.size > 0 and raw.size % 2 == 0 and length % raw.size == 0
    require(fits, f"its rows do not divide into whole bytes in blocks of {raw.size}")
    scales, zeros = (_plain_constant(subgraph, index) for index in (raw.scales, raw.zero_points))
    if scales is None or scales.dtype != np.float16 or scales.size != rows * length // raw.size:
        raise ModelError("it needs a constant float16 scale for each block")
    require(np.isfinite(scales).all(), "a block's scale is not a number")
    # An index that was left unset can name any tensor.
    has_zero_points = zeros is not None and zeros.size == scales.size and zeros.any()
    require(not has_zero_points, "its blocks have zero points, which some stock kernels ignore")
    return Blocks(raw.size, scales.reshape(rows, length // raw.size))


def _plain_constant(subgraph: Subgraph, index: int) -> Array | None:
    exists = 0 <= index < subgraph.tensor_count
    if not exists or subgraph.tensor(index).quantization_type == capi.BLOCKWISE_QUANTIZATION:
        return None
    return read_tensor(subgraph, index).data


def _read_sub_byte(raw: capi.Tensor, tensor: Tensor) -> Array:
    is_dense = raw.allocation_type == capi.CONSTANT_ALLOCATION and not raw.sparsity
    require(
        is_dense and tensor.size, f"{tensor.dtype} is only for weights that are constant and dense"
    )
    check_tensor(tensor.dtype, tensor.shape)
    nbytes = ceil_div(tensor.size * derive.SUB_BYTE[tensor.dtype], 8)
    return _read_constant(raw, Tensor("uint8", (nbytes,)))


def _read_constant(raw: capi.Tensor, tensor: Tensor) -> Array:
    check_tensor(tensor.dtype, tensor.shape)
    count = raw.bytes // np.dtype(tensor.dtype).itemsize if raw.data else 0
    memory = (ctypes.c_char * raw.bytes).from_address(raw.data) if count else b""
    values = np.frombuffer(memory, tensor.dtype, count)
    values.flags.writeable = False
    if raw.sparsity:
        sparsity = capi.Sparsity.from_address(raw.sparsity)
        levels = [
            Level(level.dense_size, *map(capi.read_array, (level.segments, level.indices)))
            if level.is_sparse
            else Level(level.dense_size)
            for level in sparsity.levels[: sparsity.level_count]
        ]
        order, block_map = map(capi.read_array, (sparsity.traversal_order, sparsity.block_map))
        return densify(values, tensor.shape, order, block_map, levels)
    size = math.prod(tensor.shape)
    require(count >= size, f"it has {count} of its {size} elements")
    # NumPy is slow on misaligned memory, which model_content can give.
    aligned = derive.rearranged(values[:size], partial(np.require, requirements="A"))
    return aligned.reshape(tensor.shape)


@dataclass(frozen=True)
class Level:
    """One axis in traversal order: dense, or compressed as in a CSR matrix."""

    dense_size: int
    segments: Sequence[int] | None = None
    indices: Sequence[int] = ()


def densify(
    values: Array,
    shape: Shape,
    order: Sequence[int],
    block_map: Sequence[int],
    levels: Sequence[Level],
) -> Array:
    """Expands a tensor from TFLite's sparse format.

    `order` lists the axes as stored: the tensor's own, then one for each blocked axis.
    """
    rank = len(shape)
    require(
        sorted(order) == list(range(rank + len(block_map)))
        and len(levels) == len(order)
        and len(set(block_map)) == len(block_map)
        and all(0 <= axis < rank for axis in block_map),
        "its sparsity does not describe its axes",
    )
    extents = list(shape)
    for number, axis in enumerate(block_map):
        block = levels[order.index(rank + number)].dense_size
        require(block > 0 and shape[axis] % block == 0, "its sparse blocks do not tile it")
        extents.append(block)
        extents[axis] //= block

    # Each position so far has a value or a segment, so a file cannot ask for more than it holds.
    most = max([len(values), *(len(level.segments or ()) for level in levels)])
    positions: Array = np.zeros(1, np.int64)  # with the axes as they are stored
    for axis, level in zip(order, levels, strict=True):
        if level.segments is None:
            require(level.dense_size == extents[axis], "its sparsity does not match its shape")
            require(len(positions) * extents[axis] <= most, "its sparse data is too short")
            positions = np.add.outer(positions * extents[axis], np.arange(extents[axis])).ravel()
            continue
        segments, indices = np.array(level.segments, np.int64), np.array(level.indices, np.int64)
        require(
            len(segments) == len(positions) + 1
            and (segments[0], segments[-1]) == (0, len(indices))
            and (np.diff(segments) >= 0).all()
            and ((indices >= 0) & (indices < extents[axis])).all(),
            "its sparse indices are out of range",
        )
        positions = np.repeat(positions * extents[axis], np.diff(segments)) + indices
    require(len(positions) <= len(values), "it has fewer values than sparse indices")
    dense = derive.scattered(values[: len(positions)], positions, math.prod(shape))
    stored = dense.reshape([extents[axis] for axis in order])
    # Each block's axis goes just inside the one that it divides.
    inside = [*((axis, 0) for axis in range(rank)), *((axis, 1) for axis in block_map)]
    places = sorted(range(len(order)), key=lambda at: inside[order[at]])
    return derive.contiguous(stored.transpose(places)).reshape(shape)
