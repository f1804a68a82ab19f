"""Moving elements between lanes, and looking them up in registers."""

import llvmlite.binding as llvm
import numpy as np
import pytest

from delegate import get_backend
from delegate.codegen.builder import KernelBuilder
from delegate.codegen.index import Index
from delegate.codegen.kernel import Storage, View
from delegate.codegen.native.toolchain import machine_for
from delegate.codegen.permutations import deinterleave, interleave
from delegate.codegen.render.llvm import render_module
from delegate.codegen.scalars import INT32
from delegate.codegen.values import LookUp, convert
from delegate.targets.cpu import cpu_target, processor_at
from tests.codegen.running import run_kernel

TABLE = np.random.default_rng(0).permutation(256).astype(np.uint8)


@pytest.mark.parametrize("count", [2, 3, 7])
def test_interleaving_and_its_reverse(backend, count):
    lanes = get_backend(backend).all_devices()[0].target.schedule.lanes
    data = np.arange(count * lanes, dtype=np.int32)

    def build(k, source, result):
        with k.grid(1):
            vectors = [k.load(source, Index(at), lanes) for at in range(0, data.size, lanes)]
            both = interleave(k.limits, vectors) + deinterleave(k.limits, vectors)
            for number, vector in enumerate(both):
                k.write(result, Index(number * lanes), vector)

    want = [data.reshape(shape).T.ravel().tolist() for shape in ((count, -1), (-1, count))]
    assert run_kernel(backend, build, data, (2, data.size)).tolist() == want


@pytest.mark.parametrize("lanes", [2, 16, 32, 64])
@pytest.mark.parametrize("reach", [16, 64, 128])
def test_a_lookup_finds_every_byte(reach, lanes):
    target = get_backend("cpu").all_devices()[0].target
    has = {128: (16, 128)}.get(target.limits.byte_table, (target.limits.byte_table,))
    if reach not in has or lanes > KernelBuilder(target).byte_lanes:
        pytest.skip("this processor lacks the instruction")

    def build(k, source, result):
        for (at,), _ in k.sweep((256,), lanes=lanes):
            found = LookUp(TABLE.tobytes(), k.load(source, at, lanes), reach)
            k.write(result, at, convert(found, INT32) & 255)

    assert (run_kernel("cpu", build, np.arange(256).astype(np.uint8), (256,)) == TABLE).all()


def test_a_lookup_compiles_for_arm():
    arm = processor_at("neon")
    k = KernelBuilder(cpu_target(arm))
    source, result = (View(k.bind(writable), Storage.INT8) for writable in (False, True))
    for (at,), lanes in k.sweep((1027,), lanes=k.byte_lanes):
        found = LookUp(TABLE.tobytes(), source.load(at, lanes), k.limits.byte_table)
        k.store(result, at, convert(found, INT32))
    module = llvm.parse_assembly(render_module([k.finish()])[0])
    assert "tbx" in machine_for(arm).emit_assembly(module)
