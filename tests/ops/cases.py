"""The language of the op tables, and the one helper that checks them."""

from dataclasses import dataclass, field

import numpy as np
import pytest

from delegate.graph import Quantization
from delegate.graph.derive import SUB_BYTE
from delegate.modelbuilder import ModelBuilder
from tests.support import create, infer, load, mismatch


@dataclass(frozen=True)
class Data:
    """A seeded random tensor, or given values, that is an input or a constant."""

    shape: tuple
    constant: bool
    dtype: str = "float32"
    span: tuple | None = None
    quantization: Quantization | None = None
    values: object = None

    def sample(self, random):
        if self.values is not None:
            return np.array(self.values, self.dtype)
        if self.dtype == "bool":
            return np.asarray(random.random(self.shape) < (self.span or (0.5,))[0])
        if self.dtype.startswith("float"):
            return np.asarray(random.uniform(*self.span or (-2, 2), self.shape), self.dtype)
        if bits := SUB_BYTE.get(self.dtype):
            return random.integers(-(2 ** (bits - 1)), 2 ** (bits - 1), self.shape, np.int8)
        whole = {"int8": (-127, 128), "uint8": (0, 256), "int16": (-32768, 32768)}
        span = self.span or whole.get(self.dtype, (-50, 50))
        return np.asarray(random.integers(*span, self.shape), self.dtype)


def x(*shape, **fields):
    return Data(shape, False, **fields)


def w(*shape, **fields):
    return Data(shape, True, **fields)


def given(values, dtype="float32", **fields):
    return Data(np.shape(values), False, dtype, values=values, **fields)


def ints(*shape, span=None, dtype="int32"):
    return x(*shape, dtype=dtype, span=span)


def flags(*shape, share=0.5):
    return x(*shape, dtype="bool", span=(share,))


def q(scale, zero_point=0, dtype="int8"):
    """Keyword arguments for a quantized input, constant or output."""
    return {"dtype": dtype, "quantization": Quantization((scale,), (zero_point,))}


def per_channel(count, axis, scale=0.01, dtype="int8"):
    scales = tuple(np.linspace(scale, 2 * scale, count).tolist())
    return {"dtype": dtype, "quantization": Quantization(scales, (0,) * count, axis)}


I8, U8 = q(0.05, -3), q(0.05, 120, "uint8")
I16 = q(2e-4, 0, "int16")
# These only move or pick elements, so nothing may round. A join that rescales is the exception.
EXACT_OPS = """
    BATCH_TO_SPACE_ND BROADCAST_TO CONCATENATION DEPTH_TO_SPACE DYNAMIC_UPDATE_SLICE EXPAND_DIMS
    FILL GATHER GATHER_ND MAXIMUM MAX_POOL_2D MINIMUM MIRROR_PAD ONE_HOT PACK PAD PADV2 REDUCE_MAX
    REDUCE_MIN RESHAPE RESIZE_NEAREST_NEIGHBOR REVERSE_SEQUENCE REVERSE_V2 SCATTER_ND SELECT
    SELECT_V2 SLICE SPACE_TO_BATCH_ND SPACE_TO_DEPTH SPLIT SPLIT_V SQUEEZE STRIDED_SLICE TILE
    TOPK_V2 TRANSPOSE UNPACK
""".split()
MOST_LEAN = 0.1  # the mean signed error of an 8-bit result, in steps. Truncating gives up to 0.5.
STOCK_KERNELS_THAT_LEAN = ("HARD_SWISH", "MEAN")
EVERY_CASE = []  # of the tables that have been imported; the fuzzer starts from them


@dataclass(frozen=True)
class Case:
    op: str
    inputs: tuple
    params: dict = field(default_factory=dict)

    @property
    def is_exact(self):
        scales = {each.quantization for each in self.inputs if isinstance(each, Data)} - {None}
        return self.op in EXACT_OPS and len(scales) <= 1

    def add_to(self, model, random):
        """Returns the values of the inputs that it added, and its outputs."""
        operands, values = [], []
        for each in self.inputs:
            if isinstance(each, Data) and each.constant and each.dtype in SUB_BYTE:
                each = model.sub_byte_constant(each.sample(random), each.quantization, each.dtype)
            elif isinstance(each, Data) and each.constant:
                each = model.constant(each.sample(random), each.quantization)
            elif isinstance(each, Data):
                values.append(each.sample(random))
                each = model.input(each.shape, each.dtype, quantization=each.quantization)
            operands.append(each)
        params = dict(self.params)
        if combiner := params.pop("combined_by", None):
            body, dtype = model.subgraph(), operands[0].dtype
            body.output(body.op(combiner, body.input((), dtype), body.input((), dtype), shape=()))
            params["subgraph"] = body.index
        if "dtypes" in params:
            outputs = model.multi_op(self.op, *operands, **params)
        else:
            outputs = [model.op(self.op, *operands, **params)]
        model.output(*outputs)
        return values, outputs


def case(op, *inputs, **params):
    return Case(op, inputs, params)


def table(**groups):
    """Parametrizes a test by group. A group is one model, since each program compiles slowly."""
    EVERY_CASE.extend(each for group in groups.values() for each in group)
    return pytest.mark.parametrize("cases", groups.values(), ids=groups)


def build(cases):
    model, random, inputs, owners = ModelBuilder(), np.random.default_rng(0), [], []
    for each in cases:
        values, outputs = each.add_to(model, random)
        inputs += values
        owners += [(each, output) for output in outputs]
    return model, inputs, owners


def run_delegated(model, inputs, backend):
    gpu = create(backend)
    got = infer(load(model, gpu), inputs)
    assert not gpu.report.left, str(gpu.report)
    return got


def _rounded_float_answer(owner, stored, output):
    """For an op with one 8-bit input: what the stock float kernel gives, in the output's steps."""
    source, *others = owner.inputs
    real = (stored - np.float32(source.quantization.zero_points[0])) * source.quantization.scales[0]
    params = {key: x for key, x in owner.params.items() if key not in ("dtype", "quantization")}
    model, inputs, _ = build([case(owner.op, given(real), *others, **params)])
    steps = infer(load(model), inputs)[0] / output.quantization.scales[0]
    limits = np.iinfo(output.dtype)
    return np.clip(np.rint(steps) + output.quantization.zero_points[0], limits.min, limits.max)


def check_cases(cases, backend, xnnpack=False):
    """Every node must be delegated, and give the stock answer.

    An 8-bit result may be a step off, but its errors must not lean to one side.
    """
    model, inputs, owners = build(cases)
    got, want = run_delegated(model, inputs, backend), infer(load(model, xnnpack=xnnpack), inputs)
    makers, faults = {node.output: node for node in model.nodes}, []
    for (owner, output), ours, theirs in zip(owners, got, want, strict=True):
        if fault := mismatch(ours, theirs, quantized=output.quantization is not None):
            faults.append(f"{owner}: {fault}")
        elif owner.is_exact and not np.array_equal(ours, theirs, equal_nan=True):
            faults.append(f"{owner}: it is close, and should be exact")
        elif output.quantization and ours.size:
            if owner.op in STOCK_KERNELS_THAT_LEAN:
                stored = inputs[model.inputs.index(makers[output].input(0))]
                theirs = _rounded_float_answer(owner, stored, output)
            if abs(lean := np.mean(ours.astype(int) - theirs)) > MOST_LEAN:
                faults.append(f"{owner}: its errors lean by {lean:.2f} of a step")
    assert not faults, "\n".join(faults)
