"""The schedules of Mali, Adreno and V3D give the stock answer.

Each family's schedule is taken as it is. Its tiles shrink until a layer has thousands of threads,
so these layers are of a real model's size. tests/lowering/test_half_sums.py has float16's kernels.
"""

import re

import pytest

from delegate import GpuBackend, get_backend
from delegate.kernels import attention, gemm
from delegate.modelbuilder import ModelBuilder
from delegate.targets.target import IntegerProducts
from tests.ops import test_int16
from tests.ops.cases import I8, case, check_cases, ints, q, w, x
from tests.ops.test_gemm import matmul
from tests.ops.test_sub_byte import narrowed
from tests.ops.test_weighted import conv, depthwise, int8, transposed, uint8
from tests.support import check, create, infer, load
from tests.transformers import attend, causal, layer_norm, rms_norm

pytestmark = [pytest.mark.families(only=True), pytest.mark.large]


@pytest.fixture
def family(request, target):
    """The device's target, which must be the family's."""
    own = get_backend(target).all_devices()[0].target
    assert request.node.callspec.params["target"].endswith(f"-{own.schedule.name}")
    return own


@pytest.fixture
def algorithms(monkeypatch):
    """Collects the classes of the GEMM and attention algorithms that are chosen."""
    chosen = set()

    def watch(algorithm):
        real = algorithm.lower
        monkeypatch.setattr(algorithm, "lower", lambda self: chosen.add(type(self)) or real(self))

    for each in (*gemm.ALGORITHMS, *attention.ALGORITHMS):
        watch(each)
    return chosen


@pytest.fixture
def schedules_of(target, family, monkeypatch):
    """Checks some layers' answers, and gives the report's words for how each was scheduled."""
    schedules = []

    def run_profiled(model, inputs, backend):
        interpreter = load(model, gpu := create(backend, profiling=True))
        got = infer(interpreter, inputs)
        assert not gpu.report.left, str(gpu.report)
        schedules.extend(x.schedule for each in gpu.report.partitions for x in each.layers)
        return got

    def run(*layers):
        check_cases(layers, target)
        return schedules

    monkeypatch.setattr("tests.ops.cases.run_delegated", run_profiled)
    return run


def test_float_products(schedules_of, algorithms):
    tiled, *_ = schedules = schedules_of(
        conv((1, 57, 55, 20), (70, 1, 1, 20), activation="RELU6"),
        conv((1, 111, 113, 3), (32, 3, 3, 3), stride=2),
        conv((1, 7, 7, 322), (130, 1, 1, 322)),
        conv((1, 29, 27, 64), (66, 3, 3, 64)),
        conv((2, 19, 17, 12), (18, 3, 2, 6), dilation=2),
        transposed((1, 24, 25, 16), (18, 3, 3, 16), [1, 48, 50, 18], stride=2),
        case("FULLY_CONNECTED", x(1, 1283), w(1001, 1283), w(1001)),
        matmul((3, 130, 36), (3, 36, 133)),
        matmul((3, 1, 203), (3, 301, 203), adj_y=True),
        matmul((3, 1, 203), (3, 203, 301)),
    )
    assert re.search(r"\b[2-8]x\d+ tile$", tiled)
    assert any("depth in" in each for each in schedules)
    assert any("Winograd" in each for each in schedules)
    assert algorithms == {gemm.MultiplyAddGemm, gemm.InnerProductGemm}


def test_integer_products(schedules_of, algorithms, target, family):
    tiled, *_ = schedules = schedules_of(
        int8("CONV_2D", (1, 57, 55, 24), (70, 1, 1, 24), activation="RELU"),
        int8("CONV_2D", (1, 111, 113, 3), (32, 3, 3, 3), stride=2),
        uint8("CONV_2D", (1, 27, 29, 22), (50, 3, 3, 22)),
        int8("FULLY_CONNECTED", (2, 1283), (301, 1283)),
        matmul((2, 70, 38), (2, 67, 38), adj_y=True, kind=q(0.02, 9)),
        matmul((2, 70, 23), (23, 37), kind=q(0.02)),
        int8("CONV_2D", (1, 29, 27, 7), (3, 3, 3, 7)),
        narrowed(int8("FULLY_CONNECTED", (3, 520), (301, 520))),
        test_int16.weighted("FULLY_CONNECTED", (3, 1283), (101, 1283)),
    )
    assert re.search(r"\b[2-8]x\d+ tile(, in integers)?$", tiled)
    assert any("depth in" in each for each in schedules)
    has_dots = family.limits.integer_products is IntegerProducts.SDOT
    if target is GpuBackend.OPENCL:  # an extension that failed its trial would go untested
        listed = get_backend(target).all_devices()[0].context.devices[0].extensions
        assert has_dots == ("integer_dot_product" in listed)
    assert algorithms >= {gemm.DotProductGemm if has_dots else gemm.SubByteGemm, gemm.FloatRunsGemm}


def test_depthwise(schedules_of, family):
    tiled, *_ = schedules_of(
        depthwise((1, 57, 42, 66), (1, 3, 3, 66), activation="RELU6"),
        depthwise((1, 55, 57, 72), (1, 5, 5, 72), stride=2),
        depthwise((1, 7, 7, 130), (1, 3, 3, 130), dilation=2),
        depthwise((2, 211, 1, 8), (1, 13, 1, 8)),
        depthwise((1, 3, 211, 6), (1, 1, 11, 12)),
        int8("DEPTHWISE_CONV_2D", (1, 57, 42, 66), (1, 3, 3, 66), axis=3),
        uint8("DEPTHWISE_CONV_2D", (1, 29, 27, 20), (1, 5, 5, 20), axis=3, stride=2),
    )
    widest = {"mali": 6, "adreno": 7, "v3d": 4}[family.schedule.name]
    assert tiled.endswith(f"1x{widest}x4 tile")


def test_reductions(target, family):
    layers = [
        case("SOFTMAX", x(2, 1001)),
        case("SOFTMAX", x(1, 17_001, span=(-9, 9))),
        case("SOFTMAX", x(2101, 21, **I8), **q(1 / 256, -128)),
        case("MEAN", x(1, 29, 27, 34), [1, 2]),
        case("MEAN", x(1, 7, 7, 1282, **I8), [1, 2], **q(0.02, 4)),
        case("SUM", ints(3, 9001), [1]),
        case("SUM", x(2101, 7), [1]),
        case("REDUCE_MAX", x(4100, 2), [0]),
        case("ARG_MAX", x(2, 1001), 1, dtype="int32", output_type="int32"),
        case("LOG_SOFTMAX", x(2101, 3)),
        case("ARG_MAX", x(1, 47, 45, 21), 3, dtype="int32", output_type="int32"),
        case("ARG_MIN", x(21, 2101), 0, dtype="int32", output_type="int32"),
        case("AVERAGE_POOL_2D", x(1, 7, 7, 150, **I8), filter=7, padding="VALID"),
        case("AVERAGE_POOL_2D", x(1, 17, 19, 9), filter=5),
        case("MAX_POOL_2D", x(1, 29, 27, 18), filter=3, stride=2),
    ]
    check_cases(layers, target)


def test_norms(target, family):
    model = ModelBuilder()
    model.output(layer_norm(model, model.input((67, 203))), rms_norm(model, model.input((1, 576))))
    check(model, target)


def test_attention(target, family, algorithms):
    model = ModelBuilder()
    for rows, keys, depth in [(67, 131, 4), (37, 43, 16), (1, 301, 64), (35, 77, 72)]:
        operands = [model.input((1, 3, length, depth)) for length in (rows, keys, keys)]
        mask = causal(rows, keys)
        model.output(attend(model, *operands, lambda x, mask=mask: model.op("ADD", x, mask)))
    check(model, target)
    assert algorithms == {attention.InRegisters, attention.Cooperative}
