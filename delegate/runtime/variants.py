"""The plans that a partition has for its shapes, and when one plan is to take them all."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from delegate.compiler.generalise import Free, generalise
from delegate.compiler.specialise import specialise
from delegate.executable.formulas import Operator
from delegate.graph import Array, Graph, Shape
from delegate.runtime.executors import Executor
from delegate.sizes import power_of_two_from
from delegate.symbolic.integers import loops_of

MAX_PLANS = 8
FIRST_FEW = 3  # shapes, one after another, that are compiled as they are
# A plan is tuned for at least these, as the first shapes may be far smaller than later ones.
TYPICAL_BATCH, TYPICAL_EXTENT = 16, 128

Values = Mapping[int, Array]  # of the inputs whose elements decide a shape, by position


class Variant:
    """A partition that is specialised for some shapes, or for any along its `free` axes."""

    def __init__(
        self, whole: Graph, shapes: Sequence[Shape], fixed: Values, free: Free | None = None
    ) -> None:
        self.shapes, self.fixed, self.free = tuple(shapes), fixed, free
        self.executor: Executor | None = None
        self.calls = 0
        pairs = enumerate(zip(whole.inputs, shapes, strict=True))
        inputs = {x: replace(x, shape=shape, data=fixed.get(at)) for at, (x, shape) in pairs}
        graph = None if free else specialise(whole, inputs)
        if graph is None or graph.constraints:  # a loop's tensors may grow though no axis is free
            self.graph = graph = generalise(whole, shapes, fixed, free or {})
            self.input_positions = list(range(len(shapes)))
            self.outputs = [replace(each, data=None) for each in graph.outputs]
            return
        read = {tensor for node in graph.nodes for tensor in node.present_inputs}
        self.outputs = list(graph.outputs)
        self.input_positions = [
            position for position, x in enumerate(graph.inputs) if x.data is None and x in read
        ]
        # It has only the inputs and outputs whose values are not fixed.
        self.graph = Graph(
            graph.nodes,
            tuple(graph.inputs[position] for position in self.input_positions),
            tuple(tensor for tensor in graph.outputs if tensor.data is None),
        )

    @property
    def has_late_outputs(self) -> bool:
        """Whether a loop decides the shape of an output."""
        return any(loops_of(extent) for each in self.outputs for extent in each.shape)

    def output_shapes(self, shapes: Sequence[Shape], fixed: Values) -> list[Shape] | None:
        """Sizes it for a call, and gives the outputs' shapes, or None if it does not suit."""
        if self.free:
            return self.executor.resize(shapes, fixed) if self.executor else None
        return [each.shape for each in self.outputs] if self.suits(shapes, fixed) else None

    def suits(self, shapes: Sequence[Shape], fixed: Values) -> bool:
        """Whether it was specialised for just that call."""
        return call_key(shapes, fixed) == call_key(self.shapes, self.fixed)

    def release(self) -> None:
        if self.executor:
            self.executor.release()
        self.executor = None


def call_key(shapes: Sequence[Shape], fixed: Values) -> tuple[object, ...]:
    """What tells apart the calls that cannot share a plan for fixed shapes."""
    return (*shapes, *(data.tobytes() for data in fixed.values()))


class ShapeHistory:
    """The shapes that a partition has had. It outlasts a session, which a resize may replace."""

    def __init__(self) -> None:
        self.changes = -1
        self._first: tuple[object, ...] | None = None
        self._latest: tuple[object, ...] | None = None
        self._ranges: dict[tuple[Operator, int, int], tuple[int, int]] = {}

    def note(self, shapes: Sequence[Shape], fixed: Values, is_first: bool) -> None:
        """Records a call's shapes. `is_first` says that they are the first of a session."""
        key = call_key(shapes, fixed)
        # Each new interpreter starts at the stored shapes, though all may then take one other.
        if key != self._latest and not (is_first and key == self._first):
            self.changes, self._latest, self._first = self.changes + 1, key, self._first or key
        for place, size in _sizes(shapes, fixed).items():
            low, high = self._ranges.get(place, (size, size))
            self._ranges[place] = min(low, size), max(high, size)

    def has_varied(self, place: tuple[Operator, int, int]) -> bool:
        low, high = self._ranges[place]
        return low < high

    def free(self, whole: Graph, shapes: Sequence[Shape], fixed: Values) -> Free:
        """What has varied, and the axes that the model says may, each with a size to tune for."""
        free = {}
        for kind, position, number in _sizes(shapes, fixed):
            place, is_extent = (kind, position, number), kind is Operator.EXTENT
            may_vary = is_extent and number in whole.inputs[position].unknown_axes
            if self.has_varied(place) or may_vary:
                is_batch = is_extent and number == 0 and len(shapes[position]) > 2
                least = TYPICAL_BATCH if is_batch else TYPICAL_EXTENT
                free[place] = max(power_of_two_from(self._ranges[place][1]), least)
        return free


def _sizes(shapes: Sequence[Shape], fixed: Values) -> dict[tuple[Operator, int, int], int]:
    sizes: dict[tuple[Operator, int, int], int] = {}
    for position, shape in enumerate(shapes):
        if (data := fixed.get(position)) is None:
            sizes |= {(Operator.EXTENT, position, axis): x for axis, x in enumerate(shape)}
        elif data.dtype.kind == "i":
            sizes |= {(Operator.ELEMENT, position, at): int(x) for at, x in enumerate(data.flat)}
    return sizes
