"""Shapes that change, are stored wrongly, or arrive as data."""

import numpy as np
import pytest

from delegate.modelbuilder import ModelBuilder
from delegate.runtime import variants
from tests.support import (
    assert_same,
    check,
    convolve,
    create,
    infer,
    load,
    noise,
    noise_for,
    unsupported,
)


def resize(interpreter, shape):
    interpreter.resize_tensor_input(interpreter.get_input_details()[0]["index"], shape)
    interpreter.allocate_tensors()


def follow(model, backend, shapes, xnnpack=False):
    gpu = create(backend)
    stock, subject = load(model), load(model, gpu, xnnpack=xnnpack)
    for shape in shapes:
        resize(stock, shape)
        resize(subject, shape)
        assert_same(infer(subject, noise_for(stock)), infer(stock, noise_for(stock)))
    return gpu.report


def flattened_by_its_shape(model, x, between=lambda x: x):
    batch = model.op(
        "STRIDED_SLICE",
        model.op("SHAPE", x, dtype="int32", out_type="int32"),
        [0],
        [1],
        [1],
        shrink_axis_mask=1,
    )
    shape = model.op("PACK", batch, -1, values_count=2)
    return model.op("RESHAPE", between(x), shape, shape=(1, 1))


UP_DOWN_AND_BACK = [(3, 6, 6, 3), (1, 13, 9, 3), (1, 2, 3, 3), (1, 6, 6, 3), (3, 6, 6, 3)]


def test_resizing_up_down_and_back(backend, builds):
    model = ModelBuilder()
    x = convolve(model, model.input((1, 6, 6, 3)), stride=2)
    model.output(flattened_by_its_shape(model, x))
    report = follow(model, backend, UP_DOWN_AND_BACK)
    assert not report.left and len(builds) == 4
    assert report.partitions[0].launches <= 1  # the shape arithmetic has folded away


@pytest.mark.parametrize("xnnpack", [False, True])
def test_resizing_across_a_seam(backend, xnnpack):
    model = ModelBuilder()
    x = unsupported(model, convolve(model, model.input((1, 6, 6, 3))))
    model.output(model.op("MEAN", x, [1]))
    report = follow(model, backend, UP_DOWN_AND_BACK[:3], xnnpack)
    assert len(report.subgraphs) == 1 and len(report.partitions) == 2


def test_a_shape_that_crosses_a_seam_is_read_when_it_arrives(backend):
    model = ModelBuilder()
    x = model.op("NEG", model.input((1, 6, 6, 3)))
    model.output(model.op("ABS", flattened_by_its_shape(model, x, lambda x: unsupported(model, x))))
    report = follow(model, backend, UP_DOWN_AND_BACK)
    assert [node.op for node in report.left] == ["CONV_2D"]


def test_shapes_that_no_one_plan_can_take_keep_a_few_of_their_own(builds):
    model = ModelBuilder()
    model.output(
        model.op(
            "RFFT2D",
            x := model.input((2, 2)),
            model.op("SHAPE", x, dtype="int32", out_type="int32"),
            dtype="complex64",
            shape=(2, 2),
        )
    )
    subject = load(model, create("cpu"))
    shapes = [(1 << down, 2 << across) for down in range(4) for across in range(4)]
    for shape in (*shapes, *shapes[-variants.MAX_PLANS :], shapes[4]):
        resize(subject, shape)
        (got,) = infer(subject, [noise(*shape)])
        np.testing.assert_allclose(got, np.fft.rfft2(noise(*shape)), atol=1e-4)
    assert len(builds) == len(shapes) + 2


def test_stored_shapes_are_not_trusted(backend):
    model = ModelBuilder()
    x = model.op("MAX_POOL_2D", model.input((1, 6, 6, 3)), filter=2, stride=2, shape=(1, 1, 1, 1))
    model.output(model.op("NEG", x))
    check(model, backend)


def test_shapes_that_depend_on_data_stay_with_the_interpreter(backend):
    model = ModelBuilder()
    x = model.input((9,))
    found = model.op(
        "WHERE", model.op("GREATER", x, 0.0, dtype="bool"), dtype="int64", shape=(1, 1)
    )
    model.output(model.op("GATHER", x, found))
    check(model, backend, left=["WHERE", "GATHER"])


def test_a_partition_after_a_dynamic_tensor(backend):
    model = ModelBuilder()
    x, shape = model.input((6,)), model.input((2,), "int32")
    model.output(model.op("RESHAPE", x, shape, shape=(1, 6)), model.op("NEG", x))
    check(model, backend, [noise(6), np.int32([3, 2])], left=["RESHAPE"])


def test_empty_tensors(backend):
    model = ModelBuilder()
    x = model.input((2, 3))
    nothing = model.op("NEG", model.op("SLICE", x, [0, 0], [0, 3]))
    model.output(model.op("CONCATENATION", nothing, x), model.op("SUM", nothing, 0))
    check(model, backend)


def test_int64_indices_stay_on_the_device(backend):
    model = ModelBuilder()
    best = model.op("ARG_MAX", model.input((3, 5)), 1, dtype="int64", output_type="int64")
    column = model.op("RESHAPE", best, [3, 1])
    model.output(
        column, model.op("GATHER", noise(5), column), model.op("CAST", best, dtype="float32")
    )
    check(model, backend)
