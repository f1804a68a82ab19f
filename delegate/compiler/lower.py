"""Lowers a whole graph."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

from delegate import ops
from delegate.codegen.index import Index
from delegate.codegen.kernel import Kernel
from delegate.codegen.values import Value
from delegate.compiler.launches import check_launches
from delegate.compiler.passes import optimise
from delegate.compiler.passes.fuse_epilogues import bindings_needed
from delegate.executable import Layer
from delegate.executable.weights import WeightStore
from delegate.graph import Graph, Node, Tensor
from delegate.graph.provenance import pooled
from delegate.lowering.allocator import constant_bytes, padding_after
from delegate.lowering.context import Lowering
from delegate.lowering.float16.policy import FULL_PRECISION, Precision
from delegate.lowering.pieces import count_pieces, piece_bytes
from delegate.lowering.plan import Allocation, Plan
from delegate.lowering.storage import stored_bytes
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.ops.linear.base import Weighted
from delegate.progress import counted
from delegate.symbolic.constraints import unguarded
from delegate.symbolic.integers import loops_of
from delegate.targets.target import Schedule, Target


def fuse(graph: Graph, target: Target, precision: Precision, fusion: bool) -> Graph:
    free_bindings = partial(_free_bindings, target=target, precision=precision)
    return optimise(graph, target, free_bindings) if fusion else graph


def lower_fused(
    graph: Graph,
    target: Target,
    precision: Precision,
    schedules: Mapping[Node, Schedule],
    fusion: bool,
    store: WeightStore | None,
    on_kernel: Callable[[Kernel], None],
) -> Plan:
    """Lowers a graph that has been fused. Nodes that `schedules` lacks take the target's own."""
    check_launches(graph.nodes)
    lowering = _GraphLowering(target, precision, fusion, store)
    lowering.on_kernel = on_kernel
    constants = {x for node in graph.nodes for x in node.outside_inputs if x.data is not None}
    lowering.constant_bytes = sum(map(stored_bytes, constants))
    lowering.allocator.exposed = {*graph.inputs, *graph.outputs}
    lowering.choose_storage(graph)
    plan = lowering.plan
    plan.constraints = graph.constraints
    plan.inputs = lowering.io_bindings(graph.inputs)
    for node in counted(graph.nodes, "generating layer"):
        lowering.lower_layer(node, schedules.get(node, target.schedule))
    plan.outputs = lowering.io_bindings(graph.outputs)
    return plan


def lower_kernels(
    target: Target, source: Tensor, result: Tensor, add: Callable[[Lowering, Tensor, Tensor], None]
) -> Plan:
    """A plan of kernels that belong to no op."""
    lowering = _GraphLowering(target, FULL_PRECISION, fusion=True)
    add(lowering, source, result)
    plan = lowering.plan
    plan.inputs, plan.outputs = [lowering.allocator.of(source)], [lowering.allocator.of(result)]
    return plan


def _free_bindings(graph: Graph, target: Target, precision: Precision) -> int:
    """How many tensors a kernel may touch, if each has as many pieces as the largest."""
    tensors = (each for node in graph.nodes for each in (*node.present_inputs, *node.outputs))
    size = piece_bytes(target.limits)
    pieces = max((count_pieces(stored_bytes(each), size) for each in tensors), default=1)
    return (target.limits.bindings - precision.range_check_bindings) // pieces


def _operations(node: Node) -> int:
    """A node's arithmetic operations, where a multiply-add counts as two."""
    op = ops.lookup(node)
    with unguarded():
        return op.work(node) * (2 if isinstance(op, Weighted) else 1)


class _GraphLowering(Lowering):
    def __init__(
        self, target: Target, precision: Precision, fusion: bool, store: WeightStore | None = None
    ) -> None:
        super().__init__(target, precision, store)
        self._fusion = fusion  # in the graphs that ops are made of

    def choose_storage(self, graph: Graph) -> None:
        if self.precision.float16:
            free = _free_bindings(graph, self.target, self.precision)
            chosen = self.precision.activations(graph, lambda node: bindings_needed(node) <= free)
            self.allocator.float16 |= chosen
            if self.target.limits.half_arithmetic:  # a product then wants its prologue's in halves
                prologues = (x.prologue for x in graph.nodes if x.prologue and x.result in chosen)
                inner = replace(graph, nodes=tuple(prologues))
                self.allocator.float16 |= self.precision.activations(inner, lambda node: True)

    def io_bindings(self, tensors: tuple[Tensor, ...]) -> list[Allocation]:
        """The allocations of a plan's inputs or of its outputs, and then the status words."""
        for tensor in tensors:
            # A variable is read and written at one address, and the caller cannot know the size of
            # what a loop has grown.
            if tensor.is_variable or loops_of(tensor.size):
                self.allocator.of(tensor).zero_copy = False
        return [*(x for each in tensors for x in self._pieces_of(each)), self.plan.status]

    def _pieces_of(self, tensor: Tensor) -> list[Allocation]:
        if tensor.data is None:
            return self.allocator.pieces(self.allocator.of(tensor))
        # It is an output that folded away, so it is copied out from among the constants.
        content, size = constant_bytes(tensor.data), self.allocator.piece_bytes
        parts = [content[start : start + size] for start in range(0, len(content) or 1, size)]
        return [
            Allocation(len(x), constant=pooled([x, padding_after(x)]), zero_copy=False)
            for x in parts
        ]

    def lower_layer(self, node: Node, schedule: Schedule) -> None:
        self.target, self.remark = replace(self.target, schedule=schedule), ""
        first = len(self.plan.launches)
        self._lower_node(node)
        if launches := self.plan.launches[first:]:
            touched = {allocation for launch in launches for allocation in launch.allocations}
            members = node.inner or node.members
            layer = Layer(
                nodes=tuple(member.index for member in members),
                ops=tuple(member.op for member in members),
                launches=len(launches),
                operations=sum(map(_operations, members)),
                nbytes=sum(allocation.nbytes for allocation in touched),
                schedule=", ".join(filter(None, (schedule.name, self.remark))),
            )
            self.plan.layers.append(layer)

    def lower(self, graph: Graph) -> None:
        graph = fuse(graph, self.target, self.precision, self._fusion)
        self.choose_storage(graph)
        self.derived.clear()  # a body may run many times, or never
        for node in graph.nodes:
            self._lower_node(node)
        self.derived.clear()

    def in_epilogue(
        self,
        k: TensorKernel,
        node: Node,
        position: Index,
        lanes: int,
        known: Mapping[Tensor, Value],
    ) -> Value:
        return ops.lookup(node).in_epilogue(k, node, position, lanes, known)

    def _lower_node(self, node: Node) -> None:
        op, outer = ops.lookup(node), (self.node, self.turn)
        self.node, self.turn = node, 0
        if not op.takes_empty_tensors:
            tensors = (x for member in node.members for x in member.present_inputs)
            self.by_cases(partial(op.lower, node, self), node.outputs, [*tensors])
        elif any(output.size for output in node.outputs):
            op.lower(node, self)
        self.node, self.turn = outer
