"""Describes a model, node by node."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from delegate import ops
from delegate.graph import Array, Node, Quantization, Shape, Tensor, derive
from delegate.modelbuilder.serialise import FileParams, FileSubgraph, serialise
from delegate.tflite.layouts import by_axis, layout_of

Operand = Tensor | Array | Sequence[Any] | int | float | None

# Any other parameter defaults to zero, or to its enum's first name.
DEFAULTS_BY_PREFIX = {"stride_": 1, "dilation_": 1, "depth_multiplier": 1, "beta": 1.0}


class SubgraphBuilder(FileSubgraph):
    """Adds tensors and nodes to one subgraph of a model."""

    def tensor(self, shape: Shape, dtype: str = "float32", **fields: Any) -> Tensor:
        """Adds a tensor.

        Other fields are Tensor's. With `has_unknown_size`, every axis is marked resizable.
        """
        self.tensors.append(Tensor(dtype, tuple(shape), len(self.tensors), **fields))
        return self.tensors[-1]

    def input(self, shape: Shape, dtype: str = "float32", **fields: Any) -> Tensor:
        self.inputs.append(self.tensor(shape, dtype, **fields))
        return self.inputs[-1]

    def constant(self, value: Any, quantization: Quantization | None = None) -> Tensor:
        """Adds a constant.

        Python numbers and lists become int32 or float32. Arrays keep their type.
        """
        data = np.asarray(value)
        if not isinstance(value, np.ndarray | np.generic) and data.dtype != bool:
            data = data.astype(np.float32 if data.dtype.kind == "f" and data.size else np.int32)
        return self.tensor(data.shape, data.dtype.name, quantization=quantization, data=data)

    def sub_byte_constant(
        self, values: Array, quantization: Quantization | None, dtype: str = "int4"
    ) -> Tensor:
        elements = derive.padded(values.astype(np.int8).ravel(), 0, 8 // derive.SUB_BYTE[dtype])
        data = derive.packed(elements, dtype)
        return self.tensor(values.shape, dtype, quantization=quantization, data=data)

    def sparse_constant(self, data: Array, block: int = 1) -> Tensor:
        """Adds a sparse constant.

        It stores only the runs of `block` elements, along the last axis, that are not all zero.
        """
        tensor = self.constant(data)
        self.sparse_blocks[tensor] = block
        return tensor

    def add(
        self, op: str, inputs: Sequence[Operand], outputs: Sequence[Tensor], **params: Any
    ) -> None:
        """Adds a node exactly as given, valid or not.

        `stride`, `dilation` and `filter` set that parameter for each axis, from one number or
        several. A custom op's `options` may be raw bytes. `intermediates` are tensors.
        """
        self.nodes.append(self._node(op, inputs, outputs, params))

    def op(
        self,
        op: str,
        *inputs: Operand,
        dtype: str | None = None,
        quantization: Quantization | None = None,
        shape: Shape | None = None,
        **params: Any,
    ) -> Tensor:
        """Adds a node with one output, which by default is typed like its first data input."""
        node = self._node(op, inputs, (), params)
        data = ops.lookup(node).data_inputs(node) if dtype is None and op in ops.REGISTRY else []
        like = data[0] if data else node.input(0)
        output = self.tensor(
            self._shapes(node, 1)[0] if shape is None else shape,
            dtype or like.dtype,
            quantization=quantization or (None if dtype else like.quantization),
            has_unknown_size=any(each.has_unknown_size for each in node.present_inputs),
        )
        self.nodes.append(replace(node, outputs=(output,)))
        return output

    def multi_op(
        self, op: str, *inputs: Operand, dtypes: Sequence[str], **params: Any
    ) -> list[Tensor]:
        """Adds a node with an output of each type. One of an input's type is quantized like it."""
        node = self._node(op, inputs, (), params)
        scales = {each.dtype: each.quantization for each in node.present_inputs}
        outputs = [
            self.tensor(shape, dtype, quantization=scales.get(dtype))
            for shape, dtype in zip(self._shapes(node, len(dtypes)), dtypes, strict=True)
        ]
        self.nodes.append(replace(node, outputs=tuple(outputs)))
        return outputs

    def output(self, *tensors: Tensor) -> None:
        self.outputs += tensors

    def _node(
        self, op: str, inputs: Sequence[Operand], outputs: Sequence[Tensor], params: dict[str, Any]
    ) -> Node:
        tensors = (x if isinstance(x, Tensor | None) else self.constant(x) for x in inputs)
        node = Node(len(self.nodes), op, tuple(tensors), tuple(outputs), _all_params(op, params))
        return replace(node, intermediates=tuple(params.get("intermediates", ())))

    def _shapes(self, node: Node, count: int) -> list[Shape]:
        if layout := layout_of(node.op):
            node = layout.apply(node.params_as(FileParams).fields, node)
        return ops.lookup(node).shapes(replace(node, outputs=(Tensor("float32", ()),) * count))


class ModelBuilder(SubgraphBuilder):
    """Builds the main subgraph, and through it the whole model."""

    def __init__(self) -> None:
        super().__init__(0)
        self._subgraphs: list[SubgraphBuilder] = [self]
        self.metadata: dict[str, bytes] = {}

    def subgraph(self) -> SubgraphBuilder:
        self._subgraphs.append(SubgraphBuilder(len(self._subgraphs)))
        return self._subgraphs[-1]

    def build(self) -> bytes:
        return serialise(self._subgraphs, self.metadata)


def _all_params(op: str, given: dict[str, Any]) -> FileParams:
    layout = layout_of(op)
    params: dict[str, Any] = {}
    for name, kind in layout.fields.items() if layout else ():
        defaults = [value for key, value in DEFAULTS_BY_PREFIX.items() if name.startswith(key)]
        params[name] = [*defaults, *kind.file_names, () if kind.is_list else 0][0]
    for name, value in given.items():
        if per_axis := by_axis(name, params):
            params.update(
                zip(per_axis, np.broadcast_to(value, len(per_axis)).tolist(), strict=True)
            )
        elif name in params:
            params[name] = value
        elif name not in ("options", "version", "intermediates"):
            raise TypeError(f"{op} has no parameter {name!r}; it has {', '.join(params) or 'none'}")
    return FileParams(params, given.get("version", 1), given.get("options"))
