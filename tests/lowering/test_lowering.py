"""Launches, memory and kernels of whole plans."""

import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from delegate import ops
from delegate.compiler.emit import Emitter
from delegate.lowering.memory import plan_memory
from delegate.lowering.plan import Allocation, Launch, Plan
from delegate.modelbuilder import ModelBuilder
from tests.compiler.test_fusion import IMAGE, launches
from tests.ops.cases import build
from tests.ops.test_weighted import int8
from tests.support import check, convolve, create, deep_model, emitted_kernels, infer, load, noise


def test_fusion_stops_at_the_binding_limit(backend, limit):
    model = ModelBuilder()
    y = convolve(model, model.input(IMAGE))
    for _ in range(3):
        y = model.op("ADD", y, model.input(IMAGE))
    model.output(y)
    limit(bindings=4)
    assert launches(model, backend) > 1


def test_memory_is_reused(backend):
    tensor_bytes = 16 * 16 * 4 * 4
    assert check(deep_model(12), backend).memory_bytes < 3 * tensor_bytes


def test_8_bit_tensors_stay_8_bit(backend):
    model, _, _ = build([int8("CONV_2D", (1, 16, 16, 64), (64, 1, 1, 64))])
    gpu = create(backend)
    interpreter = load(model, gpu)
    elements = 2 * 16 * 16 * 64 + 64 * 64
    assert interpreter and 64 * 64 <= gpu.report.memory_bytes < 1.2 * elements


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(0, 3000), st.integers(0, 7), st.integers(0, 7)), max_size=20))
def test_live_allocations_never_overlap(uses):
    spans = {Allocation(nbytes): sorted(ends) for nbytes, *ends in uses}
    steps = [tuple(each for each, span in spans.items() if step in span) for step in range(8)]
    layout = plan_memory(Plan([Launch(None, used, ()) for used in steps]), 4096)
    assert max(layout.buffer_sizes, default=0) <= 4096
    for step in range(8):
        owners = [np.zeros(size, int) for size in layout.buffer_sizes]
        for allocation, (first, last) in spans.items():
            place = layout.places[allocation]
            owners[place.buffer][place.offset :][: allocation.nbytes] += first <= step <= last
        assert all(buffer.max() <= 1 for buffer in owners)


def test_a_models_strings_never_reach_generated_code(backend, monkeypatch):
    """Tensors are read without their names. A custom op's is the one string that nodes carry."""
    compiled, emit = [], Emitter.emit

    def recording(self, kernels):
        compiled.append([bytes(blob) for blob in emit(self, kernels).blobs])
        return emit(self, kernels)

    monkeypatch.setattr(Emitter, "emit", recording)
    for text in ("plain", '*/ "; #error \\\n'):
        monkeypatch.setitem(ops.REGISTRY, text, ops.REGISTRY["GATHER_ND"])  # its errors name it
        model, gpu = ModelBuilder(), create(backend, model_token=text, cache_allowed=False)
        model.output(model.op(text, model.input((4,)), model.input((1, 1), "int32")))
        model.names, model.signature = dict.fromkeys(model.tensors, text), text
        with pytest.raises(RuntimeError, match=re.escape(f"({text}) has an index")):
            infer(load(model, gpu), [noise(4), np.int32([[9]])])
    assert len(compiled) == 2 and compiled[0] == compiled[1]


def test_only_equal_layers_share_a_kernel(monkeypatch):
    compiled = emitted_kernels(monkeypatch)
    model = ModelBuilder()
    for alpha in (0.0, 0.0, -0.0, 0.5):
        model.output(model.op("LEAKY_RELU", model.input((3, 7)), alpha=alpha))
    check(model, "cpu")
    assert compiled[0] is compiled[1] and len(set(map(id, compiled))) == 3


@pytest.mark.parametrize("profiling", [False, True])
@pytest.mark.parametrize("outputs", [1, 30], ids=["few buffers", "many"])
def test_many_different_kernels_in_a_row(backend, outputs, profiling):
    model = ModelBuilder()
    x = model.input((40, 101))
    for step in range(30):
        x = model.op("SOFTMAX", x, beta=10.0 + step % 10)
        if step >= 30 - outputs:
            model.output(x)
    check(model, backend, profiling=profiling)
