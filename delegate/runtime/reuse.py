"""What the process keeps of a model that it opens again and again, as for each request.

A graph's constants are normally views of its interpreter's memory, so all that is made from them
ends with that interpreter. A subgraph that keeps coming back gets its own copy of them. Its nodes,
its claim and its compiled programs then serve the next interpreter too.
"""

from collections.abc import Hashable, Mapping, Sequence

from delegate.graph import Array, Node, Shape
from delegate.options import Options
from delegate.partition.claim import Claim
from delegate.process import forking
from delegate.runtime.variants import MAX_PLANS, Variant

MOST_BYTES = 64 << 20  # of all that is kept
MOST_SUBGRAPHS = 32
RETURNS_BEFORE_KEEPING = (
    2  # a program may well open a model twice, to look at it and then to run it
)


class Known:
    """A subgraph that the process has been offered, and whatever is kept of it."""

    def __init__(self) -> None:
        self.has_ended = False  # whether an interpreter of it has gone since it was last offered
        self.returns = 0  # how often it was offered after that
        self.nodes: Sequence[Node] = ()
        self.constants: Mapping[int, bytes] = {}  # by tensor; the nodes' data are views of these
        self.claims: dict[Options, Claim] = {}
        self.spares: list[tuple[Hashable, Variant]] = []  # compiled, and in no session

    @property
    def is_worth_keeping(self) -> bool:
        return self.returns >= RETURNS_BEFORE_KEEPING

    @property
    def nbytes(self) -> int:
        executors = [x.executor for _, x in self.spares if x.executor]
        weights = dict(pair for each in executors for pair in each.weight_bytes.items())
        own = sum(each.memory_bytes for each in executors)
        return sum(map(len, self.constants.values())) + sum(weights.values()) + own

    def keep(self, nodes: Sequence[Node], constants: Mapping[int, bytes]) -> None:
        """Keeps the nodes, unless another thread has just kept its own."""
        with _lock:
            if not self.nodes:
                self.constants, self.nodes = constants, nodes
                _trim()


class Spares:
    """The compiled variants that earlier sessions have left, of one partition with one setting."""

    def __init__(self, known: Known, key: Hashable) -> None:
        self._known, self._key = known, key

    def take(self, shapes: Sequence[Shape], fixed: Mapping[int, Array]) -> Variant | None:
        with _lock:
            for at, (key, variant) in enumerate(self._known.spares):
                if key == self._key and variant.suits(shapes, fixed):
                    del self._known.spares[at]
                    variant.calls = 0
                    return variant
        return None

    def give(self, variant: Variant) -> None:
        """Keeps a variant for a later session, or else releases it."""
        with _lock:
            spares = self._known.spares
            spares.append((self._key, variant))
            most = MAX_PLANS if self._known in _known.values() else 0
            while spares and (len(spares) > most or self._known.nbytes > MOST_BYTES):
                spares.pop(0)[1].release()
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
            spares.pop()[1].release()


def _trim() -> None:
    while sum(each.nbytes for each in _known.values()) > MOST_BYTES:
        forget(next(iter(_known)))
