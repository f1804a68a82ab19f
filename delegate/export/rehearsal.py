"""Rehearses a model in the stock interpreter, to learn its partitions and the shapes they get.

A library cannot compile, so it leaves any node whose shapes no rehearsal can foresee.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from delegate import ops
from delegate.compiler.shaping import shaping_inputs
from delegate.errors import InputError
from delegate.export.entries import Entry, Shapes
from delegate.export.outline import Outline
from delegate.graph import Array, Graph, Node, Shape
from delegate.measuring import interpreters
from delegate.options import Options
from delegate.partition.claim import Claim, Offer, Preview, Subset, claim_nodes, with_bodies
from delegate.partition.resources import Resources
from delegate.partition.survey import survey
from delegate.runtime.executors.base import Outputs
from delegate.runtime.session import FastPath
from delegate.runtime.variants import Values, Variant
from delegate.tflite import capi
from delegate.tflite.bridge import create_native_delegate
from delegate.tflite.siblings import Siblings
from delegate.tflite.subgraph import Subgraph

Reasons = dict[tuple[int, int], str]  # for leaving nodes, by their subgraph and their index

NOT_ASKED_FOR = "its signature is not exported"
AFTER_DATA = "an input's shape depends on data, and a library cannot compile for it"
NEVER_REACHED = "its shapes follow from a node that cannot be run ahead of time"


class Call(NamedTuple):
    """The shapes of a partition's inputs, and the values of those that decide a shape."""

    shapes: Shapes
    values: Values


class Understudy:
    """Stands in for a partition's session. It gives the right shapes, and computes nothing."""

    def __init__(self, graph: Graph, subset: Subset) -> None:
        self.graph, self.subset = graph, subset
        self.calls: dict[Shapes, Call] = {}  # by the shapes of the entry's own inputs
        self.latest: Call | None = None
        self.output_shapes: list[Shape] = []
        self.has_late_outputs = self.is_ever_late = False
        self.fast_path: FastPath | None = None
        self._shaping_inputs = shaping_inputs(graph)
        self._constants: list[Array | None] = []

    @property
    def needs_input_values(self) -> bool:
        return bool(self._shaping_inputs)

    def prepare(self, shapes: Sequence[Shape], values: Sequence[Array] = ()) -> None:
        call = Call(tuple(shapes), {at: values[at].copy() for at in self._shaping_inputs})
        variant = Variant(self.graph, *call)
        self.output_shapes = [each.shape for each in variant.outputs]
        self._constants = [each.data for each in variant.outputs]
        self.latest, self.has_late_outputs = call, variant.has_late_outputs
        self.is_ever_late |= self.has_late_outputs

    def compile(self) -> None:
        """Compiles nothing, as that waits until all the shapes are known."""

    def run(self, inputs: Sequence[Array], outputs: Outputs, may_compile: bool) -> None:
        """Gives what follows from shapes, as later shapes may follow from it, and else zeros."""
        for output, constant in zip(outputs, self._constants, strict=True):
            output[...] = 0 if constant is None else constant

    def close(self) -> None:
        """Has nothing to free."""


@dataclass
class Part:
    """What we take of one entry's subgraph."""

    entry: Entry
    claim: Claim
    partitions: list[Understudy] = field(default_factory=list)


class Rehearsal:
    """A delegate that claims the nodes of some entries, apart from those that are to be left."""

    def __init__(
        self, content: bytes, entries: Sequence[Entry], left: Reasons, is_standalone: bool
    ) -> None:
        self.parts: dict[int, Part] = {}  # by subgraph
        self.numbers: dict[int, int] = {}  # of the subgraphs, by their handles
        self.warnings: list[str] = []
        self._content, self._left, self._is_standalone = content, left, is_standalone
        self._entries = {entry.subgraph: entry for entry in entries}
        self._dynamic: set[tuple[int, int]] = set()  # tensors whose shapes waited for a call
        self._outline: Outline | None = None
        # It has its own copy of a constant that is not aligned in the file, so it has to live on.
        self._interpreter = interpreters.parse(content, delegates=[self], xnnpack=False)
        for handle, number in self.numbers.items():
            if number in self.parts:
                self._rehearse(self.parts[number], Subgraph(handle))

    @property
    def outline(self) -> Outline:
        if self._outline is None:
            raise InputError("the interpreter offers no part of this model to a delegate")
        return self._outline

    def unforeseeable(self) -> Reasons:
        """The nodes that were claimed, and whose shapes the rehearsal could not foresee."""
        return {
            (number, index): reason
            for number, part in self.parts.items()
            for index, reason in self._unforeseeable_in(number, part)
        }

    # The interpreter calls the next four.

    def _get_native_delegate_pointer(self) -> int:
        return create_native_delegate(self)

    def survey(self, subgraphs: Sequence[tuple[Graph, Preview]]) -> Resources:
        called = {x.handle for graph, _ in subgraphs for node in graph.nodes for x in node.bodies}

        def marked(number: int, graph: Graph) -> Graph:
            # The app can still run another signature, on the interpreter's own variables.
            is_other = not (
                number in self._entries or graph.handle in called or self._is_standalone
            )
            return replace(graph, nodes=self._marked(number, graph.nodes, NOT_ASKED_FOR * is_other))

        return survey([(marked(at, x), y) for at, (x, y) in enumerate(subgraphs)], Options())

    def claim(self, offer: Offer) -> Claim:
        if self._outline is None:
            siblings = Siblings(Subgraph(offer.handle))
            self.numbers = {handle: at for at, handle in enumerate(siblings.addresses())}
            self._outline = Outline(self._content, siblings)
        if (number := self.numbers[offer.handle]) not in self._entries:
            return Claim([], {}, {}, set())
        nodes = self._marked(number, offer.nodes)
        claim = claim_nodes(nodes, Options(backend="cpu"), offer.preview, offer.resources)
        claim.check_variables()
        self.parts[number] = Part(self._entries[number], claim)
        return claim

    def open_session(
        self, subgraph: int, claim: Claim, subset: Subset, graph: Graph, threads: int
    ) -> Understudy:
        self.parts[self.numbers[subgraph]].partitions.append(found := Understudy(graph, subset))
        return found

    def _marked(self, number: int, nodes: Sequence[Node], otherwise: str = "") -> tuple[Node, ...]:
        reasons = (self._left.get((number, node.index), otherwise) for node in nodes)
        return tuple(replace(x, fault=y) if y else x for x, y in zip(nodes, reasons, strict=True))

    def _rehearse(self, part: Part, subgraph: Subgraph) -> None:
        entry = part.entry
        view, samples = interpreters.view_of(self._interpreter, entry.signature), entry.samples()
        failures = {}
        for shapes in dict.fromkeys([entry.stored, *samples]):
            for partition in part.partitions:
                partition.latest = None
            if failure := self._try(view, part, shapes):
                failures[shapes] = failure
                continue
            for partition in part.partitions:
                if partition.latest:
                    partition.calls[shapes] = partition.latest
            tensors = map(subgraph.tensor, range(subgraph.tensor_count))
            kinds = enumerate(tensor.allocation_type for tensor in tensors)
            self._dynamic |= {
                (entry.subgraph, at) for at, x in kinds if x == capi.DYNAMIC_ALLOCATION
            }
        if failures.keys() >= {*samples}:
            listed = [*map(list, samples[0])]
            hint = "; give its inputs' shapes with --shape" * (samples == [entry.stored])
            raise InputError(f"the model does not run on {listed}: {failures[samples[0]]}{hint}")
        for end in filter(failures.__contains__, (entry.lows, entry.highs)):
            self.warnings.append(f"the model does not run on {[*map(list, end)]}: {failures[end]}")

    def _try(self, view: Any, part: Part, shapes: Shapes) -> str | None:
        """Brings some shapes to each partition that they can reach, or says why they are wrong."""
        try:
            for index, shape in zip(part.entry.indices, shapes, strict=True):
                view.resize_tensor_input(index, shape)
            view.allocate_tensors()
        except (RuntimeError, ValueError) as error:
            # The app may have an op that this interpreter lacks.
            is_missing = "unresolved custom op" in str(error) or interpreters.explanation(error)
            return None if is_missing else " ".join(str(error).split())
        # A loop that is left might never end on made-up values.
        left = (node for node in part.claim.everything if node.index in part.claim.reasons)
        loops = (node for node in with_bodies(left) if node.op in ("WHILE", "STABLEHLO_WHILE"))
        if not all(each.latest for each in part.partitions) and not any(loops):
            try:
                interpreters.infer(view, interpreters.seeded_inputs(view.get_input_details()))
            except (RuntimeError, ValueError):  # the partitions that were not reached will be left
                return None
        return None

    def _unforeseeable_in(self, number: int, part: Part) -> Iterator[tuple[int, str]]:
        owners = {index: each for each in part.partitions for index in each.subset.nodes}
        late = {x.index: y for y in part.partitions if y.is_ever_late for x in y.graph.outputs}
        varying: set[int] = set()
        for node in part.claim.everything:
            owner, outputs = owners.get(node.index), {tensor.index for tensor in node.outputs}
            inputs = [tensor.index for tensor in node.present_inputs]
            if any(x in varying or late.get(x, owner) is not owner for x in inputs):
                varying |= outputs
                if owner:
                    yield node.index, AFTER_DATA
            elif owner and not owner.calls:
                yield node.index, NEVER_REACHED
            elif not owner and (node.bodies or node.op not in ops.REGISTRY):
                varying |= {index for index in outputs if (number, index) in self._dynamic}


def rehearse(content: bytes, entries: Sequence[Entry], is_standalone: bool) -> Rehearsal:
    """Rehearses a model until every node that is claimed has shapes that can be foreseen."""
    left: Reasons = {}
    while True:
        rehearsal = Rehearsal(content, entries, left, is_standalone)
        if not (more := rehearsal.unforeseeable()):
            return rehearsal
        left |= more
