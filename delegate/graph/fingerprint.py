"""Digests that name a graph or a layer by what it computes."""

import hashlib
import weakref
from collections.abc import Iterator

import numpy as np

from delegate.graph import Array, Graph, Node, Tensor
from delegate.process.cores import Job, core_count

SLOW_TO_HASH = 1 << 16  # bytes

_digests: dict[int, bytes] = {}  # of the living arrays of weights, by identity


def _of_data(data: Array) -> bytes:
    """The digest of an array's bytes, which is remembered if the array is large.

    Each new shape of a graph has the same arrays, which are then not read again.
    """
    if data.dtype == object:  # symbolic sizes
        return repr(data.tolist()).encode()
    if not (digest := _digests.get(id(data))):
        digest = hashlib.sha256(np.ascontiguousarray(data).reshape(-1).data).digest()
        if data.nbytes >= SLOW_TO_HASH:
            if id(data) not in _digests:
                weakref.finalize(data, _digests.pop, id(data), None).atexit = False
            _digests[id(data)] = digest
    return digest


def _arrays(graph: Graph) -> Iterator[Array]:
    for node in graph.nodes:
        yield from (x.data for x in (*node.present_inputs, *node.outputs) if x.data is not None)
        for body in node.bodies:
            yield from _arrays(body)
    yield from (x.data for x in (*graph.inputs, *graph.outputs) if x.data is not None)


def _hash_weights(graph: Graph) -> None:
    """Hashes a graph's large weights on every core, as that is most of a large warm start."""
    large = (each for each in _arrays(graph) if each.nbytes >= SLOW_TO_HASH)
    waiting = {id(each): each for each in large if not _digests.get(id(each))}
    largest_first = iter(sorted(waiting.values(), key=lambda each: -each.nbytes))

    def work() -> None:
        for data in largest_first:
            _of_data(data)

    helpers = [Job(work) for _ in range(min(core_count(), len(waiting)) - 1)]
    try:
        work()
    finally:
        for each in helpers:  # the weights may be gone once we return
            each.wait()


def afresh(graph: Graph) -> str:
    """A graph's digest, from what its weights hold now and not from their remembered digests.

    They are views of the model's file, and change if that is overwritten while it is open.
    """
    _digests.update({id(data): b"" for data in _arrays(graph) if id(data) in _digests})
    return of_graph(graph)


def of_graph(graph: Graph, with_shapes: bool = True) -> str:
    """A digest of everything that compiling reads: structure, parameters, scales and weights.

    Without its shapes, it is the same after a resize.
    """
    _hash_weights(graph)
    digest, numbers = hashlib.sha256(), dict[Tensor | None, int]({None: -1})

    def number(tensor: Tensor | None) -> int:
        if tensor and tensor not in numbers:
            numbers[tensor] = len(numbers)
            shape = tensor.shape if with_shapes or tensor.data is not None else None
            kind = tensor.dtype, shape, tensor.index, tensor.is_variable, tensor.data is None
            digest.update(repr(kind).encode())
            if resource := tensor.resource:
                digest.update(repr((resource.name, len(resource.first_value))).encode())
                digest.update(resource.first_value)
            if quantization := tensor.quantization:
                digest.update(quantization.as_bytes())
            if tensor.data is not None:
                digest.update(_of_data(tensor.data))
        return numbers[tensor]

    def add(graph: Graph) -> None:
        for node in graph.nodes:
            wiring = [[*map(number, x)] for x in (node.inputs, node.outputs, node.intermediates)]
            digest.update(
                repr((node.index, node.op, node.params, node.activation, wiring)).encode()
            )
            for body in node.bodies:
                add(body)
        digest.update(repr(([*map(number, graph.inputs)], [*map(number, graph.outputs)])).encode())

    add(graph)
    digest.update(repr((graph.constraints, graph.origin and graph.origin.tuning)).encode())
    return digest.hexdigest()


def of_layer(node: Node) -> str:
    """A digest of what decides a fused node's speed, which its weights' values do not."""
    members = [
        (
            (x.op, x.params, x.activation, x.fused_padding),
            [(each.dtype, each.shape, each.data is None) for each in x.present_inputs],
        )
        for x in node.members
    ]
    return hashlib.sha256(repr(members).encode()).hexdigest()[:24]
