"""`delegate inspect`: shows how a model is delegated, and where its time goes."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import click
import numpy as np

from delegate import Options, Report, load_delegate
from delegate.cli.framework import Result, delegate_options, subcommand, threads_of
from delegate.cli.graph_page import render_page
from delegate.cli.output import Block
from delegate.cli.workload import workload_flags, workloads
from delegate.errors import InputError
from delegate.measuring import interpreters
from delegate.measuring.interpreters import Detail, read_model
from delegate.measuring.structure import outline
from delegate.report import LISTED, LayerProfile, describe
from delegate.runtime.executors.profiling import repeat_timed

log = logging.getLogger(__name__)

PROFILE_SECONDS = 0.5


@subcommand(
    "model.tflite",
    "model.tflite --backend vulkan --profile --html model.html",
    "model.tflite --signature decode --shape tokens=1,1 --all",
)
@click.argument("model")
@click.option("--profile", is_flag=True, help="Run each signature, and say where its time goes.")
@click.option(
    "--html", type=click.Path(dir_okay=False, path_type=Path), help="Draw the graph here."
)
@click.option("--all", "everything", is_flag=True, help="Shorten no list.")
@workload_flags
@delegate_options
def inspect(
    model: str,
    profile: bool,
    html: Path | None,
    everything: bool,
    shapes: tuple[str, ...],
    signature: str | None,
    options: Options,
) -> Result:
    """Shows MODEL's partitions, their memory, and the nodes left with their reasons."""
    content = read_model(model)
    if html and html.exists() and html.samefile(model):
        raise InputError("--html would overwrite the model")
    chosen, most = workloads(content, signature, shapes), None if everything else LISTED
    options = replace(options, profiling=profile or options.profiling)
    io_lines, profiles = list[str](), list[Profile]()
    with load_delegate(options) as gpu:
        interpreter = interpreters.parse(content, threads_of(options), [gpu])
        for workload in chosen:
            with workload.explained(runs=options.profiling):
                view, earlier = workload.allocate(interpreter), _layers(gpu.report)
                if options.profiling:
                    log.info("profiling %s", workload.signature or model)
                    call = partial(interpreters.infer, view, workload.seeded_inputs())
                    repeat_timed(call, PROFILE_SECONDS)
                    layers = [x for x in _layers(gpu.report) if x not in earlier]
                    profiles.append(Profile(workload.signature, layers))
            lines = _io_lines("input", view.get_input_details(), workload.reshaped, most)
            lines += _io_lines("output", view.get_output_details(), workload.reshaped, most)
            if workload.signature:
                heading = f"signature {workload.signature}: subgraph {workload.subgraph}"
                lines = [heading, *(f"  {line}" for line in lines)]
            io_lines += lines
        report = gpu.report
    if html:
        page = render_page(Path(model).name, io_lines, outline(content), report)
        html.write_text(page, encoding="utf-8")
    text: list[Block] = [*io_lines, *describe(report, most, layers=False)]
    text.append(f"device memory: {report.memory_bytes / 1e6:.1f} MB")
    text += [line for each in profiles for line in each.lines(most)]
    data = {**report.to_dict(), "memory_bytes": report.memory_bytes}
    data["signatures"] = {each.signature: each.subgraph for each in chosen if each.signature}
    return Result(data, text)


def _layers(report: Report) -> dict[LayerProfile, None]:
    """A report's profiled layers, in order, as the keys of a dict that is quick to look in."""
    return dict.fromkeys(layer for part in report.partitions for layer in part.layers)


def _io_lines(role: str, details: Sequence[Detail], reshaped: bool, most: int | None) -> list[str]:
    """The lines that describe a model's inputs, or its outputs.

    In a long list, those of one type and shape share a line.
    """
    is_long = most is not None and len(details) > most
    groups = defaultdict(list)
    for position, each in enumerate(details):
        shape = each["shape" if reshaped else "shape_signature"].tolist()
        kind = f"{np.dtype(each['dtype']).type.__name__} {shape}"
        groups[kind, 0 if is_long else position].append(each["name"])
    lines = [
        f"{role}: {first}{f' and {len(rest)} more' if rest else ''}, {kind}"
        for (kind, _), (first, *rest) in groups.items()
    ]
    hidden = sum(map(len, list(groups.values())[most:])) if is_long else 0
    return lines[:most] + [f"and {hidden} more {role}s"] * bool(hidden)


@dataclass(frozen=True)
class Profile:
    """The time that each delegated layer of one signature takes."""

    signature: str | None
    layers: Sequence[LayerProfile]

    def lines(self, most: int | None) -> list[str]:
        """The profile as text.

        A long list of layers gives way to the totals by op, and the slowest.
        """
        subject = f"profile of {self.signature}" if self.signature else "profile"
        if not self.layers:
            return [f"{subject}: no delegated layer ran"]
        total = _seconds(self.layers)
        lines = [f"{subject}: {total * 1e3:.3f} ms in {len(self.layers)} delegated layers"]
        if most is None or len(self.layers) <= 2 * most:
            return [*lines, *(f"  {layer}" for layer in self.layers)]
        by_op = defaultdict(list)
        for layer in self.layers:
            by_op[layer.ops[0]].append(layer)
        ranked = sorted(by_op.items(), key=lambda each: -_seconds(each[1]))
        if rest := [layer for _, layers in ranked[most:] for layer in layers]:
            ranked[most:] = [("other ops", rest)]
        lines.append("  by each layer's first op:")
        for op, layers in ranked:
            spent = _seconds(layers)
            lines.append(f"  {spent * 1e3:8.3f} ms {spent / total:7.1%} {len(layers):6} x {op}")
        slowest = sorted(self.layers, key=lambda layer: -layer.seconds)[:most]
        return [*lines, "  the slowest layers (--all lists each):", *(f"  {x}" for x in slowest)]


def _seconds(layers: Sequence[LayerProfile]) -> float:
    return sum(layer.seconds for layer in layers)
