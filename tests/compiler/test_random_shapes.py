"""Random graphs of every family of op, each of which follows its input through many shapes."""

import logging

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from delegate import GpuBackend
from delegate.graph import Quantization
from delegate.modelbuilder import ModelBuilder
from delegate.runtime import session
from tests import control
from tests.compiler import test_random_graphs as fixed
from tests.compiler.test_random_graphs import MAX_ELEMENTS, SIZES, SMALL, assert_close, seeded
from tests.ops.resizing import ask
from tests.runtime.test_lengths import length_of
from tests.support import create, load, noise

# An axis that is free stays one, so that no constant has to match it. The channels are fixed.
FREE_AXES = st.integers(0, 2)


def extents(model, x):
    return [length_of(model, x, axis) for axis in range(3)]


def pack(model, *sizes):
    return model.op("PACK", *sizes, values_count=len(sizes), dtype="int32")


def binary(draw, model, x, pool):
    statistic = model.op("REDUCE_MAX", x, sorted(draw(st.sets(FREE_AXES))) or [3], keep_dims=True)
    other = draw(st.sampled_from([statistic, model.op("SIN", x), noise(x.shape[3])]))
    name = draw(st.sampled_from(["ADD", "SUB", "MUL", "MAXIMUM"]))
    return model.op(name, *draw(st.permutations([x, other])))


def pad(draw, model, x, pool):
    if draw(st.booleans()):
        return fixed.pad(draw, model, x, pool)
    margins = [[draw(st.integers(0, 1)) for _ in "ab"] for _ in x.shape]
    return model.op("MIRROR_PAD", x, margins, mode="SYMMETRIC")


def rearrange(draw, model, x, pool):
    order = draw(st.permutations(range(3)))
    if draw(st.booleans()):
        return model.op("TRANSPOSE", x, [*order, 3])
    sizes, shape = extents(model, x), (*(x.shape[axis] for axis in order), x.shape[3])
    return model.op("RESHAPE", x, pack(model, *(sizes[at] for at in order), shape[3]), shape=shape)


def cut(draw, model, x, pool):
    begin = [draw(st.sampled_from([0, 0, -1, -3])) for _ in x.shape]
    strides = [draw(st.sampled_from([1, 2, -1])) for _ in x.shape]
    strides = [
        abs(each) if start < -1 else each for each, start in zip(strides, begin, strict=True)
    ]
    return model.op("STRIDED_SLICE", x, begin, [0] * 4, strides, end_mask=15)


def join(draw, model, x, pool):
    return model.op("CONCATENATION", x, model.op("NEG", x), axis=draw(st.integers(0, 3)))


def enlarge(draw, model, x, pool):
    (n, t, u), stride, channels = extents(model, x), draw(SMALL), draw(SIZES)
    sizes = model.op("MUL", t, stride), model.op("MUL", u, stride)
    shape = x.shape[0], x.shape[1] * stride, x.shape[2] * stride
    if draw(st.booleans()):
        name = draw(st.sampled_from(["RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"]))
        corners = {"half_pixel_centers": draw(st.booleans())}
        return model.op(name, x, pack(model, *sizes), shape=(*shape, x.shape[3]), **corners)
    weights, size = (
        noise(channels, draw(SMALL), draw(SMALL), x.shape[3]),
        pack(model, n, *sizes, channels),
    )
    return model.op("TRANSPOSE_CONV", size, weights, x, stride=stride, shape=(*shape, channels))


def product(draw, model, x, pool):
    if draw(st.booleans()):
        return model.op(
            "FULLY_CONNECTED", x, noise(draw(SIZES), x.shape[3]), None, keep_num_dims=True
        )
    scores = model.op("SOFTMAX", model.op("BATCH_MATMUL", x, x, adj_y=True))
    return model.op("BATCH_MATMUL", scores, x)


def scan(draw, model, x, pool):
    return model.op("TANH", model.op("CUMSUM", x, draw(FREE_AXES), reverse=draw(st.booleans())))


def gather(draw, model, x, pool):
    axis = draw(FREE_AXES)
    places = model.op("RANGE", 0, length_of(model, x, axis), 2, dtype="int32", shape=(1,))
    return model.op("GATHER", x, places, axis=axis)


def spectrum(draw, model, x, pool):
    transformed = model.op("RFFT2D", x, [2, 4], dtype="complex64")
    return model.op("REAL", transformed, dtype="float32")


def in_bytes(draw, model, x, pool):
    """It starts from the input, as a computed value near a rounding step could go either way."""
    steps = Quantization((2**-7,), (3,))
    stored = model.op("QUANTIZE", pool[0], dtype="int8", quantization=steps)
    pooled = model.op("MAX_POOL_2D", stored, filter=draw(SMALL), stride=draw(SMALL))
    return model.op("DEQUANTIZE", pooled, dtype="float32")


def loop(draw, model, x, pool):
    (y,) = control.repeat(model, 2, lambda body, _, y: [body.op("SIN", y)], x)
    return y


LAYERS = [fixed.unary, fixed.convolution, fixed.depthwise, fixed.pooling, fixed.reduction]
LAYERS += [binary, pad, rearrange, cut, join, enlarge, product, scan, gather, spectrum]
LAYERS += [in_bytes, loop]


@st.composite
def graphs(draw):
    model = ModelBuilder()
    pool = [model.input((2, 4, 3, draw(SIZES)), has_unknown_size=True)]
    for _ in range(draw(st.integers(3, 7))):
        small = [each for each in pool[::-1] if each.size <= MAX_ELEMENTS // 4]
        pool.append(
            draw(st.sampled_from(LAYERS))(draw, model, draw(st.sampled_from(small[:2])), pool)
        )
    model.output(*dict.fromkeys([pool[-1], draw(st.sampled_from(pool[1:]))]))
    return model


def _answer(interpreter, values):
    """The outputs, or None if the model cannot take that shape."""
    try:
        return ask(interpreter, [values])
    except RuntimeError as error:
        assert "cannot take inputs of shape" in str(error) or "out of range" in str(error)
        return None


def test_random_graphs_follow_their_inputs_shape(backend, request, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "delegate.runtime.session")
    free, build = [], session.build_executor
    monkeypatch.setattr(session, "build_executor", lambda *x: free.append(x[0].origin) or build(*x))
    shapes = st.lists(st.tuples(SMALL, SIZES, SIZES), min_size=4, max_size=4)

    @seeded(request, share=1 if backend is GpuBackend.CPU else 4)
    @given(graphs(), shapes, FREE_AXES)
    def agrees(model, shapes, emptied):
        stock, subject = load(model), load(model, create(backend))
        channels, free[:] = model.inputs[0].shape[3], []
        with monkeypatch.context() as patch:
            patch.setattr(session, "FIRST_FEW", 1)
            for shape in ((3, 10, 11), (1, 1, 1), *shapes):
                ask(subject, [np.full((3, 18, 19, channels), np.nan, np.float32)])
                values = [noise(*shape, channels)]
                assert_close(ask(subject, values), ask(stock, values))
            assert len(free) == 1 and free[0] and not caplog.text
            empty = noise(*np.where(np.arange(3) == emptied, 0, shapes[0]), channels)
            got = _answer(subject, empty)
        # Some stock kernels crash on an empty tensor, so a plan for just that shape is the judge.
        want = _answer(load(model, create("cpu")), empty)
        if want is not None:
            for ours, theirs in zip(got, want, strict=True):
                np.testing.assert_allclose(ours, theirs, atol=1e-5, strict=True)
        caplog.clear()

    agrees()
