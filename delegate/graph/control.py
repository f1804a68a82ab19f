"""The parameters of the ops that run other subgraphs, or keep state between calls."""

from dataclasses import dataclass

from delegate.graph.params import Params


@dataclass(repr=False, eq=False)
class CallParams(Params):
    subgraph: int

    @property
    def subgraphs(self) -> tuple[int, ...]:
        return (self.subgraph,)


@dataclass(repr=False, eq=False)
class CompositeParams(CallParams):
    name: str
    # Its decomposition says all that we need.
    composite_version: int = 0
    attributes: object = None


@dataclass(repr=False, eq=False, kw_only=True)
class CombiningParams(CallParams):
    """The parameters of an op whose subgraph only says how to combine two elements."""

    combiner: str | None = None  # the ops of that subgraph, which is all the stock kernel looks at


@dataclass(repr=False, eq=False)
class ReduceWindowParams(CombiningParams):
    """The parameters of a window reduction. Each tuple may go on past the tensor's axes."""

    window_dimensions: tuple[int, ...]
    window_strides: tuple[int, ...]
    base_dilations: tuple[int, ...]
    window_dilations: tuple[int, ...]
    padding: tuple[int, ...]  # before and after each axis


@dataclass(repr=False, eq=False)
class ScatterParams(CombiningParams):
    update_window_dims: tuple[int, ...]
    inserted_window_dims: tuple[int, ...]
    scatter_dims_to_operand_dims: tuple[int, ...]
    index_vector_dim: int
    indices_are_sorted: bool
    unique_indices: bool


@dataclass(repr=False, eq=False)
class CaseParams(Params):
    subgraphs: tuple[int, ...]


@dataclass(repr=False, eq=False)
class IfParams(Params):
    then_subgraph: int
    else_subgraph: int

    @property
    def subgraphs(self) -> tuple[int, ...]:
        return self.then_subgraph, self.else_subgraph


@dataclass(repr=False, eq=False)
class WhileParams(Params):
    cond_subgraph: int
    body_subgraph: int

    @property
    def subgraphs(self) -> tuple[int, ...]:
        return self.cond_subgraph, self.body_subgraph


@dataclass(repr=False, eq=False)
class VariableParams(Params):
    """The two strings that together name one variable in all of a model's subgraphs."""

    container: str
    shared_name: str


@dataclass(frozen=True)
class WindowStart:
    """Where a window starts on one axis: at an element of a run-time tensor, plus an offset."""

    axis: int
    element: int
    offset: int = 0
    wraps_below: int | None = None  # a negative start under this counts from the end


@dataclass(repr=False, eq=False)
class WindowAtParams(Params):
    starts: tuple[WindowStart, ...]
    elements: int  # of the run-time tensor


@dataclass(repr=False, eq=False)
class RowsParams(WindowAtParams):
    rows: int


@dataclass(repr=False, eq=False)
class SizesParams(Params):
    values: tuple[int, ...]  # some are symbolic. For floats they are the bits.


# Ops of our own, which are put in place of a file's nodes.
COPY, WINDOW_AT, REPLACE_ROWS, SIZES = INTERNAL_OPS = "copy", "window at", "replace rows", "sizes"
Calling = CallParams | CaseParams | IfParams | WhileParams
