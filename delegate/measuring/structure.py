"""Lists a model's nodes, as the interpreter offers them to a delegate."""

from collections.abc import Sequence
from dataclasses import dataclass

from delegate.graph import Graph, Node, Tensor
from delegate.measuring import interpreters
from delegate.partition.claim import Claim, Offer, Preview, Subset
from delegate.partition.resources import Resources
from delegate.runtime.session import Session
from delegate.tflite.bridge import create_native_delegate


@dataclass(frozen=True)
class Outline:
    """A node without its data."""

    index: int
    op: str
    inputs: tuple[int, ...]  # the tensors that are not constants
    outputs: tuple[int, ...]
    result: str  # its first output's type and stored shape


def outline(content: bytes, *delegates: object) -> list[list[Outline]]:
    """Lists a model's nodes by subgraph, in the report's order, after any delegates took theirs."""
    reader = _Reader()
    interpreters.parse(content, delegates=[*delegates, reader])
    return reader.subgraphs


class _Reader:
    """A delegate that claims nothing."""

    def __init__(self) -> None:
        self.subgraphs: list[list[Outline]] = []

    def _get_native_delegate_pointer(self) -> int:
        return create_native_delegate(self)

    def survey(self, subgraphs: Sequence[tuple[Graph, Preview]]) -> Resources:
        return Resources()

    def claim(self, offer: Offer) -> Claim:
        self.subgraphs.append(list(map(_outline, offer.nodes)))
        return Claim([], {}, {}, set())

    def open_session(
        self, subgraph: int, claim: Claim, subset: Subset, graph: Graph, threads: int
    ) -> Session:
        raise AssertionError("no node was claimed")


def _outline(node: Node) -> Outline:
    def described(tensor: Tensor) -> str:
        return f"{tensor.dtype} {list(tensor.shape)}"

    inputs = tuple(each.index for each in node.present_inputs if each.data is None)
    outputs = tuple(each.index for each in node.outputs)
    return Outline(node.index, node.op, inputs, outputs, "".join(map(described, node.outputs[:1])))
