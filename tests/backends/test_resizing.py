"""A GPU's program takes other sizes, with executables that are resized by hand."""

import pkgutil
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from delegate import DeviceKind, get_backend
from delegate.backends.streams import StreamDevice
from delegate.backends.submissions import aligned
from delegate.compiler.compile import CompileOptions, link
from delegate.compiler.lower import lower_kernels
from delegate.executable import Block, Place
from delegate.graph import Tensor
from delegate.process.memory import aligned_bytes
from delegate.targets.target import GpuApi

MOST, GROUP = 1 << 17, 8
TERMS = range(1, 41)  # the arguments after the count
ADDED = sum(term * term for term in TERMS)

_WGPU = "wgpu.backends.wgpu_native._api:GPU"
# The function by which each driver allocates, and the one by which it launches.
CALLS = {
    "opencl": [
        f"delegate.backends.opencl.driver:cl.{x}" for x in ("Buffer", "enqueue_nd_range_kernel")
    ],
    "opengl": [
        f"delegate.backends.opengl:moderngl.{x}" for x in ("Context.buffer", "ComputeShader.run")
    ],
    "vulkan": [_WGPU + "Device.create_buffer", _WGPU + "ComputePassEncoder.dispatch_workgroups"],
}


def add_kernels(lowering, source, result):
    """The first fills a scratch tensor, and the second adds its arguments into the result."""
    scratch = lowering.scratch((MOST,), "int32")
    for given, made, terms in ((source, scratch, ()), (scratch, result, TERMS)):
        with lowering.kernel(MOST, *terms) as k:
            group, member = k.patches(MOST // GROUP, GROUP, patch=(1, GROUP))
            with k.when((at := group * GROUP + member).value < k.argument(MOST + 1).value):
                added = [k.argument(len(TERMS) + 1).value * term for term in terms]
                k.write(made, at, sum(added, k.load(given, at)))


@pytest.fixture
def device(backend):
    if str(backend) == "CPU":
        pytest.skip("it is not a GPU")
    return get_backend(backend).all_devices()[0]


@pytest.fixture
def sized(device, monkeypatch):
    """Gives the executable for so many elements, with its last step repeated."""
    tensors = [Tensor("int32", (MOST,)) for _ in range(2)]
    plan = lower_kernels(device.target, *tensors, add_kernels)
    with monkeypatch.context() as patch:
        patch.setattr(GpuApi, "must_slice", lambda *_: True)
        whole = link(plan, device.target, CompileOptions(zero_copy=True))

    def at(count, turns=1, room=0, zero_copy=True):
        padded = aligned(4 * max(count, 1))
        first, last = (
            step._replace(
                threads=count,
                places=[place._replace(nbytes=padded) for place in step.places],
                arguments=[count, *step.arguments[1:]],
            )
            for step in whole.steps
        )
        return replace(
            whole,
            steps=[first, *[last] * turns],
            blocks=[Block(1 + turns, 1)],
            buffer_sizes=[max(padded, 4 * room)] * len(whole.buffer_sizes),
            zero_copy_buffers=whole.zero_copy_buffers * zero_copy,
            inputs=[Place(0, 0, 4 * count)],
            outputs=[Place(1, 0, 4 * count)],
            is_resizable=True,
        )

    return at


@pytest.fixture
def load(device, request):
    def warmed_up(executable):
        program = device.load(executable, 1)
        request.addfinalizer(program.release)
        program.warm_up()
        return program

    return warmed_up


@pytest.fixture
def calls(device, monkeypatch):
    """Counts the driver's calls, under CUDA's names."""
    counts = Counter()

    def watch(owner, attribute, name=None):
        real = getattr(owner, attribute)

        def counting(*arguments, **keywords):
            counts[name or arguments[0]] += 1
            return real(*arguments, **keywords)

        monkeypatch.setattr(owner, attribute, counting)

    if isinstance(device, StreamDevice):
        watch(device, "call")
        return counts
    paths = CALLS[device.info.backend.name.lower()]
    for path, name in zip(paths, ("MemAlloc", "LaunchKernel"), strict=True):
        owner, attribute = path.rsplit(".", 1)
        watch(pkgutil.resolve_name(owner), attribute, name)
    return counts


def check_call(program, count, misaligned=False):
    start = 4 * misaligned
    x, y = (aligned_bytes(start + 4 * count)[start:].view(np.int32) for _ in range(2))
    x[:], y[:] = np.arange(count) + count, -1
    program.run([x], [y], range(program.step_count))
    assert (y == x + ADDED).all()


@pytest.mark.parametrize("memory", ["zero-copy", "misaligned", "discrete"])
def test_a_program_follows_its_sizes(device, limit, sized, load, monkeypatch, memory):
    limit(groups_per_axis=1000)
    if memory == "discrete":
        monkeypatch.setattr(device, "info", replace(device.info, kind=DeviceKind.DISCRETE_GPU))
    zero_copy = memory != "discrete"
    program = load(sized(0, zero_copy=zero_copy))
    for count, turns in ((5, 1), (0, 2), (70, 9), (20_000, 1), (3, 3), (0, 1), (40_001, 2)):
        program.resize(sized(count // 2, turns // 2 + 1, zero_copy=zero_copy))  # never run
        program.resize(sized(count, turns, zero_copy=zero_copy))
        for _ in range(3):  # the later ones replay a recording
            check_call(program, count, memory == "misaligned")


def test_steps_with_no_threads_are_launched_only_to_warm_up(sized, load, calls):
    program = load(sized(0))
    assert calls["LaunchKernel"] == 2
    check_call(program, 0)
    assert calls["LaunchKernel"] == 2


def test_buffers_keep_their_contents_between_blocks(sized, load):
    program = load(sized(100, room=1024, zero_copy=False))
    x, y = np.arange(100, dtype=np.int32), np.empty(1000, np.int32)
    program.run([x], (), range(1))
    program.resize(sized(1000, turns=5, room=1024, zero_copy=False))
    program.run((), [y], range(1, 6))
    assert (y[:100] == x + ADDED).all()


def test_only_growth_past_the_headroom_allocates(sized, load, calls):
    program = load(sized(10, zero_copy=False))
    program.resize(sized(1000, zero_copy=False))
    allocations = calls["MemAlloc"]
    for count in (10, 1200, 0, 1000):
        program.resize(sized(count, zero_copy=False))
        check_call(program, count)
    assert calls["MemAlloc"] == allocations


def test_a_stream_records_sizes_that_stay_and_frees_all_that_it_made(device, sized, load, calls):
    if not isinstance(device, StreamDevice):
        pytest.skip("it has no graphs")
    program = load(sized(10))
    for count, runs, replays in ((100, 1, 0), (1000, 4, 3), (10, 2, 1)):
        before = calls.copy()
        program.resize(sized(count))
        for _ in range(runs):
            check_call(program, count)
        since = calls - before
        assert (since["GraphInstantiate"], since["GraphLaunch"]) == (bool(replays), replays)
    program.release()
    made = "MemAlloc", "MemHostAlloc", "StreamEndCapture", "GraphInstantiate"
    freed = "MemFree", "MemFreeHost", "GraphDestroy", "GraphExecDestroy"
    assert [calls[name] for name in made] == [calls[name] for name in freed]
