"""What passes between the interpreter and the delegate."""

import ctypes
import gc
import json

import numpy as np
import pytest

from delegate.modelbuilder import ModelBuilder
from delegate.tflite import capi
from delegate.tflite.capi import InterpreterError
from delegate.tflite.subgraph import Subgraph
from tests.support import (
    Interpreter,
    assert_same,
    check,
    create,
    infer,
    load,
    noise_for,
    small_model,
    unsupported,
)


def test_model_path(backend, tmp_path):
    path = tmp_path / "a model.tflite"
    path.write_bytes(small_model().build())
    gpu = create(backend)
    subject = Interpreter(model_path=str(path), experimental_delegates=[gpu])
    subject.allocate_tensors()
    inputs = noise_for(subject)
    assert_same(infer(subject, inputs), infer(load(small_model()), inputs))
    assert [part.nodes for part in gpu.report.partitions] == [(0,)]


def test_report_as_text_and_data():
    model = ModelBuilder()
    model.output(unsupported(model, model.op("RELU", model.input((1, 2, 2, 3)))))
    report = check(model, "cpu", left=["CONV_2D"])
    assert "1 of 2 nodes delegated" in str(report)
    assert "left: CONV_2D (node 1): its fused activation is TANH" in str(report)
    data = json.loads(json.dumps(report.to_dict()))
    assert data["backend"] == "CPU" and data["subgraphs"][0]["left"][0]["index"] == 1


def test_an_unknown_tensor_layout_is_refused():
    class Longer(ctypes.Structure):
        _fields_ = (("known", capi.Tensor), ("added", ctypes.c_int64))

    tensors = (Longer * 2)(*[Longer(capi.Tensor(type=1, buffer_handle=-1), 2**40 + 777)] * 2)
    context = capi.Context(
        tensor_count=2, tensors=ctypes.cast(tensors, ctypes.POINTER(capi.Tensor))
    )
    with pytest.raises(InterpreterError, match="layout"):
        Subgraph(ctypes.addressof(context)).check_layout()


def test_shapes_that_do_not_fit_name_the_node(backend):
    model = ModelBuilder()
    model.output(model.op("ADD", model.input((2, 3)), model.input((4,)), shape=(2, 3)))
    with pytest.raises(RuntimeError, match=r"node 0 \(ADD\) cannot take .* \[2, 3\], \[4\]"):
        load(model, create(backend))


@pytest.mark.parametrize("index", [-1, 4, 2**31 - 1, 2**40])
def test_an_index_out_of_range_fails_only_that_call(backend, index):
    model, table = ModelBuilder(), np.float32([5, 6, 7, 8])
    model.output(model.op("GATHER", table, model.input((2,), "int64")))
    interpreter = load(model, create(backend))
    with pytest.raises(RuntimeError, match="out of range"):
        infer(interpreter, [np.int64([0, index])])
    assert infer(interpreter, [np.int64([3, 0])])[0].tolist() == [8, 5]


def test_integer_division_by_zero_is_an_error(backend):
    model = ModelBuilder()
    model.output(model.op("FLOOR_DIV", model.input((9,), "int32"), model.input((9,), "int32")))
    with pytest.raises(RuntimeError, match="divides by zero"):
        infer(load(model, create(backend)), [np.arange(9, dtype=np.int32) - 5] * 2)


def test_the_pointer_serves_c_code_until_it_is_closed():
    class Borrowed:
        """As C code does, it holds the address and nothing else."""

        pointer = create("cpu").pointer

        def _get_native_delegate_pointer(self):
            return self.pointer.value

    gc.collect()
    subject, stock = load(small_model(), Borrowed()), load(small_model())
    assert_same(infer(subject, noise_for(stock)), infer(stock, noise_for(stock)))
    assert subject._get_ops_details()[-1]["op_name"] == "DELEGATE"
    with create("cpu") as gpu:
        Borrowed.pointer = gpu.pointer
    with pytest.raises(RuntimeError, match="closed"):
        load(small_model(), Borrowed())
    with pytest.raises(RuntimeError, match="closed"):
        _ = gpu.pointer
