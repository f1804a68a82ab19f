"""Finds attention, and makes it one node, which runs as flash attention.

It looks for a product, its scaling and masks, a softmax, and another product. The node reads its
operands where they first lay, so splitting, transposing and repeating heads costs nothing. A
composite is found too, by its decomposition.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from delegate import ops
from delegate.compiler.passes.rewriter import (
    RESHAPES,
    Rewriter,
    Seen,
    bindings_of,
    is_plain,
    scalar_of,
    scaling,
)
from delegate.graph import Graph, Node, Tensor
from delegate.graph.fused import ATTENTION, AttentionParams, Mask, Operand
from delegate.graph.params import MatmulParams, SoftmaxParams
from delegate.graph.walk import Walk
from delegate.ops.fused import can_attend
from delegate.ops.linear.dense import BatchMatmul
from delegate.targets.target import Target

HIGHEST_FILL = -1e4  # that a boolean mask may put in place of a score
LONGEST_CHAIN = 16  # of nodes between the first product and the softmax

Link = tuple[Node, Tensor]  # a node, and which of its inputs has the scores


def fuse_attention(graph: Graph, target: Target, free_bindings: Callable[[Graph], int]) -> Graph:
    softmaxes = [node for node in graph.nodes if node.op == "SOFTMAX" and is_plain(node)]
    if not softmaxes:
        return graph
    rewriter = Rewriter(graph)
    for softmax in softmaxes:
        match = _Match(rewriter)
        node = match.around(softmax)
        fits = node and bindings_of(node) <= free_bindings(Graph((node,), (), ()))
        if node and fits and can_attend(target, node.params_as(AttentionParams)):
            rewriter.put(node, match.old, match.passed)
    return rewriter.result()


def _is_product(node: Node) -> bool:
    if node.op != "BATCH_MATMUL" or node.params_as(MatmulParams).adj_x:
        return False
    return is_plain(node) and all(x.dtype == "float32" and x.size for x in node.present_inputs)


def _sizes(product: Node) -> tuple[int, int, int, int]:
    """A product's groups, rows, depth and columns."""
    op = ops.lookup(product)
    assert isinstance(op, BatchMatmul)
    return math.prod(product.output.shape[:-2]), *op.sizes(product)


def _is_unbroken(walk: Walk) -> bool:
    return walk.stride(2) == 1


def _is_regular(walk: Walk) -> bool:
    return walk.stride(1) is not None and walk.stride(2) is not None


@dataclass
class _Match:
    rewriter: Rewriter
    old: list[Node] = field(default_factory=list)
    passed: list[Node] = field(default_factory=list)
    inputs: list[Tensor] = field(default_factory=list)
    masks: list[Mask] = field(default_factory=list)
    scale: float = 1.0
    cap: float | None = None

    def around(self, softmax: Node) -> Node | None:
        found, after = self._scores(softmax.input(0), LONGEST_CHAIN), [softmax]
        while (second := self.rewriter.only_reader(after[-1].output)) and second.op in RESHAPES:
            after.append(second)
        if not (found and second and _is_product(second)):
            return None
        (first, links), weights = found, after[-1].output
        (groups, rows, depth, keys), (*outer, value_depth) = _sizes(first), _sizes(second)
        alone = second.inputs.count(weights) == 1 and second.input(0) is weights
        if not alone or outer != [groups, rows, keys] or softmax.output.shape[-1] != keys:
            return None
        operands = [
            self._matrices(first, 0, False, _is_unbroken),
            self._matrices(first, 1, not first.params_as(MatmulParams).adj_y, _is_regular),
            self._matrices(
                second, 1, second.params_as(MatmulParams).adj_y, _is_regular, scales=False
            ),
        ]
        followed = all(self._follow(*link, (groups, rows, keys)) for link in links)
        if not (followed and self._multiply(softmax.params_as(SoftmaxParams).beta)):
            return None
        if not (operands[0] and operands[1] and operands[2]):
            return None
        dense = Walk.dense((groups, rows, value_depth))
        output, (result,), moves = self.rewriter.sink(second.output, [dense])
        self.old = [first, *(node for node, _ in links), *after, second, *moves]
        sizes = groups, rows, keys, depth, value_depth
        views = operands[0], operands[1], operands[2], result
        params = AttentionParams(sizes, *views, self.scale, self.cap, tuple(self.masks))
        inner = tuple(x for x in self.old if x.op not in RESHAPES and x not in moves)
        return Node(softmax.index, ATTENTION, tuple(self.inputs), (output,), params, inner=inner)

    def _scores(self, tensor: Tensor, depth_left: int) -> tuple[Node, list[Link]] | None:
        """The product that a tensor comes from, and the nodes after that."""
        maker = self.rewriter.private_maker(tensor)
        if not (maker and depth_left and is_plain(maker)):
            return None
        if _is_product(maker):
            return maker, []
        if maker.op in (*RESHAPES, "MUL", "DIV", "TANH", "ADD", "SUB", "SELECT", "SELECT_V2"):
            for each in maker.present_inputs:
                whole = each.size == tensor.size and maker.inputs.count(each) == 1
                if whole and (found := self._scores(each, depth_left - 1)):
                    return found[0], [*found[1], (maker, each)]
        return None

    def _matrices(
        self,
        product: Node,
        position: int,
        turned: bool,
        suits: Callable[[Walk], bool],
        scales: bool = True,
    ) -> Operand | None:
        tensor, batch = product.input(position), product.output.shape[:-2]
        walk = Walk.broadcast(tensor.shape, (*batch, *tensor.shape[-2:]))
        axes = walk.axes[-2:][:: -1 if turned else 1]
        seen = Seen(tensor, Walk((sum(walk.axes[:-2], ()), *axes)))
        found = self.rewriter.source(seen, suits, scales)
        return found and self._operand(found)

    def _operand(self, seen: Seen) -> Operand:
        self.inputs.append(seen.tensor)
        self.passed += seen.passed
        self.scale *= seen.scale
        return Operand(len(self.inputs) - 1, seen.walk)

    def _multiply(self, factor: float) -> bool:
        if self.cap is None:
            self.scale *= factor
        else:
            self.cap *= factor
        self.masks = [mask._replace(factor=mask.factor * factor) for mask in self.masks]
        return not self.masks or factor > 0

    def _follow(self, node: Node, scores: Tensor, shape: tuple[int, int, int]) -> bool:
        """Takes in what a node does to the scores, if a kernel can."""
        if node.op in ("MUL", "DIV"):
            scaled = scaling(node)
            return scaled is not None and self._multiply(scaled[1])
        if node.op == "TANH":
            first, self.cap = self.cap is None, 1.0
            return first and not self.masks
        if node.op in RESHAPES:
            return True
        tensor, *others = (each for each in node.present_inputs if each is not scores)
        position = node.inputs.index(scores)
        factor = scalar_of(others[0]) if others else -1.0 if node.op == "SUB" else 1.0
        if (
            factor is None
            or (others and not factor <= HIGHEST_FILL)
            or (node.op, position) == ("SUB", 1)
        ):
            return False
        if not others and tensor.data is not None and not tensor.data.any():
            return True
        walk = Walk.broadcast(tensor.shape, node.output.shape).reshaped(shape)
        if not (found := walk and self.rewriter.source(Seen(tensor, walk), _is_unbroken)):
            return False
        self.masks.append(Mask(self._operand(found), factor, keeps=position == 1))
        return True
