"""A device's limits split the work. Our own leave a node, or fail before allocating."""

import tracemalloc

import numpy as np
import pytest

from delegate.codegen.kernel import Loop, When
from delegate.graph import limits
from delegate.modelbuilder import ModelBuilder
from tests.ops.cases import I8, case, check_cases, ints, w, x
from tests.ops.test_weighted import int8
from tests.support import (
    Interpreter,
    check,
    convolve,
    create,
    deep_model,
    emitted_kernels,
    infer,
    load,
    noise,
    small_model,
)

PAST_2_KB = [
    case("ADD", x(3, 333), x(333)),
    case("TRANSPOSE", x(31, 33), [1, 0]),
    case("PAD", x(1, 17, 19, 3), [[0, 0], [1, 2], [2, 1], [0, 0]]),
    case("CONCATENATION", x(7, 77), x(7, 61), axis=1),
    case("SOFTMAX", x(9, 101)),
    case("GATHER", w(200, 7), ints(50, span=(0, 200))),
    case("MAX_POOL_2D", x(1, 23, 23, 7, **I8), filter=3),
    case("CONV_2D", x(1, 13, 13, 5), w(7, 3, 3, 5), w(7)),
    case("FULLY_CONNECTED", x(2, 50), w(16, 50), w(16)),
    int8("CONV_2D", (1, 21, 21, 7), (9, 3, 3, 7)),
]


def test_tensors_past_the_buffer_limit_are_split(backend, limit):
    limit(buffer_bytes=2304)
    check_cases(PAST_2_KB, backend)


def test_split_tensors_fuse_halve_and_tune(backend, limit, monkeypatch):
    limit(buffer_bytes=2304)
    monkeypatch.setattr("delegate.runtime.executors.autotuning.BUDGET_SECONDS", 0.5)
    check(deep_model(3), backend, inference_preference="sustained_speed")
    gpu = create(backend, precision_loss_allowed=True)
    infer(load(deep_model(3), gpu), [noise(1, 16, 16, 4)])
    assert gpu.report.partitions[0].precision == "float16"


def test_too_many_pieces_are_a_clear_error(backend, limit):
    limit(buffer_bytes=512, bindings=4)
    with pytest.raises(RuntimeError, match="buffers of up to 512 bytes, and the device allows 4"):
        load(deep_model(1), create(backend))


def iterations(body):
    """As Mesa 22 counts them in one thread: the test that ends a loop is one too."""
    total = 0
    for each in body:
        if isinstance(each, Loop):
            turns = each.count // each.unroll + 1 if each.unroll < each.count else 0
            total += turns + each.count * iterations(each.body)
        elif isinstance(each, When):
            total += iterations(each.body)
    return total


def test_loops_are_unrolled_to_fit_a_limit(backend, limit, monkeypatch):
    model, kernels = ModelBuilder(), emitted_kernels(monkeypatch)
    model.output(convolve(model, model.input((1, 4, 4, 13))))
    check(model, backend)
    limit(loop_iterations=60)
    check(model, backend)
    free, limited = (iterations(kernel.body) for kernel in kernels)
    assert limited < 60 < free


def test_a_pool_far_wider_than_its_image(backend):
    pools = ("MAX_POOL_2D", "AVERAGE_POOL_2D")
    check_cases([case(op, x(1, 5, 7, 3), filter=(30_000, 9), stride=2) for op in pools], backend)


def left_because(model):
    gpu = create("cpu")
    Interpreter(model_content=model.build(), experimental_delegates=[gpu])
    (node,) = gpu.report.left
    return node.reason


@pytest.fixture
def little_memory():
    create("cpu")
    tracemalloc.start()
    yield
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda m: m.op("ABS", m.input((1,) * 9)), "rank 9 is past our limit of 8"),
        (lambda m: m.op("ABS", m.input((30_000, 30_000))), "past our limit of 2,000,000,000"),
        (lambda m: m.op("FILL", [20_000, 20_000], 1.0), "constant of 1,600,000,000 bytes"),
        (lambda m: m.op("MAX_POOL_2D", m.input((1, 2, 2, 1)), filter=10**6), "past our limit"),
    ],
)
def test_a_node_past_our_limits_is_left(little_memory, build, reason):
    model = ModelBuilder()
    model.output(build(model))
    assert reason in left_because(model)


def test_a_subgraph_with_too_many_nodes_is_left(monkeypatch):
    monkeypatch.setattr(limits, "MAX_NODES", 0)
    assert "limit of 0 nodes" in left_because(small_model())


def test_a_shape_that_grows_past_our_limit_is_an_error(backend, little_memory):
    model = ModelBuilder()
    outer = model.op("MUL", model.input((10**5, 1)), model.input((10**5,)), shape=(1, 1))
    model.output(model.op("SUM", outer, [0, 1]))
    with pytest.raises(RuntimeError, match="needs 40,000,000,000 bytes, past our limit"):
        load(model, create(backend))


def test_the_highest_rank(backend):
    model = ModelBuilder()
    model.output(model.op("TANH", model.input((2,) * limits.MAX_RANK)))
    check(model, backend)


def test_empty_tensors(target):
    none = np.zeros(0, np.int32)
    cases = [
        case("ADD", x(0, 3), x(3)),
        case("RESHAPE", x(0, 4), [2, 0, 2]),
        case("CONCATENATION", x(0, 3), x(2, 3), x(0, 3)),
        case("GATHER", x(4, 3), none),
        case("GATHER", x(4, 3), ints(0)),
        case("PAD", x(0, 3), [[1, 1], [0, 2]]),
        case("SUM", x(3, 0), [1]),
        case("REDUCE_PROD", x(0, 3), [0]),
        case("SLICE", x(4, 3), [2, 0], [0, 3]),
        case("TILE", x(2, 3), [0, 2]),
        case("TRANSPOSE", x(2, 0, 3), [2, 0, 1]),
        case("CONV_2D", x(0, 4, 4, 3), w(2, 3, 3, 3), w(2)),
        case("FULLY_CONNECTED", x(0, 5), w(2, 5), w(2)),
    ]
    check_cases(cases, target)
