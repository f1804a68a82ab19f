"""Signatures, control flow and state."""

import numpy as np

from delegate.modelbuilder import ModelBuilder
from tests.support import assert_same, check, create, infer, load, noise


def test_each_signature_is_delegated_and_resizes(backend):
    model = ModelBuilder()
    for graph, name, op in ((model, "first", "NEG"), (model.subgraph(), "second", "SOFTMAX")):
        graph.signature = name
        graph.output(graph.op(op, graph.input((1, 3), has_unknown_size=True)))
    gpu = create(backend)
    stock, subject = load(model), load(model, gpu)
    for name, rows in (("second", 1), ("first", 4), ("second", 2), ("first", 1)):
        got, want = (x.get_signature_runner(name)(input0=noise(rows, 3)) for x in (subject, stock))
        assert_same([got["output0"]], [want["output0"]])
    assert [len(subgraph.partitions) for subgraph in gpu.report.subgraphs] == [1, 1]


def test_a_while_body_is_delegated(backend):
    model = ModelBuilder()
    condition, body = model.subgraph(), model.subgraph()
    turn, _ = condition.input((), "int32"), condition.input((2, 5))
    condition.output(condition.op("LESS", turn, 7, dtype="bool"))
    turn, state = body.input((), "int32"), body.input((2, 5))
    row = body.op("GATHER", noise(7, 5), turn)
    body.output(body.op("ADD", turn, 1), body.op("TANH", body.op("ADD", state, row)))
    results = model.tensor((), "int32"), model.tensor((2, 5))
    start = [0, model.op("NEG", model.input((2, 5)))]
    model.add("WHILE", start, results, cond_subgraph=condition.index, body_subgraph=body.index)
    model.output(model.op("SQUARE", results[1]))
    report = check(model, backend, left=["WHILE"])
    assert [len(subgraph.partitions) for subgraph in report.subgraphs] == [2, 1, 1]


def test_both_branches_of_an_if_are_delegated(backend):
    model = ModelBuilder()
    branches = model.subgraph(), model.subgraph()
    for branch, op in zip(branches, ("EXP", "ABS"), strict=True):
        branch.output(branch.op(op, branch.input((4,))))
    x, result = model.input((4,)), model.tensor((4,))
    positive = model.op("GREATER", model.op("SUM", x, 0, keep_dims=True), 0.0, dtype="bool")
    model.add("IF", [positive, x], [result], then_subgraph=1, else_subgraph=2)
    model.output(model.op("NEG", result))
    for sign in (1, -1):
        check(model, backend, [sign * np.float32([1, 2, -1, 3])], left=["IF"])


def test_resource_variables_between_partitions(backend):
    model = ModelBuilder()
    setup = model.subgraph()
    model.add("CALL_ONCE", [], [], subgraph=setup.index)

    def handle(graph, name):
        resource = graph.tensor((), "resource")
        graph.add("VAR_HANDLE", [], [resource], shared_name=name)
        return resource

    x = model.input((6,))
    for name in ("first", "second"):
        setup.add("ASSIGN_VARIABLE", [handle(setup, name), noise(6)], [])
        variable = handle(model, name)
        old = model.op("READ_VARIABLE", variable, dtype="float32", shape=(6,))
        model.add("ASSIGN_VARIABLE", [variable, model.op("ADD", old, model.op("SIN", x))], [])
        x = model.op("MUL", model.op("READ_VARIABLE", variable, dtype="float32", shape=(6,)), 0.1)
    model.output(x)
    gpu = create(backend)
    stock, subject, answers = load(model), load(model, gpu), set()
    for _ in range(20):
        got = infer(subject, [noise(6)])
        assert_same(got, infer(stock, [noise(6)]))
        answers.add(got[0].tobytes())
    assert len(answers) == 20 and len(gpu.report.partitions) >= 3
    assert all(node.op == "CALL_ONCE" or "VAR" in node.op for node in gpu.report.left)
