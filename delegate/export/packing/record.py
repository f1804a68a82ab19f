"""The record of where each constant came from, while a model is read and compiled."""

from __future__ import annotations

import bisect
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from delegate.executable.weights import Blob, digest_of
from delegate.graph import Array, Shape
from delegate.graph.provenance import Parameter, Rearrangement, Step, memory_order

DEEPEST = 24  # steps, one upon another. A model can chain any number, and a stack is finite.


@dataclass(frozen=True, eq=False)
class Derivation:
    """How the bytes of one array were made. It keeps neither them nor those of its inputs."""

    step: Step
    nbytes: int
    inputs: tuple[View, ...] = ()
    parameters: tuple[Parameter, ...] = ()
    how: Rearrangement | None = None  # of a gather
    depth: int = 0


class View(NamedTuple):
    """Where an array's elements lie among the bytes of a derivation."""

    of: Derivation
    offset: int
    shape: Shape
    strides: tuple[int, ...]
    itemsize: int


class Part(NamedTuple):
    nbytes: int
    view: View | None  # None if nothing is known of it


class Record:
    """The recorder for one model's file. See graph/provenance.py."""

    def __init__(self, file: Array) -> None:
        self._starts: list[int] = []  # the addresses of the arrays that are known, in order
        self._known: list[tuple[weakref.ref[Array], Derivation]] = []
        self._pools: dict[str, list[Part]] = {}  # by the digest of their content
        self._remember(file, Derivation(Step.SOURCE, file.nbytes))

    def derived(
        self, result: Array, step: Step, inputs: Sequence[Array], *parameters: Parameter
    ) -> Array:
        return self._noted(result, step, inputs, parameters)

    def rearranged(self, result: Array, data: Array, how: Rearrangement) -> Array:
        if not isinstance(result, np.ndarray) or np.may_share_memory(result, data):
            return result
        order = memory_order(result)
        lying = result.transpose(order)
        noted = self._noted(lying, Step.GATHER, [data], (), lambda x: how(x).transpose(order))
        return noted.transpose(np.argsort(order))

    def pooled(self, content: Blob, parts: Sequence[Blob]) -> None:
        views = [Part(len(x), self.view_of(np.frombuffer(x, np.uint8))) for x in parts]
        self._pools.setdefault(digest_of([content]), views)

    def parts_of(self, digest: str) -> list[Part] | None:
        """The parts that were pooled into the content with that digest."""
        return self._pools.get(digest)

    def view_of(self, array: Array) -> View | None:
        """Where an array lies in the file or in a derived array, if it does."""
        address = _address(array)
        number = bisect.bisect_right(self._starts, address) - 1
        if number < 0 or not array.size:
            return None
        owner, derivation = self._known[number]
        offset = address - self._starts[number]
        if owner() is None or offset >= derivation.nbytes:
            return None
        return View(derivation, offset, array.shape, array.strides, array.itemsize)

    def _noted(
        self,
        result: Array,
        step: Step,
        inputs: Sequence[Array],
        parameters: tuple[Parameter, ...],
        how: Rearrangement | None = None,
    ) -> Array:
        if not isinstance(result, np.ndarray) or not result.size or result.dtype.hasobject:
            return result
        views = tuple(self.view_of(each) or _literal(each) for each in inputs)
        depth = 1 + max(each.of.depth for each in views)
        if depth > DEEPEST:
            return result
        # Its memory is known only for as long as the array that owns it lives.
        owner = result if result.base is None else result.base
        owns_all = isinstance(owner, np.ndarray) and owner.flags.owndata
        if not (owns_all and owner.nbytes == result.nbytes and result.flags.c_contiguous):
            owner = result = result.copy()
        self._remember(owner, Derivation(step, result.nbytes, views, parameters, how, depth))
        return result

    def _remember(self, owner: Array, derivation: Derivation) -> None:
        start = _address(owner)
        # Whatever else started in this memory is dead.
        first, end = (bisect.bisect_left(self._starts, x) for x in (start, start + owner.nbytes))
        self._starts[first:end] = [start]
        self._known[first:end] = [(weakref.ref(owner), derivation)]


def _address(array: Array) -> int:
    address: int = array.__array_interface__["data"][0]
    return address


def _literal(array: Array) -> View:
    """A view of a copy of an array that nothing is known of."""
    copy = array.copy()
    derivation = Derivation(Step.LITERAL, copy.nbytes, (), (copy.tobytes(),))
    return View(derivation, 0, copy.shape, copy.strides, copy.itemsize)
