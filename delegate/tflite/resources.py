"""Ties our variables to the interpreter that they belong to.

They outlast its kernels, which a resize can free. So one of its resource tensors carries a buffer
handle of ours, which it gives back when it is destroyed.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from delegate.errors import ModelError
from delegate.graph import Graph
from delegate.graph.codes import RUNTIME_TYPES
from delegate.partition.claim import Preview, Subset
from delegate.partition.resources import Resources
from delegate.process import interrupts
from delegate.process.interrupts import CallAttempt
from delegate.runtime.variables import Variables
from delegate.tflite import capi
from delegate.tflite.capi import callback
from delegate.tflite.reader import Reader
from delegate.tflite.siblings import Siblings
from delegate.tflite.subgraph import Subgraph

RESOURCE = RUNTIME_TYPES.index("resource")

Survey = Callable[[Sequence[tuple[Graph, Preview]]], Resources]

_variables: dict[int, Variables] = {}  # by the context that has the tensor


def variables_of(siblings: Siblings, reader: Reader, delegate: int, survey: Survey) -> Variables:
    """The variables of an interpreter, which are surveyed when they are first asked for.

    They are the same for all of its subgraphs, however often those are offered.
    """
    try:
        subgraphs = list(map(Subgraph, siblings.addresses()))
        tensors = ((x, x.tensor(at)) for x in subgraphs for at in range(x.tensor_count))
        first = next(((x, tensor) for x, tensor in tensors if tensor.type == RESOURCE), None)
        if first is None:
            raise ModelError("it has no variable to set")
        owner, tensor = first
        if tensor.delegate not in (None, delegate):
            raise ModelError("another delegate has the model's variables")
        if tensor.delegate is None:
            indices = range(len(subgraphs))
            graphs = [(reader.graph(at), partial(_preview, siblings, at)) for at in indices]
            _variables[owner.address] = Variables(survey(graphs))
            tensor.delegate, tensor.buffer_handle = delegate, 0
        return _variables[owner.address]
    except ModelError as error:
        interrupts.reraise(error)
        return Variables(Resources(unsurveyed=str(error)))


def _preview(
    siblings: Siblings, index: int, nodes: Sequence[int], waits: Mapping[int, int]
) -> list[Subset]:
    with siblings.open(index) as subgraph:
        return subgraph.preview(nodes, waits)


@callback(None, capi.OK)
def free_buffer_handle(
    context: int,
    _delegate: int,
    _call: CallAttempt,
    exiting: Callable[[], bool] = sys.is_finalizing,
) -> int:
    if not exiting():
        _variables.pop(context, None)
    return 0
