"""Resource variables."""

import gc
import signal

import numpy as np
import pytest

from delegate.graph import Tensor
from delegate.modelbuilder import ModelBuilder
from delegate.runtime.session import Session
from delegate.runtime.variables import Variables
from delegate.tflite import resources
from delegate.tflite.subgraph import Subgraph
from tests.control import Variable, branch, repeat, variables
from tests.ops.recurrent_models import Layers
from tests.support import assert_same, create, infer, load, noise, noise_for, unsupported
from tests.tflite.test_fast_path import assert_native

SHAPE = (1, 2, 2, 3)


def accumulator(between=lambda model, x: x):
    model = ModelBuilder()
    first, second = variables(model, first=noise(*SHAPE), second=noise(*SHAPE, seed=1))
    old, older = first.read(model), second.read(model)
    first.assign(model, between(model, model.op("ADD", older, model.input(SHAPE))))
    second.assign(model, old)
    model.output(model.op("SUB", first.read(model), old))
    return model


def check_calls(model, gpu, xnnpack=False):
    stock, subject, answers = load(model), load(model, gpu, xnnpack=xnnpack), set()
    for _ in range(5):
        got = infer(subject, [noise(*SHAPE)])
        assert_same(got, infer(stock, [noise(*SHAPE)]))
        answers.add(got[0].tobytes())
    assert len(answers) > 2
    return gpu.report


def test_in_one_partition(backend):
    report = check_calls(accumulator(), create(backend))
    assert not report.left and len(report.partitions) == 1


def test_with_no_python_after_the_first_call():
    assert_native(accumulator(), [noise(*SHAPE)], settling_calls=1)


def test_across_partitions(backend):
    report = check_calls(accumulator(unsupported), create(backend))
    assert [node.op for node in report.left] == ["CONV_2D"] and len(report.partitions) == 2


def test_all_are_left_if_one_access_is():
    report = check_calls(accumulator(unsupported), create("cpu", max_delegated_partitions=1))
    assert {"CALL_ONCE", "READ_VARIABLE", "ASSIGN_VARIABLE"} <= {node.op for node in report.left}


def test_no_node_waits_against_the_order_of_side_effects(monkeypatch):
    """Such a cycle drops nodes from a preview, and crashes tflite-runtime 2.14."""
    preview, dropped = Subgraph.preview, []

    def watched(subgraph, nodes, waits):
        subsets = preview(subgraph, nodes, waits)
        dropped.append({*nodes} - {index for subset in subsets for index in subset.nodes})
        return subsets

    monkeypatch.setattr(Subgraph, "preview", watched)
    check_calls(counting(unsupported), create("cpu"))
    assert dropped and not any(dropped)


def counting(finish=lambda body, x: x):
    """A loop writes one variable through a handle that it is given, and a branch in it another."""
    model = ModelBuilder()
    total, last, step = variables(
        model, total=noise(*SHAPE), last=noise(*SHAPE), step=np.float32(0.5)
    )

    def note(body, x):
        last.assign(body, body.op("MUL", x, step.read(body)))
        return []

    def turn(body, count, handle, x):
        new = body.op("ADD", body.op("READ_VARIABLE", handle, dtype="float32", shape=SHAPE), x)
        body.add("ASSIGN_VARIABLE", [handle, finish(body, new)], [])
        branch(body, body.op("EQUAL", count, 1, dtype="bool"), note, lambda *_: [], new)
        return handle, x

    handle, _ = repeat(model, 3, turn, total.handle(model), model.input(SHAPE))
    now = model.op("READ_VARIABLE", handle, dtype="float32", shape=SHAPE)
    model.output(model.op("ADD", now, last.read(model)))
    return model


def test_inside_loops_and_branches(backend):
    assert not check_calls(counting(), create(backend)).left


def test_they_are_left_with_a_loop_that_uses_them():
    assert "its variable's WHILE is left" in str(check_calls(counting(unsupported), create("cpu")))


def test_signatures_share_them_and_interpreters_do_not(backend):
    model = ModelBuilder()
    total, other = Variable("total", Tensor("float32", (3,))), model.subgraph()
    model.signature, other.signature = "add", "reset"
    total.assign(model, model.op("ADD", total.read(model), model.input((3,))))
    model.output(total.read(model))
    total.assign(other, given := other.input((3,)))
    other.output(other.op("NEG", given))
    gpu, x = create(backend), noise(3)
    first, second = load(model, gpu), load(model, gpu)
    first.get_signature_runner("reset")(input0=x)
    for times in (2, 3, 4):
        assert_same([first.get_signature_runner("add")(input0=x)["output0"]], [times * x])
    with pytest.raises(RuntimeError, match="'total' is read before"):
        second.get_signature_runner("add")(input0=x)
    assert not gpu.report.left


def test_they_outlast_a_resize_and_end_with_their_interpreter(backend):
    """With XNNPACK in the graph, a resize frees our kernels and makes them again."""
    model = ModelBuilder()
    (total,), x = variables(model, total=np.zeros(1, "f")), model.input((2,), has_unknown_size=True)
    total.assign(model, model.op("ADD", total.read(model), model.op("SUM", x, 0, keep_dims=True)))
    model.output(total.read(model))
    gc.collect()
    gpu, before = create(backend), len(resources._variables)
    for _ in range(3):
        subject, expected = load(model, gpu, xnnpack=True), 0
        for size in (2, 5, 3):
            subject.resize_tensor_input(x.index, (size,))
            subject.allocate_tensors()
            assert infer(subject, [np.ones(size, "f")]) == [expected := expected + size]
        assert not gpu.report.left
        del subject
    gc.collect()
    assert len(resources._variables) == before


def test_a_failed_call_leaves_them(backend):
    model = ModelBuilder()
    (total,) = variables(model, total=np.zeros(1, "f"))
    row = model.op("GATHER", np.float32([100, 1, 1000]), model.input((1,), "int32"))
    total.assign(model, after := model.op("ADD", total.read(model), row))
    model.output(after)
    subject = load(model, create(backend))
    assert infer(subject, [np.int32([1])]) == [1]
    with pytest.raises(RuntimeError, match="range"):
        infer(subject, [np.int32([9])])
    assert infer(subject, [np.int32([1])]) == [2]


@pytest.mark.parametrize(
    "make", [accumulator, lambda: Layers().lstm().model], ids=["resource", "tensor"]
)
@pytest.mark.parametrize(
    ("owner", "name"), [(Variables, "before"), (Session, "run"), (Variables, "after")]
)
def test_an_interrupted_call_advances_them_once(backend, monkeypatch, make, owner, name):
    """Profiling keeps the CPU's calls in Python, as a GPU's are."""
    model, real = make(), getattr(owner, name)
    stock, subject = load(model), load(model, create(backend, profiling=True))
    values = noise_for(stock)

    def then_interrupt(*arguments):
        monkeypatch.setattr(owner, name, real)
        real(*arguments)
        signal.raise_signal(signal.SIGINT)

    assert_same(infer(subject, values), infer(stock, values))
    monkeypatch.setattr(owner, name, then_interrupt)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        infer(subject, values)
    signal.signal(signal.SIGINT, before)
    infer(stock, values)
    assert_same(infer(subject, values), infer(stock, values))
