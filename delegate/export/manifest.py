"""Writes the manifest, which tells a library what was exported. library/manifest.h lays it out."""

import bisect
import struct
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from delegate.executable.format import serialise
from delegate.export import partitions
from delegate.export.digest import Digest
from delegate.export.gpu_tables import write_gpu_tables
from delegate.export.gpus import Source
from delegate.export.identity import OPTION_FIELDS
from delegate.export.outline import Outline, Signature, TensorDetail
from delegate.export.plans import Kernels, Plan, Plans
from delegate.export.recipes import RecipeBook
from delegate.export.rehearsal import Part, Rehearsal, Understudy
from delegate.export.trials import Trial, TrialOutput, quantization_step
from delegate.export.writer import Cell, Writer, as_words
from delegate.graph import Array, Tensor
from delegate.partition.claim import pays_for_its_copies
from delegate.partition.resources import Resources, VariableName

ROOT_WORDS = 9  # of the struct Manifest
WHOLE_SHARE = 1 << 20
NUMBER_KINDS = {"f": 0, "c": 0, "i": 1, "u": 2, "b": 2}  # by NumPy's letters


@dataclass(frozen=True)
class ExportedModel:
    name: str
    rehearsal: Rehearsal
    book: RecipeBook
    plans: Mapping[Understudy, Plans]


def write_manifest(
    models: Sequence[ExportedModel], kernels: Kernels, float16: bool, is_standalone: bool
) -> bytes:
    writer = Writer(ROOT_WORDS)
    rows = [_ModelWriter(writer, model, is_standalone).row() for model in models]
    # A model with any other op has another digest, whatever that op's options are.
    ops = sorted({op for model in models for op in model.rehearsal.outline.identity.ops})
    fields = writer.table(field for op in ops for field in OPTION_FIELDS.get(op, ()))
    levels = writer.table([writer.text(name)] for name in kernels.levels)
    root = as_words(
        [levels, writer.table(rows), fields, float16, write_gpu_tables(writer, kernels)]
    )
    return root + writer.content[len(root) :]


class _ModelWriter:
    def __init__(self, writer: Writer, model: ExportedModel, is_standalone: bool) -> None:
        self._out, self._model, self._is_standalone = writer, model, is_standalone
        self._outline: Outline = model.rehearsal.outline
        self._resources = partitions.our_resources(model.rehearsal) or Resources()
        self._variables = {
            x: at for at, x in enumerate(filter(self._resources.has, self._resources.flat))
        }
        self._bodies = partitions.Bodies(model.rehearsal)

    def row(self) -> list[Cell]:
        out, outline, book = self._out, self._outline, self._model.book
        subgraphs = out.table(map(self._subgraph, range(len(outline.subgraphs))))
        holder = outline.first_resource if not self._resources.unsurveyed else None
        flat = self._resources.flat
        return [
            out.text(self._model.name),
            *(outline.file_bytes, outline.file_digest),
            *(outline.identity.graph.value, outline.identity.weights.value),
            *(outline.node_count, outline.node_count - self._bodies.nodes_taken),
            subgraphs,
            out.blob(book.serialise()),  # after the subgraphs, whose first values add to it
            out.table(self._sources()),
            out.table([out.text(x.shared_name), _nbytes(flat[x])] for x in self._variables),
            *(holder or (None, None)),
            out.table(map(self._signature, outline.signatures if self._is_standalone else ())),
        ]

    def _sources(self) -> Iterator[list[Cell]]:
        ranges = sorted(self._outline.constants)
        for offset, nbytes in self._model.book.sources:
            before = ranges[: bisect.bisect_left(ranges, (offset + 1,))]
            found = next(x for x in reversed(before) if offset + nbytes <= x.file_offset + x.nbytes)
            yield [offset, found.subgraph, found.tensor, offset - found.file_offset]

    def _subgraph(self, number: int) -> list[Cell]:
        out, outline = self._out, self._outline.subgraphs[number]
        part = self._model.rehearsal.parts.get(number)
        initial = self._resources.initial.get(number, {}) if self._resources.has(number) else {}
        return [
            *(outline.node_count, outline.tensor_count, number in self._bodies.ordered),
            *(out.ints(outline.inputs), out.ints(outline.outputs)),
            out.table([self._partition(part, each) for each in part.partitions] if part else ()),
            out.table(part.claim.waits.items() if part else ()),
            out.table(self._first_value(*pair) for pair in initial.items()),
            part is not None,
            out.table(
                map(self._detail, outline.details if number not in self._bodies.ordered else ())
            ),
        ]

    def _first_value(self, name: VariableName, value: Array) -> list[Cell]:
        bits = value.view(np.uint8).reshape(value.size, value.itemsize)
        is_uniform = (bits == bits[:1]).all()
        return [self._variables[name], self._model.book.add(value[:1] if is_uniform else value)]

    def _partition(self, part: Part, partition: Understudy) -> list[Cell]:
        out, claim, subset = self._out, part.claim, partition.subset
        graph, accesses = claim.graph(subset)
        plans, trials = self._model.plans[partition]
        held = accesses.read | accesses.written
        ports = (
            [*((None, self._variables[held[x]]) if x in held else (x.index, None)), _itemsize(x)]
            for x in (*graph.inputs, *graph.outputs)
        )
        return [
            *(out.ints(subset.nodes), out.ints(subset.outputs)),
            out.ints(partitions.folded_elsewhere(claim, subset)),
            sum(map(claim.is_work, subset.nodes)),
            self._bodies.inner_nodes[partition],
            *(partitions.is_quantized(claim, subset), partitions.rounds_inputs(claim, subset)),
            not claim.reasons or pays_for_its_copies(graph, accesses),
            *(partition.needs_input_values, partition.is_ever_late),
            out.words(accesses.calls),
            *(out.table(ports), len(graph.inputs)),
            out.table(
                self._plan(x, (part.entry.subgraph, subset.nodes[0], at))
                for at, x in enumerate(plans)
            ),
            out.table(map(self._trial, trials)),
            out.text(f"the model's inputs may be {part.entry}"),
        ]

    def _plan(self, plan: Plan, position: Sequence[int]) -> list[Cell]:
        out, slot, content = self._out, Digest(), b"".join(serialise(plan.executable))
        for number in (self._outline.identity.graph.value, *position):
            slot.add_number(number)
        source = plan.source or Source(0, (), 0)
        return [
            *(plan.level, plan.executable.float16, plan.trial, slot.value),
            *(out.blob(zlib.compress(content, 9) if plan.source else content), len(content)),
            *(source.prelude, source.digest, out.ints(source.functions)),
            out.words(plan.recipes),
            out.table([at, out.table(bounds), out.blob(data)] for at, bounds, data in plan.inputs),
            out.words(plan.tables),
            out.table([at, recipe, out.words(shape)] for at, recipe, shape in plan.outputs),
        ]

    def _trial(self, trial: Trial) -> list[Cell]:
        out = self._out
        inputs: Iterable[list[Cell]] = (
            [out.ints(x.shape), out.blob(x.values), x.nbytes, *x.fill] for x in trial.inputs or ()
        )
        outputs = map(_trial_output, trial.outputs)
        return [trial.work, trial.inputs is not None, out.table(inputs), out.table(outputs)]

    def _detail(self, detail: TensorDetail) -> list[Cell]:
        out = self._out
        return [
            *(detail.tensor_index, detail.type, detail.itemsize),
            *(out.text(detail.name), out.ints(detail.shape)),
            *(out.blob(struct.pack("<f", detail.scale)), detail.zero_point),
            *(detail.is_variable, detail.file_offset),
        ]

    def _signature(self, signature: Signature) -> list[Cell]:
        out, sides = self._out, (signature.inputs, signature.outputs)
        named = [out.table([out.text(name), index] for name, index in side) for side in sides]
        return [out.text(signature.key), signature.subgraph, *named]


def _trial_output(output: TrialOutput) -> list[Cell]:
    dtype, (step, zero) = np.dtype(output.tensor.dtype), quantization_step(output.tensor)
    unit = dtype.itemsize // (2 if dtype.kind == "c" else 1)
    shares = (None if x is None else round(x * WHOLE_SHARE) for x in output.shares)
    return [NUMBER_KINDS[dtype.kind], unit, zero, step, output.is_continuous, *shares]


def _itemsize(tensor: Tensor) -> int:
    return np.dtype(tensor.dtype).itemsize


def _nbytes(tensor: Tensor) -> int:
    return tensor.size * _itemsize(tensor)
