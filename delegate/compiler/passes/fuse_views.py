"""Runs elementwise ops straight on slices and transposes, as in a rotary embedding or a GLU."""

import math
from dataclasses import dataclass, field

from delegate import ops
from delegate.compiler.passes.rewriter import RESHAPES, Rewriter, Seen, bindings_of
from delegate.graph import Graph, Node, Shape, Tensor
from delegate.graph.fused import FORMULA, FormulaParams, Operand, Term
from delegate.graph.params import AxisParams
from delegate.graph.walk import Walk, strides_of
from delegate.symbolic import typical

SHORTEST_ROW = 8  # shorter ones are better copied, so that vectors can run across them
DEEPEST, MOST_PIECES = 5, 4
FEWEST_COPIES = 2  # that it must save, as its nodes can then be no other's epilogue


def fuse_views(graph: Graph, bindings: int) -> Graph:
    rewriter = Rewriter(graph)
    for root in reversed(graph.nodes):
        if root in rewriter.replaced or not (root.op == "CONCATENATION" or _is_formula(root)):
            continue
        parts = root.present_inputs if root.op == "CONCATENATION" else [root.output]
        shape = parts[0].shape
        alike = all((part.dtype, part.shape) == ("float32", shape) for part in parts)
        is_long = shape and typical(shape[-1]) >= SHORTEST_ROW
        if alike and len(parts) <= MOST_PIECES and all(shape) and is_long:
            _Tree(rewriter, shape).replace(root, bindings)
    return rewriter.result()


def _is_formula(node: Node) -> bool:
    floats = all(tensor.dtype == "float32" for tensor in (*node.present_inputs, *node.outputs))
    return floats and isinstance(ops.lookup(node), ops.Elementwise)


@dataclass
class _Tree:
    rewriter: Rewriter
    shape: Shape
    inner: list[Node] = field(default_factory=list)
    inputs: list[Tensor] = field(default_factory=list)
    passed: list[Node] = field(default_factory=list)

    def replace(self, root: Node, bindings: int) -> None:
        terms, strides, step = list[Term | Operand](), strides_of(root.output.shape), 0
        if root.op == "CONCATENATION":
            step = math.prod(self.shape[root.params_as(AxisParams).axis :])
            for part in root.present_inputs:
                before = len(self._copies)
                terms.append(self._term(part, DEEPEST))
                if len(self._copies) == before:  # its maker can store it in place
                    return
            self.inner.append(root)
        else:
            terms.append(self._step(root, DEEPEST))
        if len(set(self._copies)) < FEWEST_COPIES:
            return
        walks = [Walk.strided(self.shape, strides, at * step) for at in range(len(terms))]
        output, walks, moves = self.rewriter.sink(root.output, walks)
        params = FormulaParams(self.shape, tuple(zip(terms, walks, strict=True)))
        node = Node(
            root.index, FORMULA, tuple(self.inputs), (output,), params, inner=tuple(self.inner)
        )
        if bindings_of(node) <= bindings:
            self.rewriter.put(node, [*self.inner, *moves], self.passed)

    @property
    def _copies(self) -> list[Tensor]:
        return [x for node in self.passed if node.op not in RESHAPES for x in node.outputs]

    def _step(self, node: Node, depth_left: int) -> Term:
        operands = {
            each: self._term(each, depth_left - 1) for each in dict.fromkeys(node.present_inputs)
        }
        if node not in self.inner:
            self.inner.append(node)
        return Term(self.inner.index(node), tuple(operands[each] for each in node.present_inputs))

    def _term(self, tensor: Tensor, depth_left: int) -> Term | Operand:
        maker = self.rewriter.private_maker(tensor)
        if maker and depth_left and tensor.shape == self.shape and _is_formula(maker):
            return self._step(maker, depth_left)
        seen = Seen(tensor, Walk.broadcast(tensor.shape, self.shape))
        seen = self.rewriter.source(seen, lambda walk: walk.stride(-1) in (0, 1)) or seen
        self.passed += seen.passed
        self.inputs += [seen.tensor] * (seen.tensor not in self.inputs)
        return Operand(self.inputs.index(seen.tensor), seen.walk)
