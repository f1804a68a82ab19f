"""Compiles a partition's plans: for each level, enough to take every shape that is exported."""

import math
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
from delegate.export import gpus, partitions
from delegate.export.gpus import Archive, Source
from delegate.export.platforms import Platform
from delegate.export.recipes import RecipeBook
from delegate.export.rehearsal import Call, Part, Understudy
from delegate.export.trials import Examiner, Trial
from delegate.gpu_backend import GpuBackend
from delegate.graph import Array, Shape, Tensor
from delegate.lowering.float16.policy import Precision
from delegate.options import Options
from delegate.runtime.runtime import precision_of
from delegate.runtime.variants import MAX_PLANS, ShapeHistory, Variant, call_key
from delegate.targets.cpu import cpu_target
from delegate.targets.target import GpuApi, Target

WORKERS = 4  # that tiles are cut for. Any number of threads can share them.
ANY_EXTENT = 0, sys.maxsize
UNCHECKED = "rounding alone can change its outputs at will, so a wrong GPU may go unnoticed"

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

    executable: Executable
    source: Source | None  # of a GPU's
    recipes: list[int]
    inputs: list[PlanInput]
    tables: list[int]
    outputs: list[PlanOutput]
    trial: int | None = None
    level: int = 0


class Plans(NamedTuple):
    """A partition's plans, with those in float16 ahead of those that they fall back on."""

    plans: list[Plan]
    trials: list[Trial]


class _KernelsOnly(CpuEmitter):
    def runtime_library(self, is_resizable: bool) -> Blob:
        return b""


class Kernels:
    """The code of all a library's plans, with each kernel once for each level.

    A level is a target: one of the processor's instruction levels, or a family of GPU on an API.
    """

    def __init__(self, platform: Platform, backends: Sequence[GpuBackend]) -> None:
        self.levels = platform.processors
        self.choices = {x: gpus.choices_for(platform, x) for x in gpus.APIS if x in backends}
        self.emitters = {cpu_target(x, WORKERS): _KernelsOnly(x) for x in self.levels.values()}
        on_gpus = (each.target for choices in self.choices.values() for each in choices)
        self.targets = [*self.emitters, *dict.fromkeys(on_gpus)]
        self.object_files: dict[bytes, None] = {}
        self.numbers: dict[str, int] = {}  # by symbol
        self.archives = {backend: Archive(backend) for backend in gpus.APIS}
        self._kin: dict[Variant, int] = {}

    def without_tables(self, target: Target) -> Target:
        """The lowest level that differs from a processor's target only in its byte tables."""
        wanted = replace(target.limits, byte_table=0), target.schedule
        levels = reversed(self.emitters)
        return next(x for x in levels if (replace(x.limits, byte_table=0), x.schedule) == wanted)

    def take(
        self, executable: Executable, target: Target, variant: Variant
    ) -> tuple[Executable, Source | None]:
        """Keeps an executable's code. A CPU's then has steps that call by the library's numbers."""
        if isinstance(target.platform, GpuApi):
            texts = [bytes(each).decode() for each in executable.code]
            kin = self._kin.setdefault(variant, len(self._kin))
            return replace(executable, code=[]), self.archives[target.platform.backend].add(
                texts, kin
            )
        self.object_files |= dict.fromkeys(map(bytes, executable.code))
        numbers = [self.numbers.setdefault(x, len(self.numbers)) for x in executable.symbols]
        steps = [step._replace(function=numbers[step.function]) for step in executable.steps]
        return replace(executable, code=[], symbols=[], steps=steps), None


class Planner:
    """The maker of one partition's plans."""

    def __init__(
        self, part: Part, partition: Understudy, kernels: Kernels, book: RecipeBook, float16: bool
    ) -> None:
        self._partition, self._entry, self._kernels, self._book = (
            partition,
            part.entry,
            kernels,
            book,
        )
        self._allowed = precision_of(part.claim, Options(precision_loss_allowed=float16))
        self._is_quantized = partitions.is_quantized(part.claim, partition.subset)
        self._rounds_inputs = partitions.rounds_inputs(part.claim, partition.subset)
        calls = (partition.calls.get(shapes) for shapes in part.entry.samples())
        self._in_range = list(filter(None, calls))
        history = ShapeHistory()
        for call in self._in_range:
            history.note(*call, is_first=False)
        free = history.free(partition.graph, *self._in_range[0]) if self._in_range else {}
        self._free = {place: size for place, size in free.items() if history.has_varied(place)}
        self._variants: dict[tuple[int, bool], Variant] = {}
        self._trials: dict[int, Trial] = {}  # by the id of the call
        self.warnings: dict[str, None] = {}

    def plans(self) -> Plans:
        plans, made = list[Plan](), dict[tuple[Target, Precision], list[Plan]]()
        for level, target in enumerate(self._kernels.targets):
            rounded = [self._allowed] * (self._allowed.float16 and target.limits.float16)
            for precision in (*rounded, self._allowed.in_float32):
                key = target, precision
                if isinstance(target.platform, GpuApi):
                    key = gpus.essence(target, self._is_quantized, precision.float16), precision
                elif not self._is_quantized:
                    key = self._kernels.without_tables(target), precision
                if key not in made:
                    made[key] = self._plans_for(*key)
                plans += (replace(each, level=level) for each in made[key])
        return Plans(plans, list(self._trials.values()))

    def _plans_for(self, target: Target, precision: Precision) -> list[Plan]:
        """The plans for one level and precision. Those for just one shape come first."""
        is_gpu, stored = (
            isinstance(target.platform, GpuApi),
            self._partition.calls.get(self._entry.stored),
        )
        waiting = [call for call in self._in_range if call is not stored]
        fixed, general = list[Plan](), list[Plan]()
        while waiting and self._free:
            try:
                require(len(general) < MAX_PLANS, f"it would take more than {MAX_PLANS} plans")
                plan, tables = self._compile(waiting[0], self._free, target, precision)
                sizing, shapes = Sizing(plan.executable), [each.shape for each in tables]
                taken = [x for x in waiting if sizing.start([*x.shapes, *shapes], x.values)]
                require(bool(taken), "its tensors are too large")
            except (DeviceError, ModelError) as error:
                if self._entry.tries_all:  # so each can have a plan of its own
                    break
                if not is_gpu:
                    raise InputError(
                        f"the shapes {self._entry} cannot be exported: {error}"
                    ) from None
                self.warnings[f"the largest shapes will not run on a GPU: {error}"] = None
                waiting = sorted(waiting, key=_size, reverse=True)[len(waiting) // 2 + 1 :]
                continue
            general.append(self._with_trial(plan, sorted(taken, key=_size)[len(taken) // 2]))
            waiting = [call for call in waiting if not any(call is each for each in taken)]
        for call in {call_key(*call): call for call in filter(None, (stored, *waiting))}.values():
            try:
                fixed.append(
                    self._with_trial(self._compile(call, None, target, precision)[0], call)
                )
            except (DeviceError, ModelError) as error:
                if not is_gpu:
                    raise
                self.warnings[f"{[*map(list, call.shapes)]} will not run on a GPU: {error}"] = None
        return [*fixed, *general]

    def _variant(self, call: Call, free: Free | None) -> Variant:
        if (key := (id(call), bool(free))) not in self._variants:
            self._variants[key] = Variant(self._partition.graph, *call, free)
        return self._variants[key]

    def _with_trial(self, plan: Plan, call: Call) -> Plan:
        if not self._kernels.choices:
            return plan
        if id(call) not in self._trials:
            graph, variant = self._partition.graph, self._variant(call, None)
            trial = Examiner(graph, variant, self._rounds_inputs, self._allowed.float16).trial()
            self._trials[id(call)] = trial
            if trial.work and not trial.is_telling:
                self.warnings[UNCHECKED] = None
        return replace(plan, trial=list(self._trials).index(id(call)))

    def _compile(
        self, call: Call, free: Free | None, target: Target, precision: Precision
    ) -> tuple[Plan, list[Array]]:
        variant, book, tables = self._variant(call, free), self._book, list[Array]()
        graph, on_cpu = variant.graph, self._kernels.emitters.get(target)
        is_readable = all(each.dtype.name in TYPES for each in call.values.values())
        require(is_readable or not graph.origin, "a shape comes in a type that it cannot read")
        # Outputs whose shapes are known late have no memory while the kernels run.
        if zero_copy := bool(on_cpu) and not (self._partition.is_ever_late or grows(graph)):
            graph, tables = with_tables_as_inputs(graph, book.lies_in_file)
        emitter = on_cpu or gpus.emitter_of(target)
        options = CompileOptions(precision, zero_copy, weight_store=book.keep, emitter=emitter)
        executable = compile(graph, target, options)
        tensors = (*executable.input_tensors, *executable.output_tensors)
        require(all(each.pieces == 1 for each in tensors), "an input or an output is too large")
        recipes = [book.add(content) for _, content in executable.constants]
        inputs, outputs = [*self._inputs(variant)], [*self._outputs(variant, executable)]
        executable, source = self._kernels.take(_without_content(executable), target, variant)
        sources = list(map(book.add_source, tables))
        return Plan(executable, source, recipes, inputs, sources, outputs), tables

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


def _size(call: Call) -> int:
    return sum(map(math.prod, call.shapes))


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
