"""Digests a model's graph and weights as an interpreter shows them, as library/identity.c does."""

import ctypes
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

from delegate.export.digest import Digest
from delegate.graph.codes import BUILTIN_OPS
from delegate.tflite import capi, layouts
from delegate.tflite.reader import SLICE_OFFSET_VERSION
from delegate.tflite.siblings import Siblings
from delegate.tflite.subgraph import Subgraph

CUSTOM, READ_VARIABLE = map(BUILTIN_OPS.index, ("CUSTOM", "READ_VARIABLE"))
INT_BYTES = 4


class FieldKind(IntEnum):
    BYTES = 0
    LIST = 1
    TEXT = 2
    FLOATS = 3  # an int that counts them, and then their address


class OptionField(NamedTuple):
    """A field of an op's options that the compiler reads."""

    op: int
    since: int  # the first version of the op that has it
    kind: FieldKind
    offset: int
    nbytes: int  # of the field, or of one item of a list


def _option_fields(op: str) -> Iterator[OptionField]:
    layout = layouts.BUILTIN_LAYOUTS[op]
    for name, field in layout.fields.items():
        place = getattr(layout.struct, name)
        kind, nbytes = FieldKind.TEXT if field is layouts.STRING else FieldKind.BYTES, place.size
        if field in (layouts.INTS, layouts.LONGS):
            kind, nbytes = FieldKind.LIST, field.c_type.items.size // layouts.MAX_LIST
        if field is layouts.FLOATS:
            kind = FieldKind.FLOATS
        since = SLICE_OFFSET_VERSION if (op, name) == ("STRIDED_SLICE", "offset") else 0
        if field is not layouts.BYTES:  # an address, and what lies there is not read
            yield OptionField(BUILTIN_OPS.index(op), since, kind, place.offset, nbytes)


OPTION_FIELDS = {BUILTIN_OPS.index(op): [*_option_fields(op)] for op in layouts.BUILTIN_LAYOUTS}


def _memory(address: int | None, nbytes: int) -> memoryview:
    memory = (ctypes.c_char * nbytes).from_address(address) if address else b""
    return memoryview(memory).cast("B") if address and nbytes else memoryview(b"")


def _array(address: int | None) -> bytes:
    """The elements of a TfLiteIntArray or a TfLiteFloatArray."""
    count = ctypes.c_int.from_address(address).value if address else 0
    return bytes(_memory(address and address + INT_BYTES, count * INT_BYTES))


def _field(field: OptionField, options: int) -> bytes:
    address = options + field.offset
    if field.kind is FieldKind.TEXT:
        return ctypes.c_char_p.from_address(address).value or b""
    if field.kind is FieldKind.FLOATS:
        span = layouts.FLOATS.c_type.from_address(address)
        return ctypes.string_at(span.items, max(span.count, 0) * INT_BYTES)
    count = 1
    if field.kind is FieldKind.LIST:
        count = ctypes.c_int.from_address(address + layouts.MAX_LIST * field.nbytes).value
    return ctypes.string_at(address, count * field.nbytes if 0 <= count <= layouts.MAX_LIST else 0)


class Identity:
    """The two digests of a model that no delegate has changed yet."""

    def __init__(self, siblings: Siblings) -> None:
        self.graph, self.weights = Digest(), Digest()
        self.ops: set[int] = set()
        count = len(list(siblings.addresses()))
        for index in range(count):
            with siblings.open(index) as subgraph:
                self._add_subgraph(subgraph)
        self.graph.add_number(count)

    def _add_subgraph(self, subgraph: Subgraph) -> None:
        count = len(subgraph.execution_plan())
        for index in range(count):
            self._add_node(subgraph, *subgraph.node(index))
        self.graph.add_number(count)
        for index in range(subgraph.tensor_count):
            if (tensor := subgraph.tensor(index)).allocation_type == capi.CONSTANT_ALLOCATION:
                self.graph.add_number(index)
                self._add_constant(tensor)

    def _add_node(
        self, subgraph: Subgraph, node: capi.Node, registration: capi.Registration
    ) -> None:
        self.ops.add(op := registration.builtin_code)
        self.graph.add_number(op)
        if op == CUSTOM:
            self.graph.add_bytes(registration.custom_name or b"")
            self.graph.add_bytes(_memory(node.custom_data, node.custom_data_size))
        for field in OPTION_FIELDS.get(op, ()):
            if node.builtin_data and registration.version >= field.since:
                self.graph.add_bytes(_field(field, node.builtin_data))
        self._add_tensors(subgraph, node.inputs)
        self._add_tensors(subgraph, node.outputs, with_shapes=op == READ_VARIABLE)
        self._add_tensors(subgraph, node.intermediates)

    def _add_tensors(self, subgraph: Subgraph, indices: int, with_shapes: bool = False) -> None:
        self.graph.add_bytes(_array(indices))
        for index in capi.read_array(indices):
            if 0 <= index < subgraph.tensor_count:
                tensor = subgraph.tensor(index)
                self.graph.add_number(2 * tensor.type + tensor.is_variable)
                if with_shapes:
                    self.graph.add_bytes(_array(tensor.dims))
                self._add_quantization(tensor)

    def _add_quantization(self, tensor: capi.Tensor) -> None:
        kind = tensor.quantization_type if tensor.quantization else 0
        self.weights.add_number(kind)
        if kind == capi.AFFINE_QUANTIZATION:
            affine, varies = capi.AffineQuantization.from_address(tensor.quantization), False
            for values in map(_array, (affine.scales, affine.zero_points)):
                is_uniform = values[INT_BYTES:] == values[:-INT_BYTES]
                self.weights.add_bytes(values[:INT_BYTES] if is_uniform else values)
                varies |= not is_uniform
            self.weights.add_number(affine.axis if varies else 0)
        elif kind == capi.BLOCKWISE_QUANTIZATION:
            blockwise = capi.BlockwiseQuantization.from_address(tensor.quantization)
            self.weights.add_number(blockwise.scales)
            self.weights.add_number(blockwise.size)

    def _add_constant(self, tensor: capi.Tensor) -> None:
        self.graph.add_number(tensor.type)
        self.graph.add_bytes(_array(tensor.dims))
        self.weights.add_bytes(_memory(tensor.data, tensor.bytes))
        if not tensor.sparsity:
            return
        sparsity = capi.Sparsity.from_address(tensor.sparsity)
        self.weights.add_bytes(_array(sparsity.traversal_order))
        self.weights.add_bytes(_array(sparsity.block_map))
        for level in sparsity.levels[: sparsity.level_count]:
            self.weights.add_number(level.dense_size)
            self.weights.add_bytes(_array(level.is_sparse and level.segments))
            self.weights.add_bytes(_array(level.is_sparse and level.indices))
