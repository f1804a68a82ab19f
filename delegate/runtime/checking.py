"""Compares a device's answer with the CPU's, to catch a wrong driver and never a right one.

Outputs that agree settle it. But rounding piles up in 8-bit and float16 models, and an op such as a
top-k turns the last digit into another answer. So where they differ:

1. The device runs the graph with every tensor as an output, and the CPU runs each layer alone on
   the device's own values. No rounding piles up there.
2. That program has no fused kernels. So the real one must also be no further from the CPU than
   rounding can explain, as far as the graph is continuous.

A graph with symbolic shapes has only the second test.

What rounding can explain is measured, by running the CPU on inputs that are slightly perturbed.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from delegate import ops
from delegate.backends.base import Device, KernelDevice
from delegate.errors import ModelError
from delegate.graph import Array, Graph, Node, Tensor
from delegate.graph.tensor import changed
from delegate.lowering import numerics
from delegate.ops.control import may_never_end
from delegate.process import interrupts
from delegate.runtime.executors import Settings
from delegate.runtime.runner import Runner

Values = Mapping[Tensor, Array]


@dataclass(frozen=True)
class Tolerance:
    floats: float  # as a share of the tensor's largest value
    quantized: float = 0  # the same, besides one step
    perturbation: float = 0  # of each float input, as a share of itself


FLOAT32_LAYER, FLOAT16_LAYER = Tolerance(2e-4, 0, 2**-16), Tolerance(4e-3, 0, 2**-10)
FLOAT16_OUTPUTS = Tolerance(2e-2)
FLOAT32_WHOLE, ROUNDED_WHOLE = Tolerance(1e-3, 0, 2**-14), Tolerance(0.15, 0.15, 2**-6)
SMALLEST_GAP = 1e-6  # shaders promise an absolute error near zero
INT16_STEPS = 8
PERTURBED_RUNS, SPREAD_FACTOR = 3, 8
SEGMENT_BYTES = 1 << 27  # of the tensors that one program gives out
# Besides these, every op that makes plain integers out of real numbers.
DISCONTINUOUS_OPS = """
    ATAN2 CEIL FLOOR FLOOR_DIV FLOOR_MOD ROUND SIGN BITCAST MaxPoolingWithArgmax2D MaxUnpooling2D
    TFLite_Detection_PostProcess
""".split()


@dataclass
class _Walk:
    """A way through a graph's layers, with the device's values."""

    values: dict[Tensor, Array]
    unstable: set[Tensor] = field(default_factory=set)  # two right answers may differ at will
    frontier: dict[Tensor, Array] = field(default_factory=dict)  # the last that are not


class Checker:
    def __init__(self, device: Device, oracle: Device, settings: Settings) -> None:
        self._device, self._oracle, self._settings = device, oracle, settings
        self._float16 = settings.precision.float16
        exact = settings.precision.in_float32
        if not (isinstance(device, KernelDevice) and device.target.limits.quantizes_dynamically):
            exact = replace(exact, dynamic_quantization=False)
        self._uncached = settings.uncached
        self._exact = Settings(self._uncached.cache, settings.threads, exact)
        self._random = interrupts.import_late("numpy.random").default_rng(0)

    def fault(self, graph: Graph, inputs: Sequence[Array]) -> str | None:
        """How the device is wrong, if it is. The CPU must accept the inputs."""
        given = dict(zip(graph.inputs, inputs, strict=True))
        got = self._on_device(graph, given, self._settings)
        (want,) = self._on_cpu(graph, [given])
        tolerance = FLOAT16_OUTPUTS if self._float16 else FLOAT32_LAYER
        if all(_excess(x, got[x], [want[x]], tolerance) <= 1 for x in graph.outputs):
            return None
        if graph.origin:  # its layers have no shapes of their own
            return self._wrong_whole(graph, given, got, [])
        walk = _Walk(dict(given))
        return self._wrong_layer(graph, walk) or self._wrong_when_fused(graph, given, got, walk)

    def _wrong_layer(self, graph: Graph, walk: _Walk) -> str | None:
        values = walk.values
        last_reader = {tensor: node for node in graph.nodes for tensor in node.present_inputs}
        for nodes in _segments(graph.nodes):
            values.update(self._on_device(_exposed(nodes), values, self._uncached))
            if fault := self._wrong_alone(nodes, values):
                return fault
            for node in nodes:
                _follow_stability(node, walk)
                for tensor in node.present_inputs:
                    if last_reader[tensor] is node and tensor not in graph.outputs:
                        values.pop(tensor, None)
        walk.frontier |= {x: values[x] for x in graph.outputs if x not in walk.unstable}
        return None

    def _wrong_alone(self, nodes: Sequence[Node], values: Values) -> str | None:
        """Judges each node on the device's values of its inputs."""
        tolerance = FLOAT16_LAYER if self._float16 else FLOAT32_LAYER
        apart, runs = [], [dict[Tensor, Array]() for _ in range(1 + PERTURBED_RUNS)]
        for node in (x for x in nodes if not x.bodies and _has_ordinary_inputs(x, values)):
            copies = {x: changed(x) for x in node.present_inputs if x.data is None}
            apart.append(node.reading(copies))
            is_recurrent = bool(ops.lookup(node).signature.state)  # rounding piles up inside it
            for tensor, copy in copies.items():
                runs[0][copy] = values[tensor]
                for run in runs[1:]:
                    run[copy] = perturbed(
                        tensor, values[tensor], tolerance, is_recurrent, self._random
                    )
        answers = self._on_cpu(_exposed(apart), runs) if apart else []
        for node in apart:
            for x in node.outputs:
                excess = _excess(x, values[x], [each[x] for each in answers], tolerance)
                if excess > 1:
                    return f"{node} {_how_far(excess)}"
        return next(filter(None, (self._wrong_in_bodies(node, values) for node in nodes)), None)

    def _wrong_in_bodies(self, node: Node, values: Values) -> str | None:
        """Judges the layers of a loop's first turn, or of each branch."""
        for body in (each for each in node.bodies if not may_never_end(each)):
            arguments = node.values(values)[len(node.inputs) - len(body.inputs) :]
            pairs = zip(body.inputs, arguments, strict=True)
            walk = _Walk({x: value for x, value in pairs if value is not None})
            with interrupts.suppress(ModelError):  # this call may not have run that body
                if fault := self._wrong_layer(replace(body, outputs=()), walk):
                    return f"inside {node}, {fault}"
        return None

    def _wrong_when_fused(
        self, graph: Graph, given: Values, got: Values, walk: _Walk
    ) -> str | None:
        stable = graph.needed_for(x for x in walk.frontier if x not in given)
        if not stable.nodes:
            return None
        if walk.unstable:
            got = self._on_device(stable, given, self._uncached)
        return self._wrong_whole(stable, given, got, [walk.frontier])

    def _wrong_whole(
        self, stable: Graph, given: Values, got: Values, others: Sequence[Values]
    ) -> str | None:
        """Judges a graph's outputs by how far the CPU's own, and any `others`, lie apart."""
        is_rounded = self._float16 or any(map(rounds, stable.nodes))
        tolerance = ROUNDED_WHOLE if is_rounded else FLOAT32_WHOLE
        moved = (
            {x: perturbed(x, given[x], tolerance, True, self._random) for x in stable.inputs}
            for _ in range(PERTURBED_RUNS)
        )
        answers = [*self._on_cpu(stable, [given, *moved]), *others]
        for tensor in stable.outputs:
            excess = _excess(tensor, got[tensor], [each[tensor] for each in answers], tolerance)
            if excess > 1:
                return f"with its layers fused, tensor {tensor.index} {_how_far(excess)}"
        return None

    def _on_device(self, graph: Graph, values: Values, settings: Settings) -> Values:
        with Runner(graph, self._device, settings) as runner:
            return _answer(runner, graph, values)

    def _on_cpu(self, graph: Graph, runs: Sequence[Values]) -> list[Values]:
        with Runner(graph, self._oracle, self._exact) as runner:
            return [_answer(runner, graph, values) for values in runs]


def perturbed(
    tensor: Tensor, value: Array, by: Tolerance, steps: bool, random: "np.random.Generator"
) -> Array:
    """A value with other last digits. With `steps`, a quantized element moves by up to one."""
    if value.dtype.kind in "fc":
        noise = random.random(value.shape, np.float32) * 2 - 1
        with np.errstate(all="ignore"):
            return np.asarray(value * (1 + by.perturbation * noise), value.dtype)
    if steps and numerics.quantization_of(tensor):
        moved = value + random.integers(-1, 2, value.shape, np.int32)
        return np.asarray(np.clip(moved, *numerics.stored_limits(tensor)), value.dtype)
    return value


def _answer(runner: Runner, graph: Graph, values: Values) -> Values:
    results = runner.run([values[tensor] for tensor in graph.inputs])
    return dict(zip(graph.outputs, results, strict=True))


def _segments(nodes: Sequence[Node]) -> Iterator[Sequence[Node]]:
    start = total = 0
    for end, node in enumerate(nodes, 1):
        total += sum(x.size * np.dtype(x.dtype).itemsize for x in node.outputs)
        if total >= SEGMENT_BYTES or end == len(nodes):
            yield nodes[start:end]
            start, total = end, 0


def _exposed(nodes: Sequence[Node]) -> Graph:
    """A graph of the nodes, in which every result is an output."""
    made = dict.fromkeys(tensor for node in nodes for tensor in node.outputs)
    read = dict.fromkeys(tensor for node in nodes for tensor in node.present_inputs)
    inputs = (tensor for tensor in read if tensor.data is None and tensor not in made)
    return Graph(tuple(nodes), tuple(inputs), tuple(made))


def _follow_stability(node: Node, walk: _Walk) -> None:
    read = [tensor for tensor in node.present_inputs if tensor.data is None]
    is_stable = is_continuous(node) and _has_ordinary_inputs(node, walk.values)
    if not (is_stable and walk.unstable.isdisjoint(read)):
        walk.frontier |= {x: walk.values[x] for x in read if x not in walk.unstable}
        walk.unstable.update(node.outputs)


def _is_real(tensor: Tensor) -> bool:
    return tensor.dtype.startswith(("float", "complex")) or bool(numerics.quantization_of(tensor))


def is_continuous(node: Node) -> bool:
    """Whether a small change to its inputs makes only a small one to its outputs."""
    if node.bodies:
        inner = (each for body in node.bodies for each in body.nodes)
        return not may_never_end(Graph((node,), (), ())) and all(map(is_continuous, inner))
    decides = any(map(_is_real, node.present_inputs)) and not all(map(_is_real, node.outputs))
    return not decides and node.op not in DISCONTINUOUS_OPS


def rounds(node: Node) -> bool:
    """Whether it keeps so few digits that a result may fall on either side of a step."""
    coarse = any(numerics.quantization_of(x) or x.dtype == "float16" for x in node.outputs)
    inner = (each for body in node.bodies for each in body.nodes)
    return coarse or node.op == "FAKE_QUANT" or any(map(rounds, inner))


def _has_ordinary_inputs(node: Node, values: Values) -> bool:
    """Drivers may treat infinities, NaN and denormals as they like."""
    inputs = (values[tensor] for tensor in node.present_inputs if tensor.data is None)
    sizes = (np.abs(each) for each in inputs if each.dtype.kind in "fc")
    smallest = np.finfo(np.float32).smallest_normal
    return all((np.isfinite(x) & ((x == 0) | (x >= smallest))).all() for x in sizes)


def _excess(tensor: Tensor, got: Array, answers: Sequence[Array], tolerance: Tolerance) -> float:
    """The largest gap from the first answer, over what is allowed. The others give the spread."""
    if any(each.shape != answers[0].shape for each in answers):  # a loop may end sooner or later
        return 0
    if got.shape != answers[0].shape:
        return np.inf
    judged = np.isfinite(answers[0])
    is_float = got.dtype.kind in "fc"
    want = answers[0][judged].astype(np.result_type(got.dtype, np.float32 if is_float else int))

    def gap(values: Array) -> float:
        with np.errstate(all="ignore"):
            return float(np.nan_to_num(np.abs(values[judged] - want).max(initial=0), nan=np.inf))

    largest = float(np.abs(want - numerics.zero_of(tensor)).max(initial=0))
    if is_float:
        share = max(tolerance.floats, FLOAT16_LAYER.floats * (got.dtype == np.float16))
        allowed = max(share * largest, SMALLEST_GAP)
    elif numerics.quantization_of(tensor):
        allowed = (INT16_STEPS if tensor.dtype == "int16" else 1) + tolerance.quantized * largest
    else:
        allowed = 0.5
    allowed += SPREAD_FACTOR * max(map(gap, answers[1:]), default=0)
    return gap(got) / allowed


def _how_far(excess: float) -> str:
    return f"is {excess:.3g} times as far from the CPU's answer as rounding explains"
