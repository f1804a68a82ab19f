"""The native delegate: the callbacks through which the interpreter reaches Python.

The native interpreter can outlive every Python object. So the callbacks and the delegate
structs are never freed, and the callbacks find their state by integer handle.
"""

import ctypes
import itertools
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from ctypes import c_int, c_void_p
from typing import Protocol

from delegate.errors import BackendUnavailableError
from delegate.graph import Graph
from delegate.options import Options
from delegate.partition.claim import Claim, Offer, Preview, Subset
from delegate.partition.resources import Resources, uses_in
from delegate.process.interrupts import CallAttempt
from delegate.process.memory import immortal
from delegate.runtime.reuse import Known
from delegate.runtime.runtime import Runtime
from delegate.runtime.session import PartitionRunner
from delegate.runtime.variables import Variables
from delegate.tflite import capi
from delegate.tflite.capi import InterpreterError, callback
from delegate.tflite.delegate_node import DelegateNode
from delegate.tflite.fast_path import NativeFastPath
from delegate.tflite.inner_tensors import KeptTensors, preserves_all_tensors
from delegate.tflite.reader import DELEGATE_NAME, Reader
from delegate.tflite.recognising import recognised
from delegate.tflite.resources import free_buffer_handle, variables_of
from delegate.tflite.siblings import Siblings
from delegate.tflite.subgraph import Subgraph, read_subset

INIT_FAILED = ctypes.c_void_p(-1).value or 0


class Owner(Protocol):
    """The delegate's Python side."""

    def survey(self, subgraphs: Sequence[tuple[Graph, Preview]]) -> Resources: ...

    def claim(self, offer: Offer) -> Claim: ...

    def open_session(
        self, subgraph: int, claim: Claim, subset: Subset, graph: Graph, threads: int
    ) -> PartitionRunner: ...


_handles = itertools.count(1)
_owners: weakref.WeakValueDictionary[int, Owner] = weakref.WeakValueDictionary()
# By their fast paths' addresses. A daemon thread may be running one's code while Python exits.
_nodes: dict[int, DelegateNode] = immortal({})
_claims_being_applied: dict[int, tuple[Owner, Claim, Variables, Known]] = {}  # by context


def start_delegate(options: Options) -> tuple[Runtime, int]:
    """Chooses a device, and gives the delegate's state and its address for an interpreter."""
    if ctypes.sizeof(c_void_p) != 8:
        raise BackendUnavailableError("this Python is 32-bit; the delegate needs a 64-bit one")
    runtime = Runtime(options)
    return runtime, create_native_delegate(runtime)


def create_native_delegate(owner: Owner) -> int:
    """The address of a TfLiteDelegate that calls the owner for as long as the owner lives."""
    handle = next(_handles)
    _owners[handle] = owner
    struct = capi.Delegate(data=handle, prepare=_apply, flags=capi.ALLOW_DYNAMIC_TENSORS)
    struct.free_buffer_handle = free_buffer_handle
    return ctypes.addressof(immortal(struct))


@callback(c_int, capi.ERROR)
def _apply(context: int, delegate: int, call: CallAttempt) -> int:
    if call.interrupted and any(x.subgraph.address == context for x in list(_nodes.values())):
        return capi.OK  # the first try got as far as replacing the nodes
    owner = _owners.get(capi.Delegate.from_address(delegate).data)
    if owner is None:
        raise InterpreterError("the delegate no longer exists")
    subgraph = Subgraph(context)
    subgraph.check_layout()
    preserves_all = preserves_all_tensors(context, delegate)
    reader = Reader(siblings := Siblings(subgraph), preserves_all)
    reuses = isinstance(owner, Runtime) and owner.reuses_models and not preserves_all
    nodes, known = recognised(subgraph, reader) if reuses else (reader.nodes(subgraph), Known())
    variables = Variables(Resources())
    if uses_in(nodes):
        variables = variables_of(siblings, reader, delegate, owner.survey)

    def earlier() -> Iterator[int]:
        return itertools.takewhile(context.__ne__, siblings.addresses())

    resources, names = variables.resources, subgraph.tensor_names
    offer = Offer(context, nodes, subgraph.preview, earlier, resources, names, preserves_all)
    claim = owner.claim(offer)
    if claim.nodes:
        _claims_being_applied[context] = owner, claim, variables, known
        try:
            subgraph.replace(list(claim.nodes), claim.waits, _REGISTRATION, delegate)
        finally:
            del _claims_being_applied[context]
    return capi.OK


@callback(c_void_p, INIT_FAILED)
def _init(context: int, params: int, _call: CallAttempt) -> int:
    (owner, claim, variables, known), subgraph = _claims_being_applied[context], Subgraph(context)
    subset = read_subset(capi.DelegateParams.from_address(params))
    fast_path = NativeFastPath(_REGISTRATION, subgraph.registration_offset(subset.nodes[0]))
    graph, accesses = claim.graph(subset)
    session = owner.open_session(context, claim, subset, graph, subgraph.threads)
    kept = KeptTensors(subgraph, [x.index for x in graph.outputs if x.index in claim.kept])
    _nodes[fast_path.address] = DelegateNode(
        subgraph, session, fast_path, variables, accesses, kept, known
    )
    return fast_path.address


@callback(None, capi.OK)
def _free(
    _context: int, handle: int, _call: CallAttempt, exiting: Callable[[], bool] = sys.is_finalizing
) -> int:
    # At exit this module's names and the drivers may be gone, and the system frees everything.
    if not exiting() and handle in _nodes:
        _nodes[handle].free()
        del _nodes[handle]
    return 0


def _node_of(node: int) -> DelegateNode:
    found = _nodes.get(capi.Node.from_address(node).user_data)
    if found is None:
        raise InterpreterError("a partition failed to initialise")
    return found


@callback(c_int, capi.ERROR)
def _prepare(_context: int, node: int, call: CallAttempt) -> int:
    (found := _node_of(node)).prepare(may_compile=not call.interrupted)
    found.fast_path.install(node)
    return capi.OK


@callback(c_int, capi.ERROR)
def _invoke(_context: int, node: int, call: CallAttempt) -> int:
    (found := _node_of(node)).invoke(call)
    found.fast_path.install(node)
    return capi.OK


_REGISTRATION = immortal(
    capi.Registration(_init, _free, _prepare, _invoke, custom_name=DELEGATE_NAME, version=1)
)
