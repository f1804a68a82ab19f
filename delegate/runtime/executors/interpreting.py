"""Runs a graph as NumPy references, working out each shape as it goes."""

from collections.abc import Sequence
from dataclasses import replace

from delegate.compiler.specialise import folded, with_shapes
from delegate.graph import Array, Graph, Node, Tensor
from delegate.runtime.executors.base import Executor, Outputs


class InterpretingExecutor(Executor):
    """An executor for a loop whose tensors grow, where there are no kernels for its shapes."""

    def __init__(self, whole: Graph) -> None:
        self._whole = whole

    def run(self, inputs: Sequence[Array], outputs: Outputs) -> set[int]:
        for position, result in enumerate(_interpret(self._whole, inputs)):
            if outputs[position].shape == result.shape:
                outputs[position][...] = result
            else:
                outputs[position] = result.copy()
        return set()

    def release(self) -> None:
        self._whole = Graph((), (), ())


def _interpret(graph: Graph, arguments: Sequence[Array]) -> list[Array]:
    known = {x: _holding(x, value) for x, value in zip(graph.inputs, arguments, strict=True)}
    for node in graph.nodes:
        results = _results(node.reading(known))
        known.update((x, _holding(x, y)) for x, y in zip(node.outputs, results, strict=True))
    return _values([known.get(tensor, tensor) for tensor in graph.outputs])


def _results(node: Node) -> list[Array]:
    given, count = _values(node.present_inputs), len(node.outputs)
    if node.op == "IF":
        return _interpret(node.bodies[0 if given[0].item() else 1], given[1:])
    if node.op != "WHILE":
        return _values(folded(with_shapes(node)).outputs)
    while _interpret(node.bodies[0], given)[0].item():
        given[:count] = _interpret(node.bodies[1], given)
    return given[:count]


def _holding(tensor: Tensor, value: Array) -> Tensor:
    return tensor if tensor.is_sub_byte else replace(tensor, shape=value.shape, data=value)


def _values(tensors: Sequence[Tensor]) -> list[Array]:
    return [each.data for each in tensors if each.data is not None]
