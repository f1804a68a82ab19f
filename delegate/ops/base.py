"""The base class of every op, what an op declares about itself, and the checks that most share."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from enum import Enum
from typing import Any, TypeVar

import numpy as np

from delegate.codegen.index import Index
from delegate.codegen.values import Value
from delegate.errors import ModelError, require
from delegate.graph import Array, Node, Shape, Tensor
from delegate.graph.limits import MAX_WINDOW_STEP
from delegate.graph.params import Activation, Padding, PoolParams, WindowParams
from delegate.kernels.window import WindowAxis
from delegate.lowering import numerics
from delegate.lowering.context import Lowering
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.ops.registry import Registry
from delegate.sizes import ceil_div
from delegate.symbolic import greater, same

FLOAT = ("float32",)
REAL = (*FLOAT, "int8", "uint8")
NUMERIC = (*REAL, "int32", "int64")
ANY = (*NUMERIC, "bool")
# An op takes a 16-bit type only if the stock interpreter has a kernel for it, if only XNNPACK's.
SIXTEEN_BIT = ("int16", "float16")
MOVED = (*ANY, *SIXTEEN_BIT)  # what most ops that only move elements can take
RESHAPED = (*MOVED, "complex64")  # what an op that moves nothing can take
INDICES = ("int32", "int64")
AXIS_LETTERS = "dhw"  # of a window's axes, in the names of its options


@dataclass(frozen=True)
class Signature:
    """The tensors that an op takes. Inputs are named by position, and the unnamed ones are data."""

    types: Sequence[str] = FLOAT  # of its data, the same in inputs and outputs
    arity: tuple[int, int | None] = (1, 1)  # the fewest and the most inputs
    _: KW_ONLY
    outputs: int | None = 1
    static: Sequence[int] = ()  # integers that shapes or code depend on
    indices: Sequence[int] = ()  # integers that may arrive at run time
    static_types: Sequence[str] = INDICES  # of both of those
    state: Sequence[int] = ()  # variables that it updates; their new values are outputs
    same_quantization: bool = False  # the stock kernel assumes one scale throughout
    asymmetric_int16: bool = False  # its int16 tensors may have any zero point


class Reads(Enum):
    """What an op needs of its data."""

    SHAPES = "only its shapes"
    STORED = "its elements as they are stored"
    REAL = "the numbers that its elements stand for, dequantized"


class Fusion(Enum):
    """What the passes may add to an op's last kernel."""

    NONE = "nothing"
    EPILOGUE = "elementwise nodes, and storing into a concatenation as one run"
    # For an op that stores each result once, in vectors along the last axis.
    BY_PIXEL = "also channel padding, and storing into a concatenation pixel by pixel"


REGISTRY: Registry[Op] = Registry()
FUSED: dict[str, Op] = {}  # no file can name these


class Op(ABC):
    """One operator: its check, shape rule, NumPy reference and lowering."""

    signature = Signature()
    reads = Reads.REAL
    fusion = Fusion.EPILOGUE
    scratch_bindings = 0  # in its last kernel, besides its inputs, constants and output
    takes_empty_tensors = False  # whether `lower` itself provides for a free extent being zero
    unrolls = False  # whether it has launches of its own for each of many steps

    def variant_for(self, node: Node) -> Op:
        """Gives the op that runs this node, which is another where a type has its own arithmetic.

        The node has not been checked yet.
        """
        return self

    def check(self, node: Node) -> None:
        """Raises ModelError with the reason if we cannot run the node.

        It sees types, parameters and constants. Other shapes are not known yet.
        """
        tensors = [*self.data_inputs(node), *node.outputs]
        self.check_types(tensors)
        if self.signature.same_quantization:
            scales = {numerics.quantization_of(tensor) for tensor in tensors}
            require(len(scales) == 1, "its inputs and output must be quantized alike")

    @abstractmethod
    def shapes(self, node: Node) -> list[Shape]:
        """Gives the output shapes, from the inputs' shapes and the static inputs' values.

        Any of those may be symbolic, so it tests them with `same` and not with `==`.
        """

    @abstractmethod
    def reference(self, node: Node, *values: Any) -> Array | list[Array]:
        """Computes the results in NumPy, before any fused activation.

        They are real numbers or stored elements, as `reads` says.
        """

    @abstractmethod
    def lower(self, node: Node, lowering: Lowering) -> None:
        """Adds the launches. It handles all that `check` and `shapes` accept."""

    def in_epilogue(
        self,
        k: TensorKernel,
        node: Node,
        position: Index,
        lanes: int,
        known: Mapping[Tensor, Value],
    ) -> Value:
        """Computes stored results inside another node's kernel, which has the `known` tensors."""
        raise NotImplementedError

    def can_fold(self, node: Node) -> bool:
        """Whether the result is fixed once the shapes are known."""
        return self.reads is Reads.SHAPES or all(
            each.data is not None for each in node.present_inputs
        )

    def work(self, node: Node) -> int:
        """Roughly how many operations the interpreter would spend on the node."""
        return max(tensor.size for tensor in (*node.present_inputs[:1], *node.outputs))

    def unrolled_launches(self, node: Node) -> int:
        """How many launches the steps of an op that `unrolls` take, given its inputs' shapes."""
        return 0

    def data_inputs(self, node: Node) -> list[Tensor]:
        others = (*self.signature.static, *self.signature.indices)
        pairs = enumerate(node.inputs)
        return [tensor for position, tensor in pairs if tensor and position not in others]

    def check_types(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            check_type(tensor, self.signature.types)
            first = tensors[0].dtype
            require(tensor.dtype == first, f"it mixes {first} and {tensor.dtype} tensors")
            if self.reads is Reads.REAL:
                check_quantization(tensor)

    def check_int16(self, node: Node) -> None:
        """Checks the quantization of int16 tensors, once `check` has passed."""
        if "int16" in self.signature.types and not self.signature.asymmetric_int16:
            tensors = [x for x in (*node.present_inputs, *node.outputs) if x.dtype == "int16"]
            # Most of the stock kernels reject another, and some ignore it.
            require(not any(map(numerics.zero_of, tensors)), "int16 tensors must have zero point 0")

    def check_structure(self, node: Node) -> None:
        """Checks what must hold before `check` can look at the node."""
        signature = self.signature
        fewest, most = signature.arity
        count = len(node.inputs)
        require(fewest <= count <= (most or count), f"it cannot have {count} inputs")
        for position in range(fewest if most else count):
            node.input(position)
        count = len(node.outputs)
        require(count and signature.outputs in (None, count), f"it cannot have {count} outputs")
        for position in (*signature.static, *signature.indices):
            if tensor := node.optional(position):
                check_type(tensor, signature.static_types)
        for name, value in vars(node.params).items():
            require(not isinstance(value, float) or math.isfinite(value), f"its {name} is {value}")
        require(
            node.activation in numerics.ACTIVATION_RANGES,
            f"its fused activation is {node.activation.name}, which the stock kernels ignore or "
            f"reject; we take {', '.join(each.name for each in numerics.ACTIVATION_RANGES)}",
        )


class FusedOp(Op):
    """An op that a pass makes out of other nodes, which have had their shapes and their checks."""

    fusion = Fusion.NONE

    def shapes(self, node: Node) -> list[Shape]:
        return [output.shape for output in node.outputs]

    def reference(self, node: Node, *values: Any) -> Array:
        raise AssertionError("references run a graph that has not been fused")


class Movement(Op):
    """An op that moves stored elements, without dequantizing them."""

    reads = Reads.STORED


def add_op(name: str, op: Op) -> None:
    assert name not in REGISTRY.data, f"{name} is registered twice"
    REGISTRY[name] = op


OpClass = TypeVar("OpClass", bound=type[Op])


def register(*names: str) -> Any:
    def decorate(op_class: OpClass) -> OpClass:
        for name in names:
            add_op(name, op_class())
        return op_class

    return decorate


def check_type(tensor: Tensor, types: Sequence[str]) -> None:
    if tensor.dtype not in types:
        raise ModelError(f"tensor {tensor.index} is {tensor.dtype}; we take {', '.join(types)}")


def check_quantization(
    tensor: Tensor, channel_axis: int | None = None, types: Sequence[str] = numerics.QUANTIZED
) -> None:
    """Checks that a quantized tensor has one usable scale, or one per index of `channel_axis`."""
    if tensor.dtype not in types and not tensor.is_sub_byte:
        return
    name, quantization = f"tensor {tensor.index}", tensor.quantization
    if quantization is None:
        raise ModelError(f"{name} is {tensor.dtype} with no scale")
    limits = np.iinfo("int8" if tensor.is_sub_byte else tensor.dtype)
    scales, zeros = quantization.scales, quantization.zero_points
    require(
        min(scales) > 0 and sum(scales) < math.inf,  # the sum finds a NaN too
        f"{name} has a scale that is not a positive number",
    )
    require(
        limits.min <= min(zeros) and max(zeros) <= limits.max,
        f"{name} has a zero point outside the range of {tensor.dtype}",
    )
    if quantization.per_channel:
        count, axis = len(quantization.scales), quantization.axis
        require(
            tensor.data is not None and axis == channel_axis,
            f"{name} has a scale per index of axis {axis}; "
            "we take that only for the output channels of constant weights",
        )
        require(
            tensor.shape[axis : axis + 1] == (count,) and len(quantization.zero_points) == count,
            f"{name} has {count} scales for axis {axis} of shape {list(tensor.shape)}",
        )


def check_positive(name: str, value: int) -> None:
    require(value > 0, f"its {name} is {value}, and must be positive")


def check_no_activation(node: Node) -> None:
    require(node.activation is Activation.NONE, "it cannot have a fused activation")


def normalise_axis(axis: int, rank: int) -> int:
    require(-rank <= axis < rank, f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def fixed(shape: Sequence[int]) -> Shape:
    """Extents that decide a kernel's code, as a filter's do. Any that was free gets a guard."""
    return tuple(map(int, shape))


def broadcast_shapes(*shapes: Shape) -> Shape:
    """The shape to which all the others can be repeated, by NumPy's rule."""
    rank, result = max(map(len, shapes), default=0), []
    for extents in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        extent = 1
        for own in extents:
            if own == 1 or (extent != 1 and (same(own, extent) or same(own, 1))):
                continue
            require(same(extent, 1), "they cannot be broadcast together")
            extent = own
        result.append(extent)
    return tuple(result)


def check_window(node: Node) -> None:
    window = node.params_as(WindowParams)
    steps = {"stride": window.stride, "dilation": window.dilation}
    if isinstance(window, PoolParams):
        steps["filter"] = window.filter
    for prefix, sizes in steps.items():
        for letter, size in zip(AXIS_LETTERS[-len(sizes) :], sizes, strict=True):
            name, most = f"{prefix}_{letter}", MAX_WINDOW_STEP
            check_positive(name, size)
            require(size <= most, f"its {name} is {size:,}, past our limit of {most:,}")


def window_axes(node: Node, sizes: Sequence[int], taps: Sequence[int]) -> list[WindowAxis]:
    window, axes = node.params_as(WindowParams), []
    margins = node.fused_padding or [(0, 0)] * len(sizes)
    given = zip(sizes, taps, window.stride, window.dilation, margins, strict=True)
    for size, count, stride, dilation, (first, last) in given:
        require(count > 0, "its window is empty")
        padded, reach = size + first + last, (count - 1) * dilation + 1
        starts = padded if window.padding is Padding.SAME else padded - reach + 1
        outputs = max(ceil_div(starts, stride), 0)
        before = greater((outputs - 1) * stride + reach - padded, 0) // 2
        axes.append(WindowAxis(size, count, stride, dilation, before + first, outputs))
    return axes
