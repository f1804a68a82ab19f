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

ROW, TRACK = 24, 16  # pixels; the style sheet takes the first
COLOURS = 4  # that partitions take in turn
SLOWEST = 5


def render_page(
    title: str, io_lines: Sequence[str], outlines: Sequence[Sequence[Outline]], report: Report
) -> str:
    facts = [f"{', '.join(device_labels(report))}; {report.device.driver}", *io_lines]
    facts += [f"tried first: {attempt}" for attempt in report.attempts]
    pairs = zip(outlines, report.subgraphs, strict=True)
    sections = [_Section(number, *pair).render() for number, pair in enumerate(pairs)]
    template = Template(resources.files(__package__).joinpath("graph_page.html").read_text())
    listed = "".join(f"<li>{_text(fact)}</li>" for fact in facts)
    return template.substitute(
        title=_text(title), facts=listed, sections="".join(sections), row=ROW
    )


def _text(text: object) -> str:
    return html.escape(printable(str(text)))


class _Section:
    """The part of the page that draws one subgraph."""

    def __init__(self, number: int, nodes: Sequence[Outline], report: SubgraphReport) -> None:
        self._number, self._report = number, report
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
            f'<li class="key p{number % COLOURS}">partition {number}: {_text(part)}</li>'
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
        return (
            f"<h2>Subgraph {self._number}: {taken} of {report.node_count} nodes delegated</h2>"
            f'<ul>{"".join(key)}</ul><div class="graph">{self._drawing()}'
            f"<table>{''.join(map(self._row, self._nodes))}</table></div>"
        )

    def _link(self, index: int) -> str:
        return f'<a href="#n{self._number}-{index}">node {index}</a>'

    def _class(self, node: Outline) -> str:
        owner = self._owners.get(node.index, 0)
        return "left" if node.index in self._reasons else f"p{owner % COLOURS}"

    def _row(self, node: Outline) -> str:
        owner, layer = self._owners.get(node.index), self._layer_of.get(node.index)
        runner = "its caller's partition" if owner is None else f"partition {owner}"
        runner = "interpreter" if node.index in self._reasons else runner
        remark = self._time(node, layer) if layer else _text(self._reasons.get(node.index, ""))
        return (
            f'<tr id="n{self._number}-{node.index}" class="{self._class(node)}">'
            f"<td>{node.index}</td><th>{_text(node.op)}</th><td>{_text(node.result)}</td>"
            f'<td class="runner">{runner}</td><td>{remark}</td></tr>\n'
        )

    def _time(self, node: Outline, layer: LayerProfile) -> str:
        if node.index != layer.nodes[0]:
            return f"fused with {self._link(layer.nodes[0])}"
        return (
            f'<span class="bar"><i style="width:{layer.seconds / self._longest:.1%}"></i></span>'
            f"{layer.seconds * 1e3:.3f} ms, {layer.gflops:.1f} GFLOPS, {_text(layer.schedule)}"
        )

    def _drawing(self) -> str:
        makers = {x: row for row, node in enumerate(self._nodes) for x in node.outputs}
        edges = {
            (makers[tensor], row)
            for row, node in enumerate(self._nodes)
            for tensor in node.inputs
            if makers.get(tensor, row) < row
        }
        tracks = list(_tracks(len(self._nodes), edges))
        points = [((track + 0.5) * TRACK, (row + 0.5) * ROW) for row, track in enumerate(tracks)]
        shapes = []
        for start, end in sorted(edges):
            (x, y), (to_x, to_y) = points[start], points[end]
            path = f"M{x} {y}V{to_y - ROW * 0.75}Q{x} {to_y} {to_x} {to_y}"
            shapes.append(f'<path class="{self._class(self._nodes[start])}" d="{path}"/>')
        for node, (x, y) in zip(self._nodes, points, strict=True):
            shapes.append(f'<circle class="{self._class(node)}" cx="{x}" cy="{y}" r="5"/>')
        size = f'width="{(max(tracks, default=0) + 1) * TRACK}" height="{len(tracks) * ROW}"'
        return f'<svg {size} aria-hidden="true">{"".join(shapes)}</svg>'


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
