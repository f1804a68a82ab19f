"""Each op's parameters: their C struct in the interpreter, and their table in a file."""

from delegate.graph import control, params
from delegate.tflite.fields import (
    ACTIVATION,
    BOOL,
    BYTES,
    FLOAT,
    INT,
    INTS,
    LONG,
    LONGS,
    MIRROR_MODE,
    PADDING,
    SMALL_INT,
    STRING,
    TYPE,
    MapLayout,
    SecondUnion,
    StructLayout,
)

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
    "STABLEHLO_COMPOSITE": StructLayout(
        SecondUnion(21),
        control.CompositeParams,
        (0, 1, 4, 2),
        name=STRING,
        subgraph=INT,
        composite_version=INT,
        attributes=BYTES,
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
