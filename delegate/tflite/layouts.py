"""Each op's parameters: their C struct in the interpreter, and their table in a file.

A `StructLayout` reads and writes one op's. Some custom ops keep theirs in a FlexBuffers map of
numbers instead. The tables at the end give every op its layout.
"""

import ctypes
import dataclasses
import math
import struct
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum
from types import ModuleType
from typing import Any

from delegate.errors import ModelError, require
from delegate.graph import Node, control, params
from delegate.graph.codes import FILE_TYPES, RUNTIME_TYPES, name_of
from delegate.graph.tensor import changed
from delegate.process import interrupts
from delegate.process.forking import cached_property

MAX_LIST, MAX_BRANCHES = 8, 20

Fields = Mapping[str, Any]  # as a file has them, with each enum by its name


class _IntList(ctypes.Structure):
    _fields_ = (("items", ctypes.c_int32 * MAX_LIST), ("count", ctypes.c_int))


class _LongList(ctypes.Structure):
    _fields_ = (("items", ctypes.c_int64 * MAX_LIST), ("count", ctypes.c_int))


class _BranchList(ctypes.Structure):
    _fields_ = (("items", ctypes.c_int32 * MAX_BRANCHES), ("count", ctypes.c_int))


class _FloatSpan(ctypes.Structure):
    _fields_ = (("count", ctypes.c_int), ("items", ctypes.POINTER(ctypes.c_float)))


class SecondUnion(int):
    """A tag in BuiltinOptions2, which holds the tables that the first union had no room for."""


@dataclass(frozen=True)
class FieldType:
    c_type: Any
    file_type: str
    c_names: tuple[str, ...] = ()  # for an enum, the names in the order of their codes
    file_names: tuple[str, ...] = ()
    enum: type[Enum] | None = None

    @property
    def is_list(self) -> bool:
        return issubclass(self.c_type, ctypes.Structure | ctypes.Array)

    def decode(self, raw: Any) -> Any:
        if self.is_list:
            return tuple(raw if isinstance(raw, ctypes.Array) else raw.items[: max(raw.count, 0)])
        if self.file_type == "string":
            return (raw or b"").decode(errors="surrogateescape")
        return name_of(raw, self.c_names) if self.c_names else raw


def _enum(enum: type[Enum], c_starts_unknown: bool = False) -> FieldType:
    names = tuple(enum.__members__)
    return FieldType(ctypes.c_int, "int8", ("UNKNOWN",) * c_starts_unknown + names, names, enum)


def by_axis(name: str, fields: Collection[str]) -> list[str]:
    """The fields, such as `stride_h` and `stride_w`, that give a parameter for each axis."""
    return [each for each in (f"{name}_d", f"{name}_h", f"{name}_w") if each in fields]


INT = FieldType(ctypes.c_int, "int32")
SMALL_INT = FieldType(ctypes.c_int, "int8")
FLOAT = FieldType(ctypes.c_float, "float32")
BOOL = FieldType(ctypes.c_bool, "bool")
INTS = FieldType(_IntList, "int32")
LONG = FieldType(ctypes.c_int64, "int64")
LONGS = FieldType(_LongList, "int64")
FLOATS = FieldType(_FloatSpan, "float32")
PER_AXIS = FieldType(ctypes.c_int64 * MAX_LIST, "int64")  # as long as the tensor's rank says
STRING = FieldType(ctypes.c_char_p, "string")
BYTES = FieldType(ctypes.c_void_p, "uint8")  # only its address is read
TYPE = FieldType(ctypes.c_int, "int8", tuple(RUNTIME_TYPES), tuple(FILE_TYPES))
PADDING = _enum(params.Padding, c_starts_unknown=True)
MIRROR_MODE = _enum(params.MirrorMode, c_starts_unknown=True)
ACTIVATION = _enum(params.Activation)


class StructLayout:
    """The fields of one op's parameters, in the C struct's order.

    Later fields that we do not use may be left off. `tag` is the table's code in the BuiltinOptions
    union. `slots` gives each field's place in that table, where the two orders differ. `family` is
    what a node holds them as.
    """

    def __init__(
        self,
        tag: int,
        family: type[params.Params] = params.Params,
        slots: tuple[int, ...] = (),
        /,
        **fields: FieldType,
    ) -> None:
        self.tag, self.family, self.fields = tag, family, fields
        self.slots = dict(zip(fields, slots or range(len(fields)), strict=True))

    @cached_property
    def struct(self) -> type[ctypes.Structure]:
        members = [(name, kind.c_type) for name, kind in self.fields.items()]
        return type("Params", (ctypes.Structure,), {"_fields_": members})

    def read(self, address: int) -> Fields:
        raw = self.struct.from_address(address)
        return {name: kind.decode(getattr(raw, name)) for name, kind in self.fields.items()}

    def decode(self, options: bytes) -> Fields:
        """Reads the fields from a custom op's options. Raises ModelError if they cannot be read."""
        size, needed = len(options), ctypes.sizeof(self.struct)
        require(size >= needed, f"its options have {size} bytes, and need {needed}")
        raw = self.struct.from_buffer_copy(options)
        return self.read(ctypes.addressof(raw))

    def encode(self, fields: Fields) -> bytes:
        """Writes the fields as a custom op's options, which `decode` reads."""
        values = {
            name: kind.c_names.index(fields[name]) if kind.c_names else fields[name]
            for name, kind in self.fields.items()
        }
        return bytes(self.struct(**values)) + bytes(16)  # the structs end in fields we never read

    def apply(self, fields: Fields, node: Node) -> Node:
        """The node with those parameters. Raises ModelError if an enum has no such member."""
        typed = dict(fields)
        for name, kind in self.fields.items():
            if kind.enum:
                choices = " or ".join(kind.file_names)
                require(fields[name] in kind.file_names, f"its {name} must be {choices}")
                typed[name] = kind.enum[fields[name]]
        arguments = {}
        for name in (field.name for field in dataclasses.fields(self.family)):
            if axes := by_axis(name, typed):
                arguments[name] = tuple(typed[axis] for axis in axes)
            elif name in typed:
                arguments[name] = typed[name]
        activation = typed.get("activation", params.Activation.NONE)
        return changed(node, params=self.family(**arguments), activation=activation)

    def fields_of(self, node: Node) -> Fields:
        """A node's parameters as a file's fields, which undoes `apply`."""
        found = {"activation": node.activation, **vars(node.params)}
        for name, value in vars(node.params).items():
            if axes := by_axis(name, self.fields):
                found.update(zip(axes, value, strict=True))
        return {
            x: found[x].name if kind.enum else found.get(x, 0) for x, kind in self.fields.items()
        }


class MapLayout(StructLayout):
    """A custom op's options as a FlexBuffers map. A field that it lacks is zero, or its default."""

    def __init__(
        self, family: type[params.Params], defaults: Fields, /, **fields: FieldType
    ) -> None:
        super().__init__(0, family, **fields)
        self._defaults = defaults

    def decode(self, options: bytes) -> Fields:
        return self._typed({**self._defaults, **read_numbers(options, self.fields)})

    def encode(self, fields: Fields) -> bytes:
        return write_numbers(self._typed(fields))

    def _typed(self, found: Fields) -> Fields:
        """Converts each number as C does."""
        typed = {}
        for name, kind in self.fields.items():
            number = found.get(name, 0)
            require(kind is FLOAT or math.isfinite(number), f"its {name} is {number}")
            typed[name] = kind.c_type(number if kind is FLOAT else int(number)).value
        return typed


# The library trusts its input, so damage shows as any of these.
_DAMAGE = (ArithmeticError, AssertionError, LookupError, TypeError, ValueError, struct.error)


def read_numbers(content: bytes, names: Iterable[str]) -> dict[str, float]:
    """Reads those of the named entries that a FlexBuffers map has."""
    flexbuffers, numbers = _library(), {}
    try:
        entries = flexbuffers.GetRoot(content).AsMap
        for name in names:
            try:
                entry = entries[name]
            except KeyError:
                continue
            if entry.IsNumeric or entry.IsBool:
                numbers[name] = entry.Value
            else:
                require(entry.IsNull, f"{name} is not a number")
    except (*_DAMAGE, ModelError) as error:
        interrupts.reraise(error)
        raise ModelError(f"its options are not a FlexBuffers map of numbers: {error}") from error
    return numbers


def write_numbers(numbers: Mapping[str, float]) -> bytes:
    return bytes(_library().Dumps(dict(numbers)))


def _library() -> ModuleType:
    """Imports the FlexBuffers library, on first use. Most models run with NumPy alone."""
    try:
        return interrupts.import_late("flatbuffers.flexbuffers")
    except ImportError as error:
        interrupts.reraise(error)
        raise ModelError("its options cannot be read: pip install flatbuffers") from error


_STRIDED = {"padding": PADDING, "stride_w": INT, "stride_h": INT}
_DILATED = {"dilation_w": INT, "dilation_h": INT}
_POOL = StructLayout(
    5, params.PoolParams, **_STRIDED, filter_w=INT, filter_h=INT, activation=ACTIVATION
)
_REDUCER = StructLayout(27, params.ReduceParams, keep_dims=BOOL)
_CONV_3D = StructLayout(
    106,
    params.WindowParams,
    (0, 2, 3, 1, 6, 7, 5, 4),
    **_STRIDED,
    stride_d=INT,
    **_DILATED,
    dilation_d=INT,
    activation=ACTIVATION,
)
_LSTM = {"cell_activation": ACTIVATION, "cell_clip": FLOAT, "projection_clip": FLOAT}
_SEQUENCE_RNN = {"time_major": BOOL, "cell_activation": ACTIVATION}

BUILTIN_LAYOUTS = {
    "ADD": StructLayout(11, activation=ACTIVATION),
    "ARG_MAX": StructLayout(40, params.IndexTypeParams, output_type=TYPE),
    "ARG_MIN": StructLayout(57, params.IndexTypeParams, output_type=TYPE),
    "AVERAGE_POOL_2D": _POOL,
    "BATCH_MATMUL": StructLayout(101, params.MatmulParams, adj_x=BOOL, adj_y=BOOL),
    "BIDIRECTIONAL_SEQUENCE_LSTM": StructLayout(
        69, params.RecurrentParams, **_LSTM, merge_outputs=BOOL, time_major=BOOL
    ),
    "BIDIRECTIONAL_SEQUENCE_RNN": StructLayout(
        70, params.RecurrentParams, **_SEQUENCE_RNN, merge_outputs=BOOL
    ),
    "BUCKETIZE": StructLayout(115, params.BucketizeParams, boundaries=FLOATS),
    "CALL_ONCE": StructLayout(103, control.CallParams, subgraph=INT),
    "CONCATENATION": StructLayout(10, params.AxisParams, axis=INT, activation=ACTIVATION),
    "CONV_2D": StructLayout(1, params.WindowParams, **_STRIDED, activation=ACTIVATION, **_DILATED),
    "CONV_3D": _CONV_3D,
    "CONV_3D_TRANSPOSE": _CONV_3D,
    "CUMSUM": StructLayout(102, params.CumsumParams, exclusive=BOOL, reverse=BOOL),
    "DEPTHWISE_CONV_2D": StructLayout(
        2,
        params.DepthwiseParams,
        **_STRIDED,
        depth_multiplier=INT,
        activation=ACTIVATION,
        **_DILATED,
    ),
    "DEPTH_TO_SPACE": StructLayout(94, params.BlockParams, block_size=INT),
    "DIV": StructLayout(29, activation=ACTIVATION),
    "EMBEDDING_LOOKUP_SPARSE": StructLayout(
        20, params.SparseLookupParams, combiner=_enum(params.CombinerType)
    ),
    "FAKE_QUANT": StructLayout(
        58, params.FakeQuantParams, min=FLOAT, max=FLOAT, num_bits=INT, narrow_range=BOOL
    ),
    "FULLY_CONNECTED": StructLayout(
        8,
        params.FullyConnectedParams,
        activation=ACTIVATION,
        weights_format=SMALL_INT,
        keep_num_dims=BOOL,
    ),
    "GATHER": StructLayout(23, params.GatherParams, axis=INT, batch_dims=INT),
    "GELU": StructLayout(116, params.GeluParams, approximate=BOOL),
    "IF": StructLayout(92, control.IfParams, then_subgraph=INT, else_subgraph=INT),
    "L2_NORMALIZATION": StructLayout(12, activation=ACTIVATION),
    "L2_POOL_2D": _POOL,
    "LEAKY_RELU": StructLayout(75, params.LeakyReluParams, alpha=FLOAT),
    "LOCAL_RESPONSE_NORMALIZATION": StructLayout(
        13, params.LocalResponseParams, radius=INT, bias=FLOAT, alpha=FLOAT, beta=FLOAT
    ),
    "LSTM": StructLayout(14, params.RecurrentParams, **_LSTM, kernel_type=SMALL_INT),
    "MAX_POOL_2D": _POOL,
    "MIRROR_PAD": StructLayout(77, params.MirrorPadParams, mode=MIRROR_MODE),
    "MUL": StructLayout(21, activation=ACTIVATION),
    "ONE_HOT": StructLayout(61, params.AxisParams, axis=INT),
    "PACK": StructLayout(59, params.PackParams, values_count=INT, axis=INT),
    "REDUCE_WINDOW": StructLayout(
        SecondUnion(20),
        params.WindowFunctionParams,
        reduce_function=dataclasses.replace(_enum(params.WindowFunction), file_type="int32"),
    ),
    "RESHAPE": StructLayout(17, params.ReshapeParams, new_shape=INTS),
    "RESIZE_BILINEAR": StructLayout(
        15, params.ResizeParams, (2, 3), align_corners=BOOL, half_pixel_centers=BOOL
    ),
    "RESIZE_NEAREST_NEIGHBOR": StructLayout(
        74, params.ResizeParams, align_corners=BOOL, half_pixel_centers=BOOL
    ),
    "REVERSE_SEQUENCE": StructLayout(87, params.ReverseSequenceParams, seq_dim=INT, batch_dim=INT),
    "RNN": StructLayout(7, params.RecurrentParams, cell_activation=ACTIVATION),
    "SHAPE": StructLayout(55, params.ShapeParams, out_type=TYPE),
    "SOFTMAX": StructLayout(9, params.SoftmaxParams, beta=FLOAT),
    "SPACE_TO_DEPTH": StructLayout(19, params.BlockParams, block_size=INT),
    "SPLIT": StructLayout(35, params.SplitParams, num_splits=INT),
    "SPLIT_V": StructLayout(79, params.SplitParams, num_splits=INT),
    "SQUEEZE": StructLayout(30, params.SqueezeParams, squeeze_dims=INTS),
    "STABLEHLO_CASE": StructLayout(
        SecondUnion(23), control.CaseParams, subgraphs=FieldType(_BranchList, "int32")
    ),
    "STABLEHLO_COMPOSITE": StructLayout(
        SecondUnion(21),
        control.CompositeParams,
        (0, 1, 4, 2),
        name=STRING,
        subgraph=INT,
        composite_version=INT,
        attributes=BYTES,
    ),
    "STABLEHLO_GATHER": StructLayout(
        SecondUnion(16),
        params.SliceGatherParams,
        **dict.fromkeys(("offset_dims", "collapsed_slice_dims", "start_index_map"), LONGS),
        index_vector_dim=LONG,
        slice_sizes=LONGS,
    ),
    "STABLEHLO_PAD": StructLayout(
        SecondUnion(10),
        params.InteriorPadParams,
        **dict.fromkeys(("edge_padding_low", "edge_padding_high", "interior_padding"), PER_AXIS),
    ),
    "STABLEHLO_REDUCE_WINDOW": StructLayout(
        SecondUnion(13),
        control.ReduceWindowParams,
        **dict.fromkeys(("window_dimensions", "window_strides"), PER_AXIS),
        **dict.fromkeys(("base_dilations", "window_dilations"), PER_AXIS),
        padding=FieldType(ctypes.c_int64 * (2 * MAX_LIST), "int64"),
        subgraph=INT,
    ),
    "STABLEHLO_SCATTER": StructLayout(
        SecondUnion(7),
        control.ScatterParams,
        indices_are_sorted=BOOL,
        update_window_dims=LONGS,
        inserted_window_dims=LONGS,
        scatter_dims_to_operand_dims=LONGS,
        index_vector_dim=LONG,
        unique_indices=BOOL,
        subgraph=INT,
    ),
    "STRIDED_SLICE": StructLayout(
        32,
        params.StridedSliceParams,
        begin_mask=INT,
        end_mask=INT,
        ellipsis_mask=INT,
        new_axis_mask=INT,
        shrink_axis_mask=INT,
        offset=BOOL,
    ),
    "SUB": StructLayout(28, activation=ACTIVATION),
    "SVDF": StructLayout(6, params.SvdfParams, rank=INT, cell_activation=ACTIVATION),
    "TRANSPOSE_CONV": StructLayout(49, params.WindowParams, **_STRIDED, activation=ACTIVATION),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": StructLayout(
        71, params.RecurrentParams, **_LSTM, time_major=BOOL
    ),
    "UNIDIRECTIONAL_SEQUENCE_RNN": StructLayout(31, params.RecurrentParams, **_SEQUENCE_RNN),
    "UNPACK": StructLayout(64, params.UnpackParams, num=INT, axis=INT),
    "VAR_HANDLE": StructLayout(111, control.VariableParams, container=STRING, shared_name=STRING),
    "WHILE": StructLayout(93, control.WhileParams, cond_subgraph=INT, body_subgraph=INT),
    **dict.fromkeys(
        ("MEAN", "SUM", "REDUCE_ALL", "REDUCE_ANY", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD"),
        _REDUCER,
    ),
}

CUSTOM_LAYOUTS = {
    "AudioSpectrogram": MapLayout(
        params.SpectrogramParams, {}, window_size=INT, stride=INT, magnitude_squared=BOOL
    ),
    "Mfcc": MapLayout(
        params.MfccParams,
        {},
        **dict.fromkeys(("upper_frequency_limit", "lower_frequency_limit"), INT),
        **dict.fromkeys(("filterbank_channel_count", "dct_coefficient_count"), INT),
    ),
    "TFLite_Detection_PostProcess": MapLayout(
        params.DetectionParams,
        {"detections_per_class": 100},
        max_detections=INT,
        max_classes_per_detection=INT,
        detections_per_class=INT,
        use_regular_nms=BOOL,
        nms_score_threshold=FLOAT,
        nms_iou_threshold=FLOAT,
        num_classes=INT,
        **dict.fromkeys(("y_scale", "x_scale", "h_scale", "w_scale"), FLOAT),
    ),
    # MediaPipe's ops store the C struct itself as their options.
    "Convolution2DTransposeBias": StructLayout(0, params.WindowParams, **_STRIDED),
    "MaxPoolingWithArgmax2D": _POOL,
    "MaxUnpooling2D": _POOL,
}


def layout_of(op: str) -> StructLayout | None:
    return BUILTIN_LAYOUTS.get(op) or CUSTOM_LAYOUTS.get(op)
