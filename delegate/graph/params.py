"""The parameters of each family of ops. A tuple by axis runs from depth, or height, to width."""

from dataclasses import dataclass
from enum import Enum


class Activation(Enum):
    NONE = 0
    RELU = 1
    RELU_N1_TO_1 = 2
    RELU6 = 3
    TANH = 4
    SIGN_BIT = 5


class Padding(Enum):
    SAME = 0
    VALID = 1


class MirrorMode(Enum):
    REFLECT = 0
    SYMMETRIC = 1  # the edge appears twice


class CombinerType(Enum):
    SUM = 0
    MEAN = 1
    SQRTN = 2  # the sum over the root of the weights' squares


class WindowFunction(Enum):
    UNSUPPORTED = 0
    ADD = 1
    MUL = 2
    MINIMUM = 3
    MAXIMUM = 4
    ALL = 5
    ANY = 6


@dataclass(repr=False, eq=False)
class Params:
    """The base of every op's parameters, and itself those of an op that has none.

    No field changes once it is set. Subclasses share these methods, as generating each its own
    would be a tenth of a warm start.
    """

    def __repr__(self) -> str:
        return f"{type(self).__name__}({vars(self)})"

    def __eq__(self, other: object) -> bool:
        return type(self) is type(other) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(tuple(vars(self).values()))


@dataclass(repr=False, eq=False, kw_only=True)
class WindowParams(Params):
    padding: Padding
    stride: tuple[int, ...]
    dilation: tuple[int, ...] = (1, 1)


@dataclass(repr=False, eq=False, kw_only=True)
class DepthwiseParams(WindowParams):
    depth_multiplier: int  # the weights' shape overrides it


@dataclass(repr=False, eq=False, kw_only=True)
class PoolParams(WindowParams):
    filter: tuple[int, ...]


@dataclass(repr=False, eq=False)
class FullyConnectedParams(Params):
    keep_num_dims: bool
    weights_format: int = 0


@dataclass(repr=False, eq=False)
class MatmulParams(Params):
    adj_x: bool  # whether the left matrix is transposed
    adj_y: bool


@dataclass(repr=False, eq=False)
class RecurrentParams(Params):
    """The parameters of the LSTMs and the RNNs."""

    cell_activation: Activation
    cell_clip: float = 0  # 0 for none
    projection_clip: float = 0
    time_major: bool = False
    merge_outputs: bool = False  # the two directions share one output
    kernel_type: int = 0  # 1 is the basic LSTM, which has other inputs


@dataclass(repr=False, eq=False)
class SvdfParams(Params):
    rank: int  # how many filters each unit sums
    cell_activation: Activation


@dataclass(repr=False, eq=False)
class DetectionParams(Params):
    max_detections: int
    max_classes_per_detection: int
    detections_per_class: int
    use_regular_nms: bool  # each class is thinned apart from the others
    nms_score_threshold: float
    nms_iou_threshold: float
    num_classes: int  # without the background
    y_scale: float
    x_scale: float
    h_scale: float
    w_scale: float


@dataclass(repr=False, eq=False)
class ReverseSequenceParams(Params):
    seq_dim: int
    batch_dim: int


@dataclass(repr=False, eq=False)
class LocalResponseParams(Params):
    radius: int
    bias: float
    alpha: float
    beta: float


@dataclass(repr=False, eq=False)
class AxisParams(Params):
    axis: int


@dataclass(repr=False, eq=False)
class GatherParams(AxisParams):
    batch_dims: int


@dataclass(repr=False, eq=False)
class PackParams(AxisParams):
    values_count: int


@dataclass(repr=False, eq=False)
class UnpackParams(AxisParams):
    num: int


@dataclass(repr=False, eq=False)
class SplitParams(Params):
    num_splits: int


@dataclass(repr=False, eq=False)
class StridedSliceParams(Params):
    """The parameters of STRIDED_SLICE. A mask has a bit for each entry of the slice."""

    begin_mask: int
    end_mask: int
    ellipsis_mask: int
    new_axis_mask: int
    shrink_axis_mask: int
    offset: bool  # the ends count from the beginnings


@dataclass(repr=False, eq=False)
class ReshapeParams(Params):
    new_shape: tuple[int, ...]


@dataclass(repr=False, eq=False)
class SqueezeParams(Params):
    squeeze_dims: tuple[int, ...]


@dataclass(repr=False, eq=False)
class BlockParams(Params):
    block_size: int


@dataclass(repr=False, eq=False)
class MirrorPadParams(Params):
    mode: MirrorMode


@dataclass(repr=False, eq=False)
class ResizeParams(Params):
    align_corners: bool
    half_pixel_centers: bool


@dataclass(repr=False, eq=False)
class ReduceParams(Params):
    keep_dims: bool


@dataclass(repr=False, eq=False)
class CumsumParams(Params):
    exclusive: bool
    reverse: bool


@dataclass(repr=False, eq=False)
class IndexTypeParams(Params):
    output_type: str


@dataclass(repr=False, eq=False)
class ShapeParams(Params):
    out_type: str


@dataclass(repr=False, eq=False)
class SoftmaxParams(Params):
    beta: float


@dataclass(repr=False, eq=False)
class LeakyReluParams(Params):
    alpha: float


@dataclass(repr=False, eq=False)
class GeluParams(Params):
    approximate: bool


@dataclass(repr=False, eq=False)
class FakeQuantParams(Params):
    min: float
    max: float
    num_bits: int
    narrow_range: bool


@dataclass(repr=False, eq=False)
class BucketizeParams(Params):
    boundaries: tuple[float, ...]


@dataclass(repr=False, eq=False)
class SparseLookupParams(Params):
    combiner: CombinerType


@dataclass(repr=False, eq=False)
class WindowFunctionParams(Params):
    reduce_function: WindowFunction


@dataclass(repr=False, eq=False)
class InteriorPadParams(Params):
    edge_padding_low: tuple[int, ...]
    edge_padding_high: tuple[int, ...]
    interior_padding: tuple[int, ...]


@dataclass(repr=False, eq=False)
class SliceGatherParams(Params):
    offset_dims: tuple[int, ...]
    collapsed_slice_dims: tuple[int, ...]
    start_index_map: tuple[int, ...]
    index_vector_dim: int
    slice_sizes: tuple[int, ...]


@dataclass(repr=False, eq=False)
class SpectrogramParams(Params):
    window_size: int
    stride: int
    magnitude_squared: bool


@dataclass(repr=False, eq=False)
class MfccParams(Params):
    upper_frequency_limit: int
    lower_frequency_limit: int
    filterbank_channel_count: int
    dct_coefficient_count: int
