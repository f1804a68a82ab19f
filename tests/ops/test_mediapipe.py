"""The stock interpreter has no kernels for these, so the answers follow from their definitions."""

import numpy as np

from delegate.modelbuilder import ModelBuilder
from tests.ops.cases import run_delegated
from tests.support import assert_same, noise


def image(rows):
    return np.float32(rows)[np.newaxis, ..., np.newaxis]


def test_pooling_gives_the_first_largest_tap(target):
    model = ModelBuilder()
    source, window = model.input((1, 2, 5, 1)), {"filter": 2, "stride": 2}
    model.output(
        *model.multi_op("MaxPoolingWithArgmax2D", source, dtypes=["float32"] * 2, **window)
    )
    got = run_delegated(model, [image([[1, 5, 2, 2, -9], [3, 4, 1, 2, -7]])], target)
    assert_same(got, [image([[5, 2, -7]]), image([[1.1, 0.1, 2.1]])])


def test_unpooling_puts_each_maximum_back(target):
    model, x = ModelBuilder(), noise(2, 4, 6, 9)
    source, window = model.input(x.shape), {"filter": (2, 3), "stride": (2, 3)}
    pooled = model.multi_op("MaxPoolingWithArgmax2D", source, dtypes=["float32"] * 2, **window)
    model.output(model.op("MaxUnpooling2D", *pooled, **window))
    cells = x.reshape(2, 2, 2, 2, 3, 9)
    want = np.where(cells == cells.max(axis=(2, 4), keepdims=True), cells, 0).reshape(x.shape)
    assert_same(run_delegated(model, [x], target), [want])


def test_resampler_blends_and_is_zero_outside(target):
    model = ModelBuilder()
    model.output(model.op("Resampler", model.input((1, 2, 2, 1)), model.input((1, 1, 6, 2))))
    points = np.float32([[[[1, 0], [0.5, 0.5], [0, 0.25], [-0.5, 1], [1, 1.75], [1e9, 0]]]])
    got = run_delegated(model, [image([[1, 2], [3, 4]]), points], target)
    assert_same(got, [image([[2, 2.5, 1.5, 1.5, 1, 0]])])
