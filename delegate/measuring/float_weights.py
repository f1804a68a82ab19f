"""Rewrites a dynamic-range model with its weights as floats, which gives its true answer."""

import math
from collections import defaultdict
from typing import Any

import numpy as np

from delegate.graph import Array

MOST_BYTES = 1 << 30  # of floats. A FlatBuffer ends at twice that.
BITS = {"INT8": 8, "INT4": 4, "INT2": 2}
# The ops that quantize their float inputs when their weights are integers.
DYNAMIC_RANGE_OPS = """
    BATCH_MATMUL BIDIRECTIONAL_SEQUENCE_LSTM BIDIRECTIONAL_SEQUENCE_RNN CONV_2D DEPTHWISE_CONV_2D
    FULLY_CONNECTED LSTM RNN SVDF TRANSPOSE_CONV UNIDIRECTIONAL_SEQUENCE_LSTM
    UNIDIRECTIONAL_SEQUENCE_RNN
""".split()


def with_float_weights(content: bytes) -> bytes | None:
    """The model with its dynamic-range weights as floats.

    It is None if the model has no dynamic-range layer, or cannot be rewritten.
    """
    try:
        from delegate.measuring.editing import packed, schema, unpacked
    except ImportError:  # tflite-runtime has no schema
        return None
    model = unpacked(content)
    widths = {getattr(schema.TensorType, name, None): bits for name, bits in BITS.items()}
    found = [
        (graph, tensor)
        for graph in model.subgraphs
        for tensor in _read_only_by_float_layers(schema, model, graph)
        if tensor.type in widths and _is_quantized_constant(model, tensor)
    ]
    if not 0 < 4 * sum(math.prod(map(int, tensor.shape)) for _, tensor in found) <= MOST_BYTES:
        return None
    for graph, tensor in found:
        real = _dequantized(model, graph, tensor, widths[tensor.type])
        model.buffers.append(schema.BufferT())
        model.buffers[-1].data = real.astype(np.float32).ravel().view(np.uint8)
        tensor.buffer, tensor.quantization = len(model.buffers) - 1, None
        tensor.type = schema.TensorType.FLOAT32
    return packed(model)


def _read_only_by_float_layers(schema: Any, model: Any, graph: Any) -> list[Any]:
    codes = {getattr(schema.BuiltinOperator, name) for name in DYNAMIC_RANGE_OPS}
    readers = defaultdict(list)
    for node in graph.operators or ():
        code = model.operatorCodes[node.opcodeIndex]
        is_float_layer = (
            max(code.builtinCode, code.deprecatedBuiltinCode) in codes
            and graph.tensors[node.outputs[0]].type == schema.TensorType.FLOAT32
        )
        for index in () if node.inputs is None else node.inputs:
            readers[index].append(is_float_layer)
    return [graph.tensors[index] for index, each in readers.items() if index >= 0 and all(each)]


def _is_quantized_constant(model: Any, tensor: Any) -> bool:
    data, scales = model.buffers[tensor.buffer].data, tensor.quantization
    has_scales = scales and (scales.scale is not None or hasattr(scales.details, "blockSize"))
    return bool(has_scales and data is not None and len(data) and not tensor.sparsity)


def _dequantized(model: Any, graph: Any, tensor: Any, bits: int) -> Array:
    """A quantized constant's real values.

    The kernels of these layers take every zero point to be 0.
    """
    packed = model.buffers[tensor.buffer].data.view(np.int8)
    fields = [(packed << (8 - bits - start)) >> (8 - bits) for start in range(0, 8, bits)]
    stored = np.stack(fields, -1).ravel()[: math.prod(map(int, tensor.shape))]
    quantization = tensor.quantization
    if blocks := quantization.details:
        scales = model.buffers[graph.tensors[blocks.scales].buffer].data.view(np.float16)
        return stored.reshape(-1, blocks.blockSize) * scales.astype(np.float32)[:, None]
    axis = quantization.quantizedDimension if len(quantization.scale) > 1 else 0
    by_channel = np.moveaxis(stored.reshape(tensor.shape), axis, -1) * quantization.scale
    return np.moveaxis(by_channel, -1, axis)
