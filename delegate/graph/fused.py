"""The parameters of nodes that the passes put in place of several others."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from delegate.graph.params import Params
from delegate.graph.tensor import Shape
from delegate.graph.walk import Walk

ATTENTION, BY_ROWS, FORMULA = "attention", "by rows", "formula"


class Operand(NamedTuple):
    """One of the node's inputs, seen through a view."""

    position: int
    walk: Walk


class Mask(NamedTuple):
    """A mask on attention's scores.

    Floats, times `factor`, are added to the scores. Booleans choose a score or `factor`.
    """

    operand: Operand  # as [group, row, key]
    factor: float
    keeps: bool = True  # the boolean that chooses the score


@dataclass(repr=False, eq=False)
class AttentionParams(Params):
    """The operands and scalars of fused attention.

    result = softmax(masks(cap * tanh(scale * queries . keys))) . values
    """

    sizes: tuple[int, int, int, int, int]  # groups, rows, keys, depth, and the values' depth
    queries: Operand  # as [group, row, depth]
    keys: Operand  # as [group, key, depth]
    values: Operand
    result: Walk
    scale: float
    cap: float | None  # with none, there is no tanh
    masks: tuple[Mask, ...]


class Term(NamedTuple):
    """One of the node's inner nodes, and what stands for each of that one's inputs."""

    number: int
    operands: tuple[Term | Operand, ...]


@dataclass(repr=False, eq=False)
class FormulaParams(Params):
    """Elementwise nodes fused with the views that they read, in one or more pieces.

    Each piece has the shape, and goes to a view of the output.
    """

    shape: Shape
    pieces: tuple[tuple[Term | Operand, Walk], ...]
