"""Draws a model as one page with no script: a row for each node, beside the graph's edges."""

import html
import itertools
from collections.abc import Iterator, Sequence
from importlib import resources
from string import Template

from delegate import Report
from delegate.cli.output import printable
from delegate.measuring.structure import Outline
from delegate.report import LayerProfile, SubgraphReport, device_labels

ROW, TRACK = 24, 16  # pixels; a row whose text wraps is taller
BELOW = 9999  # pixels; an edge runs on to the bottom of a row of any height
HUES = 125, 375  # degrees; the rest is too near the orange of the interpreter's nodes
GOLDEN = 0.618034  # steps of this never return to a hue, and keep neighbours far apart
SLOWEST = 5


def render_page(
    title: str, io_lines: Sequence[str], outlines: Sequence[Sequence[Outline]], report: Report
) -> str:
    facts = [f"{', '.join(device_labels(report))}; {report.device.driver}", *io_lines]
    facts += [f"tried first: {attempt}" for attempt in report.attempts]
    firsts = [0, *itertools.accumulate(len(each.partitions) for each in report.subgraphs)]
    pairs = enumerate(zip(outlines, report.subgraphs, strict=True))
    sections = [_Section(number, *pair, firsts[number]).render() for number, pair in pairs]
    colours = "\n  ".join(f".p{x} {{ --own: {_colour(x)}; }}" for x in range(firsts[-1]))
    template = Template(resources.files(__package__).joinpath("graph_page.html").read_text())
    listed = "".join(f"<li>{_text(fact)}</li>" for fact in facts)
    return template.substitute(
        title=_text(title), facts=listed, sections="".join(sections), row=ROW, colours=colours
    )


def _colour(partition: int) -> str:
    """The colour of a partition, by its place among all those of the page. The first is blue."""
    low, high = HUES
    hue = low + (high - low) * ((0.52 + partition * GOLDEN) % 1)
    # Partitions that come near in hue mostly differ in lightness.
    return f"oklch({(58, 68, 50)[partition % 3]}% 0.15 {hue:.2f})"


def _text(text: object) -> str:
    return html.escape(printable(str(text)))


class _Section:
    """The part of the page that draws one subgraph."""

    def __init__(
        self, number: int, nodes: Sequence[Outline], report: SubgraphReport, first_colour: int
    ) -> None:
        self._number, self._report, self._first_colour = number, report, first_colour
        self._owners = {i: at for at, part in enumerate(report.partitions) for i in part.nodes}
        self._reasons = {node.index: node.reason for node in report.left}
        self._layers = [layer for part in report.partitions for layer in part.layers]
        self._layer_of = {index: layer for layer in self._layers for index in layer.nodes}
        self._longest = max((layer.seconds for layer in self._layers), default=1.0)
        self._nodes = [node for node in nodes if node.inputs or node.index in self._reasons]

    def render(self) -> str:
        report = self._report
        taken, hidden = report.node_count - len(report.left), report.node_count - len(self._nodes)
        key = [
            f'<li class="key p{self._first_colour + number}">partition {number}: {_text(part)}</li>'
            for number, part in enumerate(report.partitions)
        ]
        if report.left:
            links = ", ".join(self._link(node.index) for node in report.left)
            key.append(f'<li class="key left">left to the interpreter: {links}</li>')
        if slowest := sorted(self._layers, key=lambda layer: -layer.seconds)[:SLOWEST]:
            times = [f"{self._link(x.nodes[0])} ({x.seconds * 1e3:.3f} ms)" for x in slowest]
            key.append(f"<li>slowest layers: {', '.join(times)}</li>")
        if hidden:
            key.append(f"<li>not drawn: {hidden} nodes that only prepare constants</li>")
        rows = "".join(map(self._row, self._nodes, self._drawings()))
        return (
            f"<h2>Subgraph {self._number}: {taken} of {report.node_count} nodes delegated</h2>"
            f'<ul>{"".join(key)}</ul><div class="graph"><table>{rows}</table></div>'
        )

    def _link(self, index: int) -> str:
        return f'<a href="#n{self._number}-{index}">node {index}</a>'

    def _class(self, node: Outline) -> str:
        if node.index in self._reasons:
            return "left"
        owner = self._owners.get(node.index)
        return "called" if owner is None else f"p{self._first_colour + owner}"

    def _row(self, node: Outline, drawing: str) -> str:
        owner, layer = self._owners.get(node.index), self._layer_of.get(node.index)
        runner = "its caller's partition" if owner is None else f"partition {owner}"
        runner = "interpreter" if node.index in self._reasons else runner
        remark = self._time(node, layer) if layer else _text(self._reasons.get(node.index, ""))
        return (
            f'<tr id="n{self._number}-{node.index}" class="{self._class(node)}">'
            f'{drawing}<td class="index">{node.index}</td><th>{_text(node.op)}</th>'
            f'<td class="result">{_text(node.result)}</td><td class="runner">{runner}</td>'
            f'<td class="remark">{remark}</td></tr>\n'
        )

    def _time(self, node: Outline, layer: LayerProfile) -> str:
        if node.index != layer.nodes[0]:
            return f"fused with {self._link(layer.nodes[0])}"
        return (
            f'<span class="bar"><i style="width:{layer.seconds / self._longest:.1%}"></i></span>'
            f"{layer.seconds * 1e3:.3f} ms, {layer.gflops:.1f} GFLOPS, {_text(layer.schedule)}"
        )

    def _drawings(self) -> Iterator[str]:
        """Yields each row's slice of the graph as a cell, so that rows may have any height."""
        makers = {x: row for row, node in enumerate(self._nodes) for x in node.outputs}
        edges = {
            (makers[tensor], row)
            for row, node in enumerate(self._nodes)
            for tensor in node.inputs
            if makers.get(tensor, row) < row
        }
        tracks = list(_tracks(len(self._nodes), edges))
        across, middle = [(track + 0.5) * TRACK for track in tracks], ROW / 2
        paths = [list[tuple[int, str]]() for _ in tracks]  # of each row, with the row they are from
        for start, end in sorted(edges):
            x = across[start]
            paths[end].append((start, f"M{x} 0Q{x} {middle} {across[end]} {middle}"))
        for start, last in dict(sorted(edges)).items():
            for row in range(start, last):
                paths[row].append((start, f"M{across[start]} {middle * (row == start)}V{BELOW}"))
        width = (max(tracks, default=0) + 1) * TRACK
        for x, own in zip(across, paths, strict=True):
            lines = [f'<path class="{self._class(self._nodes[at])}" d="{d}"/>' for at, d in own]
            yield (
                f'<td class="edges" style="min-width:{width}px"><svg aria-hidden="true">'
                f'{"".join(lines)}<circle cx="{x}" cy="{middle}" r="5"/></svg></td>'
            )


def _tracks(count: int, edges: set[tuple[int, int]]) -> Iterator[int]:
    """Yields each row's track in the drawing, which its edges keep until their last reader."""
    last_reader = dict(sorted(edges))
    busy_until: dict[int, int] = {}
    for row in range(count):
        ending = [track for track, end in busy_until.items() if end == row]
        free = (track for track in itertools.count() if busy_until.get(track, -1) < row)
        track = min(ending) if ending else next(free)
        busy_until[track] = last_reader.get(row, row)
        yield track
