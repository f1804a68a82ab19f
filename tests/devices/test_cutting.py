import numpy as np

from android import cutting
from delegate.measuring import editing
from delegate.modelbuilder import ModelBuilder
from tests.support import infer, load


def test_weights_that_lie_after_the_flatbuffer_survive_a_cut():
    weights, builder = np.float32([[1, 2, 3, 4]]), ModelBuilder()
    negated = builder.op("NEG", builder.input((1, 4)))
    builder.output(builder.op("MUL", negated, builder.constant(weights)))
    model, start = editing.unpacked(builder.build()), 4096
    (buffer,) = (x for x in model.buffers if x.data is not None and len(x.data))
    buffer.data, buffer.offset, buffer.size = None, start, weights.nbytes
    content = editing.packed(model).ljust(start, b"\0") + weights.tobytes()
    cut, inputs = cutting.without(content, {0}, [np.ones((1, 4), np.float32)])
    assert infer(load(cut), inputs)[0].tolist() == [[-1, -2, -3, -4]]
