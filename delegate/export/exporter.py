"""Turns models into all that is generated of a library: its manifest and its kernels."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from delegate.codegen.native.runtime_library import core_source
from delegate.codegen.native.toolchain import compile_module
from delegate.errors import DeviceError, InputError, ModelError
from delegate.export.entries import Entry
from delegate.export.gpus import APIS
from delegate.export.linking import Contents
from delegate.export.manifest import ExportedModel, write_manifest
from delegate.export.partitions import Bodies
from delegate.export.plans import Kernels, Planner, Plans
from delegate.export.platforms import Platform
from delegate.export.recipes import RecipeBook
from delegate.export.rehearsal import Rehearsal, Understudy, rehearse
from delegate.gpu_backend import GpuBackend
from delegate.report import LeftNode

log = logging.getLogger(__name__)

MOST_NAMED = 20  # of the nodes that keep a model from being whole


class Request(NamedTuple):
    """A model to export, and the ways in which it will be called."""

    name: str
    content: bytes
    entries: Sequence[Entry]


@dataclass(frozen=True)
class Summary:
    """How much of a model a library takes."""

    name: str
    node_count: int
    nodes_taken: int
    shapes: dict[str | None, str]  # by signature
    left: list[LeftNode]


def export(
    requests: Sequence[Request],
    platform: Platform,
    float16: bool,
    is_standalone: bool,
    backends: Sequence[GpuBackend] = APIS,
) -> tuple[Contents, list[Summary]]:
    """Compiles models for a platform. Raises InputError if one cannot be exported as asked."""
    kernels, models, summaries = Kernels(platform, backends), [], []
    for request in requests:
        log.info("exporting %s", request.name)
        book = RecipeBook(request.content)
        try:
            with book.recording():
                rehearsal = rehearse(request.content, request.entries, is_standalone)
                summaries.append(summary := _summary(request.name, rehearsal))
                if is_standalone and summary.left:
                    raise InputError(_not_whole(summary.left))
                plans = _plans(request.name, rehearsal, kernels, book, float16)
        except (DeviceError, InputError, ModelError) as error:
            raise InputError(f"{request.name}: {error}") from error
        models.append(ExportedModel(request.name, rehearsal, book, plans))
    manifest = write_manifest(models, kernels, float16, is_standalone)
    *_, lowest = platform.processors.values()
    objects = [compile_module(lowest, core_source(platform.architecture)), *kernels.object_files]
    return Contents(manifest, list(kernels.numbers), objects, is_standalone), summaries


def _plans(
    name: str, rehearsal: Rehearsal, kernels: Kernels, book: RecipeBook, float16: bool
) -> dict[Understudy, Plans]:
    plans, warnings = {}, dict.fromkeys(rehearsal.warnings)
    for part in rehearsal.parts.values():
        for partition in part.partitions:
            planner = Planner(part, partition, kernels, book, float16)
            plans[partition] = planner.plans()
            warnings |= planner.warnings
    for warning in warnings:
        log.warning("%s: %s", name, warning)
    return plans


def _summary(name: str, rehearsal: Rehearsal) -> Summary:
    parts = rehearsal.parts.values()
    left = [node for part in parts for node in part.claim.left_nodes()]
    shapes = {part.entry.signature: str(part.entry) for part in parts}
    return Summary(name, rehearsal.outline.node_count, Bodies(rehearsal).nodes_taken, shapes, left)


def _not_whole(left: Sequence[LeftNode]) -> str:
    lines = [f"  node {each.index} ({each.op}): {each.reason}" for each in left[:MOST_NAMED]]
    more = [f"  and {len(left) - MOST_NAMED} more"] * (len(left) > MOST_NAMED)
    return "\n".join(
        ["a standalone library must take every node, and leaves these:", *lines, *more]
    )
