"""Kernels with shared or private memory."""

import numpy as np
import pytest

from delegate.codegen.kernel import Space, Storage
from tests.codegen.running import run_kernel

GROUP = 8


def doubled(k, array, own, other, value):
    k.store(array, own, value)
    yield
    k.store(array, own, array.load(own) * 2.0)
    yield
    return array.load(own)


def doubled_in_a_loop(k, array, own, other, value):
    k.store(array, own, value)
    first = array.load(own)
    with k.loop(4, unroll=2):
        k.store(array, own, array.load(own) * 2.0)
    yield
    return array.load(own) - first


def read_before_it_is_overwritten(k, array, own, other, value):
    k.store(array, own, value)
    yield
    earlier = array.load(other)
    yield
    k.store(array, own, value * 0.0)
    return earlier


@pytest.mark.parametrize(
    ("steps", "factor"),
    [(doubled, 2), (doubled_in_a_loop, 15), (read_before_it_is_overwritten, 1)],
)
def test_a_load_gives_what_the_array_holds_at_that_point(backend, steps, factor):
    """Each `yield` is a barrier. A processor has no groups, so each thread has its own array."""
    shared = str(backend) != "CPU"

    def build(k, source, result):
        _, own = k.patches(1, GROUP, patch=(1, GROUP))
        array = k.array(Space.SHARED if shared else Space.PRIVATE, Storage.FLOAT32, GROUP)
        other = GROUP - 1 - own if shared else own
        running = steps(k, array, own, other, k.load(source, own))
        try:
            while next(running) is None:
                k.barrier() if shared else None
        except StopIteration as end:
            k.write(result, other, end.value)

    values = np.arange(1, GROUP + 1, dtype=np.float32)
    got = run_kernel(backend, build, values, (GROUP,))
    if shared and steps is not read_before_it_is_overwritten:
        got = got[::-1]
    assert got.tolist() == (values * factor).tolist()
