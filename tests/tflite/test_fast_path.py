"""On the CPU, a call whose shapes are settled runs no Python."""

import sys
import threading
from ctypes import sizeof

import numpy as np
import pytest

from delegate.codegen.native import abi
from delegate.modelbuilder import ModelBuilder
from delegate.modelbuilder.mobilenet import build_mobilenet
from delegate.tflite import capi
from tests.support import assert_same, create, infer, load, noise, noise_for, unsupported


def our_frames_in(call):
    """The names of the package's functions that run during a call."""
    seen = []

    def record(frame, event, _):
        if event == "call" and frame.f_globals["__name__"].startswith("delegate."):
            seen.append(frame.f_code.co_name)

    sys.setprofile(record)
    try:
        call()
    finally:
        sys.setprofile(None)
    return seen


def assert_native(model, inputs, settling_calls=0, **options):
    stock, subject = load(model), load(model, create("cpu", **options))
    for call in range(settling_calls + 2):
        for detail, value in zip(subject.get_input_details(), inputs, strict=True):
            subject.set_tensor(detail["index"], value)
        assert not our_frames_in(subject.invoke) or call < settling_calls
        got = [subject.get_tensor(each["index"]) for each in subject.get_output_details()]
        assert_same(got, infer(stock, inputs))


@pytest.mark.parametrize("threads", [1, 2])
def test_from_the_first_call(threads):
    model = build_mobilenet()
    assert_native(model, noise_for(load(model)), num_threads=threads)


def test_with_outputs_that_are_wide_constant_or_an_input():
    model = ModelBuilder()
    x, rows = model.input((5, 3)), model.input((4,), "int64")
    best = model.op("ARG_MAX", model.op("GATHER", x, rows), 1, dtype="int64", output_type="int64")
    shape = model.op("SHAPE", x, dtype="int32", out_type="int32")
    model.output(best, shape, model.op("RESHAPE", x, [15]), model.op("RESHAPE", x, [3, 5]))
    assert_native(model, [noise(5, 3), np.int64([4, 0, 2, 2])])


def test_with_a_shape_that_crosses_between_partitions():
    model = ModelBuilder()
    x = model.input((1, 2, 3, 4))
    shape = model.op("SHAPE", x, dtype="int32", out_type="int32")
    later = model.op("RESHAPE", unsupported(model, model.op("ABS", x)), shape, shape=x.shape)
    model.output(model.op("NEG", later))
    assert_native(model, [noise(*x.shape)], settling_calls=1)


def test_float16_needs_python_only_when_it_falls_short():
    model = ModelBuilder()
    model.output(model.op("SOFTMAX", model.op("SUM", model.input((7, 3)), 1)))
    gpu = create("cpu", precision_loss_allowed=True)
    subject = load(model, gpu)
    subject.set_tensor(0, noise(7, 3))
    assert not our_frames_in(subject.invoke)
    subject.set_tensor(0, noise(7, 3) * 1e6)
    assert our_frames_in(subject.invoke) and not our_frames_in(subject.invoke)
    assert gpu.report.partitions[0].float32_calls == 1


def test_closing_waits_for_a_call():
    model, gpu = build_mobilenet(), create("cpu")
    subject, started, errors = load(model, gpu), threading.Event(), []

    def keep_calling():
        try:
            while True:
                subject.invoke()
                started.set()
        except RuntimeError as error:
            errors.append(str(error))

    (thread := threading.Thread(target=keep_calling)).start()
    started.wait()
    gpu.close()
    thread.join()
    assert "has been closed" in errors[0]


def test_the_runtime_library_has_the_interpreters_struct_layouts():
    used = [
        (abi.HostNode, capi.Node, ["user_data"]),
        (abi.HostContext, capi.Context, ["tensors", "resize_tensor"]),
        (abi.HostTensor, capi.Tensor, ["data", "dims", "allocation_type", "bytes"]),
    ]
    for ours, theirs, names in used:
        assert [getattr(ours, x).offset for x in names] == [
            getattr(theirs, x).offset for x in names
        ]
    assert (sizeof(abi.HostTensor), abi.HOST_OK) == (sizeof(capi.Tensor), capi.OK)
    assert (abi.HOST_DYNAMIC, abi.HOST_CUSTOM) == (capi.DYNAMIC_ALLOCATION, capi.CUSTOM_ALLOCATION)
