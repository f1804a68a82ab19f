"""Compiles a partition's plans: for each level, enough to take every shape that is exported."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from delegate.compiler.compile import CompileOptions, compile
from delegate.compiler.emit import CpuEmitter
from delegate.compiler.generalise import Free
from delegate.compiler.growth import grows
from delegate.compiler.shape_arithmetic import TYPES
from delegate.compiler.tables import with_tables_as_inputs
from delegate.errors import DeviceError, InputError, ModelError, require
from delegate.executable import Executable
from delegate.executable.sizing import Sizing
from delegate.executable.weights import Blob
from delegate.export.entries import Entry
from delegate.export.platforms import Platform
from delegate.export.recipes import RecipeBook
from delegate.export.rehearsal import Call, Understudy
from delegate.graph import Array, Shape, Tensor
from delegate.lowering.float16.policy import Precision
from delegate.runtime.variants import MAX_PLANS, ShapeHistory, Variant, call_key
from delegate.targets.cpu import cpu_target

WORKERS = 4  # that tiles are cut for. Any number of threads can share them.
ANY_EXTENT = 0, sys.maxsize

Bounds = Sequence[tuple[int, int]]  # for each axis


class PlanInput(NamedTuple):
    position: int | None  # among the executable's inputs
    bounds: Bounds
    expected: bytes  # the values that it was compiled for, if they decide a shape


class PlanOutput(NamedTuple):
    position: int | None  # among the executable's outputs, unless it is a constant
    recipe: int | None  # of that constant, unless it is empty
    shape: Shape


@dataclass(frozen=True)
class Plan:
    """An executable whose code and constants lie elsewhere in the library."""

    level: int
    executable: Executable
    recipes: list[int]
    inputs: list[PlanInput]
    tables: list[int]
    outputs: list[PlanOutput]


class _KernelsOnly(CpuEmitter):
    def runtime_library(self, is_resizable: bool) -> Blob:
        return b""


class Kernels:
    """The code of all a library's plans, with each kernel once for each level."""

    def __init__(self, platform: Platform) -> None:
        processors = list(platform.processors.values())
        self.targets = [cpu_target(each, WORKERS) for each in processors]
        self.emitters = list(map(_KernelsOnly, processors))
        self.object_files: dict[bytes, None] = {}
        self.numbers: dict[str, int] = {}  # by symbol

    def take(self, executable: Executable) -> Executable:
        """Keeps an executable's code, and gives it steps that call by the library's numbers."""
        self.object_files |= dict.fromkeys(map(bytes, executable.code))
        numbers = [self.numbers.setdefault(x, len(self.numbers)) for x in executable.symbols]
        steps = [step._replace(function=numbers[step.function]) for step in executable.steps]
        return replace(executable, code=[], symbols=[], steps=steps)


class Planner:
    """The maker of one partition's plans."""

    def __init__(
        self, partition: Understudy, entry: Entry, kernels: Kernels, book: RecipeBook
    ) -> None:
        self._partition, self._entry, self._kernels, self._book = partition, entry, kernels, book
        self._in_range = [partition.calls[x] for x in entry.samples() if x in partition.calls]
        history = ShapeHistory()
        for call in self._in_range:
            history.note(*call, is_first=False)
        free = history.free(partition.graph, *self._in_range[0]) if self._in_range else {}
        self._free = {place: size for place, size in free.items() if history.has_varied(place)}
        self._variants: dict[tuple[int, bool], Variant] = {}

    def plans(self, level: int, precision: Precision) -> list[Plan]:
        """The plans for one level and precision. Those for just one shape come first."""
        stored = self._partition.calls.get(self._entry.stored)
        waiting = [call for call in self._in_range if call is not stored]
        fixed, general = [stored] if stored else [], list[Plan]()
        while waiting and self._free:
            try:
                require(len(general) < MAX_PLANS, f"it would take more than {MAX_PLANS} plans")
                plan, tables = self._compile(waiting[0], self._free, level, precision)
                sizing, shapes = Sizing(plan.executable), [each.shape for each in tables]
                rest = [x for x in waiting if not sizing.start([*x.shapes, *shapes], x.values)]
                require(len(rest) < len(waiting), "its tensors are too large")
            except (DeviceError, ModelError) as error:
                if self._entry.tries_all:  # so each can have a plan of its own
                    break
                raise InputError(f"the shapes {self._entry} cannot be exported: {error}") from None
            general.append(plan)
            waiting = rest
        calls = {call_key(*call): call for call in (*fixed, *waiting)}.values()
        return [*(self._compile(call, None, level, precision)[0] for call in calls), *general]

    def _compile(
        self, call: Call, free: Free | None, level: int, precision: Precision
    ) -> tuple[Plan, list[Array]]:
        if (key := (id(call), bool(free))) not in self._variants:
            self._variants[key] = Variant(self._partition.graph, *call, free)
        variant, book, tables = self._variants[key], self._book, list[Array]()
        graph = variant.graph
        is_readable = all(each.dtype.name in TYPES for each in call.values.values())
        require(is_readable or not graph.origin, "a shape comes in a type that it cannot read")
        # Outputs whose shapes are known late have no memory while the kernels run.
        if zero_copy := not (self._partition.is_ever_late or grows(graph)):
            graph, tables = with_tables_as_inputs(graph, book.lies_in_file)
        emitter, target = self._kernels.emitters[level], self._kernels.targets[level]
        options = CompileOptions(precision, zero_copy, weight_store=book.keep, emitter=emitter)
        executable = compile(graph, target, options)
        tensors = (*executable.input_tensors, *executable.output_tensors)
        require(all(each.pieces == 1 for each in tensors), "an input or an output is too large")
        recipes = [book.add(content) for _, content in executable.constants]
        inputs, outputs = [*self._inputs(variant)], [*self._outputs(variant, executable)]
        executable = self._kernels.take(_without_content(executable))
        sources = list(map(book.add_source, tables))
        return Plan(level, executable, recipes, inputs, sources, outputs), tables

    def _inputs(self, variant: Variant) -> Iterator[PlanInput]:
        entry, positions = self._entry, variant.input_positions
        ranges = dict(zip(entry.indices, map(zip, entry.lows, entry.highs), strict=True))
        for at, (tensor, shape) in enumerate(
            zip(self._partition.graph.inputs, variant.shapes, strict=True)
        ):
            bounds = [(extent, extent) for extent in shape]
            if variant.free:  # the executable's own guards do the rest
                bounds = [*ranges.get(tensor.index, [ANY_EXTENT] * len(shape))]
            value = None if variant.graph.origin else variant.fixed.get(at)
            position = positions.index(at) if at in positions else None
            yield PlanInput(position, bounds, b"" if value is None else value.tobytes())

    def _outputs(self, variant: Variant, executable: Executable) -> Iterator[PlanOutput]:
        computed = enumerate(executable.output_tensors)
        for tensor in variant.outputs:
            if tensor.data is None:
                position, described = next(computed)
                yield PlanOutput(position, None, described.shape)
            else:
                yield PlanOutput(None, self._recipe_of(tensor), tensor.shape)

    def _recipe_of(self, constant: Tensor) -> int | None:
        values = np.broadcast_to(np.asarray(constant.data, constant.dtype), constant.shape)
        return self._book.add(values) if values.size else None


def _without_content(executable: Executable) -> Executable:
    """An executable less what the recipes give, and what only Python reads."""
    inputs, outputs = (
        [each._replace(scales=(), zero_points=(), variable="", first_value=b"") for each in side]
        for side in (executable.input_tensors, executable.output_tensors)
    )
    return replace(
        executable,
        platform="",
        constants=[(place, b"") for place, _ in executable.constants],
        digests=dict.fromkeys(executable.digests, "shared"),
        input_tensors=inputs,
        output_tensors=outputs,
        layers=[],
    )
