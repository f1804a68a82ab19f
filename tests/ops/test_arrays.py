"""Kernels with shared or private memory, among the op tests so that every checker sees them."""

from dataclasses import replace

import numpy as np
import pytest

from delegate import get_backend
from delegate.codegen.kernel import Space, Storage
from delegate.codegen.target import GPU, Limits, Target
from tests.codegen.running import run_kernel
from tests.ops.cases import case, check_cases, w, x
from tests.ops.test_weighted import int8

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
        (_, own), _ = k.patches(1, GROUP, patch=(1, GROUP))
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


def test_products_whose_weights_pass_through_shared_memory(backend, monkeypatch):
    device, kernels = get_backend(backend).all_devices()[0], []
    if not device.target.limits.shared_bytes:
        pytest.skip("a processor has no shared memory")
    limits = replace(device.target.limits, integer_products=Limits().integer_products)
    schedules = Target.fitting(replace(GPU, workers=1), limits).alternatives()
    (sharing,) = (each for each in schedules if each.shared_depth)
    monkeypatch.setattr(device, "target", Target(limits, sharing))
    compile_ = device.compile
    monkeypatch.setattr(device, "compile", lambda x: kernels.extend(x) or compile_(x))
    layers = [
        case("CONV_2D", x(1, 7, 9, 16), w(20, 3, 3, 16), w(20), activation="RELU"),
        case("BATCH_MATMUL", x(2, 37, 32), x(2, 32, 19)),
        int8("CONV_2D", (1, 11, 7, 24), (40, 1, 1, 24)),
    ]
    check_cases(layers, backend)
    assert sum(bool(kernel.arrays) for kernel in kernels) == len(layers)
