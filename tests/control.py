"""Builds composites, loops, branches and variables from Python functions."""

from delegate.graph import Tensor


class Within:
    """One of a model's other subgraphs, from which more can be made."""

    def __init__(self, model, graph):
        self.subgraph, self._graph = model.subgraph, graph

    def __getattr__(self, name):
        return getattr(self._graph, name)


def _like(make, tensor):
    kind = {"quantization": tensor.quantization, "has_unknown_size": tensor.has_unknown_size}
    return make(tensor.shape, tensor.dtype, **kind)


def _body(model, build, arguments):
    body = model.subgraph()
    body.output(*build(Within(model, body), *(_like(body.input, each) for each in arguments)))
    return body


def _add(model, op, inputs, body, **params):
    outputs = [_like(model.tensor, each) for each in body.outputs]
    model.add(op, inputs, outputs, **params)
    return outputs


def call(model, build, *arguments, name="odml.test"):
    body = _body(model, build, arguments)
    options = {"subgraph": body.index, "name": name, "attributes": ()}
    return _add(model, "STABLEHLO_COMPOSITE", arguments, body, **options)


def branch(model, condition, first, second, *arguments):
    one, other = (_body(model, build, arguments) for build in (first, second))
    indices = {"then_subgraph": one.index, "else_subgraph": other.index}
    return _add(model, "IF", [condition, *arguments], one, **indices)


def loop(model, test, turn, *initial):
    state = [each if isinstance(each, Tensor) else model.constant(each) for each in initial]
    one, other = _body(model, lambda *given: [test(*given)], state), _body(model, turn, state)
    return _add(model, "WHILE", state, other, cond_subgraph=one.index, body_subgraph=other.index)


def repeat(model, turns, turn, *initial):
    """`turn` is given the count first. `turns` may be a tensor."""

    def counted(body, count, limit, *state):
        return body.op("ADD", count, 1), limit, *turn(body, count, *state)

    def test(body, count, limit, *_):
        return body.op("LESS", count, limit, dtype="bool")

    return loop(model, test, counted, 0, turns, *initial)[2:]


def with_mean(graph, count, rows):
    """A turn of a loop whose rows grow."""
    return [graph.op("CONCATENATION", rows, graph.op("MEAN", rows, 0, keep_dims=True))]


def with_row(graph, rows, count, row):
    """As Keras writes a loop's output."""

    def vector(first, others):
        parts = graph.op("RESHAPE", first, [1]), [others] * (rows.rank - 1)
        return graph.op("CONCATENATION", *parts)

    head, tail = (graph.tensor(rows.shape, rows.dtype, has_unknown_size=True) for _ in "ab")
    graph.add("SLICE", [rows, [0] * rows.rank, vector(count, -1)], [head])
    graph.add("SLICE", [rows, vector(graph.op("ADD", count, 1), 0), [-1] * rows.rank], [tail])
    return graph.op("CONCATENATION", head, graph.op("EXPAND_DIMS", row, 0), tail, shape=rows.shape)


class Variable:
    def __init__(self, name, like):
        self._name, self._like = name, like

    def handle(self, graph):
        resource = graph.tensor((), "resource")
        graph.add("VAR_HANDLE", [], [resource], shared_name=self._name)
        return resource

    def read(self, graph):
        value = _like(graph.tensor, self._like)
        graph.add("READ_VARIABLE", [self.handle(graph)], [value])
        return value

    def assign(self, graph, value):
        graph.add("ASSIGN_VARIABLE", [self.handle(graph), value], [])


def variables(model, **initial):
    """Adds the CALL_ONCE that gives them those values."""
    setup, made = model.subgraph(), []
    model.add("CALL_ONCE", [], [], subgraph=setup.index)
    for name, value in initial.items():
        value = setup.constant(*value) if isinstance(value, tuple) else setup.constant(value)
        made.append(Variable(name, value))
        made[-1].assign(setup, value)
    return made
