"""One delegate's state: its device, and the subgraphs and sessions that it has been given."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import islice

from delegate.compiler.debugging import NO_DEBUGGING, Debugging
from delegate.errors import DeviceError
from delegate.graph import Graph
from delegate.lowering.float16.policy import FULL_PRECISION, Precision
from delegate.options import InferencePreference, Options
from delegate.partition.claim import (
    OFFER_AGAIN,
    Claim,
    Offer,
    Preview,
    Subset,
    claim_nodes,
    kept_tensors,
)
from delegate.partition.resources import Resources, uses_in
from delegate.partition.survey import survey
from delegate.process import forking, interrupts
from delegate.report import LeftNode, Partition, Report, SubgraphReport
from delegate.runtime import reuse
from delegate.runtime.cache import Cache
from delegate.runtime.executors import Settings
from delegate.runtime.selection import Selector
from delegate.runtime.session import Observer, Session
from delegate.runtime.variants import ShapeHistory

log = logging.getLogger(__name__)

MOST_HISTORIES = 1024
NO_COMPILER = (
    "the interpreter is faster than our NumPy references; pip install llvmlite for compiled kernels"
)


@dataclass
class _Record:
    node_count: int
    left: tuple[LeftNode, ...]
    sessions: list[tuple[Subset, Session]] = field(default_factory=list)
    bodies: dict[int, str | None] = field(default_factory=dict)  # see Claim.verdicts_on_bodies
    caller: int | None = None  # the subgraph whose verdict it follows

    @property
    def is_finished(self) -> bool:
        return bool(self.sessions) and all(session.closed for _, session in self.sessions)

    def report(self) -> SubgraphReport:
        partitions = tuple(_describe(subset, session) for subset, session in self.sessions)
        return SubgraphReport(self.node_count, partitions, self.left)


def _describe(subset: Subset, session: Session) -> Partition:
    info, history = session.placement.candidate.info, session.float16
    floats = "float16" if history and not history.abandoned else "float32"
    is_float = session.main_type == "float32" or (history and history.float32_calls)
    return Partition(
        subset.nodes,
        info.backend,
        info.name,
        session.launches,
        session.memory_bytes,
        precision=floats if is_float else session.main_type,
        float32_tensors=tuple(sorted(history.float32_tensors)) if history else (),
        float32_calls=history.float32_calls if history else 0,
        layers=session.profile(),
    )


def _with_environment(options: Options) -> Options:
    named = os.environ.get("DELEGATE_BACKEND", "").strip()
    try:
        return replace(options, backend=named) if named and not options.forces_backend else options
    except ValueError as error:
        interrupts.reraise(error)
        raise ValueError(f"DELEGATE_BACKEND: {error}") from None


def precision_of(claim: Claim, options: Options) -> Precision:
    storage = claim.float16_precision if options.precision_loss_allowed else FULL_PRECISION
    return replace(storage, dynamic_quantization=options.dynamic_quantization_allowed)


class Claimer:
    """Claims the nodes of each subgraph that is offered, which needs no device."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.has_state = False  # whether a model that it was offered remembers its earlier calls
        self._records: dict[int, _Record] = {}  # by subgraph
        self._lock = forking.renewed_lock()

    def survey(self, subgraphs: Sequence[tuple[Graph, Preview]]) -> Resources:
        return survey(subgraphs, self.options)

    def claim(self, offer: Offer, refusal: str | None = None) -> Claim:
        """Chooses a subgraph's nodes. With a `refusal`, it leaves them all for that reason."""
        everything, (caller, verdict) = offer.nodes, self._verdict_on(offer)
        if caller is not None:
            reasons = {node.index: verdict for node in everything if verdict}
            claim = Claim(everything, {}, reasons, set())
        elif refusal is None:
            claim = self._choose(offer)
        else:
            claim = Claim(everything, {}, {node.index: refusal for node in everything}, set())
        left = tuple(claim.left_nodes())
        log.info("taking %d of %d nodes", len(claim.nodes), len(everything))
        variable = any(x.is_variable for node in everything for x in node.present_inputs)
        with self._lock:
            self.has_state |= variable or bool(uses_in(everything))
            # The interpreter offers a subgraph again after some resizes, and it keeps its place.
            bodies = {} if caller else claim.verdicts_on_bodies()
            self._records[offer.handle] = _Record(len(everything), left, [], bodies, caller)
            live = {at: each for at, each in self._records.items() if not each.is_finished}
            self._records = {at: x for at, x in live.items() if x.caller in (None, *live)}
        return claim

    def _choose(self, offer: Offer) -> Claim:
        known = reuse.owner_of(offer.nodes)
        if known and (kept := known.claim) and kept[0] == self.options:
            return kept[1]
        claim = claim_nodes(offer.nodes, self.options, offer.preview, offer.resources)
        claim.check_variables()
        claim.kept = kept_tensors(offer, claim, self.options.keep_tensors)
        if known:
            known.keep_claim(self.options, claim)
        return claim

    def _verdict_on(self, offer: Offer) -> tuple[int | None, str | None]:
        """Finds a caller that has settled what becomes of a body, and its reason if it is left."""
        with self._lock:
            callers = {at: x.bodies for at, x in self._records.items() if offer.handle in x.bodies}
        # A record outlives its interpreter, and the next may get the same addresses.
        earlier = list(islice(filter(callers.__contains__, offer.earlier()), len(callers)))
        verdicts = {callers[at][offer.handle] for at in earlier}
        if len(verdicts) != 1 or OFFER_AGAIN in verdicts:
            return None, None
        return earlier[0], verdicts.pop()


class Runtime(Claimer):
    """A claimer that runs what it takes, on the device that it selects."""

    def __init__(self, options: Options) -> None:
        self.closed, options = False, _with_environment(options)
        self._debugging = Debugging.from_environment()
        if self._debugging != NO_DEBUGGING:  # a cached program would hide the switches
            options = replace(options, cache_allowed=False)
        super().__init__(options)
        self._selector, self._cache = Selector(options), Cache(options)
        is_watched = options.profiling or options.keep_tensors
        self.reuses_models = self._cache.is_enabled and not is_watched
        self._sessions: list[Session] = []
        self._histories: dict[tuple[int, int], ShapeHistory] = {}

    def claim(self, offer: Offer, refusal: str | None = None) -> Claim:
        if self.closed:
            raise DeviceError("the delegate has been closed")
        with self._lock:
            self._sessions = [session for session in self._sessions if not session.closed]
        compiles = self.options.forces_backend or self._selector.first.runs_kernels
        return super().claim(offer, refusal if compiles else NO_COMPILER)

    def open_session(
        self, subgraph: int, claim: Claim, subset: Subset, graph: Graph, threads: int
    ) -> Session:
        """Starts a partition's session. `threads` is the interpreter's own number."""
        options = self.options
        sustained = options.inference_preference is InferencePreference.SUSTAINED_SPEED
        settings = Settings(
            self._cache,
            threads=options.num_threads or threads,
            precision=precision_of(claim, options),
            tuning=sustained,
            auditions=True,
            profiling=options.profiling,
            debugging=self._debugging,
        )
        known, history = reuse.owner_of(claim.everything), self._history_of(subgraph, graph)
        spares = (
            reuse.Spares(known, (subset, options, threads, self._cache.folder)) if known else None
        )
        session = Session(graph, self._selector, settings, history, spares)
        with self._lock:
            self._records[subgraph].sessions.append((subset, session))
            self._sessions.append(session)
        return session

    def _history_of(self, subgraph: int, graph: Graph) -> ShapeHistory:
        """A partition's shapes so far. Some interpreters make it anew at each resize."""
        # Another model may come to lie at the same address, so the nodes count too.
        weights = (x.shape for y in graph.nodes for x in y.present_inputs if x.data is not None)
        key = subgraph, hash((*((node.index, node.op) for node in graph.nodes), *weights))
        with self._lock:
            if len(self._histories) > MOST_HISTORIES:
                del self._histories[next(iter(self._histories))]
            return self._histories.setdefault(key, ShapeHistory())

    def observe(self, observer: Observer | None) -> None:
        """Shows the observer each call of the partitions that exist now."""
        for session in self._sessions:
            session.observe(observer)

    def report(self) -> Report:
        with self._lock:
            subgraphs = tuple(record.report() for record in self._records.values())
            placed = [each.placement for x in self._records.values() for _, each in x.sessions]
        # AUTO chooses for each partition, and the one with the most work speaks for them all.
        largest = max(placed, key=lambda each: each.work, default=None)
        is_chosen = largest and largest.work >= 0 and self._selector.is_auto
        candidate = largest.candidate if largest and is_chosen else self._selector.first
        return Report(candidate.info, tuple(self._selector.attempts), subgraphs)

    def close(self) -> None:
        with self._lock:
            self.closed = True
            sessions, self._sessions = self._sessions, []
        for session in sessions:
            session.close()
