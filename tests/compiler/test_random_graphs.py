"""Random graphs: odd sizes, broadcasts, shared inputs, seams, and outputs that are also read."""

import numpy as np
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from delegate.modelbuilder import ModelBuilder
from tests.support import convolve, create, infer, load, noise, noise_for, unsupported

SIZES = st.sampled_from([1, 2, 3, 4, 5, 7, 8, 9, 17])
SMALL = st.integers(1, 3)
AXES = st.integers(0, 3)
MAX_ELEMENTS = 4000


def window(draw):
    stride, activation = (draw(SMALL), draw(SMALL)), draw(st.sampled_from(["NONE", "RELU6"]))
    return {"stride": stride, "activation": activation}


def unary(draw, model, x, pool):
    return model.op(draw(st.sampled_from(["RELU", "TANH", "NEG", "HARD_SWISH", "SOFTMAX"])), x)


def binary(draw, model, x, pool):
    fitting = [
        t for t in pool if all(a == b or 1 in (a, b) for a, b in zip(t.shape, x.shape, strict=True))
    ]
    shape = [draw(st.sampled_from([1, extent])) for extent in x.shape][draw(AXES) :]
    other = draw(st.sampled_from([*fitting, noise(*shape)]))
    return model.op(
        draw(st.sampled_from(["ADD", "SUB", "MUL", "MAXIMUM"])), *draw(st.permutations([x, other]))
    )


def convolution(draw, model, x, pool):
    return convolve(model, x, draw(SIZES), draw(SMALL), dilation=draw(SMALL), **window(draw))


def depthwise(draw, model, x, pool):
    channels = x.shape[3] * draw(st.integers(1, 2))
    weights = noise(1, draw(SMALL), draw(SMALL), channels)
    return model.op("DEPTHWISE_CONV_2D", x, weights, noise(channels), **window(draw))


def pooling(draw, model, x, pool):
    op = draw(st.sampled_from(["MAX_POOL_2D", "AVERAGE_POOL_2D"]))
    return model.op(op, x, filter=(draw(SMALL), draw(SMALL)), **window(draw))


def reduction(draw, model, x, pool):
    axes = sorted(draw(st.sets(AXES, min_size=1)))
    return model.op(draw(st.sampled_from(["MEAN", "REDUCE_MAX"])), x, axes, keep_dims=True)


def pad(draw, model, x, pool):
    return model.op(
        "PAD", x, [[draw(st.sampled_from([0, 0, 1, 4])) for _ in "ab"] for _ in x.shape]
    )


def cut(draw, model, x, pool):
    begin = [draw(st.integers(0, extent - 1)) for extent in x.shape]
    strides = [draw(st.sampled_from([1, 2, -1])) for _ in x.shape]
    return model.op("STRIDED_SLICE", x, begin, [0] * 4, strides, end_mask=15)


def rearrange(draw, model, x, pool):
    order = draw(st.permutations(range(4)))
    if draw(st.booleans()):
        return model.op("TRANSPOSE", x, order)
    return model.op("RESHAPE", x, [x.shape[axis] for axis in order])


def join(draw, model, x, pool):
    axis = draw(AXES)
    fitting = [t for t in pool if (np.delete(t.shape, axis) == np.delete(x.shape, axis)).all()]
    return model.op("CONCATENATION", x, draw(st.sampled_from(fitting)), axis=axis)


def seam(draw, model, x, pool):
    return unsupported(model, x)


LAYERS = [
    unary,
    binary,
    binary,
    convolution,
    depthwise,
    pooling,
    reduction,
    pad,
    cut,
    rearrange,
    join,
    seam,
]


@st.composite
def graphs(draw):
    model = ModelBuilder()
    pool = [model.input((draw(st.integers(1, 2)), draw(SIZES), draw(SIZES), draw(SIZES)))]
    for _ in range(draw(st.integers(3, 9))):
        source = draw(
            st.sampled_from([t for t in pool[::-1] if t.size <= MAX_ELEMENTS][:3] or pool[:1])
        )
        pool.append(draw(st.sampled_from(LAYERS))(draw, model, source, pool))
    model.output(*dict.fromkeys([pool[-1], *draw(st.lists(st.sampled_from(pool[1:]), max_size=3))]))
    return model


def seeded(request, share=1):
    return settings(
        max_examples=max(request.config.getoption("--graphs") // share, 1),
        derandomize=True,
        deadline=None,
        database=None,
        phases=[Phase.generate],  # shrinking would compile hundreds of programs
        suppress_health_check=list(HealthCheck),
    )


def assert_close(got, want):
    for ours, theirs in zip(got, want, strict=True):
        assert ours.shape == theirs.shape
        # A difference can cancel to nothing, so the floor is set by the inputs' size of 1.
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5 * max(abs(theirs).max(), 1))


def test_random_graphs_give_the_stock_answer(target, request):
    @seeded(request)
    @given(graphs())
    def agrees(model):
        gpu, stock = create(target), load(model)
        inputs = noise_for(stock)
        assert_close(infer(load(model, gpu), inputs), infer(stock, inputs))
        assert all("TANH" in node.reason for node in gpu.report.left)

    agrees()
