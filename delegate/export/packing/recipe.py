"""A recipe says how to make some bytes from a model's file. NumPy follows one here, as C does."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from delegate.export.packing import gathers
from delegate.graph import Array, derive
from delegate.graph.provenance import TYPES, Parameter, Step


class Recipe(NamedTuple):
    """One step, with the recipes for its inputs. A source's parameter is its offset in the file."""

    step: Step
    nbytes: int
    inputs: tuple[Recipe, ...] = ()
    parameters: tuple[Parameter, ...] = ()

    @classmethod
    def literal(cls, content: bytes) -> Recipe:
        return cls(Step.LITERAL, len(content), (), (content,))

    @property
    def numbers(self) -> list[int]:
        return [each for each in self.parameters if isinstance(each, int)]

    @property
    def tables(self) -> list[bytes]:
        return [each for each in self.parameters if isinstance(each, bytes)]


class UnfitError(Exception):
    """Raised for a recipe that may not give the same bytes everywhere, or that cannot be made."""


def follow(recipe: Recipe, file: Array) -> Array:
    """The bytes that a recipe gives. This is the reference for library/packing.c."""
    with np.errstate(all="ignore"):
        result = _result(recipe, [follow(each, file) for each in recipe.inputs], file)
    # Processors do not agree on the bits of a NaN that arithmetic has made or passed on.
    if result.dtype.kind == "f" and np.isnan(result).any():
        raise UnfitError("it computes a NaN")
    if result.nbytes != recipe.nbytes:
        raise UnfitError("its size is not that of its result")
    return np.ascontiguousarray(result).reshape(-1).view(np.uint8)


def _result(recipe: Recipe, inputs: list[Array], file: Array) -> Array:
    step, numbers, tables = recipe.step, recipe.numbers, recipe.tables
    match step:
        case Step.LITERAL:
            return np.frombuffer(tables[0], np.uint8)
        case Step.SOURCE:
            return file[numbers[0] :][: recipe.nbytes]
        case Step.FILL:
            return np.full(recipe.nbytes, numbers[0], np.uint8)
        case Step.JOIN:
            return np.concatenate(inputs)
        case Step.GATHER:
            return gathers.Gather.from_parameters(recipe.parameters).of(inputs[0])
        case Step.INSERT:
            before, count, after, byte = numbers
            return derive.inserted(inputs[0].reshape(-1, before + after), 1, before, count, byte)
        case Step.SCATTER:
            return _scattered(inputs[0], numbers[0], tables[0], recipe.nbytes)
        case Step.CONVERT:
            return _converted(inputs[0], TYPES[numbers[0]], TYPES[numbers[1]], numbers[2])
        case Step.RIFFLE:
            return derive.riffled(inputs[0].view(np.uint32))
        case Step.FLIP:
            return derive.flipped(inputs[0].view(np.uint32), numbers[0])
        case Step.SUBTRACT | Step.MULTIPLY | Step.DIVIDE:
            operands = np.frombuffer(tables[0], np.float32)[:, None]
            data = inputs[0].view(np.float32).reshape(-1, len(operands), numbers[0])
            return derive.by_channel(derive.BY_CHANNEL[step], data, operands)
        case Step.SUM:
            dtype, (run, zero, factor) = TYPES[numbers[0]], numbers[1:]
            data = derive.unpacked(inputs[0], dtype) if dtype == "int4" else inputs[0].view(dtype)
            return derive.summed(data.reshape(-1, run), (1,), zero, factor)
        case Step.WINOGRAD:
            filters = inputs[0].view(np.float32).reshape(-1, derive.TAPS, derive.TAPS, numbers[0])
            return derive.winograd_filters(filters, np.frombuffer(tables[0], np.float32))
        case Step.COMPRESS:
            rows, run, stride = numbers
            return derive.compressed(inputs[0].view(np.float32).reshape(-1, rows, run), stride)


def _scattered(values: Array, block: int, bits: bytes, nbytes: int) -> Array:
    dense = np.zeros((nbytes // block, block), np.uint8)
    positions = np.flatnonzero(np.unpackbits(np.frombuffer(bits, np.uint8), bitorder="little"))
    if len(positions) * block != len(values):
        raise UnfitError("two of its values have one position")
    dense[positions] = values.reshape(-1, block)
    return dense


def _converted(data: Array, source: str, target: str, zero: int) -> Array:
    if source in derive.SUB_BYTE:
        return derive.unpacked(data, source)
    if target in derive.SUB_BYTE:
        return derive.packed(data, target)
    return derive.converted(data.view(source), target, zero)
