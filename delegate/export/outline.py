"""What a library has to know of a model's file, as it never parses one."""

import ctypes
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from delegate.export.digest import digest_of_file
from delegate.export.identity import Identity
from delegate.graph import Shape
from delegate.graph.codes import RUNTIME_TYPES, name_of
from delegate.measuring.tables import Table
from delegate.tflite import capi
from delegate.tflite.resources import RESOURCE
from delegate.tflite.siblings import Siblings
from delegate.tflite.subgraph import Subgraph

SUBGRAPHS, SIGNATURES = 2, 7  # slots in the schema's Model
INPUTS, OUTPUTS, OPERATORS = 1, 2, 3  # in its SubGraph
KEY, SUBGRAPH_INDEX = 2, 4  # in its SignatureDef, after the inputs and the outputs
ODD_SIZES = {"bfloat16": 2}  # of the types that NumPy lacks. The rest have no elements of ours.


class TensorDetail(NamedTuple):
    """An input, an output or a variable tensor, as the C API shows it."""

    tensor_index: int
    type: int
    itemsize: int
    name: bytes
    shape: Shape
    scale: float
    zero_point: int
    is_variable: bool
    file_offset: int | None  # of a constant's data


class ConstantRange(NamedTuple):
    """Where a constant tensor's data lies in the file."""

    file_offset: int
    nbytes: int
    subgraph: int
    tensor: int


class Signature(NamedTuple):
    key: bytes
    subgraph: int
    inputs: list[tuple[bytes, int]]  # names and indices, sorted as the C API lists them
    outputs: list[tuple[bytes, int]]


@dataclass(frozen=True)
class SubgraphOutline:
    node_count: int
    tensor_count: int
    inputs: list[int]
    outputs: list[int]
    details: list[TensorDetail]


class Outline:
    """A model's digests, subgraphs, signatures and constants.

    It is read while an interpreter that was given this very content applies its first delegate.
    """

    def __init__(self, content: bytes, siblings: Siblings) -> None:
        self.identity = Identity(siblings)
        self.file_bytes, self.file_digest = len(content), digest_of_file(content)
        self.constants: list[ConstantRange] = []
        self.first_resource: tuple[int, int] | None = None  # its subgraph and its index
        self._content = content
        self._start = np.frombuffer(content, np.uint8).ctypes.data
        model = Table(content)
        pairs = zip(model.tables(SUBGRAPHS), map(Subgraph, siblings.addresses()), strict=True)
        self.subgraphs = [self._subgraph(at, *pair) for at, pair in enumerate(pairs)]
        self.node_count = sum(each.node_count for each in self.subgraphs)
        self.signatures = list(map(_signature, model.tables(SIGNATURES)))

    def _subgraph(self, number: int, table: Table, subgraph: Subgraph) -> SubgraphOutline:
        inputs, outputs = (table.vector(slot, "<i4").tolist() for slot in (INPUTS, OUTPUTS))
        details, visible = [], {*inputs, *outputs}
        for index in range(subgraph.tensor_count):
            tensor = subgraph.tensor(index)
            if (offset := self._offset_of(tensor)) is not None:
                self.constants.append(ConstantRange(offset, tensor.bytes, number, index))
            if tensor.type == RESOURCE:
                self.first_resource = self.first_resource or (number, index)
            if tensor.is_variable or index in visible:
                details.append(_detail(index, tensor, offset or self._search_for(tensor)))
        node_count = len(table.vector(OPERATORS, "<u4"))
        return SubgraphOutline(node_count, subgraph.tensor_count, inputs, outputs, details)

    def _offset_of(self, tensor: capi.Tensor) -> int | None:
        offset = (tensor.data or 0) - self._start
        is_constant = tensor.allocation_type == capi.CONSTANT_ALLOCATION
        return offset if is_constant and 0 <= offset <= self.file_bytes - tensor.bytes else None

    def _search_for(self, tensor: capi.Tensor) -> int | None:
        """The offset of a constant that the interpreter has copied, as it was not aligned."""
        if tensor.allocation_type != capi.CONSTANT_ALLOCATION or not tensor.data:
            return None
        return self._content.index(ctypes.string_at(tensor.data, tensor.bytes))


def _detail(index: int, tensor: capi.Tensor, file_offset: int | None) -> TensorDetail:
    dtype = "sparse" if tensor.sparsity else name_of(tensor.type, RUNTIME_TYPES)
    return TensorDetail(
        index,
        tensor.type,
        np.dtype(dtype).itemsize if dtype in np.sctypeDict else ODD_SIZES.get(dtype, 0),
        ctypes.string_at(tensor.name) if tensor.name else b"",
        capi.read_array(tensor.dims),
        tensor.scale,
        tensor.zero_point,
        bool(tensor.is_variable),
        file_offset,
    )


def _signature(table: Table) -> Signature:
    def named(slot: int) -> list[tuple[bytes, int]]:
        return sorted((x.vector(0, "u1").tobytes(), x.scalar(1, "<u4")) for x in table.tables(slot))

    key = table.vector(KEY, "u1").tobytes()
    return Signature(key, table.scalar(SUBGRAPH_INDEX, "<u4"), named(0), named(1))
