"""Each work group runs once, however a launch is laid out in rows or split into parts."""

import pkgutil
from dataclasses import replace

import numpy as np
import pytest

from delegate import get_backend
from delegate.codegen.kernel import Space, Storage
from delegate.compiler import compile as compiler
from delegate.lowering.reloading import reload
from delegate.targets.target import GpuApi
from tests.codegen import running
from tests.codegen.running import run_kernels
from tests.conftest import devices_of
from tests.ops.cases import case, check_cases, given, x

GROUP = 8


@pytest.fixture(params=["too many groups", "too much effort"])
def sliced(request, backend, limit, monkeypatch):
    """A device that takes 10 or 11 groups at a time, of which 37 are no multiple."""
    device = get_backend(backend).all_devices()[0]
    if request.param == "too many groups":
        limit(groups_per_axis=10)
    elif getattr(device.target.platform, "most_effort", 0):
        link = compiler.link

        def with_a_watchdog(plan, target, options):
            longest = max((x.kernel for x in plan.launches), key=lambda kernel: kernel.effort)
            api = replace(target.platform, most_effort=longest.effort * 11 // longest.groups + 1)
            monkeypatch.setattr(device, "target", replace(target, platform=api))
            return link(plan, device.target, replace(options, emitter=None))

        for module in (compiler, running):
            monkeypatch.setattr(module, "link", with_a_watchdog)
    return device


def test_a_scatter_adds_each_update_once(backend, sliced):
    schedule = sliced.target.schedule
    width = 37 * schedule.group_size * schedule.lanes
    check_cases([case("SCATTER_ND", given([[1], [1]], "int32"), x(2, width), [2, width])], backend)


def check_mirrored_sum(backend, groups):
    """Each thread adds its mirror image's input to an output that starts as its own.

    The last row belongs to no group, and so must stay as it was.
    """
    shared = str(backend) != "CPU"  # a processor has no barriers
    values = np.arange((groups + 1) * GROUP, dtype=np.int32).reshape(-1, GROUP)

    def add(lowering, source, result):
        with lowering.kernel() as k, k.grid(values.size) as (at,):
            k.write(result, at, k.load(source, at))
        with lowering.kernel() as k:
            group, own = k.patches(groups, GROUP, patch=(1, GROUP))
            at, mirrored = group * GROUP + own, GROUP - 1 - own
            array = k.array(Space.SHARED if shared else Space.PRIVATE, Storage.INT32, GROUP)
            k.store(array, own, k.load(source, at if shared else group * GROUP + mirrored))
            if shared:
                k.barrier()
            added = array.load(mirrored if shared else own)
            k.write(result, at, reload(lowering, k, result, at, 1) + added)

    got = run_kernels(backend, add, values, values.shape)
    values[:-1] += values[:-1, ::-1]
    assert (got == values).all()


def test_groups_with_a_barrier_run_once(backend, sliced):
    check_mirrored_sum(backend, 37)


@pytest.mark.parametrize("api", ["opengl", "vulkan"])
def test_another_package_may_launch_our_shaders_in_rows(request, monkeypatch, api):
    """It has only the unsliced shaders, and two rows of 32,769 groups leave one spare."""
    devices_of(request, api)
    launch = {
        "opengl": "delegate.backends.opengl:moderngl.ComputeShader.run",
        "vulkan": "wgpu.backends.wgpu_native._api:GPUComputePassEncoder.dispatch_workgroups",
    }[api]
    (owner, name), real = launch.rsplit(".", 1), pkgutil.resolve_name(launch)
    monkeypatch.setattr(GpuApi, "must_slice", lambda *_: False)
    monkeypatch.setattr(pkgutil.resolve_name(owner), name, lambda x, n: real(x, -(-n // 2), 2))
    check_mirrored_sum(api, 65_537)
