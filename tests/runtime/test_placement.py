"""A GPU answers only if it is right, and under AUTO only if it is the fastest."""

import numpy as np
import pytest

from delegate import GpuBackend
from delegate.modelbuilder import ModelBuilder
from delegate.runtime import cache
from tests.control import repeat
from tests.stand_ins import plug_in
from tests.support import (
    assert_same,
    check,
    convolve,
    create,
    infer,
    load,
    noise,
    small_model,
    unsupported,
)
from tests.tflite.test_fast_path import our_frames_in

CPU, OPENCL, OPENGL = GpuBackend.CPU, GpuBackend.OPENCL, GpuBackend.OPENGL


def add_one(outputs):
    for each in outputs:
        each.flat[:1] += 1


SLOW, FAST = {"delay": 0.3}, {"remembers": True}
FAST_AND_WRONG = {**FAST, "spoil": add_one}


def heavy(model, x):
    """Hundreds of millions of products, between small ends."""
    x = convolve(model, x, channels=128, size=1)
    for seed in range(2):
        x = convolve(model, x, channels=128, size=5, seed=seed, padding="SAME")
    return model.op("MEAN", x, [1, 2], keep_dims=True)


def heavy_model(side=24):
    model = ModelBuilder()
    model.output(heavy(model, model.input((1, side, side, 2), has_unknown_size=True)))
    return model


def as_in_a_new_process():
    cache._facts.clear()


@pytest.mark.parametrize(
    ("behaviour", "reason"), [(SLOW, "times as long"), (FAST_AND_WRONG, "far from the CPU's")]
)
def test_auto_gives_the_cpus_answer_at_its_speed(monkeypatch, behaviour, reason):
    (device,) = plug_in(monkeypatch, opencl=behaviour)
    model, values = heavy_model(), [noise(1, 24, 24, 2)]
    for is_cached in (False, True):
        before, gpu = device.runs, create("auto")
        assert gpu.report.backend is OPENCL
        subject = load(model, gpu)
        assert gpu.report.backend is gpu.report.partitions[0].backend is CPU
        assert reason in gpu.report.attempts[-1].reason
        assert (device.runs == before) == is_cached
        before = device.runs
        assert_same(infer(subject, values), infer(load(model), values))
        assert not our_frames_in(subject.invoke) and device.runs == before
        as_in_a_new_process()


def test_auto_keeps_the_fastest_gpu_that_is_right(monkeypatch):
    plug_in(monkeypatch, cuda=SLOW, opencl=FAST_AND_WRONG, opengl=FAST)
    report = check(heavy_model(), "auto")
    assert report.backend is report.partitions[0].backend is OPENGL


def test_small_work_starts_no_driver(monkeypatch):
    (device,) = plug_in(monkeypatch, opencl=FAST)
    report = check(small_model(), "auto")
    assert report.backend is CPU and "too small" in report.attempts[-1].reason
    assert not device.starts


def test_each_partition_has_its_own_device(monkeypatch):
    plug_in(monkeypatch, opencl=FAST)
    model = ModelBuilder()
    x = unsupported(model, convolve(model, model.input((1, 24, 24, 8)), 8, padding="SAME"))
    model.output(heavy(model, x))
    report = check(model, "auto", left=["CONV_2D"])
    assert [each.backend for each in report.partitions] == [CPU, OPENCL]
    assert report.backend is OPENCL


@pytest.mark.parametrize("xnnpack", [False, True])
def test_the_choice_follows_a_resize_only_until_the_first_answer(monkeypatch, xnnpack):
    """With XNNPACK in the graph, a resize frees the partition and makes it again."""
    plug_in(monkeypatch, opencl=FAST)
    model = heavy_model(side=1)
    for sides, chosen in (((24, 1), OPENCL), ((1, 24), CPU)):
        subject = load(model, gpu := create("auto"), xnnpack=xnnpack)
        for side in sides:
            subject.resize_tensor_input(0, (1, side, side, 2))
            subject.allocate_tensors()
            infer(subject, [noise(1, side, side, 2)])
            assert gpu.report.backend is chosen


def test_unset_keeps_its_order_and_passes_only_a_wrong_gpu(monkeypatch):
    plug_in(monkeypatch, opencl={"delay": 0.01}, opengl=FAST)
    assert check(small_model(), "unset").backend is OPENCL
    plug_in(monkeypatch, opencl=FAST_AND_WRONG, opengl={"delay": 0.01})
    as_in_a_new_process()
    report = check(small_model(), "unset", cache_allowed=False)
    assert report.backend is OPENGL and "CONV_2D" in report.attempts[0].reason


def test_a_forced_backend_raises_until_its_driver_is_mended(monkeypatch):
    (device,) = plug_in(monkeypatch, opencl={"spoil": add_one})
    with pytest.raises(RuntimeError, match=r"node 0 \(CONV_2D\) is .* from the CPU's"):
        load(small_model(), create("opencl"))
    device.spoil = None
    check(small_model(), "opencl")
    as_in_a_new_process()
    before = device.runs
    load(small_model(), create("opencl"))
    assert device.runs == before


def test_a_new_driver_is_checked_again(monkeypatch):
    (device,) = plug_in(monkeypatch, opencl={})
    check(small_model(), "opencl")
    monkeypatch.setattr(type(device), "identity", "a new driver")
    device.spoil = add_one
    with pytest.raises(RuntimeError, match="from the CPU's"):
        load(small_model(), create("opencl"))


def endless_model():
    """A made-up number of turns could be any number."""
    model = ModelBuilder()
    turns, x = model.input((), "int32"), model.input((4,))
    model.output(*repeat(model, turns, lambda body, _, y: [body.op("TANH", y)], x))
    return model, [np.int32(3).reshape(()), noise(4)]


def picky_model():
    """Made-up indices are out of range."""
    model = ModelBuilder()
    index = model.op("SUB", model.input((2,), "int32"), 100)
    model.output(model.op("GATHER", noise(5, 3), index))
    return model, [np.int32([101, 104])]


@pytest.mark.parametrize("make", [endless_model, picky_model])
def test_the_first_call_serves_where_made_up_inputs_do_not(monkeypatch, make):
    model, values = make()
    plug_in(monkeypatch, opencl={"spoil": add_one}, opengl={})
    assert check(model, "unset", values).backend is OPENGL


def test_a_bad_first_call_is_no_fault_of_the_driver(monkeypatch):
    model, values = picky_model()
    plug_in(monkeypatch, opencl={})
    subject = load(model, gpu := create("unset"))
    with pytest.raises(RuntimeError, match="range"):
        infer(subject, [np.int32([0, 0])])
    assert_same(infer(subject, values), infer(load(model), values))
    assert gpu.report.backend is OPENCL
