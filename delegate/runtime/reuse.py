"""What the process keeps of a model that it opens again and again, as for each request.

A graph's constants are normally views of its interpreter's memory, so all that is made from them
ends with that interpreter. A subgraph that keeps coming back gets its own copy of them. Its nodes,
its claim and its compiled programs then serve the next interpreter too.
"""

import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from delegate.graph import Array, Node, Shape
from delegate.options import Options
from delegate.partition.claim import Claim
from delegate.process import forking
from delegate.runtime.variants import MAX_PLANS, Variant

MOST_BYTES = 64 << 20  # of all that is kept
MOST_SUBGRAPHS = 32
# A program may well open a model twice, to look at it and then to run it.
RETURNS_BEFORE_KEEPING = 2

Memory = dict[int | str, int]  # sizes in bytes, each under a name that all who share it use


class _Spare(NamedTuple):
    """A variant that is compiled, and in no session."""

    key: Hashable
    variant: Variant
    memory: Memory


class Known:
    """A subgraph that the process has been offered, and whatever is kept of it."""

    def __init__(self) -> None:
        self.has_ended = False  # whether an interpreter of it has gone since it was last offered
        self.returns = 0  # how often it was offered after that
        self.nodes: Sequence[Node] = ()
        self.constants: Mapping[int, bytes] = {}  # by tensor; the nodes' data are views of these
        self.claim: tuple[Options, Claim] | None = None  # the latest
        self.spares: list[_Spare] = []
        self._memory: Memory = {}  # of the constants, and of those that the claim has folded

    @property
    def is_worth_keeping(self) -> bool:
        return self.returns >= RETURNS_BEFORE_KEEPING

    @property
    def nbytes(self) -> int:
        parts = self._memory, *(each.memory for each in self.spares)
        return sum({name: size for part in parts for name, size in part.items()}.values())

    def keep(self, nodes: Sequence[Node], constants: Mapping[int, bytes]) -> None:
        """Keeps the nodes, unless another thread has just kept its own."""
        with _lock:
            if not self.nodes:
                self.constants, self.nodes = constants, nodes
                self._count(nodes)

    def keep_claim(self, options: Options, claim: Claim) -> None:
        with _lock:
            self.claim = options, claim
            self._count([*self.nodes, *itertools.chain(*claim.nodes.values())])

    def _count(self, nodes: Sequence[Node]) -> None:
        self._memory = {id(x): len(x) for x in self.constants.values()} | _memory_of(nodes)
        _trim()


class Spares:
    """The compiled variants that earlier sessions have left, of one partition with one setting."""

    def __init__(self, known: Known, key: Hashable) -> None:
        self._known, self._key = known, key

    def take(self, shapes: Sequence[Shape], fixed: Mapping[int, Array]) -> Variant | None:
        with _lock:
            for at, (key, variant, _) in enumerate(self._known.spares):
                if key == self._key and variant.suits(shapes, fixed):
                    del self._known.spares[at]
                    variant.calls = 0
                    return variant
        return None

    def give(self, variant: Variant) -> None:
        """Keeps a variant for a later session, or else releases it."""
        executor = variant.executor
        assert executor
        own: Memory = dict([(id(executor), executor.memory_bytes), *executor.weight_bytes.items()])
        with _lock:
            spares = self._known.spares
            spares.append(_Spare(self._key, variant, own | _memory_of(variant.graph.nodes)))
            most = MAX_PLANS if self._known in _known.values() else 0
            while spares and (len(spares) > most or self._known.nbytes > MOST_BYTES):
                spares.pop(0).variant.release()
            _trim()


_known: dict[bytes, Known] = {}  # by outline, with the latest last
_lock = forking.renewed_lock()


def offered(outline: bytes) -> Known:
    """Records that a subgraph has been offered, and gives what is known of it."""
    with _lock:
        known = _known[outline] = _known.pop(outline, Known())
        known.returns, known.has_ended = known.returns + known.has_ended, False
        if len(_known) > MOST_SUBGRAPHS:
            forget(next(iter(_known)))
        return known


def owner_of(nodes: Sequence[Node]) -> Known | None:
    """The kept subgraph that has those very nodes."""
    with _lock:
        return next((each for each in _known.values() if nodes and each.nodes is nodes), None)


def forget(outline: bytes) -> None:
    with _lock:
        spares = _known.pop(outline, Known()).spares
        while spares:
            spares.pop().variant.release()


def _memory_of(nodes: Sequence[Node]) -> Memory:
    """The memory that the nodes' constants keep alive."""
    memory: Memory = {}
    for tensor in (x for node in nodes for x in (*node.present_inputs, *node.outputs)):
        owner: Any = tensor.data
        while getattr(owner, "base", None) is not None:
            owner = owner.base
        if owner is not None:
            memory[id(owner)] = len(owner) if isinstance(owner, bytes) else owner.nbytes
    return memory


def _trim() -> None:
    while sum(each.nbytes for each in _known.values()) > MOST_BYTES:
        forget(next(iter(_known)))
