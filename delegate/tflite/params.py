"""Each op's parameters: their C struct in the interpreter, and their table in a file."""

import ctypes
from dataclasses import dataclass
from typing import Any

from delegate.graph.codes import FILE_TYPES, RUNTIME_TYPES, name_of
from delegate.process.forking import cached_property

MAX_LIST = 8


class _IntList(ctypes.Structure):
    _fields_ = (("items", ctypes.c_int32 * MAX_LIST), ("count", ctypes.c_int))


@dataclass(frozen=True)
class FieldType:
    c_type: Any
    file_type: str
    c_names: tuple[str, ...] = ()  # for an enum, the names in the order of their codes
    file_names: tuple[str, ...] = ()

    def decode(self, raw: Any) -> Any:
        if isinstance(raw, _IntList):
            return tuple(raw.items[: max(raw.count, 0)])
        return name_of(raw, self.c_names) if self.c_names else raw


def _enum(names: tuple[str, ...], c_starts_unknown: bool = False) -> FieldType:
    return FieldType(ctypes.c_int, "int8", ("UNKNOWN",) * c_starts_unknown + names, names)


INT = FieldType(ctypes.c_int, "int32")
SMALL_INT = FieldType(ctypes.c_int, "int8")
FLOAT = FieldType(ctypes.c_float, "float32")
BOOL = FieldType(ctypes.c_bool, "bool")
INTS = FieldType(_IntList, "int32")
STRING = FieldType(ctypes.c_char_p, "string")
TYPE = FieldType(ctypes.c_int, "int8", tuple(RUNTIME_TYPES), tuple(FILE_TYPES))
PADDING = _enum(("SAME", "VALID"), c_starts_unknown=True)
MIRROR_MODE = _enum(("REFLECT", "SYMMETRIC"), c_starts_unknown=True)
ACTIVATION = _enum(("NONE", "RELU", "RELU_N1_TO_1", "RELU6", "TANH", "SIGN_BIT"))


class Layout:
    """Fields in the C struct's order. Later fields that we do not use may be left off.

    `tag` is the table's code in the BuiltinOptions union. `slots` gives each field's place in
    that table, where the two orders differ.
    """

    def __init__(self, tag: int, slots: tuple[int, ...] = (), /, **fields: FieldType) -> None:
        self.tag, self.fields = tag, fields
        self.slots = dict(zip(fields, slots or range(len(fields)), strict=True))

    @cached_property
    def struct(self) -> type[ctypes.Structure]:
        members = [(name, kind.c_type) for name, kind in self.fields.items()]
        return type("Params", (ctypes.Structure,), {"_fields_": members})

    def read(self, address: int) -> dict[str, Any]:
        raw = self.struct.from_address(address)
        return {name: kind.decode(getattr(raw, name)) for name, kind in self.fields.items()}


_STRIDED = {"padding": PADDING, "stride_w": INT, "stride_h": INT}
_DILATED = {"dilation_w": INT, "dilation_h": INT}
_POOL = Layout(5, **_STRIDED, filter_w=INT, filter_h=INT, activation=ACTIVATION)
_REDUCER = Layout(27, keep_dims=BOOL)

BUILTIN_LAYOUTS = {
    "ADD": Layout(11, activation=ACTIVATION),
    "ARG_MAX": Layout(40, output_type=TYPE),
    "ARG_MIN": Layout(57, output_type=TYPE),
    "AVERAGE_POOL_2D": _POOL,
    "BATCH_MATMUL": Layout(101, adj_x=BOOL, adj_y=BOOL),
    "CALL_ONCE": Layout(103, subgraph=INT),
    "CONCATENATION": Layout(10, axis=INT, activation=ACTIVATION),
    "CONV_2D": Layout(1, **_STRIDED, activation=ACTIVATION, **_DILATED),
    "CONV_3D": Layout(
        106,
        (0, 2, 3, 1, 6, 7, 5, 4),
        **_STRIDED,
        stride_d=INT,
        **_DILATED,
        dilation_d=INT,
        activation=ACTIVATION,
    ),
    "CUMSUM": Layout(102, exclusive=BOOL, reverse=BOOL),
    "DEPTHWISE_CONV_2D": Layout(
        2, **_STRIDED, depth_multiplier=INT, activation=ACTIVATION, **_DILATED
    ),
    "DEPTH_TO_SPACE": Layout(94, block_size=INT),
    "DIV": Layout(29, activation=ACTIVATION),
    "FULLY_CONNECTED": Layout(
        8, activation=ACTIVATION, weights_format=SMALL_INT, keep_num_dims=BOOL
    ),
    "GATHER": Layout(23, axis=INT, batch_dims=INT),
    "GELU": Layout(116, approximate=BOOL),
    "IF": Layout(92, then_subgraph=INT, else_subgraph=INT),
    "L2_NORMALIZATION": Layout(12, activation=ACTIVATION),
    "L2_POOL_2D": _POOL,
    "LEAKY_RELU": Layout(75, alpha=FLOAT),
    "MAX_POOL_2D": _POOL,
    "MIRROR_PAD": Layout(77, mode=MIRROR_MODE),
    "MUL": Layout(21, activation=ACTIVATION),
    "ONE_HOT": Layout(61, axis=INT),
    "PACK": Layout(59, values_count=INT, axis=INT),
    "RESHAPE": Layout(17, new_shape=INTS),
    "RESIZE_BILINEAR": Layout(15, (2, 3), align_corners=BOOL, half_pixel_centers=BOOL),
    "RESIZE_NEAREST_NEIGHBOR": Layout(74, align_corners=BOOL, half_pixel_centers=BOOL),
    "SHAPE": Layout(55, out_type=TYPE),
    "SOFTMAX": Layout(9, beta=FLOAT),
    "SPACE_TO_DEPTH": Layout(19, block_size=INT),
    "SPLIT": Layout(35, num_splits=INT),
    "SPLIT_V": Layout(79, num_splits=INT),
    "SQUEEZE": Layout(30, squeeze_dims=INTS),
    "STRIDED_SLICE": Layout(
        32,
        begin_mask=INT,
        end_mask=INT,
        ellipsis_mask=INT,
        new_axis_mask=INT,
        shrink_axis_mask=INT,
        offset=BOOL,
    ),
    "SUB": Layout(28, activation=ACTIVATION),
    "TRANSPOSE_CONV": Layout(49, **_STRIDED, activation=ACTIVATION),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": Layout(
        71, cell_activation=ACTIVATION, cell_clip=FLOAT, projection_clip=FLOAT, time_major=BOOL
    ),
    "UNPACK": Layout(64, num=INT, axis=INT),
    "VAR_HANDLE": Layout(111, container=STRING, shared_name=STRING),
    "WHILE": Layout(93, cond_subgraph=INT, body_subgraph=INT),
    **dict.fromkeys(
        ("MEAN", "SUM", "REDUCE_ALL", "REDUCE_ANY", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD"),
        _REDUCER,
    ),
}

# MediaPipe's custom ops store the C struct itself as their options.
CUSTOM_LAYOUTS = {
    "Convolution2DTransposeBias": Layout(0, **_STRIDED),
    "MaxPoolingWithArgmax2D": _POOL,
    "MaxUnpooling2D": _POOL,
}
